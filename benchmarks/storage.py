"""The lake's own costs: random reads, a scattered selection, ingest, and memory as the lake grows tenfold."""

import hashlib
import os
import random
import shutil
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from common import arguments, cores, interleaved, memory_mb, photo_folder, photo_lake, print_table, real_photos
from environments import python_of

import packlake


def rate(count, work):
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def reads(folder, lake):
    """Rows a second, 32 random ones at a time on one thread, from the row's number to its bytes."""
    import lance
    import pyarrow as pa

    from packlake._lake.store.blobs import checksum, read_blob

    opened = packlake.open(lake)
    rows, files = opened.select()._rows, sorted(Path(folder).glob("*/*.jpg"))
    table = pa.table({"image": pa.array((path.read_bytes() for path in files), pa.large_binary())})
    theirs = lance.write_dataset(table, f"{folder}.lance", mode="overwrite")
    batches = [random.sample(range(len(files)), 32) for _ in range(300)]

    def ours(keep):
        for batch in batches:
            deque((read_blob(opened._storage, row["media"]) for row in rows.take(batch, ["media"])), keep)

    def take():
        for batch in batches:
            theirs.take(batch, ["image"])

    located = [[row["media"] for row in rows.take(batch, ["media"])] for batch in batches]
    packs = {media["pack"]: None for batch in located for media in batch}
    packs = {pack: os.open(Path(lake, pack), os.O_RDONLY) for pack in packs}

    def alone():
        for batch in located:
            for media in batch:
                checksum(os.pread(packs[media["pack"]], media["size"], media["offset"]))

    runs = {"one by one": partial(ours, 0), "all kept": partial(ours, None), "alone": alone, "lance": take}
    print(*interleaved({name: partial(rate, 9600, run) for name, run in runs.items()}, 5).values())


def ingest_peak(folder, lake):
    """MB above the imports."""
    shutil.rmtree(lake, ignore_errors=True)
    packlake.ingest  # noqa: B018
    before = memory_mb("VmHWM")
    packlake.ingest(lake, folder)
    print(memory_mb("VmHWM") - before)


def loader_peak(lake):
    """Private MB above the imports: the most after any batch of the first 960 images."""
    packlake.Loader  # noqa: B018
    before = memory_mb()
    loader = packlake.Loader(packlake.Dataset(packlake.open(lake).select(), batch_size=32, size=256), epochs=None)
    print(max(memory_mb() for _ in islice(loader, 30)) - before)


def scattered(lake, rounds):
    loaders = {
        name: packlake.Loader(packlake.Dataset(packlake.open(lake).select(where), batch_size=16, size=256), epochs=None)
        for name, where in (("all", None), ("tenth", "holdout(id, 0.1)"))
    }

    def run(loader):
        return rate(24 * 16, lambda: [None for _ in zip(range(24), loader, strict=False)])

    found = interleaved({name: partial(run, loader) for name, loader in loaders.items()}, rounds)
    tenth = packlake.open(lake).select("holdout(id, 0.1)")
    loader = packlake.Loader(packlake.Dataset(tenth, batch_size=16, size=256))
    before = bytes_read()
    for _ in loader:
        pass
    return found, (bytes_read() - before) / packlake.open(lake).sql("SELECT sum(bytes)::BIGINT FROM samples").item()


def bytes_read():
    """As the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[1])


def ingest(folder, lake, rounds):
    from packlake._media.image import probe_image

    files = sorted(folder.glob("*/*.jpg"))

    def check(path):
        data = path.read_bytes()
        return hashlib.sha256(data).digest(), probe_image(data)

    def alone():
        with ThreadPoolExecutor(cores()) as pool:
            return rate(len(files), lambda: list(pool.map(check, files)))

    def whole():
        shutil.rmtree(lake, ignore_errors=True)
        return rate(len(files), lambda: packlake.ingest(lake, folder))

    found = interleaved({"alone": alone, "ingest": whole}, rounds)
    sizes = [sum(path.stat().st_size for path in paths) for paths in ((lake / "packs").rglob("*.parquet"), files)]
    return found, sizes[0] / sizes[1]


def main():
    options = arguments(
        __doc__, images=1000, few_images=1000, rounds=3, parts=["reads", "scattered", "ingest", "memory"]
    )
    photos = real_photos(options.data, "web")
    folder, lake = photo_lake(options.work, "web", photos, options.images)
    scratch, rows = options.work / "scratch.lake", []

    def elsewhere(python, *command):
        return map(float, subprocess.check_output([python, __file__, *command]).split())

    if "reads" in options.parts:
        singly, kept, alone, lance = elsewhere(python_of(options.work, "lance"), "reads", folder, lake)
        rows.append(["random reads, rows/s: packlake with checksums, Lance", singly, lance, singly / lance])
        rows.append(["the same, holding all 32 blobs at once", kept, lance, kept / lance])
        rows.append(["their floor: pread and checksum alone, Lance", alone, lance, alone / lance])
    if "scattered" in options.parts:
        found, share = scattered(lake, options.rounds)
        rows.append(
            ["img/s: a scattered tenth, the whole lake", found["tenth"], found["all"], found["tenth"] / found["all"]]
        )
        rows.append(["share of the media bytes that its epoch reads", "", "", f"{share:.3f}"])
    if "ingest" in options.parts:
        found, growth = ingest(folder, scratch, options.rounds)
        ratio = found["ingest"] / found["alone"]
        rows.append(
            ["img/s: ingest, reading, hashing and check-decoding alone", found["ingest"], found["alone"], ratio]
        )
        rows.append(["size of the packs ÷ size of the media", "", "", f"{growth:.4f}"])
    if "memory" in options.parts:
        counts = 10 * options.few_images, options.few_images
        folders = [photo_folder(options.work / f"web-{count}", photos, count) for count in counts]
        both = [
            [
                *elsewhere(sys.executable, "ingest_peak", source, scratch),
                *elsewhere(sys.executable, "loader_peak", scratch),
            ]
            for source in folders
        ]
        for what, large, small in zip(("ingest's peak", "a loader"), *both, strict=True):
            rows.append([f"MB of {what}: {counts[0]:,} images, {counts[1]:,}", large, small, large / small])
    print_table(["", "first", "second", "ratio"], rows)


if __name__ == "__main__":
    part = {one.__name__: one for one in (reads, ingest_peak, loader_peak)}.get(sys.argv[1] if sys.argv[1:] else "")
    part(*sys.argv[2:]) if part else main()
