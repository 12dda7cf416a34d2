"""dedupe's time on ten times the rows, what it finds among them and among real photos, and measure's speed.

The large lakes hold made-up fingerprints: a tenth of the rows are copies with up to 24 bits changed, a twentieth have
one identical hash, a twentieth are blank, and a fiftieth form a chain in which each differs a little from the last.
"""

import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from common import arguments, memory_mb, photo_lake, print_table, real_photos
from PIL import Image, ImageOps

import packlake
from packlake._derive.dedupe import dedupe
from packlake._derive.measure import measure, sketch_column
from packlake._lake.edit.computations.columns import computed_field, receipt_column, receipts
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.new_table import create_lake
from packlake._lake.store.storage import Storage
from packlake._media.measures import REVISION, SKETCH_BYTES

FILE_ROWS = 50_000
MOST_CHANGED = 24


def texts(values):
    return pa.array(np.frombuffer(values.tobytes().hex().encode(), f"S{2 * values.shape[1]}")).cast(pa.string())


def index_file(first):
    """`original` names the picture that a row shows, and `changed` counts the bits in which it differs from that."""
    random, count = np.random.default_rng(first), FILE_ROWS
    bits = random.integers(0, 2, (count, 256), dtype=np.uint8)
    sketches = random.integers(0, 256, (count, SKETCH_BYTES), dtype=np.uint8)
    original, changed = np.arange(first, first + count), np.zeros(count, np.int64)
    copies, same, blank, chain = np.split(np.arange(count * 22 // 100), np.array([10, 15, 20]) * count // 100)
    changed[copies] = 1 + copies % MOST_CHANGED
    flips = random.random((len(copies), 256)).argsort(1) < changed[copies, None]
    bits[copies], sketches[copies], original[copies] = bits[~copies] ^ flips, sketches[~copies], original[~copies]
    bits[same], sketches[same], original[same] = np.arange(256) % 2, 7, -1
    steps = np.eye(256, dtype=np.uint8)[random.integers(0, 256, len(chain))]
    bits[chain], sketches[chain], original[chain] = bits[chain[0]] ^ np.bitwise_xor.accumulate(steps), 99, -2
    digests = random.integers(0, 256, (count, 32), dtype=np.uint8)
    is_blank = np.isin(np.arange(count), blank)
    values = {
        "sharpness": pa.array(random.random(count)),
        "phash": pc.if_else(is_blank, None, texts(np.packbits(bits, axis=1))),
        sketch_column(""): pa.array(list(map(bytes, sketches))),
    }
    values[receipt_column("measure")] = receipts(REVISION, values, count)
    sides = random.integers(200, 2000, count)
    own = {"id": texts(digests[:, 16:]), "hash": texts(digests), "kind": ["image"] * count}
    own |= {"width": sides, "height": sides, "bytes": sides * 100, "original": original, "changed": changed}
    return pa.table(own | values), values


def measured_lake(path, rows):
    shutil.rmtree(path, ignore_errors=True)
    create_lake(Storage.at(path))

    def add(edit):
        for first in range(0, rows, FILE_ROWS):
            table, values = index_file(first)
            if not first:
                fields = [computed_field(name, cells.type, "measure", "measure") for name, cells in values.items()]
                edit.schema = pa.schema([*edit.schema, *fields, ("original", pa.int64()), ("changed", pa.int64())])
            edit.append(table)

    IndexWriter(Storage.at(path)).transact("benchmark", add)
    return path


def scaling(work, rows):
    path = measured_lake(work / "dedupe.lake", rows)
    started = time.perf_counter()
    dedupe(Storage.at(path), prefix="", threads=None)
    seconds, lake = time.perf_counter() - started, packlake.open(path)
    found = lake.sql(
        "SELECT avg(same::INT) FILTER (changed <= 16), avg(same::INT) FILTER (changed > 16) FROM (SELECT max(changed) "
        "AS changed, count(DISTINCT duplicate_group) = 1 AS same FROM samples WHERE original >= 0 GROUP BY original "
        "HAVING count(*) = 2)"
    ).row(0)
    wrong = lake.sql("SELECT 1 FROM samples GROUP BY duplicate_group HAVING count(DISTINCT original) > 1")
    shutil.rmtree(path)
    return [f"{rows:,}", seconds, *(f"{share:.2%}" for share in found), len(wrong), memory_mb("VmHWM")]


def real(data, work):
    """Each photo, with five copies."""
    shutil.rmtree(folder := work / "dedupe-photos", ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    photos = real_photos(data, "web") + real_photos(data, "mixed")
    for number, path in enumerate(photos):
        shutil.copy(path, folder / f"in/{number}-original.jpg")
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        image.thumbnail((1024, 1024))
        image.save(folder / f"in/{number}-rough.jpg", quality=30)
        image.reduce(2).save(folder / f"in/{number}-half.webp", method=0)
        image.reduce(3).save(folder / f"in/{number}-third.png", compress_level=1)
        image.resize((224, 224)).save(folder / f"in/{number}-squashed.jpg")
        ImageOps.contain(image, (160, 160)).save(folder / f"in/{number}-thumbnail.jpg", quality=60)
    packlake.ingest(folder / "lake", folder / "in")
    dedupe(Storage.at(folder / "lake"), prefix="", threads=None)
    rows = packlake.open(folder / "lake").sql("SELECT key, duplicate_group FROM samples").rows()
    group = {tuple(key.partition(".")[0].split("-")): leader for key, leader in rows}
    joined = sum(leader == group[photo, "original"] for (photo, _), leader in group.items()) - len(photos)
    wrong = sum(not leader.startswith(f"in/{photo}-") for (photo, _), leader in group.items())
    return [len(photos), len(group) - len(photos), joined, wrong]


def speed(data, work, kind, count):
    lake = work / "measure.lake"
    shutil.rmtree(lake, ignore_errors=True)
    shutil.copytree(photo_lake(work, kind, real_photos(data, kind), count)[1], lake, copy_function=os.link)
    started = time.perf_counter()
    measured = measure(Storage.at(lake), prefix="", threads=None).measured
    return [kind, measured / (time.perf_counter() - started)]


if __name__ == "__main__":
    found = arguments(__doc__, rows=200_000, images=[2000, 200])
    scaling(found.work, FILE_ROWS)  # warms up
    small, large = (scaling(found.work, rows) for rows in (found.rows, 10 * found.rows))
    print_table(["Rows", "Seconds", "Found, 1-16 bits", "Found, 17-24 bits", "Wrong groups", "Peak MB"], [small, large])
    print(f"\nTen times the rows took {large[1] / small[1]:.1f} times as long (target: at most 15).")
    if found.data:
        print_table(["Photos", "Copies", "Grouped with their photo", "With another"], [real(found.data, found.work)])
        kinds = zip(("web", "camera"), found.images, strict=True)
        print_table(["Photos", "measure, img/s"], [speed(found.data, found.work, *one) for one in kinds])
