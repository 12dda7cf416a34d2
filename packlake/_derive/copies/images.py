"""Making the smaller copies of images, as JPEGs."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, JpegImagePlugin

from packlake._common.progress import Advance
from packlake._common.tasks import cut_into_tasks
from packlake._derive.copies.settings import CopyResult, CopySettings, ShrinkReport
from packlake._derive.row_threads import Row, map_rows
from packlake._errors import BadSample
from packlake._lake.edit.computations.columns import private_column, unfinished
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local.threads import RequestThreads
from packlake._lake.remote.options import CONNECTIONS
from packlake._lake.schema import LOCATOR
from packlake._lake.store.blobs import Blob, read_blob, read_byte_range
from packlake._lake.store.packs import PACK_BYTES, PackWriter
from packlake._lake.store.storage import Storage
from packlake._media.image import decode_image
from packlake._media.resample import Pixels

# A task becomes one pack. On a cluster tasks are smaller, so that a modest lake keeps every worker busy.
_TASK_ROWS, _CLUSTER_TASK_ROWS, _TASK_ORIGINAL_BYTES = 4096, 512, 4 << 30
_PIXELS_PER_BYTE, _HEADER_BYTES = 4, 1024


def image_tasks(
    snapshot: Snapshot,
    settings: CopySettings,
    report: ShrinkReport,
    recognised: ComputedWriter,
    advance: Advance,
    *,
    on_cluster: bool,
) -> Iterator[list[Row]]:
    """Yield the images that need a copy. Those whose copy proves to have this quality go to `recognised`."""
    wanted = _images_without_copy(snapshot, settings, report, recognised, advance)
    return _tasks(wanted, _CLUSTER_TASK_ROWS if on_cluster else _TASK_ROWS)


def sample_keys(rows: list[Row]) -> pa.Table:
    """Return the columns by which `ComputedWriter` finds these rows again."""
    return pa.table({key: [row[key] for row in rows] for key in ("id", "hash", "_file")})


def quality_cells(settings: CopySettings, rows: int) -> dict[str, pa.Array]:
    """Return the hidden column that records the quality of copies."""
    return {private_column(settings.column): pa.repeat(bytes([settings.quality]), rows)}


def _tasks(rows: Iterator[Row], most: int) -> Iterator[list[Row]]:
    """Yield rows in tasks of at most `most`, whose copies about fill one pack."""

    def is_full(task: list[Row], original_bytes: int, pixels: int) -> bool:
        return len(task) == most or original_bytes >= _TASK_ORIGINAL_BYTES or pixels >= PACK_BYTES * _PIXELS_PER_BYTE

    return cut_into_tasks(rows, lambda row: (row["media"]["size"], row["crop"].width * row["crop"].height), is_full)


def _images_without_copy(
    snapshot: Snapshot, settings: CopySettings, report: ShrinkReport, recognised: ComputedWriter, advance: Advance
) -> Iterator[Row]:
    """Yield the images that need a copy, each with the copy's `crop`. Count the others in the report."""
    copy_columns = [pa.field(settings.column, LOCATOR), pa.field(private_column(settings.column), pa.binary())]
    for table, _ in unfinished(snapshot, settings.column, None, ["kind", "media", *copy_columns, *settings.borders]):
        table = table.rename_columns(["id", "hash", "kind", "media", "copy", "quality", *settings.borders, "_file"])
        table = table if settings.ids is None else table.filter(pc.is_in(table["id"], settings.ids))
        tensors = len(table.filter(pc.equal(table["kind"], "tensor")))
        report.tensors += tensors
        advance(tensors)
        for batch in table.filter(pc.equal(table["kind"], "image")).to_batches(4096):
            rows = batch.to_pylist()
            if unrecorded := [row for row in rows if row["copy"] and not row["quality"]]:
                _recognise(snapshot.storage, settings, unrecorded, recognised)
            for row in rows:
                if (crop := settings.copy_crop(row)).width >= row["media"]["width"]:
                    report.not_smaller += 1
                elif settings.has_copy(row, crop):
                    report.done_before += 1
                else:
                    yield row | {"crop": crop}
                    continue
                advance()


def _recognise(storage: Storage, settings: CopySettings, rows: list[Row], recognised: ComputedWriter) -> None:
    """Tell the quality of copies by the tables in their headers, since the first release did not record it."""
    tables = _quantization(_encode(np.zeros((8, 8, 3), np.uint8), settings.quality))

    def has_quality(row: Row) -> bool:
        return (
            _quantization(read_byte_range(storage, row["copy"], 0, min(row["copy"]["size"], _HEADER_BYTES))) == tables
        )

    with RequestThreads(CONNECTIONS, "packlake-fetch") as pool:
        same = list(compress(rows, pool.map(has_quality, rows)))
    recognised.add(sample_keys(same), quality_cells(settings, len(same)))
    for row in same:
        row["quality"] = bytes([settings.quality])


@dataclass(frozen=True)
class ImageCopier:
    """Makes the copies of a task's images as one pack, in this process or on a cluster's worker."""

    storage: Storage
    column: str
    quality: int
    threads: int | None
    advance: Advance

    def __call__(self, rows: list[Row]) -> CopyResult:
        result = CopyResult([], None, Counter(), {})
        with PackWriter(self.storage) as pack:
            for row, copy in map_rows(self._copy, rows, self.storage, self.threads):
                self.advance()
                if isinstance(copy, Blob):
                    result.rows.append(row | {"copy": pack.add(copy, id=row["id"], column=self.column)})
                    result.counts.update(original_bytes=row["media"]["size"], copy_bytes=len(copy.data))
                elif isinstance(copy, BadSample):
                    result.failed[row["id"]] = str(copy)
                else:
                    result.counts[copy] += 1
                    result.rows.extend([row | {"copy": None}] if row["copy"] else [])  # it was made otherwise
            return result._replace(pack=pack.seal())

    def _copy(self, row: Row) -> Blob | str:
        """Return the copy, or the name of the count that the sample belongs to."""
        crop, data = row["crop"], read_blob(self.storage, row["media"])
        crop = crop._replace(planned_for=(row["media"]["width"], row["media"]["height"]))
        pixels = decode_image(data, crop)
        if row["media"]["format"] != "jpeg" and (pixels != decode_image(data, crop, background=(0, 0, 0))).any():
            return "transparent"
        if len(copy := _encode(pixels, self.quality)) >= len(data):
            return "not_smaller"
        return Blob.of(copy, "image", "jpeg", crop.width, crop.height, 1)


def _encode(pixels: Pixels, quality: int) -> bytes:
    file = io.BytesIO()
    # From quality 95 the colour keeps its full resolution too.
    subsampling = "4:4:4" if quality >= 95 else "4:2:0"
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "jpeg", quality=quality, subsampling=subsampling)
    return file.getvalue()


def _quantization(header: bytes) -> object:
    """Return the quantization tables at the start of a JPEG, or None if it is damaged."""
    try:
        return JpegImagePlugin.JpegImageFile(io.BytesIO(header)).quantization
    except (OSError, SyntaxError):
        return None
