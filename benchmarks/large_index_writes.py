"""Peak memory of writes to a large index, and how much of it each rewrites. Each runs in a process of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import arguments, photo_folder, print_table, real_photos, synthetic_lake

import packlake

PEAK = """
import sys
from common import memory_mb
from packlake._cli import main
main(sys.argv[1:], standalone_mode=False)
print(memory_mb("VmHWM"))
"""


def measure(title, command, lake, *rest):
    before, start = packlake.open(lake)._snapshot.files, time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PEAK, command, lake, *rest],
        cwd=Path(__file__).parent,
        check=True,
        stdout=subprocess.PIPE,
    )
    seconds, after = time.perf_counter() - start, packlake.open(lake)._snapshot.files
    rewritten = f"{len(before.keys() - after.keys())} of {len(before)}"
    return title, float(done.stdout.split()[-1]), rewritten, seconds


def main():
    options = arguments(__doc__, rows=10_000_000, cases=["ingest", "twenty", "table", "sql"])
    original = synthetic_lake(options.work / f"index-{options.rows}", options.rows)
    photos = photo_folder(options.work / "web-1000", real_photos(options.data, "web"), 1000)
    twenty = sorted(photos.absolute().rglob("*.jpg"))[:20]
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        lake = shutil.copytree(original, Path(folder, "lake").absolute(), copy_function=os.link)
        scores = lake.with_name("scores.parquet")
        if "table" in options.cases:
            packlake.open(lake).sql("SELECT id, 10 - score AS aesthetic FROM samples").reverse().write_parquet(scores)
        cases = {
            "ingest": ("add 1,000 photos as a new source", "ingest", lake, photos.absolute()),
            "twenty": ("add 20 photos to the large source", "ingest", lake, "--source", "web", *twenty),
            "table": ("annotate every row from a table", "annotate", lake, scores),
            "sql": ("annotate every row from SQL", "annotate", lake, "--set", "caption=upper(caption)"),
        }
        rows = [measure(*cases[name]) for name in options.cases]
    print_table([f"{options.rows:,} rows", "Peak memory, MB", "Index files rewritten", "Seconds"], rows)


if __name__ == "__main__":
    main()
