"""One version of the index, as plain data."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import PacklakeError, StorageFailure, check_whole, did_you_mean, listed
from packlake._lake.index import checksums
from packlake._lake.remote.secrets import dumps_for_worker
from packlake._lake.schema import FORMAT_VERSION
from packlake._lake.store import cache
from packlake._lake.store.ranges import Lost, Range, fetch
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

MIN_READER, MIN_WRITER = "packlake.minReaderVersion", "packlake.minWriterVersion"
VACUUM_CUTOFF, OLDEST_VERSION, TAGS = "packlake.vacuumCutoff", "packlake.oldestVersion", "packlake.tags"

INDEX = "index"
"""The folder of the samples' table. Each cache of tensors is a table of the same make in another."""

_DOWNLOADS, _DOWNLOAD_BYTES = 8, 16 << 20

_forked_after_delta = False


def _note_fork() -> None:
    global _forked_after_delta
    _forked_after_delta = "deltalake" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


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

    @property
    def paths(self) -> list[str]:
        """Where the index files lie on this machine. Each has been checked."""
        if not self.storage.is_remote and sum(self.sizes.values()) < _DOWNLOAD_BYTES:
            return list(map(self.path_of, self.files))
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            return list(pool.map(self.path_of, self.files))

    @property
    def vacuum_cutoff_ms(self) -> int:
        return int(self.properties.get(VACUUM_CUTOFF, 0))

    @property
    def oldest_version(self) -> int:
        """Of those before it, a vacuum has kept only the tagged."""
        return int(self.properties.get(OLDEST_VERSION, 0))

    @property
    def tags(self) -> dict[str, int]:
        return json.loads(self.properties.get(TAGS, "{}"))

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
        is downloaded once per machine.
        """
        try:
            if not self.storage.is_remote:
                checksums.check_once(path := self.storage.path(f"{self.folder}/{name}"), *self._facts(name))
                return path
            entry = cache.entry("index file", self.table_id, name)
            cache.fill(entry, partial(self._download, name))
            try:
                checksums.check_once(str(entry / name), *self._facts(name))
            except checksums.DamagedFile:  # perhaps only this machine's copy is
                shutil.rmtree(entry, ignore_errors=True)
                cache.fill(entry, partial(self._download, name))
                checksums.check(str(entry / name), *self._facts(name))
            return str(entry / name)
        except checksums.DamagedFile as error:
            raise self.unreadable(name, error) from None

    def check_stored(self, name: str) -> None:
        """Check an index file as the lake holds it now, trusting neither a downloaded copy nor an earlier check."""
        try:
            if not self.storage.is_remote:
                checksums.check(self.storage.path(f"{self.folder}/{name}"), *self._facts(name))
                return
            with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as folder:
                self._download(name, Path(folder))
                checksums.check(f"{folder}/{name}", *self._facts(name))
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
                    file.write(fetch(self.storage, Range(f"{self.folder}/{name}", at, min(_DOWNLOAD_BYTES, size - at))))
        except Lost:
            raise checksums.DamagedFile("it is missing or cut off") from None
        return {}

    def unreadable(self, name: str, reason: object) -> PacklakeError:
        path = self.storage.path(f"{self.folder}/{name}")
        return PacklakeError(
            f"The index file {path} of version {self.version} cannot be read: {reason}. "
            "If a vacuum has just removed that version, run this again; else restore the file from a copy."
        )


def log_name(version: int, folder: str = INDEX) -> str:
    return f"{folder}/_delta_log/{version:020d}.json"


def is_lake(storage: Storage) -> bool:
    return has_table(storage, INDEX)


def has_table(storage: Storage, folder: str) -> bool:
    return bool(storage.stat(log_name(0, folder), first=True) or storage.stat(f"{folder}/_delta_log/_last_checkpoint"))


def read_snapshot(storage: Storage, version: int | str | None = None, folder: str = INDEX) -> Snapshot:
    """The latest version, or one by its number or tag."""
    if folder == INDEX and not is_lake(storage):
        raise PacklakeError(f"There is no lake at {storage.root}. Make one with: packlake ingest LAKE SOURCE")
    if not _forked_after_delta:
        try:
            latest = snapshot_of(storage, open_table(storage, None, folder), folder)
            number = latest.version if version is None else latest.resolve(version)
            if number == latest.version:
                return latest
            return snapshot_of(storage, open_table(storage, number, folder), folder)
        except BaseException as error:
            if not is_panic(error):  # a panic: forked before packlake was imported
                raise
    return _read_in_subprocess(storage, version, folder)


def is_panic(error: BaseException) -> bool:
    """deltalake panics in a child that was forked after its parent had used it. A panic is no `Exception`."""
    return type(error).__name__ == "PanicException"


def open_table(storage: Storage, version: int | None = None, folder: str = INDEX) -> DeltaTable:
    from deltalake import DeltaTable

    try:
        return storage.ask_delta(partial(DeltaTable, storage.path(folder), version, storage.delta_options()))
    except StorageFailure:
        raise
    except Exception as error:
        raise unreadable_index(storage, error, folder) from None


def unreadable_index(storage: Storage, reason: object, folder: str = INDEX) -> PacklakeError:
    what = "index" if folder == INDEX else f"table {folder}"
    return PacklakeError(f"The {what} of the lake {storage.root} cannot be read: {storage.redact(reason)}")


def snapshot_of(storage: Storage, table: DeltaTable, folder: str = INDEX) -> Snapshot:
    metadata = table.metadata()
    properties = dict(metadata.configuration)
    check_format(storage, properties, MIN_READER)
    added = pa.table(table.get_add_actions()).select(["modification_time", "path", "num_records", "size_bytes"])
    files = sorted(zip(*(column.to_pylist() for column in added.columns), strict=True))
    schema = pa.schema(table.schema().to_arrow())
    rows = {name: count or 0 for _, name, count, _ in files}
    sizes = {name: size for _, name, _, size in files}
    return Snapshot(storage, str(metadata.id), table.version(), schema, rows, properties, sizes, folder)


def check_format(storage: Storage, properties: dict[str, str], which: str) -> None:
    needed = properties.get(which, "")
    if not needed.isdecimal():
        raise PacklakeError(f"{storage.root} holds a Delta table that is not a packlake index. Choose another folder.")
    if int(needed) > FORMAT_VERSION:
        raise PacklakeError(
            f"{'Reading' if which == MIN_READER else 'Writing to'} the lake {storage.root} needs stored format "
            f"{needed}, and this packlake knows format {FORMAT_VERSION}. Upgrade packlake."
        )


def _read_in_subprocess(storage: Storage, version: int | str | None, folder: str) -> Snapshot:
    script = f"from {__name__} import _answer_parent; _answer_parent()"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script],
        input=dumps_for_worker((storage, version, folder)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if done.returncode:
        raise unreadable_index(storage, done.stderr.decode()[-2000:], folder)
    answer = pickle.loads(done.stdout)
    if isinstance(answer, PacklakeError):
        raise answer
    return answer


def _answer_parent() -> None:
    answer: Snapshot | PacklakeError
    try:
        answer = read_snapshot(*pickle.load(sys.stdin.buffer))
    except PacklakeError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
