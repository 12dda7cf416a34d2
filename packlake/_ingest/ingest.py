"""`packlake.ingest`: find, check on threads, pack, and commit along the way."""

from __future__ import annotations

import inspect
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from packlake._common.cores import usable_cores
from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError, check_flag, check_number, check_whole, listed
from packlake._ingest.commit.dry_run import DryRunWriter
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.writer import LakeWriter
from packlake._ingest.find.field_names import renamed
from packlake._ingest.find.items import Settings
from packlake._ingest.on_ray import IngestDriver, IngestWorker
from packlake._ingest.report import IngestReport
from packlake._ingest.run import IngestRun
from packlake._ingest.source_notes import remember
from packlake._ingest.sources import GivenSources, OpenedSource, are_paths, paths_or_rows
from packlake._lake.column_names import clean_name, user_column
from packlake._lake.index.new_table import check_usable
from packlake._lake.local import cache_folder
from packlake._lake.store.storage import PathLike, Storage
from packlake._media.text import check_encoding
from packlake._ray.spread import Cluster, workers

_OF_ONE_RUN = ("lake", "sources", "prune", "undelete", "dry_run", "storage_options", "threads", "ray", "progress")


def ingest(
    lake: PathLike,
    sources: PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]] | Any,
    *,
    source: str | None = None,
    attach: Mapping[str, PathLike] | None = None,
    rename: Mapping[str, str] | None = None,
    media: str | None = None,
    blob: Iterable[str] = (),
    key: str | None = None,
    start: str | None = None,
    end: str | None = None,
    ranges: str | None = None,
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

    The lake remembers where each source lay and its options, for `sync`.

    Args:
        lake: the lake's folder or URL.
        sources: paths, URLs or globs of folders, media files, shards (tar, zip, Parquet), manifests and other lakes;
            or dicts, or an Arrow, Polars or Hugging Face table.
        source: the first part of these samples' ids; by default the name of the folder or manifest.
        attach: column → a folder whose files are named after the samples, or a pattern such as "{stem}_mask.png" or
            "refs/{stem}_{n}".
        rename: field or sidecar column → the column to store it in.
        media: the field or shard member that holds the media or its path, where that is not found by itself; or a
            pattern that makes the path from fields, such as "{folder}/{name}.mp4".
        blob: further fields that hold the paths of pictures, videos or tensors, to be stored as blob columns.
        key: the field that names each sample of a shard or manifest, or a pattern such as "{shard}/{key}".
        start: the field that says when a row's sample starts in its video, in seconds or as HH:MM:SS.mmm. The video's
            bytes are stored once, however many rows name it.
        end: the field that says when it ends. A frame at exactly that time is left out.
        ranges: in place of those two, a field with a list of [start, end], each of which becomes a sample. Panda-70M's
            `timestamp` and video2dataset's `clips` need not be named.
        root: the folder that a manifest's paths start from; by default its own.
        kohya: read a folder name such as 10_dog as `repeats` and `class_tokens`.
        link: leave loose files, Parquet, zips and uncompressed tars where they are, and only index them.
        encoding: how to read all text files without a byte-order mark; by default UTF-8.
        caption_per_line: each line of a caption file is a caption of its own; they go to `captions`.
        animations: take animated GIF, WebP, PNG and AVIF files as videos, and not as their first frame.
        frame_folders_fps: take each innermost folder of images as one video of this rate.
        decode_all: check a video by decoding every frame; by default all of it is demuxed and a little is decoded.
        prune: remove the samples whose files are gone from their source.
        undelete: take in samples again that were deleted from the lake.
        dry_run: write nothing; the report says what would be done, and has `columns` and the first `rows`.
        storage_options: endpoint and credentials for a lake or sources in object storage.
        threads: how many files are read at once, here or in each Ray worker; by default one per core.
        ray: the address of a Ray cluster, such as "auto", whose workers read, check and pack. A dry run stays here.
        progress: show a progress bar; by default only on a terminal.

    Columns:
        codec: FFmpeg's name of a video's codec.
        hdr: whether a video is HDR; false for images.
        has_audio: whether a video has a sound track; false for images.
        caption_NAME: the text of a file such as `photo.long.txt`, which gives `caption_long`.
        shard: the name of the archive or Parquet file that held the sample.
        split: from a folder such as `train/`, or the name of a Parquet file.
        label: from a folder such as `train/cat/`, or the number after a path in a list.
        label_name: the name of a Hugging Face `ClassLabel`.
        repeats: the number in a kohya folder's name, such as `10_dog`.
        class_tokens: the rest of that name.
        start_seconds: where a range from a list of ranges starts.
        end_seconds: where it ends.
        first_frame: the picture that `images.txt` names for a video.
        more_media: the pictures after the first, where a field lists several.
        meta_NAME: a field that has one of packlake's own names, such as `width`, with another value.
        other_fields: as JSON, the fields beyond the limit on columns.
    """
    blob = [blob] if isinstance(blob, str) else list(blob)
    options = _to_remember(locals())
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
        tuple(sorted(str(_checked_field("blob", name)) for name in blob)),
        _range_fields(start=start, end=end, ranges=ranges),
    )
    threads = None if threads is None else check_whole("threads", threads)
    cluster = None if check_flag("dry_run", dry_run) or ray is None else Cluster(ray)
    given = GivenSources(paths_or_rows(sources), lake, source, root, attach or {}, settings, prune, storage_options)
    report = IngestReport()
    inputs = given.open(report)
    names = [opened.scan.source.name for opened in inputs]
    try:
        with (
            tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as scratch,
            closing(Ledger(f"{scratch}/ledger.sqlite", names, undelete=undelete)) as ledger,
            workers(partial(IngestWorker, storage, settings, threads), cluster, storage)
            if cluster
            else nullcontext() as run,
            progress_bar("Ingesting", lambda: _total(inputs), progress) as advance,
        ):
            writer = (DryRunWriter if dry_run else LakeWriter)(
                storage, ledger, report, _attached_columns(attach or {}, settings)
            )
            driver = IngestDriver(run, report) if run else None

            def note_down(opened: OpenedSource, origins_met: set[str]) -> None:
                if ledger.snapshot and not dry_run:
                    remember(storage, opened, options, origins_met, ledger.snapshot.schema.names)

            IngestRun(given, writer, ledger, threads or usable_cores(), driver, report, advance, note_down).take(inputs)
    except sqlite3.OperationalError as error:
        raise PacklakeError(
            f"The cache folder cannot be used: {error}. Set PACKLAKE_CACHE to a disk with room."
        ) from None
    if not (report.added or report.updated or report.unchanged or report.deleted or report.rejected or report.missing):
        others = listed(f"{count:,} .{extension}" for extension, count in report.ignored.items())
        where = listed(given.given) if are_paths(given.given) else "the table"
        details = [*report.notes, *(f"{name}: {reason}." for name, reason in report.skipped[:3])]
        raise PacklakeError(
            " ".join([f"No media files were found in {where}. Other files there: {others}.", *details[:3]])
        )
    return report


def _to_remember(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a call that `sync` is to repeat: all that were given, but for those of one run alone."""
    return {
        name: arguments[name]
        for name, parameter in inspect.signature(ingest).parameters.items()
        if name not in _OF_ONE_RUN and arguments[name] not in (parameter.default, [], {})
    }


def _total(inputs: list[OpenedSource]) -> int | None:
    """Return how many items the progress bar is to expect, or None if a reader cannot tell."""
    counts = [opened.reader.count() for opened in inputs]
    return None if None in counts else sum(count or 0 for count in counts)


def _attached_columns(attach: Collection[str], settings: Settings) -> dict[str, str]:
    """Return the columns that the attached files can end up in, each with the name that it was attached as."""
    columns = {renamed(name, settings.rename) or name: name for name in attach} | {name: name for name in attach}
    return columns | {"captions": columns["caption"]} if settings.caption_per_line and "caption" in columns else columns


def _checked_field(option: str, name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise PacklakeError(f"{option} must be the name of a field, not {name!r}.")
    return name


def _range_fields(**fields: str | None) -> dict[str, str]:
    named = {f"--{option}": name for option, field in fields.items() if (name := _checked_field(option, field))}
    if "--ranges" in named and len(named) > 1:
        raise PacklakeError("ranges (--ranges) stands in place of start and end (--start, --end). Give it alone.")
    return named


def _checked_rename(rename: Mapping[str, str]) -> dict[str, str]:
    for field, column in rename.items():
        if not isinstance(column, str) or user_column(clean_name(column)) != column:
            raise PacklakeError(
                f'"{field}" cannot be renamed to {column!r}. Choose a name that is not packlake\'s own.'
            )
    return dict(sorted(rename.items()))
