"""How soon commands answer on a small lake: the seconds of CPU and of the clock, from compiled bytecode.

With --earlier FOLDER, the same commands of the release that is unpacked there run side by side, on a lake of its own.
The floor is a script that only imports click, deltalake, DuckDB and pyarrow and counts the index's rows, with the same
settings of the process as `packlake query`.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import arguments, photo_folder, print_table, real_photos

ROOT = Path(__file__).resolve().parent.parent
COUNT = "SELECT count(*) FROM samples"
FLOOR = """
import gc, os, sys
gc.disable()
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import click, deltalake, duckdb, pyarrow
files = deltalake.DeltaTable(sys.argv[1] + "/index").file_uris()
print(duckdb.connect().read_parquet(files).count("*").fetchall())
gc.freeze()
"""
WITH_PANDAS = """
from packlake._cli import process, run
process.go_without_pandas = lambda: None
run()
"""


def seconds(code_folder, work, *arguments):
    """Run Python with the packlake in this folder, and return its seconds of CPU and of the clock."""
    environment = os.environ | {"PYTHONPATH": str(code_folder), "PYTHONPYCACHEPREFIX": str(work / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=work, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed: {arguments}")
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - started


def main():
    options = arguments(__doc__, rounds=7, earlier="", commands=["--help", "query", "info", "ingest", "explain"])
    work = options.work.resolve()
    photos = photo_folder(work / "web-300", real_photos(options.data, "web"), 300)
    releases = {"now": ROOT} | ({"earlier": Path(options.earlier).resolve()} if options.earlier else {})
    runs = {"python alone": (ROOT, "-c", "pass")}
    for release, code in releases.items():
        lake = work / f"commands-{release}.lake"
        seconds(code, work, "-m", "packlake", "ingest", lake, photos)
        further = {"--help": [], "query": [lake, COUNT], "ingest": [lake, photos]}  # ingest finds nothing new
        for name in options.commands:
            runs[f"{name}, {release}"] = (code, "-m", "packlake", name, *further.get(name, [lake]))
    lake = work / "commands-now.lake"
    runs["query, floor"] = (ROOT, "-c", FLOOR, lake)
    runs["query, with pandas let in"] = (ROOT, "-c", WITH_PANDAS, "query", lake, COUNT)
    times = {name: [] for name in sorted(runs)}
    for _ in range(1 + options.rounds):  # the first round compiles
        for name, (code, *line) in runs.items():
            times[name].append(seconds(code, work, *line))
    medians = {name: map(statistics.median, zip(*found[1:], strict=True)) for name, found in times.items()}
    print_table(["", "CPU seconds", "seconds"], [(name, *found) for name, found in medians.items()])


if __name__ == "__main__":
    main()
