"""Training from Parquet where it lies: the bytes that a scattered tenth reads, and images per second."""

import os
import time
import warnings
from functools import partial
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import duckdb
import polars
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import arguments, interleaved, print_table, real_photos
from contenders import BATCH, WORKERS, Task
from torch.utils.data import DataLoader

import packlake

SIDE, SHARDS = 256, 4
HUB = "pyarrow, Snappy, 100 rows a group"
WRITERS = {
    "pyarrow, uncompressed": partial(pq.write_table, compression="none"),
    "pyarrow, Snappy": pq.write_table,
    HUB: partial(pq.write_table, row_group_size=100),
    "DuckDB, Snappy": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
    "Polars, zstd": lambda table, path: polars.from_arrow(table).write_parquet(path),
    "pyarrow, zstd, 100 rows a group": partial(pq.write_table, row_group_size=100, compression="zstd"),
}


def shards(folder, write, photos, count):
    """Parquet files with `count` captioned photos in the Hub's layout, each with unique bytes. Made once."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.parquet" for number in range(SHARDS)]
    for number, path in enumerate(paths):
        if not path.exists():
            numbers = range(number * count // SHARDS, (number + 1) * count // SHARDS)
            images = [{"bytes": photos[n % len(photos)] + b"copy %d" % n, "path": f"{n}.jpg"} for n in numbers]
            write(pa.table({"image": images, "caption": [f"photo number {n}" for n in numbers]}), path)
    return paths


def loader_of(lake, where=None):
    return packlake.Loader(packlake.Dataset(lake.select(where), batch_size=BATCH, size=SIDE, crop="random"))


def system_bytes_read():
    """What this process has got from read calls, as Linux counts it."""
    return int(Path("/proc/self/io").read_text().split()[1])


def read_for_each_byte_used(lake):
    tenth = "md5_number(id) % 10 = 0"
    loader, sizes = loader_of(lake, tenth), dict(lake.sql("SELECT id, bytes FROM samples").rows())
    list(loader)  # imports and the selection are read too
    before = system_bytes_read()
    used = sum(sizes[name] for batch in loader for name in batch["id"])
    return (system_bytes_read() - before) / used


def with_pixels(transform, row):
    return {"pixels": transform(row["image"]), "caption": row["caption"]}


def streaming(paths, work):
    import datasets

    dataset = datasets.load_dataset(
        "parquet", data_files=list(map(str, paths)), split="train", streaming=True, cache_dir=work / "huggingface"
    )
    dataset = dataset.cast_column("image", datasets.Image(mode="RGB")).shuffle(seed=0)
    transform = Task(None, None, None, SIDE).transform
    return DataLoader(dataset.map(partial(with_pixels, transform), remove_columns=["image"]), **WORKERS)


def cpu_seconds():
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def images_per_second(loader, count, clock):
    started = clock()
    assert sum(len(batch["caption"]) for batch in loader) == count
    return count / (clock() - started)


def main():
    options = arguments(__doc__, count=1024, rounds=5, clock="wall")
    clock = {"wall": time.perf_counter, "cpu": cpu_seconds}[options.clock]
    warnings.simplefilter("ignore")
    photos = [path.read_bytes() for path in real_photos(options.data, "web")]
    files, lakes, rows = {}, {}, []
    for name, write in WRITERS.items():
        folder = options.work / f"linked-{options.count}" / name.replace(", ", "-").replace(" ", "-")
        files[name] = shards(folder / "data", write, photos, options.count)
        packlake.ingest(folder / "lake", files[name], link=True)
        lakes[name] = packlake.open(folder / "lake")
        rows.append([name, read_for_each_byte_used(lakes[name])])
    packlake.ingest(folder.with_name("packed"), files[HUB])
    packed = packlake.open(folder.with_name("packed"))
    print_table(["a scattered tenth", "bytes read ÷ used"], [["a packed lake", read_for_each_byte_used(packed)], *rows])

    loaders = {"Hugging Face streaming": streaming(files[HUB], options.work), "a packed lake": loader_of(packed)}
    loaders |= {name: loader_of(lakes[name]) for name in ("pyarrow, uncompressed", HUB, "Polars, zstd")}
    epochs = {name: partial(images_per_second, loader, options.count, clock) for name, loader in loaders.items()}
    interleaved(epochs, 1)
    rates = interleaved(epochs, options.rounds)
    print_table(
        [f"web → {SIDE}", f"images per {options.clock} second", "÷ packed", "÷ streaming"],
        [
            [name, rate, rate / rates["a packed lake"], rate / rates["Hugging Face streaming"]]
            for name, rate in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
