"""Training-size copies of large images, stored beside the originals."""

from __future__ import annotations

import hashlib
import io
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from packlake._cores import usable_cores
from packlake._errors import BadSample, PacklakeError, check_number, check_whole
from packlake._lake.blobs import checksum, read_blob, will_read
from packlake._lake.copies import checked_column, originals, set_copies
from packlake._lake.index import Edit, Index
from packlake._lake.packs import PACK_BYTES, Blob, PackWriter
from packlake._lake.snapshot import Snapshot
from packlake._lake.storage import Storage
from packlake._load.prefetch import work_alone
from packlake._media.image import decode_image
from packlake._plan.buckets import Size, parse_size
from packlake._plan.crop import Crop, cover
from packlake._progress import progress_bar

Row = dict[str, Any]

_COMMIT_SECONDS = 60.0
_ROWS_PER_THREAD = 32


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


def shrink(storage: Storage, *, size: Size, name: str, quality: int, threads: int | None) -> ShrinkReport:
    """Each copy is the whole picture, upright and in sRGB, scaled to just cover `size`, as a JPEG."""
    index, report = Index(storage), ShrinkReport()
    run = _Run(index, checked_column(index.snapshot, name), parse_size(size), quality, report)
    check_number("--quality", quality, 1, 100)
    index.check_commits()
    threads = usable_cores() if threads is None else check_whole("--threads", threads)
    with (
        progress_bar("Shrinking", lambda: sum(index.snapshot.files.values()), None) as advance,
        ThreadPoolExecutor(threads, "packlake-shrink", initializer=work_alone) as pool,
    ):
        wanted = run.wanted(advance)
        while run.one_pack(pool, wanted, threads * _ROWS_PER_THREAD):
            pass
    return report


@dataclass
class _Run:
    index: Index
    column: str
    size: tuple[int, int]
    quality: int
    report: ShrinkReport

    def wanted(self, advance: Callable[[], None]) -> Iterator[Row]:
        for row in originals(self.index.snapshot, self.column):
            advance()
            media, copy = row["media"], row["copy"]
            if media["kind"] != "image":
                self.report.not_images += 1
            elif (crop := self._whole(row)).width >= media["width"]:
                self.report.not_smaller += 1
            elif copy and (copy["width"], copy["height"]) == (crop.width, crop.height):
                self.report.done_before += 1
            else:
                yield row

    def one_pack(self, pool: ThreadPoolExecutor, wanted: Iterator[Row], at_once: int) -> bool:
        """False when nothing is left."""
        before, due = self.index.snapshot, time.monotonic() + _COMMIT_SECONDS
        storage = before.storage
        pack, copies, more = PackWriter(storage), [], True
        try:
            while more and pack.size < PACK_BYTES and time.monotonic() < due:
                more = bool(rows := list(islice(wanted, at_once)))
                will_read(storage, [row["media"] for row in rows])
                for row, made in zip(rows, pool.map(self._copy, rows), strict=True):
                    if isinstance(made, Blob):
                        copies.append(row | {"copy": pack.add(made, id=row["id"], column=self.column)})
                    elif isinstance(made, BadSample):
                        self.report.failed[row["id"]] = str(made)
                    else:
                        setattr(self.report, made, getattr(self.report, made) + 1)
            pack.seal()
        except BaseException:
            pack.discard()
            raise
        if copies:
            self._commit(before, pack, copies)
        else:
            pack.discard()
        return more

    def _commit(self, before: Snapshot, pack: PackWriter, copies: list[Row]) -> None:
        stored = 0

        def prepare(edit: Edit) -> None:
            nonlocal stored
            if not pack.is_safe(before, edit.snapshot):
                raise PacklakeError(
                    "A vacuum may have removed the newest copies. Run shrink again; it goes on from here."
                )
            stored = set_copies(edit, self.column, copies)

        self.index.transact("shrink", prepare)
        self.report.made += stored
        self.report.original_bytes += sum(row["media"]["size"] for row in copies)
        self.report.copy_bytes += pack.size

    def _whole(self, row: Row) -> Crop:
        width, height = cover((row["media"]["width"], row["media"]["height"]), *self.size)[:2]
        return Crop(width, height, 0, 0, width, height)

    def _copy(self, row: Row) -> Blob | BadSample | str:
        """The copy, or why there is none: an error, or the name of the count that it belongs to."""
        crop = self._whole(row)
        try:
            data = read_blob(self.index.snapshot.storage, row["media"])
            pixels = decode_image(data, crop)
            if row["media"]["format"] != "jpeg" and (pixels != decode_image(data, crop, background=(0, 0, 0))).any():
                return "transparent"
        except BadSample as error:
            return error
        file = io.BytesIO()
        # From quality 95 the colour keeps its full resolution too.
        subsampling = "4:4:4" if self.quality >= 95 else "4:2:0"
        Image.fromarray(np.ascontiguousarray(pixels)).save(file, "jpeg", quality=self.quality, subsampling=subsampling)
        copy = file.getvalue()
        if len(copy) >= len(data):
            return "not_smaller"
        return Blob(copy, checksum(copy), hashlib.sha256(copy).digest(), "image", "jpeg", crop.width, crop.height, 1)
