"""`packlake.ingest`: find, check on threads, pack, and commit along the way."""

from __future__ import annotations

import os
import sqlite3
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from packlake._cores import usable_cores
from packlake._errors import BadSample, PacklakeError, check_flag, check_number, check_whole, listed
from packlake._ingest.items import Item, Settings
from packlake._ingest.ledger import Ledger
from packlake._ingest.report import IngestReport, printable
from packlake._ingest.samples import Sample, read_sample, stamp_of
from packlake._ingest.sources import Input, open_inputs
from packlake._ingest.writer import Writer
from packlake._lake import cache
from packlake._lake.index import check_usable
from packlake._lake.schema import clean_name, user_column
from packlake._lake.storage import PathLike, Storage
from packlake._media.text import check_encoding
from packlake._progress import progress_bar

_READ_AHEAD_BYTES_PER_THREAD = 64 << 20
# A slow run commits after 2, 4, … and then every 128 seconds: a kill loses little, and a long run makes few packs.
_FIRST_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 2.0, 128.0


def ingest(
    lake: PathLike,
    sources: PathLike | Iterable[PathLike],
    *,
    source: str | None = None,
    attach: Mapping[str, PathLike] | None = None,
    rename: Mapping[str, str] | None = None,
    root: PathLike | None = None,
    encoding: str | None = None,
    caption_per_line: bool = False,
    animations: bool = False,
    frame_folders_fps: float | None = None,
    decode_all: bool = False,
    prune: bool = False,
    undelete: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> IngestReport:
    """Pack media and captions into a lake, which is created if need be. Run it again to take in what has changed.

    Args:
        lake: the lake's folder.
        sources: folders, media files or COCO caption files.
        source: the first part of these samples' ids; by default the name of the folder or caption file.
        attach: column → a folder whose files are named after the samples, or a pattern such as "{stem}_mask.png" or
            "refs/{stem}_{n}".
        rename: field or sidecar column → the column to store it in.
        root: the folder of a COCO file's images, where it is not found by itself.
        encoding: of text files that are not Unicode; by default it is guessed, and the report says so.
        caption_per_line: each line of a caption file is a caption of its own; they go to `captions`.
        animations: take animated GIF, WebP and PNG files as videos, and not as their first frame.
        frame_folders_fps: take each innermost folder of images as one video of this rate.
        decode_all: check a video by decoding every frame; by default all of it is demuxed and a little is decoded.
        prune: remove the samples whose files are gone from their source.
        undelete: take in samples again that were deleted from the lake.
        storage_options: for a lake or sources in object storage.
        threads: by default one per core.
        progress: show a progress bar; by default only on a terminal.
    """
    storage = Storage.at(lake, storage_options)
    check_usable(storage)
    check_encoding(encoding)
    settings = Settings(
        _checked_rename(rename or {}),
        encoding,
        check_flag("caption_per_line", caption_per_line),
        check_flag("animations", animations),
        None if frame_folders_fps is None else check_number("frame_folders_fps", frame_folders_fps, 0.001, 1000),
        check_flag("decode_all", decode_all),
    )
    threads = usable_cores() if threads is None else check_whole("threads", threads)
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    report = IngestReport()
    inputs = open_inputs(
        paths, lake=storage, name=source, root=root, attach=attach or {}, settings=settings, report=report
    )
    try:
        with (
            tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as scratch,
            closing(
                Ledger(f"{scratch}/ledger.sqlite", [one.source.name for one in inputs], undelete=undelete)
            ) as ledger,
            progress_bar("Ingesting", lambda: sum(one.reader.count() for one in inputs), progress) as advance,
        ):
            _Run(Writer(storage, ledger, report), ledger, settings, threads, report, advance).take(inputs, prune=prune)
    except sqlite3.OperationalError as error:
        raise PacklakeError(
            f"The cache folder cannot be used: {error}. Set PACKLAKE_CACHE to a disk with room."
        ) from None
    if not (report.added or report.updated or report.unchanged or report.deleted or report.rejected or report.missing):
        others = listed(f"{count:,} .{extension}" for extension, count in report.ignored.items())
        raise PacklakeError(f"No media files were found in {listed(paths)}. Other files there: {others}.")
    return report


def _checked_rename(rename: Mapping[str, str]) -> dict[str, str]:
    for field, column in rename.items():
        if not isinstance(column, str) or user_column(clean_name(column)) != column:
            raise PacklakeError(
                f'"{field}" cannot be renamed to {column!r}. Choose a name that is not packlake\'s own.'
            )
    return dict(sorted(rename.items()))


class _Run:
    def __init__(
        self,
        writer: Writer,
        ledger: Ledger,
        settings: Settings,
        threads: int,
        report: IngestReport,
        advance: Callable[[], None],
    ) -> None:
        self._writer, self._ledger, self._settings = writer, ledger, settings
        self._threads, self._report, self._advance = threads, report, advance
        self._interval = _FIRST_COMMIT_SECONDS

    def take(self, inputs: list[Input], *, prune: bool) -> None:
        for one in inputs:
            self._writer.check_name(one.source)
        try:
            again = self._pack(self._wanted(item for one in inputs for item in one.reader.items()))
            if again and self._pack((item, None) for item in again):
                raise PacklakeError(
                    "A vacuum keeps outrunning this ingest. Check this machine's clock and run it again."
                )
        finally:
            self._writer.abandon()
        for one in inputs:
            if one.source.whole:
                self._report.missing += self._ledger.count_missing(one.source.name, one.source.origin)
                if prune:
                    self._writer.prune(one.source)
            self._report.notes += one.attachments.notes()
        self._report.without_caption = self._ledger.count_uncaptioned()

    def _wanted(self, items: Iterable[Item]) -> Iterator[tuple[Item, str | None]]:
        """The items that have to be opened, each with the digest of what the lake has under its id."""
        for item in items:
            if printable(item.key) != item.key:
                self._report._reject(item.media.path, "its name is not valid text; rename the file")
            elif not self._ledger.first_sight(item.id):
                self._report._reject(item.media.path, f'an earlier input already has the id "{item.id}"; rename one')
            elif item.fault:
                self._report._reject(item.media.path, item.fault)
            elif (known := self._ledger.known(item.id)) and known.deleted:
                self._report.deleted += 1
            elif known and known.stamp and known.stamp == stamp_of(item, self._settings):
                self._report.unchanged += 1
            else:
                yield item, known.input if known else None
                continue
            self._advance()

    def _pack(self, wanted: Iterable[tuple[Item, str | None]]) -> list[Item]:
        again: list[Item] = []
        due = time.monotonic() + self._interval
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="packlake-ingest")
        try:
            for item, future in self._read_ahead(pool, wanted):
                self._accept(item, future)
                self._advance()
                if self._writer.is_full or time.monotonic() > due:
                    again += self._writer.commit()
                    self._interval = min(2 * self._interval, _LONGEST_COMMIT_SECONDS)
                    due = time.monotonic() + self._interval
        finally:
            pool.shutdown(cancel_futures=True)
        return again + self._writer.commit()

    def _read_ahead(
        self, pool: ThreadPoolExecutor, wanted: Iterable[tuple[Item, str | None]]
    ) -> Iterator[tuple[Item, Future[Sample | None]]]:
        """In order, with a bounded number of items and bytes in flight."""
        waiting: deque[tuple[Item, Future[Sample | None], int]] = deque()
        held = 0
        for item, known_input in wanted:
            size = sum(file.size for file in item.files)
            while waiting and (
                held + size > _READ_AHEAD_BYTES_PER_THREAD * self._threads or len(waiting) >= 64 * self._threads
            ):
                held -= waiting[0][2]
                yield waiting.popleft()[:2]
            waiting.append((item, pool.submit(read_sample, item, self._settings, known_input), size))
            held += size
        while waiting:
            yield waiting.popleft()[:2]

    def _accept(self, item: Item, future: Future[Sample | None]) -> None:
        try:
            sample = future.result()
        except BadSample as error:
            self._report._reject(item.media.path, error)
            return
        if sample is None:
            self._report.unchanged += 1
            return
        self._report.guessed_encodings |= sample.fields.guessed_encodings
        for note in sample.fields.notes:
            self._report._note(note)
        self._writer.add(item, sample)
