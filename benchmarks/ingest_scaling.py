"""Ingest: ten times the input should take ten times as long and no more memory, and a rerun a tenth of the time."""

import json
import shutil
import subprocess
import sys
import tarfile
import time

from common import arguments, memory_mb, photo_folder, print_table, real_photos


def webdataset(folder, into):
    for shard in sorted(folder.glob("[0-9]*")):
        with tarfile.open(into / f"{shard.name}.tar", "w") as tar:
            for path in sorted(shard.iterdir()):
                tar.add(path, path.name)


def parquet(folder, into):
    """One file, in row groups of 1,000."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("image", pa.binary()), ("text", pa.string())])
    with pq.ParquetWriter(into / "all.parquet", schema, write_batch_size=32) as writer:
        for shard in sorted(folder.glob("[0-9]*")):
            paths = sorted(shard.glob("*.jpg"))
            columns = [[path.read_bytes() for path in paths], [path.with_suffix(".txt").read_text() for path in paths]]
            writer.write_table(pa.table(columns, schema=schema))


def measure(lake, source):
    """In a process of its own, with the imports done before the clock starts."""
    from packlake import ingest

    start = time.perf_counter()
    report = ingest(lake, source)
    print(json.dumps([time.perf_counter() - start, memory_mb("VmHWM"), report.added, report.unchanged]))


def run(lake, source):
    return json.loads(subprocess.check_output([sys.executable, __file__, "measure", lake, source]))


def main():
    given = arguments(__doc__, counts=[2000, 20_000], layouts=["folder", "webdataset", "parquet"])
    rows = []
    for layout in given.layouts:
        for count in given.counts:
            source = folder = photo_folder(given.work / f"web-{count}", real_photos(given.data, "web"), count)
            lake, packed = given.work / "scaling.lake", given.work / "scaling"
            for old in (lake, packed):
                shutil.rmtree(old, ignore_errors=True)
            if layout != "folder":
                (source := packed).mkdir()
                {"webdataset": webdataset, "parquet": parquet}[layout](folder, packed)
            (first, peak, added, _), (again, _, _, unchanged) = run(lake, source), run(lake, source)
            assert added == unchanged == count
            rows.append([layout, f"{count:,}", first, count / first, peak, again, f"{again / first:.1%}"])
            for old in (lake, packed):
                shutil.rmtree(old, ignore_errors=True)
    print_table(["Layout", "Photos", "Seconds", "Photos/s", "Peak MB", "Rerun, s", "Rerun / first"], rows)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["measure"] else main()
