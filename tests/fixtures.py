"""Pictures, folders and lakes for tests."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import packlake

ROOT = Path(__file__).parent.parent
AWKWARD = ROOT / "tests/data/awkward"
PARITY = json.loads((ROOT / "tests/data/parity.json").read_text())
SIZES = [(64, 48), (48, 64), (56, 56), (96, 40), (70, 50)]


def picture(seed, width=64, height=48):
    """Smooth colours: no two seeds, and no two corners, are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="jpeg", **options):
    file = io.BytesIO()
    image.save(file, kind, **({"quality": 95} if kind == "jpeg" else {}) | options)
    return file.getvalue()


def write(folder, files):
    """name → bytes, text, a JSON value, or the seed of a picture."""
    for name, content in files.items():
        path = Path(folder) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            content = encoded(picture(content), "png" if name.endswith(".png") else "jpeg")
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def photo_folder(folder, count, *, first=0, sizes=SIZES):
    """000.jpg, …, each with a caption, a long caption, and the fields `n` and `score`."""
    for n in range(first, first + count):
        files = {
            f"{n:03}.jpg": encoded(picture(n, *sizes[n % len(sizes)])),
            f"{n:03}.txt": f"short {n}",
            f"{n:03}.long.txt": f"long {n} " + "word " * 40,
            f"{n:03}.json": {"n": n, "score": n % 10 + 0.5},
        }
        write(folder, files)
    return Path(folder)


def photo_lake(folder, count, *, name="photos", **options):
    packlake.ingest(folder / "lake", photo_folder(folder / name, count, **options))
    return packlake.open(folder / "lake")


def lake_of(folder, files, **options):
    """A lake of these files, from the source "in", and the report."""
    report = packlake.ingest(folder / "lake", write(folder / "in", files), **options)
    return packlake.open(folder / "lake"), report


def column(lake, name, by="key"):
    return dict(lake.sql(f'SELECT {by}, "{name}" AS value FROM samples').rows())


def counts(report):
    return report.added, report.updated, report.unchanged


def damage(lake_folder, sample_id):
    """Flip one stored byte of a sample."""
    (media,) = packlake.open(lake_folder).sql(f"SELECT media FROM samples WHERE id = '{sample_id}'")["media"]
    with open(Path(lake_folder) / media["pack"], "r+b") as pack:
        pack.seek(media["offset"] + media["size"] // 2)
        byte = pack.read(1)[0]
        pack.seek(-1, 1)
        pack.write(bytes([byte ^ 1]))


def psnr(ours, reference):
    assert np.shape(ours) == np.shape(reference)
    error = np.mean((np.asarray(ours, np.float64) - np.asarray(reference)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def run_python(script, *arguments, timeout=240, **options):
    """The output of a script that must succeed, in a fresh interpreter."""
    command = [sys.executable, *([str(script)] if isinstance(script, Path) else ["-c", script]), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_first_released(lake_folder):
    """Make the latest version what the first release wrote: no `_supplied`, and nothing but names in a tombstone."""
    from packlake._lake.index.commits import IndexWriter
    from packlake._lake.store.storage import Storage

    def prepare(edit):
        edit.schema = edit.schema.remove(edit.schema.get_field_index("_supplied"))
        names = ("id", "source", "key", "_origin", "_deleted")
        for file in edit.snapshot.files:
            rows = edit.read(file).to_pylist()
            rows = [
                {name: row[name] for name in names} if row["_deleted"] else row | {"_stamp": "of other options"}
                for row in rows
            ]
            edit.replace(file, pa.Table.from_pylist(rows, edit.schema))

    IndexWriter(Storage.at(lake_folder, None)).transact("ingest", prepare)


def plain_index(lake):
    """The index as Polars reads it, with the `start_frame` that a lake without ranges does not store."""
    import polars as pl

    index = pl.read_delta(lake._storage.path("index"))
    return index.with_columns(pl.col("media").struct.with_fields(start_frame=pl.lit(None, pl.Int64)))
