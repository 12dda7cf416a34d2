"""One version of the index or of a cache's table, as plain data. `snapshot_reader.py` reads it from the log."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from packlake._errors import PacklakeError, check_whole, did_you_mean, listed
from packlake._lake.index.checksums import DamagedFile
from packlake._lake.index.log import (
    INDEX,
    UnreadableLog,
    log_name,
)
from packlake._lake.index.table_file import REQUEST_BYTES, TableFile
from packlake._lake.local.threads import RequestThreads
from packlake._lake.schema import FORMAT_VERSION
from packlake._lake.store.storage import Storage

# The table properties in which packlake keeps what Delta has no place for.
MIN_READER, MIN_WRITER = "packlake.minReaderVersion", "packlake.minWriterVersion"
VACUUM_CUTOFF, OLDEST_VERSION, TAGS = "packlake.vacuumCutoff", "packlake.oldestVersion", "packlake.tags"
SUBSETS = "packlake.subsets"

SUBSETS_FOLDER = "subsets"
SUBSET_TAG = "subset:"
"""Begins the tag that keeps the version of a named subset from a vacuum."""
MEND_SUBSET = "Restore it, or save it again with replace=True (--replace)."

_DOWNLOADS = 8


@dataclass(frozen=True)
class Snapshot:
    """One version of a table: its columns, files and properties. It needs no Delta, and can be pickled."""

    storage: Storage
    table_id: str
    """Delta's id of the table, which differs if the lake is made anew in the same place."""
    version: int
    schema: pa.Schema
    files: dict[str, int]
    """Index file → its rows, tombstones included; oldest first."""
    properties: dict[str, str]
    sizes: dict[str, int] = field(default_factory=dict)
    """Index file → its bytes."""
    folder: str = INDEX
    """Where the table lies in the lake."""
    lost_properties: dict[str, str] = field(default_factory=dict)
    """Those of `properties` that another engine has rolled back in the log. The next write puts them back."""
    lost_marks: dict[str, dict[str, str]] = field(default_factory=dict)
    """Likewise the field metadata of `schema`, by column."""
    stores_start_frames: bool = False
    """Whether the stored locators have the field `start_frame`. Those of `schema` always do."""

    @property
    def paths(self) -> list[str]:
        """Where the index files lie on this machine. Each has been checked."""
        if not self.storage.is_remote and sum(self.sizes.values()) < REQUEST_BYTES:
            return list(map(self.path_of, self.files))
        with RequestThreads(_DOWNLOADS) as pool:
            return list(pool.map(self.path_of, self.files))

    @property
    def vacuum_cutoff_ms(self) -> int:
        """The time up to which the last vacuum took unneeded files. It grows with every vacuum that takes any."""
        return int(self.properties.get(VACUUM_CUTOFF, 0))

    @property
    def oldest_version(self) -> int:
        """The oldest version that the last vacuum has kept, apart from tagged ones."""
        return int(self.properties.get(OLDEST_VERSION, 0))

    @property
    def format(self) -> int:
        """The stored format that a reader of this version has to know."""
        return int(self.properties[MIN_READER])

    @property
    def tags(self) -> dict[str, int]:
        """Each tag, with the version that it names."""
        return json.loads(self.properties.get(TAGS, "{}"))

    @property
    def subsets(self) -> dict[str, dict[str, Any]]:
        """Named subset → its `file` and that file's `bytes`, its `rows` and `version`, and when it was `saved`."""
        return json.loads(self.properties.get(SUBSETS, "{}"))

    def find_subset(self, name: object) -> dict[str, Any]:
        """Return one of `subsets`, or say which there are."""
        if not isinstance(name, str) or name not in self.subsets:
            raise PacklakeError(
                f'The lake {self.storage.root} has no subset "{name}" at version {self.version}.'
                f"{did_you_mean(str(name), self.subsets)} Subsets: {listed(self.subsets)}."
            )
        return self.subsets[name]

    def subset_file(self, name: object) -> TableFile:
        """Return the file that holds a subset's rows."""
        saved = self.find_subset(name)
        rows = saved["rows"] or None
        return TableFile(self.storage, self.table_id, SUBSETS_FOLDER, saved["file"], saved["bytes"], rows)

    def subset_path(self, name: object, *, fetch: bool = True) -> str:
        """Return where a subset's file lies on this machine; without `fetch`, where it would, unchecked."""
        file = self.subset_file(name)
        try:
            return file.checked_path() if fetch else file.local_path
        except DamagedFile as error:
            raise PacklakeError(f"The subset file {file.stored_path} cannot be read: {error}. {MEND_SUBSET}") from None

    def is_latest(self) -> bool:
        """Tell whether no commit has followed. A clean-up of the log may have taken the next, but then this one too."""
        this, following = (log_name(self.version + step, self.folder) for step in (0, 1))
        return not self.storage.stat(following) and bool(self.storage.stat(this))

    def keeps(self, version: int) -> bool:
        """Tell whether a version has been spared by every vacuum, going by this version, the latest."""
        return version >= self.oldest_version or version in self.tags.values()

    def resolve(self, version: object) -> int:
        """Return the number of a version or tag that can still be read, going by this version, the latest."""
        lake = f"The lake {self.storage.root}"
        if isinstance(version, str) and not version.isdecimal():
            if version not in self.tags:
                hint = did_you_mean(version, self.tags)
                raise PacklakeError(f'{lake} has no tag "{version}".{hint} Tags: {listed(self.tags)}.')
            return self.tags[version]
        number = check_whole("version", int(version) if isinstance(version, str) else version, least=0)
        if number > self.version:
            raise PacklakeError(f"{lake} has no version {number}. Its latest is {self.version}.")
        if not self.keeps(number):
            raise PacklakeError(
                f"{lake} no longer has version {number}: a vacuum removed it. Use a tag, or a version from "
                f"{self.oldest_version} on."
            )
        return number

    def index_file(self, name: str) -> TableFile:
        """Return one of `files`, with what the log says of it. The log need not give its rows."""
        return TableFile(self.storage, self.table_id, self.folder, name, self.sizes[name], self.files.get(name) or None)

    def path_of(self, name: str) -> str:
        """Return where an index file lies on this machine, having checked that it is as it was written."""
        try:
            return self.index_file(name).checked_path()
        except DamagedFile as error:
            raise self.unreadable(name, error) from None

    def unreadable(self, name: str, reason: object) -> PacklakeError:
        """Return the error to raise for an index file that is missing or damaged."""
        path = self.storage.path(f"{self.folder}/{name}")
        return PacklakeError(
            f"The index file {path} of version {self.version} cannot be read: {reason}. "
            "If a vacuum has just removed that version, run this again; else restore the file from a copy."
        )


def format_properties(number: int) -> dict[str, str]:
    """Return the table properties that declare a stored format."""
    return dict.fromkeys((MIN_READER, MIN_WRITER), str(number))


def check_format(storage: Storage, properties: dict[str, str], which: str) -> None:
    """Refuse a table whose property `which`, MIN_READER or MIN_WRITER, asks for a later packlake."""
    needed = properties.get(which, "")
    if not needed.isdecimal():
        raise UnreadableLog(f"{storage.root} holds a Delta table that is not a packlake index. Choose another folder.")
    if int(needed) > FORMAT_VERSION:
        raise PacklakeError(
            f"{'Reading' if which == MIN_READER else 'Writing to'} the lake {storage.root} needs stored format "
            f"{needed}, and this packlake knows format {FORMAT_VERSION}. Upgrade packlake."
        )
