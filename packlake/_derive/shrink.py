"""Training-size copies of large images, stored beside the originals."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image, JpegImagePlugin

from packlake._derive.threads import Row, on_threads
from packlake._errors import BadSample, PacklakeError, check_number, check_whole
from packlake._lake.edit.computed import checked_column, open_index, private_column, unfinished
from packlake._lake.edit.results import Results
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.remote.options import CONNECTIONS
from packlake._lake.remote.retry import RequestThreads
from packlake._lake.schema import LOCATOR
from packlake._lake.store.blobs import Locator, read_blob, read_range
from packlake._lake.store.packs import PACK_BYTES, Blob, PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._media.image import decode_image
from packlake._media.resample import Pixels
from packlake._plan.buckets import Size, parse_size
from packlake._plan.crop import Crop, cover
from packlake._progress import progress_bar
from packlake._spread import Cluster, workers

# A task becomes one pack. On a cluster tasks are smaller, so that a modest lake keeps every worker busy.
_TASK_ROWS, _CLUSTER_TASK_ROWS, _TASK_ORIGINAL_BYTES = 4096, 512, 4 << 30
_PIXELS_PER_BYTE, _HEADER_BYTES = 4, 1024
_REMEDY = "Choose another --name."


@dataclass
class ShrinkReport:
    made: int = 0
    done_before: int = 0
    not_smaller: int = 0
    transparent: int = 0
    """Left alone, since their background is chosen when they are loaded."""
    not_images: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    original_bytes: int = 0
    copy_bytes: int = 0


class _Made(NamedTuple):
    rows: list[Row]
    """Those that got a `copy`, or lose the one that they had."""
    pack: SealedPack | None
    left_alone: Counter[str]
    failed: dict[str, str]


def shrink(
    storage: Storage, *, size: Size, name: str, quality: int, threads: int | None, cluster: Cluster | None = None
) -> ShrinkReport:
    """Each copy is the whole picture, upright and in sRGB, scaled to just cover `size`, as a JPEG."""
    index, report = open_index(storage), ShrinkReport()
    snapshot = index.snapshot
    column = checked_column(snapshot.schema, name, name, _REMEDY)
    if column in snapshot.schema.names and snapshot.schema.field(column).type != LOCATOR:
        raise PacklakeError(f'The column "{column}" holds other values than copies. {_REMEDY}')
    check_number("--quality", check_whole("--quality", quality), 1, 100)
    copier = _Copier(storage, column, parse_size(size), quality)
    threads = None if threads is None else check_whole("--threads", threads)
    with (
        progress_bar("Shrinking", lambda: sum(snapshot.files.values()), None) as advance,
        Results(index, "shrink", column, None, _REMEDY) as results,
        Results(index, "shrink", column, None, _REMEDY, is_partial=True) as recognised,
        workers(partial(copier.start, threads, None if cluster else advance), cluster, storage) as run,
    ):
        wanted, dropped = copier.wanted(snapshot, report, recognised, advance), 0
        for made in run(_tasks(wanted, _CLUSTER_TASK_ROWS if cluster else _TASK_ROWS)):
            copied = [row for row in made.rows if row["copy"]]
            advance(len(copied) + made.left_alone.total() + len(made.failed) if cluster else 0)
            for what, count in made.left_alone.items():
                setattr(report, what, getattr(report, what) + count)
            report.failed |= made.failed
            report.original_bytes += sum(row["media"]["size"] for row in copied)
            report.copy_bytes += sum(row["copy"]["size"] for row in copied)
            dropped += len(made.rows) - len(copied)
            copies = {column: pa.array([row["copy"] for row in made.rows], LOCATOR)}
            results.add(_samples(made.rows), copies | copier.qualities(len(made.rows)), made.pack)
    report.made = max(0, results.stored - dropped)
    return report


def _samples(rows: list[Row]) -> pa.Table:
    return pa.table({key: [row[key] for row in rows] for key in ("id", "hash", "_file")})


def _tasks(rows: Iterator[Row], most: int) -> Iterator[list[Row]]:
    task, original_bytes, pixels = list[Row](), 0, 0
    for row in rows:
        task.append(row)
        original_bytes, pixels = original_bytes + row["media"]["size"], pixels + row["crop"].width * row["crop"].height
        if len(task) == most or original_bytes >= _TASK_ORIGINAL_BYTES or pixels >= PACK_BYTES * _PIXELS_PER_BYTE:
            yield task
            task, original_bytes, pixels = [], 0, 0
    if task:
        yield task


@dataclass(frozen=True)
class _Copier:
    storage: Storage
    column: str
    size: tuple[int, int]
    quality: int

    def wanted(
        self, snapshot: Snapshot, report: ShrinkReport, recognised: Results, advance: Callable[[], None]
    ) -> Iterator[Row]:
        """Yield the rows that need a copy. Those whose copy proves to have this quality go to `recognised`."""
        columns: list[str | pa.Field] = [
            "media",
            pa.field(self.column, LOCATOR),
            pa.field(private_column(self.column), pa.binary()),
        ]
        tables = (table for table, _ in unfinished(snapshot, self.column, None, columns))
        for batch in (batch for table in tables for batch in table.to_batches(4096)):
            rows = batch.rename_columns(["id", "hash", "media", "copy", "quality", "_file"]).to_pylist()
            if unrecorded := [row for row in rows if row["copy"] and not row["quality"]]:
                self._recognise(unrecorded, recognised)
            for row in rows:
                copy, media, has_quality = row["copy"], row["media"], row["quality"] == bytes([self.quality])
                if media["kind"] != "image":
                    report.not_images += 1
                elif (crop := self._whole(media)).width >= media["width"]:
                    report.not_smaller += 1
                elif copy and (copy["width"], copy["height"]) == (crop.width, crop.height) and has_quality:
                    report.done_before += 1
                else:
                    yield row | {"crop": crop}
                    continue
                advance()

    def qualities(self, rows: int) -> dict[str, pa.Array]:
        """Return the hidden column that records the quality of copies."""
        return {private_column(self.column): pa.repeat(bytes([self.quality]), rows)}

    def _recognise(self, rows: list[Row], recognised: Results) -> None:
        """Tell the quality of copies by the tables in their headers, since the first release did not record it."""
        tables = _quantization(self._encode(np.zeros((8, 8, 3), np.uint8)))

        def has_quality(row: Row) -> bool:
            header = read_range(self.storage, row["copy"], 0, min(row["copy"]["size"], _HEADER_BYTES))
            return _quantization(header) == tables

        with RequestThreads(CONNECTIONS, "packlake-fetch") as pool:
            same = list(compress(rows, pool.map(has_quality, rows)))
        recognised.add(_samples(same), self.qualities(len(same)))
        for row in same:
            row["quality"] = bytes([self.quality])

    def start(self, threads: int | None, advance: Callable[[], None] | None) -> Callable[[list[Row]], _Made]:
        return partial(self._one_pack, threads, advance or (lambda: None))

    def _one_pack(self, threads: int | None, advance: Callable[[], None], rows: list[Row]) -> _Made:
        pack, made = PackWriter(self.storage), _Made([], None, Counter(), {})
        try:
            for row, copy in on_threads(self._copy, rows, self.storage, threads):
                advance()
                if isinstance(copy, Blob):
                    made.rows.append(row | {"copy": pack.add(copy, id=row["id"], column=self.column)})
                elif isinstance(copy, BadSample):
                    made.failed[row["id"]] = str(copy)
                else:
                    made.left_alone[copy] += 1
                    made.rows.extend([row | {"copy": None}] if row["copy"] else [])  # it was made otherwise
            if any(row["copy"] for row in made.rows):
                pack.seal()
                return made._replace(pack=pack.sealed)
        except BaseException:
            pack.discard()
            raise
        pack.discard()
        return made

    def _whole(self, media: Locator) -> Crop:
        width, height = cover((media["width"] or 0, media["height"] or 0), *self.size)[:2]
        return Crop(width, height, 0, 0, width, height)

    def _copy(self, row: Row) -> Blob | str:
        """The copy, or the name of the count that the sample belongs to."""
        crop, data = row["crop"], read_blob(self.storage, row["media"])
        pixels = decode_image(data, crop)
        if row["media"]["format"] != "jpeg" and (pixels != decode_image(data, crop, background=(0, 0, 0))).any():
            return "transparent"
        if len(copy := self._encode(pixels)) >= len(data):
            return "not_smaller"
        return Blob.of(copy, "image", "jpeg", crop.width, crop.height, 1)

    def _encode(self, pixels: Pixels) -> bytes:
        file = io.BytesIO()
        # From quality 95 the colour keeps its full resolution too.
        subsampling = "4:4:4" if self.quality >= 95 else "4:2:0"
        Image.fromarray(np.ascontiguousarray(pixels)).save(file, "jpeg", quality=self.quality, subsampling=subsampling)
        return file.getvalue()


def _quantization(header: bytes) -> object:
    """Return the quantization tables at the start of a JPEG, or None if it is damaged."""
    try:
        return JpegImagePlugin.JpegImageFile(io.BytesIO(header)).quantization
    except (OSError, SyntaxError):
        return None
