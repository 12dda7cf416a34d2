"""What a column of vectors costs: those who do not name it, and those who do."""

import os
import shutil
import time

import numpy as np
import pyarrow as pa
from common import arguments, print_table, synthetic_lake

import packlake

NEAREST = "SELECT id FROM samples ORDER BY list_cosine_similarity(embedding, {}::FLOAT[]) DESC LIMIT 10"


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(path, cache):
    lake, before = packlake.open(path), megabytes(path)
    found = {"adding a score, s of CPU": cpu_seconds(lambda: lake.annotate(set={"stars": "shuffle(id)"}))}
    found["adding a score, MB written"] = megabytes(path) - before
    os.environ["PACKLAKE_CACHE"] = str(cache)
    shutil.rmtree(cache, ignore_errors=True)
    found["first batch, s of CPU"] = cpu_seconds(
        lambda: next(iter(packlake.Dataset(lake.select("score >= 0"), batch_size=32, size=32)))
    )
    return found | {"its selection, MB": megabytes(cache)}


def main():
    options = arguments(__doc__, rows=20_000, length=768)
    original, cache = (
        synthetic_lake(options.work / f"index-{options.rows}", options.rows),
        options.work / "vectors-cache",
    )
    paths = [options.work / f"vectors-{name}" for name in ("warm-up", "without", "with")]
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original, path)
    lake = packlake.open(paths[-1])
    numbers = np.random.default_rng(0).standard_normal(options.rows * options.length, np.float32)
    lists = pa.FixedSizeListArray.from_arrays(numbers, options.length)
    table = lake.sql("SELECT id FROM samples").to_arrow().append_column("embedding", lists)
    storing = cpu_seconds(lambda: lake.annotate(table))
    _, without, wide = (measure(path, cache) for path in paths)
    print_table(["", "without vectors", "with", "ratio"], ([k, v, wide[k], wide[k] / v] for k, v in without.items()))
    searching = cpu_seconds(lambda: lake.sql(NEAREST.format(numbers[: options.length].tolist())))
    print(f"\nStoring the vectors takes {storing:.2f} s of CPU, and a search through all of them {searching:.2f}.")
    for path in (*paths, cache):
        shutil.rmtree(path)


if __name__ == "__main__":
    main()
