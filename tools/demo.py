"""Ingest a folder (or a small drawn set), query it, stream batches, and save a contact sheet."""

import argparse
import hashlib
import shlex
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

from packlake._view.landscapes import draw_set


def command(*arguments):
    print(f"\n$ packlake {shlex.join(map(str, arguments))}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "packlake", *arguments]).returncode:
        sys.exit(status)


def stream(path, sheet):
    import torch

    import packlake
    from packlake._view.contact_sheet import preview_sheet

    lake = packlake.open(path)
    columns = lake.sql("FROM samples LIMIT 0").columns
    weights = {name: 1 for name in ("caption", "captions", "caption_long") if name in columns}
    dataset = packlake.Dataset(
        lake.select(),
        batch_size=4,
        size=packlake.Buckets(256),
        crop="random",
        captions=packlake.Captions(weights, prefix_rate=0.3, prefix_max_words=6),
        clips=packlake.Clips([1, 9]) if len(lake.select("kind = 'video'")) else None,
        dtype=torch.uint8,
    )
    print(f"\n{dataset.explain()}")
    started = time.perf_counter()
    batches = list(islice(packlake.Loader(dataset), 24))
    print(f"\nStreamed {len(batches)} batches in {time.perf_counter() - started:.2f} s")
    preview_sheet(dataset, 0, 6).save(sheet)
    print(f"The first of them are in {sheet}. To browse the lake: .venv/bin/packlake view {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="your own folder, in place of the drawn set")
    parser.add_argument("--out", type=Path, default=Path("demo"))
    options = parser.parse_args()
    source, lake = options.source, options.out / "lake"
    if source:  # a lake per folder, so that one demo does not show another's pictures
        source = source.expanduser()
        lake = options.out / f"lake-{hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]}"
    command("ingest", lake, source or draw_set(options.out / "landscapes"))
    command(
        "query",
        lake,
        "SELECT bucket(width, height, 256) AS bucket, count(*) AS n FROM samples GROUP BY 1 ORDER BY 2 DESC, 1",
    )
    stream(lake, options.out / "contact_sheet.png")


if __name__ == "__main__":
    main()
