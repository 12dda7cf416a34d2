"""Inputs, timing and printing that the benchmarks share."""

import argparse
import hashlib
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path


def arguments(description, **defaults):
    """--data and --work, and one option per default."""
    parser = argparse.ArgumentParser(description=description)
    data = os.environ.get("PACKLAKE_TEST_DATA")
    parser.add_argument("--data", type=Path, default=data, help="holds photos/coco, photos/camera and videos")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "packlake-benchmarks")
    for name, default in defaults.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        parser.add_argument("--" + name.replace("_", "-"), type=kind, default=default, nargs="+" if many else None)
    found = parser.parse_args()
    found.work.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PACKLAKE_CACHE", str(found.work / "cache"))
    print(hardware())
    return found


def hardware():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(":")[2].strip() if names else platform.processor()
    return f"{processor}, {cores()} cores, Python {platform.python_version()}"


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def real_photos(data, kind):
    """ "web": the COCO photos. "camera": those of 2 megapixels and more. "mixed": the whole camera folder."""
    from PIL import Image

    if data is None:
        sys.exit("Give --data, or set PACKLAKE_TEST_DATA.")
    paths = sorted((data / "photos" / ("coco" if kind == "web" else "camera")).rglob("*.jpg"))
    if kind == "camera":
        paths = [path for path in paths if Image.open(path).width * Image.open(path).height >= 2_000_000]
    return paths


def photo_folder(folder, photos, count):
    """`count` captioned copies of these files, each with unique bytes, 1,000 to a subfolder. Made once."""
    if not (folder / ".done").exists():
        contents = [(path.suffix, path.read_bytes()) for path in photos]
        for n in range(count):
            suffix, data = contents[n % len(contents)]
            path = folder / f"{n // 1000:04}/{n:07}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data + f"copy {n}".encode())  # decoders ignore what follows the image
            path.with_suffix(".txt").write_text(f"photo number {n} of the benchmark")
        (folder / ".done").touch()
    return folder


def photo_lake(work, name, photos, count):
    """The folder and the lake of `photo_folder`."""
    import packlake

    folder = photo_folder(work / f"{name}-{count}", photos, count)
    packlake.ingest(work / f"{name}-{count}.lake", folder)
    return folder, work / f"{name}-{count}.lake"


def synthetic_lake(path, rows):
    """An index of `rows` samples with 400 bytes of captions and a score, which share 64 small pictures. Made once.

    The ids are in no order, and the captions compress about as well as prose does.
    """
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from PIL import Image

    import packlake
    from packlake._lake.index.commits import IndexWriter
    from packlake._lake.schema import with_column
    from packlake._lake.store.storage import Storage

    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            for n in range(64):
                levels = np.random.default_rng(n).integers(0, 256, (4, 4, 3), np.uint8)
                Image.fromarray(levels).resize((48 + 8 * (n % 8), 48 + 8 * (n // 8))).save(f"{folder}/{n}.jpg")
            packlake.ingest(path, folder, source="seed")
    index = IndexWriter(Storage.at(path))
    seed = packlake.open(path).select("source = 'seed'").to_polars().to_arrow()
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("etaoinshrdlucmfw"), random.integers(2, 9))) for _ in range(3000)]
    phrases = pa.array([" ".join(random.choice(words, 40))[:99].ljust(100) for _ in range(5000)])

    def rows_from(first, count):
        digests = pa.array([hashlib.sha256(b"%d" % n).hexdigest() for n in range(first, first + count)])
        keys = pc.binary_join_element_wise(pc.utf8_slice_codeunits(digests, 0, 24), ".jpg", "")
        short, *long = (phrases.take(random.integers(0, len(phrases), count)) for _ in range(4))
        columns = {
            "id": pc.binary_join_element_wise("web", keys, "/"),
            "source": pa.repeat("web", count),
            "key": keys,
            "hash": digests,
            "caption": short,
            "caption_long": pc.binary_join_element_wise(*long, ""),
            "score": pa.array(random.uniform(0, 10, count).round(2)),
            "_input": pc.utf8_slice_codeunits(digests, 32),
        }
        pictures = seed.take(np.arange(first, first + count) % len(seed))
        return pa.table({name: pictures[name] for name in seed.schema.names} | columns)

    def add(edit):
        edit.schema = with_column(with_column(edit.schema, "caption_long", pa.string()), "score", pa.float64())
        for first in range(sum(edit.snapshot.files.values()), rows, 250_000):
            edit.append(rows_from(first, min(250_000, rows - first)))

    index.transact("benchmark", add)
    return path


def interleaved(contenders, rounds):
    """name → the median of what its function returns. They take turns, so that a slow minute hits all alike."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
    return {name: statistics.median(values) for name, values in results.items()}


def memory_mb(field="RssAnon"):
    """Of this process, on Linux. RssAnon is private memory, without mapped files; VmHWM is the peak of all."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def print_table(header, rows):
    """As Markdown, ready for the docs."""

    def cell(value):
        return (
            f"{value:,.0f}"
            if isinstance(value, float) and value >= 100
            else f"{value:.2f}"
            if isinstance(value, float)
            else str(value)
        )

    for row in ([], header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |" if row else "", flush=True)
