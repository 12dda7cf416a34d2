"""Ingest from CSV and JSON Lines manifests: the peak memory for some rows, and for ten times as many."""

import csv
import json
import os
import shutil

from common import arguments, print_table
from ingest_scaling import run
from PIL import Image

FIELDS = ("path", "caption", "caption_long", "score")


def records(folder, count):
    """Yield rows of about 1.5 kB. Each names a file of its own, which is a link to a tiny picture."""
    for n in range(count):
        path = folder / f"{n // 1000:04}/{n:07}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if n % 1000:
                os.link(path.with_stem(f"{n - n % 1000:07}"), path)
            else:
                Image.new("RGB", (16, 16), n).save(path)
        yield path.relative_to(folder).as_posix(), f"picture {n}", f'"{n:07}", told at length; ' * 50, n % 997 / 100


def write_csv(file, rows):
    writer = csv.writer(file)
    writer.writerow(FIELDS)
    writer.writerows(rows)


def write_jsonl(file, rows):
    file.writelines(json.dumps(dict(zip(FIELDS, row, strict=True))) + "\n" for row in rows)


def main():
    given = arguments(__doc__, rows=10_000, formats=["csv", "jsonl"])
    folder, lake = given.work / "listed", given.work / "listed.lake"
    folder.mkdir(exist_ok=True)
    table = []
    for extension in given.formats:
        peaks = []
        for count in (given.rows, 10 * given.rows):
            manifest = folder / f"rows.{extension}"
            with manifest.open("w", newline="") as file:
                {"csv": write_csv, "jsonl": write_jsonl}[extension](file, records(folder, count))
            shutil.rmtree(lake, ignore_errors=True)
            _, peak, added, _ = run(lake, manifest)
            assert added == count
            peaks.append(peak)
            table.append([extension, f"{count:,}", manifest.stat().st_size / 2**20, peak, peak / peaks[0]])
    shutil.rmtree(lake)
    print_table(["Manifest", "Rows", "File, MB", "Peak MB", "Against the smaller"], table)


if __name__ == "__main__":
    main()
