"""One version of the index, as plain data."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import PacklakeError, check_whole, did_you_mean, listed
from packlake._lake.index import checksums
from packlake._lake.index.log import (
    INDEX,
    UnreadableLog,
    log_name,
)
from packlake._lake.local import cache_folder
from packlake._lake.local.threads import RequestThreads
from packlake._lake.schema import FORMAT_VERSION
from packlake._lake.store.byte_ranges import ByteRange, BytesLost, fetch
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    pass

MIN_READER, MIN_WRITER = "packlake.minReaderVersion", "packlake.minWriterVersion"
VACUUM_CUTOFF, OLDEST_VERSION, TAGS = "packlake.vacuumCutoff", "packlake.oldestVersion", "packlake.tags"
SUBSETS, SUBSETS_FOLDER, SUBSET_TAG = "packlake.subsets", "subsets", "subset:"

_DOWNLOADS, _DOWNLOAD_BYTES = 8, 16 << 20


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    table_id: str
    version: int
    schema: pa.Schema
    files: dict[str, int]
    """Index file → its rows, tombstones included; oldest first."""
    properties: dict[str, str]
    sizes: dict[str, int] = field(default_factory=dict)
    """Index file → its bytes."""
    folder: str = INDEX
    lost_properties: dict[str, str] = field(default_factory=dict)
    """Those of `properties` that another engine has rolled back in the log. The next write puts them back."""
    lost_marks: dict[str, dict[str, str]] = field(default_factory=dict)
    """Likewise the field metadata of `schema`, by column."""
    stores_start_frames: bool = False
    """Whether the stored locators have the field `start_frame`. Those of `schema` always do."""

    @property
    def paths(self) -> list[str]:
        """Where the index files lie on this machine. Each has been checked."""
        if not self.storage.is_remote and sum(self.sizes.values()) < _DOWNLOAD_BYTES:
            return list(map(self.path_of, self.files))
        with RequestThreads(_DOWNLOADS) as pool:
            return list(pool.map(self.path_of, self.files))

    @property
    def vacuum_cutoff_ms(self) -> int:
        return int(self.properties.get(VACUUM_CUTOFF, 0))

    @property
    def oldest_version(self) -> int:
        """Of those before it, a vacuum has kept only the tagged."""
        return int(self.properties.get(OLDEST_VERSION, 0))

    @property
    def format(self) -> int:
        """The stored format that a reader of this version has to know."""
        return int(self.properties[MIN_READER])

    @property
    def tags(self) -> dict[str, int]:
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

    def subset_path(self, name: object, *, fetch: bool = True) -> str:
        """Return where a subset's file lies on this machine; without `fetch`, where it would, unchecked."""
        file, holder = self.find_subset(name)["file"], self.subset_files()
        return holder.path_of(file) if fetch else holder._local_path(file)

    def subset_files(self) -> Snapshot:
        """Return the subsets' files as those of a table, to fetch and check them as index files are."""
        files, sizes = ({entry["file"]: entry[key] for entry in self.subsets.values()} for key in ("rows", "bytes"))
        return replace(self, folder=SUBSETS_FOLDER, files=files, sizes=sizes)

    def is_latest(self) -> bool:
        """Whether no commit has followed. A clean-up of the log may have removed the next, but then this one too."""
        this, following = (log_name(self.version + step, self.folder) for step in (0, 1))
        return not self.storage.stat(following) and bool(self.storage.stat(this))

    def keeps(self, version: int) -> bool:
        return version >= self.oldest_version or version in self.tags.values()

    def resolve(self, version: object) -> int:
        """The number of a version or tag that can still be read, going by this version, the latest."""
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

    def path_of(self, name: str) -> str:
        """Return where an index file lies on this machine, having checked that it is as it was written.

        The path is a prefix of one length for all files, and then the name. Index files never change, so a remote one
        is downloaded and checked once per machine, and the cache folder watches over the copy.
        """
        try:
            if self.storage.is_remote:
                cache_folder.fill(self._download_entry(name), partial(self._download, name))
            else:
                checksums.check_once(self._local_path(name), *self._facts(name))
        except checksums.DamagedFile as error:
            raise self.unreadable(name, error) from None
        return self._local_path(name)

    def _local_path(self, name: str) -> str:
        if self.storage.is_remote:
            return str(self._download_entry(name) / name)
        return self.storage.path(f"{self.folder}/{name}")

    def _download_entry(self, name: str) -> Path:
        return cache_folder.result_path("index file", self.table_id, name)

    def check_stored(self, name: str) -> None:
        """Check an index file as the lake holds it now, trusting neither a downloaded copy nor an earlier check."""
        try:
            if not self.storage.is_remote:
                checksums.check(self.storage.path(f"{self.folder}/{name}"), *self._facts(name))
                return
            with tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as folder:
                self._download(name, Path(folder))
        except checksums.DamagedFile as error:
            raise self.unreadable(name, error) from None

    def _facts(self, name: str) -> tuple[str, int, int | None]:
        """Return a file's name, bytes and rows. The log need not give the rows."""
        return name, self.sizes[name], self.files.get(name) or None

    def _download(self, name: str, folder: Path) -> dict[str, Any]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        size = self.sizes[name]
        try:
            with (folder / name).open("wb") as file:
                for at in range(0, size, _DOWNLOAD_BYTES):
                    file.write(
                        fetch(self.storage, ByteRange(f"{self.folder}/{name}", at, min(_DOWNLOAD_BYTES, size - at)))
                    )
        except BytesLost:
            raise checksums.DamagedFile("it is missing or cut off") from None
        checksums.check(str(folder / name), *self._facts(name))
        return {}

    def unreadable(self, name: str, reason: object) -> PacklakeError:
        path = self.storage.path(f"{self.folder}/{name}")
        if self.folder == SUBSETS_FOLDER:
            return PacklakeError(
                f"The subset file {path} cannot be read: {reason}. Restore it, or save it again with replace=True."
            )
        return PacklakeError(
            f"The index file {path} of version {self.version} cannot be read: {reason}. "
            "If a vacuum has just removed that version, run this again; else restore the file from a copy."
        )


def format_properties(number: int) -> dict[str, str]:
    """Return the table properties that declare a stored format."""
    return dict.fromkeys((MIN_READER, MIN_WRITER), str(number))


def check_format(storage: Storage, properties: dict[str, str], which: str) -> None:
    needed = properties.get(which, "")
    if not needed.isdecimal():
        raise UnreadableLog(f"{storage.root} holds a Delta table that is not a packlake index. Choose another folder.")
    if int(needed) > FORMAT_VERSION:
        raise PacklakeError(
            f"{'Reading' if which == MIN_READER else 'Writing to'} the lake {storage.root} needs stored format "
            f"{needed}, and this packlake knows format {FORMAT_VERSION}. Upgrade packlake."
        )
