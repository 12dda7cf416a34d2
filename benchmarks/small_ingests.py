"""CPU time of a small ingest into a lake that has had many, beside the same ingest into a lake that has had one."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from common import arguments, print_table
from PIL import Image

import packlake


def ingest_one(lake, folder, number):
    """Add a picture as a source of its own, and return the CPU seconds that took."""
    source = folder / f"day-{number}"
    source.mkdir(exist_ok=True)
    Image.new("RGB", (32, 32), (number % 256, number // 256, 0)).save(source / "picture.png")
    start = time.process_time()
    packlake.ingest(lake, source, progress=False)
    return time.process_time() - start


def main():
    options = arguments(__doc__, ingests=500, repeats=16)
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        folder = Path(name)
        ingest_one(folder / "first", folder, 0)
        for number in range(options.ingests):
            ingest_one(folder / "old", folder, number)
        young, old = [], []
        for number in range(options.ingests, options.ingests + options.repeats):
            young.append(ingest_one(shutil.copytree(folder / "first", folder / f"young-{number}"), folder, number))
            old.append(ingest_one(folder / "old", folder, number))
    young_seconds, old_seconds = statistics.mean(young), statistics.mean(old)
    rows = [(1, young_seconds, 1.0), (options.ingests, old_seconds, old_seconds / young_seconds)]
    print_table(["Earlier ingests", "CPU seconds", "Ratio"], rows)


if __name__ == "__main__":
    main()
