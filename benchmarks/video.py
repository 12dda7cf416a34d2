"""CPU time per random window of H.264 → 832x480 uint8, one thread each, against decord, torchcodec and Pillow."""

import json
import subprocess
import sys
import time
from functools import partial

import av
import numpy as np
from common import arguments, interleaved, memory_mb, print_table
from environments import python_of
from PIL import Image

WIDTH, HEIGHT, SCALED_WIDTH, RATE, FRAMES = 832, 480, 853, 25, 132
LEFT = (SCALED_WIDTH - WIDTH) // 2
WINDOWS = 6


def encode(source, target, height):
    """As datasets are usually re-encoded: x264 at crf 21, with B-frames and a keyframe every 48 frames."""
    with av.open(source) as reading, av.open(target, "w") as writing:
        stream = writing.add_stream("libx264", RATE, options={"crf": "21", "g": "48", "preset": "fast"})
        stream.width, stream.height = height * 16 // 9, height
        for frame in reading.decode(video=0):
            frame.pict_type = 0
            writing.mux(stream.encode(frame.reformat(stream.width, height, interpolation="BICUBIC")))
        writing.mux(stream.encode())


def repeat(source, target, times):
    with av.open(target, "w") as writing:
        stream = None
        for turn in range(times):
            with av.open(source) as reading:
                stream = stream or writing.add_stream_from_template(reading.streams.video[0])
                for packet in reading.demux(video=0):
                    if packet.size:
                        shift = round(turn * FRAMES / RATE / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        writing.mux(packet)


def decoded(path, start, length):
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        first = round(start / RATE / stream.time_base)
        container.seek(first, stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.pts >= first)
        yield from zip(range(length), frames, strict=False)


def alone(path, start, out):
    for _ in decoded(path, start, out.shape[1]):
        pass


def pillow(path, start, out):
    for number, frame in decoded(path, start, out.shape[1]):
        image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
        resized = np.asarray(image.resize((SCALED_WIDTH, HEIGHT), Image.Resampling.BICUBIC))
        out[:, number] = resized[:, LEFT : LEFT + WIDTH].transpose(2, 0, 1)


def decord(path, start, out):
    from decord import VideoReader

    reader = VideoReader(path, width=SCALED_WIDTH, height=HEIGHT, num_threads=1)
    out[:] = (
        reader.get_batch(range(start, start + out.shape[1])).asnumpy()[:, :, LEFT : LEFT + WIDTH].transpose(3, 0, 1, 2)
    )


def torchcodec(path, start, out):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(
        path, num_ffmpeg_threads=1, seek_mode="approximate", transforms=[Resize((HEIGHT, SCALED_WIDTH))]
    )
    frames = decoder.get_frames_in_range(start, start + out.shape[1]).data.numpy()
    out[:] = frames[..., LEFT : LEFT + WIDTH].transpose(1, 0, 2, 3)


def dataset_of(path, length):
    import torch

    import packlake

    selection, clips = packlake.open(f"{path}.lake").select(), packlake.Clips(length, window="random")
    return packlake.Dataset(selection, size=f"{WIDTH}x{HEIGHT}", clips=clips, dtype=torch.uint8)


def serve(name, path, length, starts):
    """Times the same windows whenever it is asked."""
    if name == "packlake":
        import packlake

        loader = packlake.Loader(dataset_of(path, length), threads=1, epochs=WINDOWS)

        def run():
            loader.reset()
            for _ in loader:
                pass

    else:
        out = np.zeros((3, length, HEIGHT, WIDTH), np.uint8)

        def run():
            for start in starts:
                {peer.__name__: peer for peer in (alone, pillow, decord, torchcodec)}[name](path, start, out)

    for _ in sys.stdin:
        started = time.process_time()
        run()
        print((time.process_time() - started) / WINDOWS * 1000, memory_mb("VmHWM"), flush=True)


def measure(options, path, length, names):
    """Name → milliseconds, and name → peak MB. The peers get the windows that packlake draws."""
    import packlake

    path.with_suffix(".txt").write_text("a rabbit")
    packlake.ingest(f"{path}.lake", path)
    loader = packlake.Loader(dataset_of(path, length), epochs=WINDOWS)
    starts, peaks = [batch["geometry"]["start_frame"].item() for batch in loader], {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    running = {
        name: subprocess.Popen([python, __file__, "serve", json.dumps([name, str(path), length, starts])], **pipes)
        for name in names
        if (python := python_of(options.work, name))
    }

    def ask(name):
        if running[name].poll() is None:
            print(file=running[name].stdin, flush=True)
        milliseconds, peaks[name] = map(float, running[name].stdout.readline().split() or ["nan", "nan"])
        return milliseconds

    found = interleaved({name: partial(ask, name) for name in running}, options.rounds)
    for process in running.values():
        process.communicate()
    return found, peaks


def main():
    options = arguments(__doc__, rounds=3, heights=[720, 1080], lengths=[33, 81])
    names, rows = ["packlake", "alone", "decord", "torchcodec", "pillow"], []
    for height in options.heights:
        if not (path := options.work / f"{height}p.mp4").exists():
            encode(options.data / "videos/bigbuckbunny.mp4", path, height)
        for length in options.lengths:
            ms = dict.fromkeys(names, np.nan) | measure(options, path, length, names)[0]
            ours, peer = ms["packlake"], np.nanmin([ms["decord"], ms["torchcodec"]])
            rows.append([f"{height}p, {length}", *ms.values(), peer / ours, ms["pillow"] / ours, ours / ms["alone"]])
    print_table(["ms a window", *names, "faster peer ÷ ours", "Pillow ÷ ours", "ours ÷ alone"], rows)
    short, long = options.work / f"{options.heights[0]}p.mp4", options.work / "long.mp4"
    repeat(short, long, 10)
    rows = []
    for path, frames in ((short, FRAMES), (long, 10 * FRAMES)):
        ms, peaks = measure(options, path, 33, names[:2])
        rows.append([f"{frames:,}", ms["packlake"], ms["packlake"] / ms["alone"], peaks["packlake"]])
    print_table(["frames in the file", "ms a window", "÷ decoding those windows alone", "peak MB"], rows)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["serve"] else main()
