"""Telling what each source is, and choosing its reader."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from packlake._errors import BadSample, PacklakeError
from packlake._ingest.find.archives import ArchivesBeside
from packlake._ingest.find.attach import Attachments
from packlake._ingest.find.files import File, address_of, is_hidden, list_folder, origin_of, without_query
from packlake._ingest.find.items import (
    CAPTION_EXTENSIONS,
    MEDIA_EXTENSIONS,
    Settings,
    Source,
    nfc,
    shard_stem,
    split_name,
)
from packlake._ingest.find.scan import Place, Reader, Scan
from packlake._ingest.layouts import arrow
from packlake._ingest.layouts.folder import OWN_MANIFESTS, Folder
from packlake._ingest.layouts.folder_names import names_in_keys
from packlake._ingest.layouts.lake import OtherLake, sources_by_file
from packlake._ingest.layouts.manifests import MANIFEST_EXTENSIONS, open_manifest
from packlake._ingest.layouts.memory import Memory, is_table
from packlake._ingest.report import IngestReport, printable
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import LAKE_ORIGIN
from packlake._lake.store.storage import PathLike, Storage, is_local, locate

_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")
# WebDataset joins shards with "::", which fsspec also puts after a protocol (simplecache::s3://).
_JOINT = re.compile(r"(?i)(?<=\.tar|\.tgz|\.zip|r\.gz|\.bz2|r\.xz|quet|...\})::")
# The kohya folders that give their name to a source without the number. Lakes hold the others under their whole name.
_NAMED_WITHOUT_REPEATS = re.compile(r"[1-9]\d{0,2}_[^\W\d_].*")
_KINDS = "a folder, a lake, media files, shards (tar, zip, Parquet) or a manifest (CSV, TSV, JSON, JSON Lines, Parquet)"


class Input(NamedTuple):
    """A folder, a manifest or a table that was given, with its reader."""

    scan: Scan
    reader: Reader
    location: str | None = None
    """Its absolute path or URL, unless it is in memory."""
    files: Collection[str] = ()
    """If not the whole folder was given: the names of the files in it that were."""
    patterns: Sequence[str] = ()
    """The globs in that folder by which they were given, as absolute paths or URLs."""


@dataclass(frozen=True)
class RowsOfFolder:
    """Samples from Python that were made from a folder or a manifest, which the lake is to know as their origin."""

    folder: PathLike
    rows: Iterable[Mapping[str, Any]]

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return iter(self.rows)


@dataclass(frozen=True)
class Sources:
    """What `ingest` was given."""

    given: Any
    lake: PathLike
    name: str | None
    root: PathLike | None
    attach: Mapping[str, PathLike]
    settings: Settings
    prune: bool
    storage_options: Mapping[str, Any] | None
    _attached: set[int] = field(default_factory=set)

    def open(self, report: IngestReport) -> list[Input]:
        """Everything that can be wrong with the arguments is found here, before anything is written."""
        if not are_paths(self.given):
            if self.name is None or self.settings.link:
                raise PacklakeError('Samples from Python need a name for their ids (source="NAME"), and take no link.')
            folder = self.given.folder if isinstance(self.given, RowsOfFolder) else None
            origin = origin_of(*self._locate(folder)) if folder else "python"
            source = Source(_checked_name(self.name, ""), origin, False, whole=self.prune)
            scan = self._scan(source, self._locate("."), report)
            return [Input(scan, Memory(self.given, scan))]
        inputs: list[Input] = []
        for place, found in self._gather().items():
            inputs += (
                self._open_lake(place, found, report)
                if isinstance(found, Snapshot)
                else [self._open(place, found, report)]
            )
        origins: dict[str, str] = {}
        for source in (one.scan.source for one in inputs):
            if self.name is None and origins.setdefault(source.name, source.origin) != source.origin:
                raise PacklakeError(
                    f'{origins[source.name]} and {source.origin} would both be the source "{source.name}". '
                    "Give the folder above them, or ingest them one at a time, each with a --source of its own."
                )
        return inputs

    def _locate(self, path: PathLike) -> Place:
        return locate_beside(self.lake, path, self.storage_options)

    def _scan(self, source: Source, folder: Place, report: IngestReport, only: set[str] | None = None) -> Scan:
        root = None if self.root is None else self._locate(self.root)
        if root and is_local(root[0]) and not root[0].isdir(root[1]):
            raise PacklakeError(f"--root {self.root} is not a folder. Give the folder that the paths start from.")
        locate_alone = replace(self, given=None, _attached=set())._locate  # it goes to a cluster with each shard
        attachments = Attachments.of(self.attach, *folder, self._attached, self._locate)
        archives = ArchivesBeside(self.settings.encoding, only)
        return Scan(source, self.settings, attachments, report, root, locate_alone, archives)

    def _open(self, place: Place, only: set[str] | File | None, report: IngestReport) -> Input:
        filesystem, path = place
        parent, default = posixpath.split(without_query(path))
        origin = origin_of(filesystem, path)
        if isinstance(only, File):
            source = Source(_checked_name(self.name, split_name(default)[0]), origin, self.name is None)
            scan = self._scan(source, (filesystem, parent), report)
            return Input(scan, open_manifest(only, scan), address_of(*place))
        if self.settings.kohya and _NAMED_WITHOUT_REPEATS.fullmatch(default):
            with suppress(OSError):
                default = names_in_keys(list_folder(filesystem, parent).folders).get(default, default)
                origin = f"{origin_of(filesystem, parent)}/{printable(default)}"
        source = Source(_checked_name(self.name, default), origin, self.name is None, whole=only is None)
        scan = self._scan(source, place, report, only)
        reader = Folder(filesystem, path, scan, only=only, skip=[origin_of(*self._locate(self.lake))])
        return Input(scan, reader, address_of(*place), only or (), self._globs_in(place, only) if only else ())

    def _globs_in(self, folder: Place, names: set[str]) -> list[str]:
        """Return the given globs that lie in this folder, whose files have these names."""
        globs = (self._locate(path) for path in self.given if re.search(r"[*?[]", posixpath.basename(path)))
        return [
            address_of(filesystem, path)
            for filesystem, path in globs
            if (filesystem, posixpath.dirname(path)) == folder and posixpath.basename(path) not in names
        ]

    def _open_lake(self, place: Place, lake: Snapshot, report: IngestReport) -> Iterator[Input]:
        """Yield an input for each source of another lake, or one for all of them if they get a name."""
        counts, origin = sources_by_file(lake), LAKE_ORIGIN + origin_of(*place)
        names = sorted(set().union(*counts.values()))
        if not names:
            raise PacklakeError(f"The lake {lake.storage.root} has no samples to take in.")
        for only in names if self.name is None else [None]:
            files = {file: found.total() if only is None else found[only] for file, found in counts.items()}
            scan = self._scan(Source(_checked_name(self.name, only or ""), origin, self.name is None), place, report)
            reader = OtherLake(lake, {file: count for file, count in files.items() if count}, only, scan)
            yield Input(scan, reader, address_of(*place))

    def _other_lake(self, place: Place) -> Snapshot:
        if origin_of(*place) == origin_of(*self._locate(self.lake)):
            raise PacklakeError(f"{self.lake} cannot be ingested into itself. To read its sources again: packlake sync")
        address = address_of(*place)
        return read_snapshot(Storage.at(address, _options_for(self.lake, address, self.storage_options)))

    def _gather(self) -> dict[Place, set[str] | File | Snapshot | None]:
        """Folder → None, or the names of those of its files that were given; manifest → its file; lake → its index."""
        gathered: dict[Place, set[str] | File | Snapshot | None] = {}
        located = [place for path in self.given for place in _expanded(path, self._locate)]
        stems = {split_name(path)[0] for _, path in located if split_name(path)[1] in MEDIA_EXTENSIONS}
        stems |= {f"{stem}_stats" for _, path in located if (stem := shard_stem(path))}
        with_media = {posixpath.dirname(stem) for stem in stems}
        for filesystem, path in located:
            folder, name = posixpath.split(without_query(path))
            stem, extension = split_name(without_query(path))
            is_known = extension in (*MEDIA_EXTENSIONS, *MANIFEST_EXTENSIONS) or shard_stem(name) is not None
            # A web server calls every address both a file and a folder.
            if (is_local(filesystem) or not is_known) and filesystem.isdir(path):
                is_a_lake = filesystem.isdir(f"{path}/index/_delta_log")
                gathered[filesystem, path] = self._other_lake((filesystem, path)) if is_a_lake else None
            elif (file := File.find(filesystem, path)) is None:
                raise PacklakeError(f"The source {path} does not exist. Give {_KINDS}.")
            elif file.size < 0 and not is_local(filesystem):
                gathered[filesystem, path] = None
            elif extension in MEDIA_EXTENSIONS or self._is_shard(file):
                if path != without_query(path):
                    raise PacklakeError(
                        f"The address of {path} has a query, as only a manifest's and those in it may. Download the "
                        "file, or give its bucket's URL."
                    )
                if isinstance(only := gathered.setdefault((filesystem, folder), set()), set):
                    only.add(name)
            elif extension in (*CAPTION_EXTENSIONS, "json") and stems & {stem, split_name(stem)[0]}:
                continue  # a sidecar that a shell's * brought along; its sample reads it
            elif name.lower() in OWN_MANIFESTS and folder in with_media:
                if isinstance(only := gathered.setdefault((filesystem, folder), set()), set):
                    only.add(name)  # likewise; the folder's reader takes it
            elif extension in MANIFEST_EXTENSIONS:
                gathered[filesystem, path] = file
            else:
                raise PacklakeError(f"{path} is of no known kind. Give {_KINDS}.")
        return gathered

    def _is_shard(self, file: File) -> bool:
        if split_name(file.name)[1] != "parquet":
            return shard_stem(file.name) is not None
        try:
            schema = arrow.parquet_schema(file)
        except BadSample:
            return True  # to be rejected by name, like any damaged shard
        return arrow.holds_media(schema, self.settings.media) or arrow.is_download_log(schema)


def locate_beside(lake: PathLike, path: PathLike, storage_options: Mapping[str, Any] | None) -> Place:
    """Return the filesystem and the path of a source, given the storage options of its ingest."""
    return locate(path, _options_for(lake, path, storage_options))


def _options_for(lake: PathLike, path: PathLike, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Options that are meant for a lake in one kind of store would confuse another kind."""
    lake_protocol, is_url, _ = str(lake).partition("://")
    return options if not is_url or lake_protocol in ("file", str(path).partition("://")[0]) else None


def gathered(sources: Any) -> Any:
    """A list of paths, or else samples in memory."""
    if isinstance(sources, str | os.PathLike):
        return [sources]
    if is_table(sources) or isinstance(sources, RowsOfFolder):
        return sources
    if isinstance(sources, Mapping | bytes) or not isinstance(sources, Iterable):
        raise PacklakeError(f"sources must be paths, dicts or a table, not a {type(sources).__name__}.")
    entries = iter(sources)
    for first in entries:
        if isinstance(first, str | os.PathLike):
            return [first, *entries]
        return sources if isinstance(sources, Sequence) else chain([first], entries)
    raise PacklakeError("sources is empty. Give paths, dicts or a table.")


def are_paths(given: Any) -> bool:
    return isinstance(given, list) and isinstance(given[0], str | os.PathLike)


def _expanded(given: PathLike, locate: Callable[[Any], Place]) -> Iterator[Place]:
    """What a shell would make of *, ?, [ab], {a,b} and {000..099}, unless a file has this very name."""
    if len(joined := _JOINT.split(os.fspath(given) if isinstance(given, str | os.PathLike) else "")) > 1:
        yield from (place for part in joined for place in _expanded(part, locate))
        return
    filesystem, path = locate(given)
    filesystem.invalidate_cache()  # an earlier ingest of this process may have listed it
    path = path.rstrip("/") or "/"
    braces = _BRACES.search(path)
    is_glob = re.search(r"[*[]" if "://" in path else r"[*?[]", path)
    if not (braces or is_glob) or filesystem.exists(path):
        yield filesystem, path
    elif braces:
        first, last, choices = braces.groups()
        numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)) if first else None
        for choice in numbers or choices.split(","):
            written = os.fspath(given) if braces[0] in os.fspath(given) else path
            yield from _expanded(written.replace(braces[0], choice, 1), locate)
    else:
        fixed = path.rfind("/", 0, is_glob.start()) + 1 if is_glob else 0
        found = [one for one in sorted(filesystem.glob(path)) if not any(map(is_hidden, one[fixed:].split("/")))]
        if not found:
            raise PacklakeError(f"The source {given} matches nothing. Give {_KINDS}.")
        yield from ((filesystem, one.rstrip("/")) for one in found)


def _checked_name(given: str | None, default: str) -> str:
    name = default if given is None else given
    if not isinstance(name, str) or not name.strip() or "/" in name or printable(name) != name:
        raise PacklakeError(f'{name!r} cannot name a source. Give --source a name without "/".')
    return nfc(name)
