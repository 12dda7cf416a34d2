"""Telling what each source that was given is, and choosing its reader."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from packlake._errors import BadSample, PacklakeError
from packlake._ingest.find.archives_beside import ArchivesBeside
from packlake._ingest.find.attach import Attachments
from packlake._ingest.find.files import File, Location, address_of, origin_of
from packlake._ingest.find.folders import list_folder
from packlake._ingest.find.items import Settings, Source
from packlake._ingest.find.names import (
    CAPTION_EXTENSIONS,
    MANIFEST_EXTENSIONS,
    MEDIA_EXTENSIONS,
    nfc,
    shard_stem,
    split_name,
    without_query,
)
from packlake._ingest.find.patterns import KINDS_OF_SOURCE, expand_pattern
from packlake._ingest.find.scan import SourceReader, SourceScan
from packlake._ingest.layouts.folder_names import names_in_keys
from packlake._ingest.layouts.folders.own_manifests import OWN_MANIFESTS
from packlake._ingest.layouts.folders.reader import FolderReader
from packlake._ingest.layouts.other_lake import OtherLakeReader, sources_by_file
from packlake._ingest.layouts.rows.arrow import holds_media
from packlake._ingest.layouts.rows.manifests import open_manifest
from packlake._ingest.layouts.rows.memory import MemoryReader, is_table
from packlake._ingest.layouts.rows.parquet import (
    is_download_log,
    parquet_schema,
)
from packlake._ingest.report import IngestReport, printable
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import LAKE_ORIGIN
from packlake._lake.store.storage import PathLike, Storage, is_local, locate

# The kohya folders that give their name to a source without the number. Lakes hold the others under their whole name.
_NAMED_WITHOUT_REPEATS = re.compile(r"[1-9]\d{0,2}_[^\W\d_].*")


class OpenedSource(NamedTuple):
    """A folder, a manifest, a lake or a table that was given, with its reader."""

    scan: SourceScan
    reader: SourceReader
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
class GivenSources:
    """The sources that `ingest` was given, with the options that their readers need."""

    given: Any
    lake: PathLike
    name: str | None
    root: PathLike | None
    attach: Mapping[str, PathLike]
    settings: Settings
    prune: bool
    storage_options: Mapping[str, Any] | None
    _attached: set[int] = field(default_factory=set)

    def open(self, report: IngestReport) -> list[OpenedSource]:
        """Return a reader for each source. All that can be wrong with the arguments is found here, before any write."""
        if not are_paths(self.given):
            if self.name is None or self.settings.link:
                raise PacklakeError('Samples from Python need a name for their ids (source="NAME"), and take no link.')
            folder = self.given.folder if isinstance(self.given, RowsOfFolder) else None
            origin = origin_of(*self._locate(folder)) if folder else "python"
            source = Source(_checked_name(self.name, ""), origin, False, whole=self.prune)
            scan = self._scan(source, self._locate("."), report)
            return [OpenedSource(scan, MemoryReader(self.given, scan))]
        inputs: list[OpenedSource] = []
        for place, found in self._gather().items():
            inputs += (
                self._open_lake(place, found, report)
                if isinstance(found, Snapshot)
                else [self._open(place, found, report)]
            )
        origins: dict[str, str] = {}
        for source in (opened.scan.source for opened in inputs):
            if self.name is None and origins.setdefault(source.name, source.origin) != source.origin:
                raise PacklakeError(
                    f'{origins[source.name]} and {source.origin} would both be the source "{source.name}". '
                    "Give the folder above them, or ingest them one at a time, each with a --source of its own."
                )
        return inputs

    def _locate(self, path: PathLike) -> Location:
        return locate_beside(self.lake, path, self.storage_options)

    def _scan(self, source: Source, folder: Location, report: IngestReport, only: set[str] | None = None) -> SourceScan:
        root = None if self.root is None else self._locate(self.root)
        if root and is_local(root[0]) and not root[0].isdir(root[1]):
            raise PacklakeError(f"--root {self.root} is not a folder. Give the folder that the paths start from.")
        locate_alone = replace(self, given=None, _attached=set())._locate  # it goes to Ray with each shard
        attachments = Attachments.of(self.attach, *folder, self._attached, self._locate)
        archives = ArchivesBeside(self.settings.encoding, only)
        return SourceScan(source, self.settings, attachments, report, root, locate_alone, archives)

    def _open(self, place: Location, only: set[str] | File | None, report: IngestReport) -> OpenedSource:
        """Open a manifest if `only` is its file; else a folder, or the files in it that `only` names."""
        filesystem, path = place
        parent, default = posixpath.split(without_query(path))
        origin = origin_of(filesystem, path)
        if isinstance(only, File):
            source = Source(_checked_name(self.name, split_name(default)[0]), origin, self.name is None)
            scan = self._scan(source, (filesystem, parent), report)
            return OpenedSource(scan, open_manifest(only, scan), address_of(*place))
        if self.settings.kohya and _NAMED_WITHOUT_REPEATS.fullmatch(default):
            with suppress(OSError):
                default = names_in_keys(list_folder(filesystem, parent).folders).get(default, default)
                origin = f"{origin_of(filesystem, parent)}/{printable(default)}"
        source = Source(_checked_name(self.name, default), origin, self.name is None, whole=only is None)
        scan = self._scan(source, place, report, only)
        reader = FolderReader(filesystem, path, scan, only=only, skip=[origin_of(*self._locate(self.lake))])
        return OpenedSource(scan, reader, address_of(*place), only or (), self._globs_in(place, only) if only else ())

    def _globs_in(self, folder: Location, names: set[str]) -> list[str]:
        """Return the given globs that lie in this folder, whose files have these names."""
        globs = (self._locate(path) for path in self.given if re.search(r"[*?[]", posixpath.basename(path)))
        return [
            address_of(filesystem, path)
            for filesystem, path in globs
            if (filesystem, posixpath.dirname(path)) == folder and posixpath.basename(path) not in names
        ]

    def _open_lake(self, place: Location, lake: Snapshot, report: IngestReport) -> Iterator[OpenedSource]:
        """Yield an input for each source of another lake, or one for all of them if they get a name."""
        counts, origin = sources_by_file(lake), LAKE_ORIGIN + origin_of(*place)
        names = sorted(set().union(*counts.values()))
        if not names:
            raise PacklakeError(f"The lake {lake.storage.root} has no samples to take in.")
        for only in names if self.name is None else [None]:
            files = {file: found.total() if only is None else found[only] for file, found in counts.items()}
            scan = self._scan(Source(_checked_name(self.name, only or ""), origin, self.name is None), place, report)
            reader = OtherLakeReader(lake, {file: count for file, count in files.items() if count}, only, scan)
            yield OpenedSource(scan, reader, address_of(*place))

    def _other_lake(self, place: Location) -> Snapshot:
        if origin_of(*place) == origin_of(*self._locate(self.lake)):
            raise PacklakeError(f"{self.lake} cannot be ingested into itself. To read its sources again: packlake sync")
        address = address_of(*place)
        return read_snapshot(Storage.at(address, _options_for(self.lake, address, self.storage_options)))

    def _gather(self) -> dict[Location, set[str] | File | Snapshot | None]:
        """Sort the given paths by kind.

        A folder maps to None, or to the names of those of its files that were given; a manifest to its file; and a lake
        to its index.
        """
        paths_or_rows: dict[Location, set[str] | File | Snapshot | None] = {}
        located = [place for path in self.given for place in expand_pattern(path, self._locate)]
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
                paths_or_rows[filesystem, path] = self._other_lake((filesystem, path)) if is_a_lake else None
            elif (file := File.find(filesystem, path)) is None:
                raise PacklakeError(f"The source {path} does not exist. Give {KINDS_OF_SOURCE}.")
            elif file.size < 0 and not is_local(filesystem):
                paths_or_rows[filesystem, path] = None
            elif extension in MEDIA_EXTENSIONS or self._is_shard(file):
                if path != without_query(path):
                    raise PacklakeError(
                        f"The address of {path} has a query, as only a manifest's and those in it may. Download the "
                        "file, or give its bucket's URL."
                    )
                if isinstance(only := paths_or_rows.setdefault((filesystem, folder), set()), set):
                    only.add(name)
            elif extension in (*CAPTION_EXTENSIONS, "json") and stems & {stem, split_name(stem)[0]}:
                continue  # a sidecar that a shell's * brought along; its sample reads it
            elif name.lower() in OWN_MANIFESTS and folder in with_media:
                if isinstance(only := paths_or_rows.setdefault((filesystem, folder), set()), set):
                    only.add(name)  # likewise; the folder's reader takes it
            elif extension in MANIFEST_EXTENSIONS:
                paths_or_rows[filesystem, path] = file
            else:
                raise PacklakeError(f"{path} is of no known kind. Give {KINDS_OF_SOURCE}.")
        return paths_or_rows

    def _is_shard(self, file: File) -> bool:
        if split_name(file.name)[1] != "parquet":
            return shard_stem(file.name) is not None
        try:
            schema = parquet_schema(file)
        except BadSample:
            return True  # to be rejected by name, like any damaged shard
        return holds_media(schema, self.settings.media) or is_download_log(schema)


def locate_beside(lake: PathLike, path: PathLike, storage_options: Mapping[str, Any] | None) -> Location:
    """Return the filesystem and the path of a source, given the storage options of its ingest."""
    return locate(path, _options_for(lake, path, storage_options))


def _options_for(lake: PathLike, path: PathLike, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return the storage options for a source. Those meant for a lake in one kind of store would confuse another."""
    lake_protocol, is_url, _ = str(lake).partition("://")
    return options if not is_url or lake_protocol in ("file", str(path).partition("://")[0]) else None


def paths_or_rows(sources: Any) -> Any:
    """Return the `sources` of `ingest` as a list of paths, or else as the rows in memory that they are."""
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
    """Tell whether `paths_or_rows` has returned paths."""
    return isinstance(given, list) and isinstance(given[0], str | os.PathLike)


def _checked_name(given: str | None, default: str) -> str:
    name = default if given is None else given
    if not isinstance(name, str) or not name.strip() or "/" in name or printable(name) != name:
        raise PacklakeError(f'{name!r} cannot name a source. Give --source a name without "/".')
    return nfc(name)
