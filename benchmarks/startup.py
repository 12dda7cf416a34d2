"""Time to the first batch, cache folder and private memory of a rank, on indexes of 1 and 10 million rows.

Above 10 million rows, DuckDB alone and the whole epoch are left out. 100 million need 60 GB of disk.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from itertools import islice

from common import arguments, memory_mb, print_table, synthetic_lake

WHERE = "score >= 0"
MOST_ROWS_IN_FULL = 10_000_000


def watch_memory(peak):
    while True:
        peak[0] = max(peak[0], memory_mb())
        time.sleep(0.05)


def rank(lake, how):
    """One process's figures. Imports are done before the clock starts."""
    import deltalake  # noqa: F401
    import duckdb
    import pyarrow as pa
    import pyarrow.compute

    import packlake

    packlake.Loader, packlake.open  # noqa: B018
    pa.array([])  # pyarrow imports pandas at this point, if that is installed
    before, started, worked, peak = memory_mb(), time.perf_counter(), time.process_time(), [0]
    threading.Thread(target=watch_memory, args=[peak], daemon=True).start()
    if how == "duckdb":
        target = f"{os.environ['PACKLAKE_CACHE']}.arrow"
        query = f"SELECT COLUMNS('^[^_]') FROM read_parquet('{lake}/index/*.parquet', union_by_name = true)"
        with duckdb.connect() as db:
            db.execute("SET enable_progress_bar = false")
            reader = db.sql(f"{query} WHERE {WHERE} ORDER BY id").to_arrow_reader(65536)
            with pa.ipc.new_file(target, reader.schema) as file:
                for batch in reader:
                    file.write_batch(batch)
        seconds = time.perf_counter() - started
        os.remove(target)
        return {"seconds": seconds}
    captions = packlake.Captions({"caption_long": 0.7, "caption": 0.3})
    selection = packlake.open(lake).select(WHERE)
    dataset = packlake.Dataset(
        selection, batch_size=32, size=packlake.Buckets(64), captions=captions, rank=3, world_size=64
    )
    loader = packlake.Loader(dataset)
    if how == "resume":
        cursors = [slots.size * 9 // 10 for slots in dataset._plan.buckets]
        loader.load_state_dict(loader.state_dict() | {"cursors": cursors})
    batches = iter(loader)
    next(batches)
    found = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - worked, "peak": peak[0]}
    for _ in islice(batches, 20):
        pass
    found["early"] = memory_mb() - before
    if how == "epoch":
        for _ in islice(batches, len(loader) - 22):
            pass
        found["late"] = memory_mb() - before
    return found


def main():
    options = arguments(__doc__, rows=[1_000_000, 10_000_000])
    cache = options.work / "startup-cache"
    columns = []
    for rows in options.rows:
        lake = synthetic_lake(options.work / f"index-{rows}", rows)
        shutil.rmtree(cache, ignore_errors=True)

        def run(how, lake=lake):
            command = [sys.executable, __file__, "rank", lake, how]
            return json.loads(subprocess.check_output(command, env=os.environ | {"PACKLAKE_CACHE": str(cache)}))

        in_full, skipped = rows <= MOST_ROWS_IN_FULL, {"seconds": math.nan, "late": math.nan}
        duck, first = run("duckdb") if in_full else skipped, run("first")
        stored = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        second, resume = skipped | run("epoch" if in_full else "first"), run("resume")
        shutil.rmtree(cache)
        per_row = 2**20 / rows
        columns.append(
            {
                "DuckDB alone, s": duck["seconds"],
                "first rank, s": first["seconds"],
                "first rank, s of CPU": first["cpu"],
                "second rank or restart, s of CPU": second["cpu"],
                "resume at 90%, s of CPU": resume["cpu"],
                "cache folder, bytes a row": stored / rows,
                "peak of private memory, first rank, MB": first["peak"],
                "private bytes a row, first rank": first["early"] * per_row,
                "private bytes a row, second rank": second["early"] * per_row,
                "the same at the end of its epoch": second["late"] * per_row,
            }
        )
    print_table(
        ["rows", *(f"{rows:,}" for rows in options.rows)], ([name, *(c[name] for c in columns)] for name in columns[0])
    )


if __name__ == "__main__":
    print(json.dumps(rank(*sys.argv[2:]))) if sys.argv[1:2] == ["rank"] else main()
