"""`packlake.sync`: ingesting every source of a lake again, as it was given."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, check_flag, check_whole, counted, did_you_mean, listed, warn
from packlake._ingest.find.files import File
from packlake._ingest.ingest import ingest
from packlake._ingest.report import IngestReport
from packlake._ingest.source_notes import SourceNote, forget_source, read_notes
from packlake._ingest.sources import locate_beside
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import LAKE_ORIGIN
from packlake._lake.store.storage import PathLike, Storage


class SyncedSource(NamedTuple):
    """A folder, manifest or lake that `sync` has ingested again."""

    source: str
    """The name of the source."""
    location: str
    """The path or URL that was read."""
    report: IngestReport
    """What that ingest did."""


class UnsyncedSource(NamedTuple):
    """A source that `sync` has not read. Its samples stay as they are."""

    source: str
    """The name of the source."""
    reason: str
    """Why it was not read, and what to do."""


@dataclass
class SyncReport:
    """What `sync` did with each source."""

    synced: list[SyncedSource] = field(default_factory=list)
    """The sources that were read, each with the `report` of its ingest."""
    failed: list[UnsyncedSource] = field(default_factory=list)
    """Sources that may have changed, and could not be read: they are gone, or their options are unknown."""
    without_files: list[UnsyncedSource] = field(default_factory=list)
    """Sources that have no files to read, such as rows from Python."""
    added: int = 0
    """New samples, over all sources."""
    updated: int = 0
    """Changed samples, over all sources."""
    missing: int = 0
    """Samples whose file is no longer in its source, the `pruned` among them."""
    pruned: int = 0
    """The missing samples that were removed."""
    version: int = 0
    """The lake's version afterwards."""


def sync(
    lake: PathLike,
    *,
    source: str | Iterable[str] | None = None,
    forget: str | Iterable[str] = (),
    prune: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    ray: str | None = None,
    progress: bool | None = None,
) -> SyncReport:
    """Ingest every source of a lake again, from where it lay and with the options that it had.

    A source that cannot be read stops no other and loses no sample. The report's `failed` and a warning name it.

    Args:
        lake: the lake's folder or URL.
        source: the name of the only source to sync, or several names.
        forget: a source, or several, not to sync from now on, as when its files have been removed for good. Its
            samples stay, and the next `ingest` of it is remembered again.
        prune: remove the samples whose files are gone from a source that is still there. It is never remembered.
        dry_run: write nothing; the report says what would be done.
        storage_options: endpoint and credentials for a lake or sources in object storage. They are never remembered.
        threads: how many files are read at once, here or in each Ray worker; by default one per core.
        ray: the address of a Ray cluster, such as "auto", whose workers read, check and pack.
        progress: show a progress bar; by default only on a terminal.
    """
    run: dict[str, Any] = {"prune": check_flag("prune", prune), "dry_run": check_flag("dry_run", dry_run), "ray": ray}
    run |= {"threads": None if threads is None else check_whole("threads", threads), "progress": progress}
    storage = Storage.at(lake, storage_options)
    snapshot = read_snapshot(storage)
    known = _origins(snapshot)
    forgotten = _chosen(known, forget)
    origins = {name: places for name, places in _chosen(known, source).items() if name not in forgotten}
    for name, places in () if dry_run else forgotten.items():
        forget_source(storage, name, set(filter(None, places)))
    notes = [note for note in read_notes(storage).values() if note.source in origins]
    report, done = SyncReport(), list[tuple[Any, ...]]()
    for note in (note for note in notes if not note.is_forgotten):
        if (call := (note.location, note.options, note.files)) in done:  # a lake brings several sources
            continue
        if note.origin == "python":
            report.without_files.append(UnsyncedSource(note.source, "Its samples were given from Python."))
            continue
        try:
            synced = _ingest_again(lake, note, storage_options, run)
        except PacklakeError as error:
            report.failed.append(UnsyncedSource(note.source, str(error)))
            continue
        done.append(call)
        report.synced.append(SyncedSource(note.source, str(note.location), synced))
        for name in ("added", "updated", "missing", "pruned"):
            setattr(report, name, getattr(report, name) + getattr(synced, name))
        if not (synced.added or synced.updated or synced.unchanged or synced.deleted):
            reason = f"Nothing could be read in {note.location}. If it is on a disk of its own, is that mounted?"
            report.failed.append(UnsyncedSource(note.source, reason))
    _account_for_others(storage, origins, notes, report)
    report.version = read_snapshot(storage).version
    if report.failed:
        name, reason = report.failed[0]
        warn(f'{counted(len(report.failed), "source")} could not be synced, such as "{name}". {reason}')
    return report


def _ingest_again(
    lake: PathLike, note: SourceNote, storage_options: Mapping[str, Any] | None, run: Mapping[str, Any]
) -> IngestReport:
    if note.location is None:
        raise PacklakeError(f"It was listed from {note.origin} by packlake convert. Run that again, with --overwrite.")
    if note.had_secret:
        raise PacklakeError(
            f"An address that goes with {note.location} had a password or a token, which the lake does not keep. "
            "Run its packlake ingest again."
        )
    named = [f"{note.location}/{name}" for name in note.files]
    there = [path for path in named if File.find(*locate_beside(lake, path, storage_options))]
    if named and not there and not note.patterns:
        raise PacklakeError(f"None of its files is in {note.location} any more, such as {note.files[0]}.")
    paths = [*there, *note.patterns] or [note.location]
    report = ingest(lake, paths, storage_options=storage_options, **note.options, **run)
    if gone := sorted(set(named) - set(there)):
        report._note(f"No longer there, and their samples stay: {listed(gone, 3)}.")
    if named and not note.patterns:
        report._note(
            f"Only the {counted(len(named), 'file')} that ingest was given by name can be synced. For new ones to be "
            "found, ingest their folder once, or a glob in quotes."
        )
    return report


def _account_for_others(
    storage: Storage, origins: Mapping[str, set[str | None]], notes: list[SourceNote], report: SyncReport
) -> None:
    """Name the sources that have samples from a place of which there is no note."""
    for name, places in sorted(origins.items()):
        of_source = [note for note in notes if note.source == name]
        if of_source and all(note.is_forgotten for note in of_source):
            report.without_files.append(UnsyncedSource(name, "It has been forgotten."))
        for origin in sorted(places - {o for note in of_source for o in (note.origin, *note.earlier_origins)}, key=str):
            if origin == "python":
                report.without_files.append(UnsyncedSource(name, "Its samples were given from Python."))
            elif places == {None} and not of_source:
                report.without_files.append(UnsyncedSource(name, "The lake does not say where its files lay."))
            elif origin is not None:
                command = shlex.join(
                    ["packlake", "ingest", storage.root, origin.removeprefix(LAKE_ORIGIN), "--source", name]
                )
                reason = (
                    "Its options were not recorded, as by the first release, and others could change its samples. "
                    f"Run its ingest once more, with the flags that it had: {command} …"
                )
                report.failed.append(UnsyncedSource(name, reason))


def _origins(snapshot: Snapshot) -> dict[str, set[str | None]]:
    """Return each source that has a sample, with the places that its samples are from."""
    layout = pa.schema(map(snapshot.schema.field, ("source", "_origin", "_deleted")))
    origins: dict[str, set[str | None]] = {}
    for file in snapshot.files:
        rows = read_index_file(snapshot, file, layout)
        live = rows.filter(pc.invert(rows["_deleted"].fill_null(False)))
        for pair in live.group_by(["source", "_origin"]).aggregate([]).to_pylist():
            origins.setdefault(pair["source"], set()).add(pair["_origin"])
    return origins


def _chosen(origins: dict[str, set[str | None]], source: str | Iterable[str] | None) -> dict[str, set[str | None]]:
    if source is None:
        return origins
    names = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    for name in (name for name in names if name not in origins):
        hint = did_you_mean(str(name), origins)
        raise PacklakeError(f'This lake has no source "{name}".{hint} Sources: {listed(sorted(origins))}.')
    return {name: origins[name] for name in names}
