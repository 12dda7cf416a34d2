"""The notes under sources/, which say how each source was ingested, so that `sync` can do that again.

A note is a file of its own and no part of a version. It is never changed: a run writes a new one, and then deletes
those that it replaces. So runs on several machines lose nothing of each other's.
"""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from packlake._errors import without_url_secrets
from packlake._ingest.commit.missing import is_list_of_samples
from packlake._ingest.sources import OpenedSource
from packlake._lake.column_names import find_column
from packlake._lake.schema import CAPTION_COLUMNS
from packlake._lake.store.storage import Storage

_FOLDER = "sources"


@dataclass(frozen=True)
class SourceNote:
    """One way in which a source was given to `ingest`. A folder and a manifest that adds to it have a note each."""

    source: str
    origin: str
    """Where the source lay, as the column `_origin` has it."""
    location: str | None
    """The absolute path or URL of the folder, manifest or lake. None for rows from Python or from `convert`."""
    options: dict[str, Any]
    """The arguments of `ingest` that differ from their defaults."""
    files: list[str] = field(default_factory=list)
    """If not the whole folder was given: the names of the files in it that were."""
    patterns: list[str] = field(default_factory=list)
    """The globs in that folder by which they were given."""
    earlier_origins: list[str] = field(default_factory=list)
    """Where the same data lay before."""
    had_secret: bool = False
    """Whether a URL has lost a password or a token here."""
    is_forgotten: bool = False
    """Whether the user has said that what came from `earlier_origins` is no longer to be synced."""
    since_ns: int = 0
    """When the source was first given in this way, which is the order of a sync."""


def read_notes(storage: Storage, source: str | None = None) -> dict[str, SourceNote]:
    """Return the notes of one source or of all, by file, oldest first. One that a kill has cut off is passed over."""
    notes = {}
    for name in storage.names(_FOLDER):
        if source is None or name.startswith(_digest(source.encode())):
            with suppress(FileNotFoundError):  # another run has just replaced it
                content = storage.read(f"{_FOLDER}/{name}")
                if name.endswith(f"-{_digest(content)}.json"):
                    known = json.loads(content).items()
                    notes[name] = SourceNote(**{k: v for k, v in known if k in SourceNote.__dataclass_fields__})
    return dict(sorted(notes.items(), key=lambda pair: pair[1].since_ns))


def remember(
    storage: Storage,
    given: OpenedSource,
    options: Mapping[str, Any],
    origins_met: Collection[str],
    columns: Collection[str],
) -> None:
    """Store how a source was given, unless the lake knows that already.

    Args:
        options: the arguments of `ingest` that differ from their defaults.
        origins_met: the `_origin` of the samples that the lake had under the ids of this input.
        columns: those that the lake has.
    """
    note, stale = _note_of(given, options, origins_met), []
    stored = read_notes(storage, note.source)
    for name, older in stored.items():
        if merged := _absorbing(note, older, columns):
            note = merged
            stale.append(name)
    _replace(storage, stale, note, stored)


def forget_source(storage: Storage, source: str, origins: Collection[str]) -> None:
    """Replace a source's notes with one that keeps `sync` from reading it, until it is ingested again."""
    stored = read_notes(storage, source)
    places = {*origins, *(origin for note in stored.values() for origin in (note.origin, *note.earlier_origins))}
    _replace(
        storage, stored, SourceNote(source, "", None, {}, earlier_origins=sorted(places), is_forgotten=True), stored
    )


def _replace(storage: Storage, stale: Collection[str], note: SourceNote, stored: Collection[str]) -> None:
    """Write a note, and delete the `stale` ones. `stored` names the files that the source has."""
    content = json.dumps(asdict(note), indent=1, sort_keys=True).encode()
    new_name = f"{_digest(note.source.encode())}-{_digest(content)}.json"
    if new_name not in stored:
        storage.write(f"{_FOLDER}/{new_name}", content)
    for name in set(stale) - {new_name}:
        storage.delete(f"{_FOLDER}/{name}")


def _note_of(given: OpenedSource, options: Mapping[str, Any], origins_met: Collection[str]) -> SourceNote:
    scan, source = given.scan, given.scan.source
    paths = {"attach": scan.attachments.as_absolute(), "root": scan.root_address}
    arguments = {name: paths.get(name, value) for name, value in options.items()} if given.location else {}
    whole = _plain([given.location, arguments, given.patterns], str)
    location, public_arguments, patterns = public = _plain(whole, without_url_secrets)
    moved_from = sorted(origin for origin in origins_met if _is_same_kind(origin, source.origin))
    return SourceNote(
        source.name,
        source.origin,
        location,
        public_arguments,
        sorted(given.files),
        patterns,
        [origin for origin in moved_from if origin != source.origin],
        had_secret=public != whole,
        since_ns=time.time_ns(),
    )


def _absorbing(note: SourceNote, older: SourceNote, columns: Collection[str]) -> SourceNote | None:
    """Return the note that stands for both, or None if the older one is still needed beside the new."""
    origins, older_origins = ({side.origin, *side.earlier_origins} for side in (note, older))
    if older.is_forgotten or not origins & older_origins:
        return None
    # A run without an --attach leaves that column as it is, so the rule has not been withdrawn.
    rules = {
        column: where
        for column, where in older.options.get("attach", {}).items()
        if note.location == older.location
        and not older.had_secret
        and column not in CAPTION_COLUMNS
        and find_column(column, columns)
    }
    options = note.options | ({"attach": rules | note.options.get("attach", {})} if rules else {})
    files, patterns = note.files, note.patterns
    if note.files and options == older.options and note.location == older.location:
        files = sorted({*note.files, *older.files}) if older.files else []
        patterns = sorted({*note.patterns, *older.patterns}) if older.files else []
    elif note.files and not (older.files and set(older.files) <= set(note.files)):
        return None
    earlier_origins = sorted((origins | older_origins) - {note.origin})
    since_ns = min(note.since_ns, older.since_ns)
    return replace(
        note, options=options, files=files, patterns=patterns, earlier_origins=earlier_origins, since_ns=since_ns
    )


def _is_same_kind(first: str, second: str) -> bool:
    """Tell whether one origin can be the other in a new place, and not a further list that adds fields to it."""
    if is_list_of_samples(first) or is_list_of_samples(second):
        return posixpath.basename(first) == posixpath.basename(second)
    return True


def _plain(value: Any, text_of: Any) -> Any:
    """Return a value as JSON holds it, with `text_of` applied to each text."""
    if isinstance(value, str | os.PathLike):
        return text_of(os.fspath(value))
    if isinstance(value, Mapping):
        return {name: _plain(entry, text_of) for name, entry in value.items()}
    if isinstance(value, Collection):
        return [_plain(entry, text_of) for entry in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers


def _digest(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
