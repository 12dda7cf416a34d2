"""A long video beside a short one: the memory that ingest takes, and the cost of a window from the very end."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import av
from common import arguments, interleaved, memory_mb, print_table

RATE, CLIP_FRAMES, WINDOW = 25, 125, 33


def encode(source, target, height):
    """Five seconds of H.264, with B-frames and a keyframe every 48 frames."""
    with av.open(source) as reading, av.open(target, "w") as writing:
        stream = writing.add_stream("libx264", RATE, options={"crf": "21", "g": "48", "preset": "fast"})
        stream.width, stream.height = height * 16 // 9, height
        for _, frame in zip(range(CLIP_FRAMES), reading.decode(video=0), strict=False):
            frame.pict_type = 0
            writing.mux(stream.encode(frame.reformat(stream.width, height)))
        writing.mux(stream.encode())


def repeat(source, target, times, gigabytes):
    """Play a clip so many times over. Filler units in all but the last bring the file to about this size."""
    with av.open(source) as reading, av.open(target, "w") as writing:
        video = reading.streams.video[0]
        stream, packets = writing.add_stream_from_template(video), [one for one in reading.demux(video) if one.size]
        fill = round((gigabytes * 1e9 / times - source.stat().st_size) / len(packets))
        filler = (fill + 2).to_bytes(4) + b"\x0c" + b"\xff" * fill + b"\x80" if fill > 0 else b""
        for turn in range(times):
            for old in packets:
                packet, shift = av.Packet(bytes(old) + filler * (turn < times - 1)), turn * video.duration
                packet.pts, packet.dts, packet.duration = old.pts + shift, old.dts + shift, old.duration
                packet.stream, packet.time_base, packet.is_keyframe = stream, video.time_base, old.is_keyframe
                writing.mux(packet)


def ingest(lake, video, start, link):
    """In a process of its own: ingest the last five seconds of a video, verify the lake, and print the memory."""
    import packlake

    (manifest := Path(f"{lake}.csv")).write_text(f"path,caption,from\n{Path(video).name},a clip,{start}\n")
    assert packlake.ingest(lake, manifest, start="from", link=link == "linked").added == 1
    peak = memory_mb("VmHWM")
    assert not packlake.open(lake).verify().damaged
    print(json.dumps([peak, memory_mb("VmHWM")]))


def windows(path):
    """Return the milliseconds of CPU time and the KB that a window takes, and all windows' pixels."""
    import torch

    import packlake

    clips = packlake.Clips(WINDOW, window="uniform", count=8)
    dataset = packlake.Dataset(
        packlake.open(path).select(), size="448x256", clips=clips, dtype=torch.uint8, shuffle=False
    )
    loader, began = packlake.Loader(dataset, threads=1), time.process_time()
    pixels = torch.cat([batch["pixels"] for batch in loader])
    return (time.process_time() - began) * 1000 / len(pixels), loader.stats()["bytes_read"] / 1000 / len(pixels), pixels


def main():
    options = arguments(__doc__, height=360, minutes=60, gigabytes=[2.0], rounds=3)
    work = options.work / "long-files"
    work.mkdir(parents=True, exist_ok=True)
    encode(options.data / "videos/bigbuckbunny.mp4", short := work / "short.mp4", options.height)
    times, rows = options.minutes * 60 * RATE // CLIP_FRAMES, []

    def ingested(name, video, start, how):
        command = [sys.executable, __file__, "ingest", work / name, video, str(start), how]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    try:
        rows.append(["5 s", short.stat().st_size / 1e9, "packed", *ingested("short", short, 0, "packed"), 1.0, 1.0])
        for gigabytes in options.gigabytes:
            repeat(short, long := work / "long.mp4", times, gigabytes)
            for how in ("linked", "packed"):
                costs = ingested("long", long, (times - 1) * CLIP_FRAMES / RATE, how)
                lakes = {name: work / name for name in ("short", "long")}
                (_, short_read, expected), (_, long_read, found) = map(windows, lakes.values())
                assert found.equal(expected)
                spent = interleaved(
                    {name: partial(lambda at: windows(at)[0], at) for name, at in lakes.items()}, options.rounds
                )
                ratios = spent["long"] / spent["short"], long_read / short_read
                rows.append([f"{options.minutes} min", long.stat().st_size / 1e9, how, *costs, *ratios])
                shutil.rmtree(work / "long")
    finally:
        shutil.rmtree(work)
    header = ["video", "GB", "", "peak MB", "with verify", "window's CPU ÷ short", "its bytes ÷ short"]
    print_table(header, rows)


if __name__ == "__main__":
    ingest(*sys.argv[2:]) if sys.argv[1:2] == ["ingest"] else main()
