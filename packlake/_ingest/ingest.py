"""`packlake.ingest`: find, check on threads, pack, and commit along the way."""

from __future__ import annotations

import sqlite3
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from packlake._cores import usable_cores
from packlake._errors import PacklakeError, check_flag, check_number, check_whole, listed
from packlake._ingest.check.checking import Wanted, accept, checked
from packlake._ingest.check.samples import stamp_of
from packlake._ingest.cluster import Driver, Worker
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.preview import CHECKED_INPUTS, Preview
from packlake._ingest.commit.writer import Writer
from packlake._ingest.find.files import Held
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.find.sources import Input, Sources, are_paths, gathered
from packlake._ingest.layouts.shards import unpacked
from packlake._ingest.report import IngestReport, printable
from packlake._lake.index.commits import check_usable
from packlake._lake.schema import clean_name, user_column
from packlake._lake.store import cache
from packlake._lake.store.storage import PathLike, Storage
from packlake._media.text import check_encoding
from packlake._progress import Advance, progress_bar
from packlake._spread import Cluster, workers

# A slow run commits after 2, 4, … and then every 128 seconds: a kill loses little, and a long run makes few packs.
_FIRST_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 2.0, 128.0
_REPACKS = 5
_OTHER_KEYS = 'rename one, or choose other keys, as with --key "{shard}/{key}"'


def ingest(
    lake: PathLike,
    sources: PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]] | Any,
    *,
    source: str | None = None,
    attach: Mapping[str, PathLike] | None = None,
    rename: Mapping[str, str] | None = None,
    media: str | None = None,
    key: str | None = None,
    root: PathLike | None = None,
    kohya: bool = True,
    link: bool = False,
    encoding: str | None = None,
    caption_per_line: bool = False,
    animations: bool = False,
    frame_folders_fps: float | None = None,
    decode_all: bool = False,
    prune: bool = False,
    undelete: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    ray: str | None = None,
    progress: bool | None = None,
) -> IngestReport:
    """Pack media and captions into a lake, which is created if need be. Run it again to take in what has changed.

    Args:
        lake: the lake's folder.
        sources: paths, URLs or globs of folders, media files, shards (tar, zip, Parquet) and manifests; or dicts, or
            an Arrow, Polars or Hugging Face table.
        source: the first part of these samples' ids; by default the name of the folder or manifest.
        attach: column → a folder whose files are named after the samples, or a pattern such as "{stem}_mask.png" or
            "refs/{stem}_{n}".
        rename: field or sidecar column → the column to store it in.
        media: the field or shard member that holds the media or its path, where that is not found by itself.
        key: the field that names each sample of a shard or manifest, or a pattern such as "{shard}/{key}".
        root: the folder that a manifest's paths start from; by default its own.
        kohya: read a folder name such as 10_dog as `repeats` and `class_tokens`.
        link: leave loose files and uncompressed tars where they are, and only index them.
        encoding: of all text files without a byte-order mark; by default UTF-8.
        caption_per_line: each line of a caption file is a caption of its own; they go to `captions`.
        animations: take animated GIF, WebP and PNG files as videos, and not as their first frame.
        frame_folders_fps: take each innermost folder of images as one video of this rate.
        decode_all: check a video by decoding every frame; by default all of it is demuxed and a little is decoded.
        prune: remove the samples whose files are gone from their source.
        undelete: take in samples again that were deleted from the lake.
        dry_run: write nothing; the report says what would be done, and has `columns` and the first `rows`.
        storage_options: for a lake or sources in object storage.
        threads: by default one per core; on a cluster, of each worker.
        ray: the address of a Ray cluster, such as "auto", whose workers read, check and pack. A dry run stays here.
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
        _checked_field("media", media),
        _checked_field("key", key),
        check_flag("kohya", kohya),
        check_flag("link", link),
    )
    threads = None if threads is None else check_whole("threads", threads)
    cluster = None if check_flag("dry_run", dry_run) or ray is None else Cluster(ray)
    given = Sources(gathered(sources), lake, source, root, attach or {}, settings, prune, storage_options)
    report = IngestReport()
    inputs = given.open(report)
    names = [one.scan.source.name for one in inputs]
    try:
        with (
            tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as scratch,
            closing(Ledger(f"{scratch}/ledger.sqlite", names, undelete=undelete)) as ledger,
            workers(partial(Worker, storage, settings, threads), cluster, storage) if cluster else nullcontext() as run,
            progress_bar("Ingesting", lambda: _total(inputs), progress) as advance,
        ):
            writer = (Preview if dry_run else Writer)(storage, ledger, report)
            driver = Driver(run, report) if run else None
            _Run(writer, ledger, settings, threads or usable_cores(), driver, report, advance).take(inputs, given)
    except sqlite3.OperationalError as error:
        raise PacklakeError(
            f"The cache folder cannot be used: {error}. Set PACKLAKE_CACHE to a disk with room."
        ) from None
    if not (report.added or report.updated or report.unchanged or report.deleted or report.rejected or report.missing):
        others = listed(f"{count:,} .{extension}" for extension, count in report.ignored.items())
        where = listed(given.given) if are_paths(given.given) else "the table"
        raise PacklakeError(
            " ".join([f"No media files were found in {where}. Other files there: {others}.", *report.notes[:3]])
        )
    return report


def _total(inputs: list[Input]) -> int | None:
    counts = [one.reader.count() for one in inputs]
    return None if None in counts else sum(count or 0 for count in counts)


def _checked_field(option: str, name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise PacklakeError(f"{option} must be the name of a field, not {name!r}.")
    return name


def _checked_rename(rename: Mapping[str, str]) -> dict[str, str]:
    for field, column in rename.items():
        if not isinstance(column, str) or user_column(clean_name(column)) != column:
            raise PacklakeError(
                f'"{field}" cannot be renamed to {column!r}. Choose a name that is not packlake\'s own.'
            )
    return dict(sorted(rename.items()))


@dataclass
class _Run:
    _writer: Writer | Preview
    _ledger: Ledger
    _settings: Settings
    _threads: int
    _driver: Driver | None
    _report: IngestReport
    _advance: Advance
    _interval: float = _FIRST_COMMIT_SECONDS

    def take(self, inputs: list[Input], given: Sources) -> None:
        for one in inputs:
            self._writer.check_name(one.scan.source)
        try:
            again = self._pack(self._all_wanted(inputs))
            for _ in range(_REPACKS):
                again = again and self._pack((item, None) for item in _found_again(again, given))
            if again:
                raise PacklakeError(
                    "A vacuum keeps outrunning this ingest. Check this machine's clock and run it again."
                )
        finally:
            self._writer.abandon()
        for scan, _ in inputs:
            self._report.notes += scan.attachments.notes()
            if not scan.source.whole:
                continue
            missing = self._ledger.count_missing(scan.source.name, scan.source.origin)
            self._report.missing += missing
            if missing and given.prune and not scan.complete:
                self._report._note(f'Nothing was pruned from "{scan.source.name}": a part of it could not be read.')
            elif missing and given.prune:
                self._writer.prune(scan.source)
                self._report.pruned += missing
        self._report.without_caption = self._ledger.count_uncaptioned()
        if isinstance(self._writer, Preview):
            self._report.without_caption += self._writer.without_caption

    def _all_wanted(self, inputs: list[Input]) -> Iterator[Wanted]:
        if self._driver:
            return self._wanted(self._driver.items(found for one in inputs for found in one.reader.items()))
        return (pair for one in inputs for pair in self._opened(self._wanted(unpacked(one.reader.items()))))

    def _opened(self, wanted: Iterator[Wanted]) -> Iterator[Wanted]:
        """A dry run opens the first items of a source, and counts the others."""
        for number, (item, known_input) in enumerate(wanted):
            if number < CHECKED_INPUTS or not isinstance(self._writer, Preview):
                yield item, known_input
                continue
            self._writer.count(item)
            self._advance()
            if number == CHECKED_INPUTS:
                self._report._note(f"Only the first {CHECKED_INPUTS:,} new or touched inputs of a source were opened.")

    def _wanted(self, items: Iterable[Item]) -> Iterator[Wanted]:
        for item in items:
            if printable(item.key) != item.key:
                self._report._reject(item.media.path, "its name is not valid text; rename the file")
            elif not self._ledger.first_sight(item.id):
                self._report._reject(item.media.path, f'an earlier input already has the id "{item.id}"; {_OTHER_KEYS}')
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

    def _pack(self, wanted: Iterable[Wanted]) -> list[Item]:
        again: list[Item] = []
        due = time.monotonic() + self._interval
        with closing(self._steps(wanted)) as steps:
            for _ in steps:
                if self._writer.is_full or time.monotonic() > due:
                    again += self._writer.commit()
                    self._interval = min(2 * self._interval, _LONGEST_COMMIT_SECONDS)
                    due = time.monotonic() + self._interval
        return again + self._writer.commit()

    def _steps(self, wanted: Iterable[Wanted]) -> Generator[None]:
        """Hands samples to the writer, and yields wherever it may commit."""
        if self._driver and isinstance(self._writer, Writer):
            for done in self._driver.packed(wanted, self._writer.open):
                for part in done.packed:
                    self._writer.adopt(part)
                self._advance(done.count)
                yield
            return
        with closing(checked(wanted, self._settings, self._threads)) as outcomes:
            for item, outcome in outcomes:
                accept(item, outcome, self._report, self._writer.add)
                self._advance()
                yield


def _found_again(items: list[Item], given: Sources) -> Iterator[Item]:
    """Bytes that came from a stream have been let go, so their sources are read once more."""
    streamed = {item.id for item in items if any(isinstance(file, Held) for file in item.files)}
    yield from (item for item in items if item.id not in streamed)
    if streamed and not isinstance(given.given, Iterator):
        for item in unpacked(found for one in given.open(IngestReport()) for found in one.reader.items()):
            if item.id in streamed:
                streamed.remove(item.id)
                yield item
    if streamed:
        raise PacklakeError(
            f"A vacuum ran during this ingest, and {listed(sorted(streamed), 3)} cannot be read again. Run it again."
        )
