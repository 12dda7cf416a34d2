"""CPU time per random window of 1080p → 832x480 on one thread, from the original and from `shrink`'s copy."""

import shutil
import time
from functools import partial

import av
import numpy as np
import torch
from common import arguments, interleaved, print_table

import packlake

WINDOWS = 8


def encode(source, target, keyframes, turned):
    """As sites encode: x264 at crf 21, with B-frames. `turned` makes it upright, as from a phone."""
    with av.open(source) as reading, av.open(target, "w") as writing:
        stream = writing.add_stream("libx264", 25, options={"crf": "21", "g": str(keyframes), "preset": "fast"})
        stream.width, stream.height = 1920, 1080
        if turned:
            stream.set_display_rotation(90)
        for frame in reading.decode(video=0):
            frame.pict_type = 0
            writing.mux(stream.encode(frame.reformat(1920, 1080, interpolation="BICUBIC")))
        writing.mux(stream.encode())


def windows(lake, size, media, length):
    clips = packlake.Clips(length, window="random")
    dataset = packlake.Dataset(lake.select(), size=size, clips=clips, media=media, dtype=torch.uint8)
    return packlake.Loader(dataset, threads=1, epochs=WINDOWS)


def milliseconds(loader):
    loader.reset()
    started = time.process_time()
    for _ in loader:
        pass
    return (time.process_time() - started) / WINDOWS * 1000


def main():
    options, rows = arguments(__doc__, rounds=3, length=33), []
    for keyframes, size in ((48, "832x480"), (250, "832x480"), (48, "480x832")):
        if not (path := options.work / f"1080p-{keyframes}-{size}.mp4").exists():
            encode(options.data / "videos/bigbuckbunny.mp4", path, keyframes, size == "480x832")
        path.with_suffix(".txt").write_text("a rabbit")
        shutil.rmtree(f"{path}.lake", ignore_errors=True)
        packlake.ingest(f"{path}.lake", path)
        lake = packlake.open(f"{path}.lake")
        report = lake.shrink(size)
        loaders = {media: windows(lake, size, media, options.length) for media in ("media", "small")}
        original, copy = (next(iter(loader))["pixels"].numpy().astype(np.float32) for loader in loaders.values())
        ms = interleaved({media: partial(milliseconds, loader) for media, loader in loaders.items()}, options.rounds)
        decibels, brighter = 10 * np.log10(255**2 / np.mean((copy - original) ** 2)), np.mean(copy - original)
        ratios = ms["media"] / ms["small"], report.copy_bytes / report.original_bytes
        rows.append([keyframes, size, *ms.values(), *ratios, float(decibels), float(brighter)])
    header = ["keyframe every", "size", "ms, original", "ms, copy", "times faster", "bytes ÷ original's", "dB"]
    print_table([*header, "levels brighter"], rows)


if __name__ == "__main__":
    main()
