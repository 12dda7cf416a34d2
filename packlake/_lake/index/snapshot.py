"""One version of the index, as plain data."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import PacklakeError, StorageFailure, check_whole, did_you_mean, listed
from packlake._lake.index import checksums, engines
from packlake._lake.index.log import (
    INDEX,
    MEND,
    Commit,
    UnreadableLog,
    commits_back_from,
    list_log,
    log_name,
    read_commit,
    state_digest,
    table_in_words,
    unreadable_index,
)
from packlake._lake.index.opening import LOG_REMEDY, is_panic, open_table, replay
from packlake._lake.remote.retry import RequestThreads
from packlake._lake.remote.secrets import dumps_for_worker
from packlake._lake.schema import FORMAT_VERSION, with_start_frames
from packlake._lake.store import cache
from packlake._lake.store.ranges import Lost, Range, fetch
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

_Reading = Callable[[Storage, "DeltaTable", str], "Snapshot"]

MIN_READER, MIN_WRITER = "packlake.minReaderVersion", "packlake.minWriterVersion"
VACUUM_CUTOFF, OLDEST_VERSION, TAGS = "packlake.vacuumCutoff", "packlake.oldestVersion", "packlake.tags"
SUBSETS, SUBSETS_FOLDER, SUBSET_TAG = "packlake.subsets", "subsets", "subset:"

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
        entry = self.find_subset(name)
        file = entry["file"]
        holder = replace(self, folder=SUBSETS_FOLDER, files={file: entry["rows"]}, sizes={file: entry["bytes"]})
        return holder.path_of(file) if fetch else holder._local_path(file)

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
                cache.fill(self._download_entry(name), partial(self._download, name))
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
        return cache.entry("index file", self.table_id, name)

    def check_stored(self, name: str) -> None:
        """Check an index file as the lake holds it now, trusting neither a downloaded copy nor an earlier check."""
        try:
            if not self.storage.is_remote:
                checksums.check(self.storage.path(f"{self.folder}/{name}"), *self._facts(name))
                return
            with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as folder:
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
                    file.write(fetch(self.storage, Range(f"{self.folder}/{name}", at, min(_DOWNLOAD_BYTES, size - at))))
        except Lost:
            raise checksums.DamagedFile("it is missing or cut off") from None
        checksums.check(str(folder / name), *self._facts(name))
        return {}

    def unreadable(self, name: str, reason: object) -> PacklakeError:
        path = self.storage.path(f"{self.folder}/{name}")
        if self.folder == SUBSETS_FOLDER:
            return PacklakeError(f"The subset file {path} cannot be read: {reason}. Restore it, or save it again.")
        return PacklakeError(
            f"The index file {path} of version {self.version} cannot be read: {reason}. "
            "If a vacuum has just removed that version, run this again; else restore the file from a copy."
        )


def is_lake(storage: Storage) -> bool:
    return has_table(storage, INDEX)


def has_table(storage: Storage, folder: str) -> bool:
    return bool(storage.stat(log_name(0, folder), first=True) or list_log(storage, folder).commits)


def read_snapshot(storage: Storage, version: int | str | None = None, folder: str = INDEX) -> Snapshot:
    """The latest version, or one by its number or tag."""
    if folder == INDEX and not is_lake(storage):
        raise PacklakeError(f"There is no lake at {storage.root}. Make one with: packlake ingest LAKE SOURCE")
    if not _forked_after_delta:
        try:
            return _read_version(storage, version, folder)
        except BaseException as error:
            if not is_panic(error):  # a panic: forked before packlake was imported
                raise
    return _read_in_subprocess(storage, version, folder)


def _read_version(storage: Storage, version: int | str | None, folder: str) -> Snapshot:
    """An earlier version still opens when the latest is refused."""
    if version is not None:
        is_tag = isinstance(version, str) and not version.isdecimal()
        version = _through_log(storage, None, folder, _with_history if is_tag else _as_logged).resolve(version)
    return _through_log(storage, version, folder, snapshot_of)


def _through_log(storage: Storage, version: int | None, folder: str, read: _Reading) -> Snapshot:
    try:
        return read(storage, open_table(storage, version, folder), folder)
    except UnreadableLog as failure:
        return replay(storage, version, folder, read, failure)


def snapshot_of(storage: Storage, table: DeltaTable, folder: str = INDEX) -> Snapshot:
    """Return the version that `table` is at, unless its log is damaged or packlake would misread it."""
    snapshot = _as_logged(storage, table, folder)
    ours, later = _last_commit_of_ours(snapshot)
    snapshot = _mended(snapshot, ours, later)
    reason = engines.why_unreadable(table, snapshot.files, snapshot.schema, is_cache=folder != INDEX)
    is_vouched_for = ours and ours.state and not later  # its writer has looked
    if (
        not (reason or is_vouched_for)
        and folder == INDEX
        and not all(map(checksums.OUR_FILE.fullmatch, snapshot.files))
    ):
        reason = engines.why_not_locators(snapshot.schema) or _why_not_samples(snapshot)
    if reason and is_vouched_for:  # so it was not like this
        raise unreadable_index(storage, f"its log is damaged, for it {reason}. {LOG_REMEDY}", folder)
    if reason:
        remedy = "Undo that with the program that did it."
        if ours and later:
            remedy += (
                f' In deltalake, DeltaTable("{storage.path(folder)}").restore({ours.version}) returns to the last '
                "version that packlake wrote."
            )
        raise PacklakeError(f"{table_in_words(storage, folder)} {reason}. {remedy}")
    return snapshot


def _why_not_samples(snapshot: Snapshot) -> str | None:
    """Look at the rows that another engine has written, once on each machine."""
    entry = cache.entry("rows of other engines", snapshot.table_id, sorted(snapshot.files))
    return cache.fill(entry, lambda _: {"reason": engines.why_not_samples(snapshot.paths)})["reason"]


def _with_history(storage: Storage, table: DeltaTable, folder: str) -> Snapshot:
    snapshot = _as_logged(storage, table, folder)
    return _mended(snapshot, *_last_commit_of_ours(snapshot))


def _as_logged(storage: Storage, table: DeltaTable, folder: str) -> Snapshot:
    """Return what Delta says of the version that `table` is at."""
    try:
        metadata = table.metadata()
        added = pa.table(storage.ask_delta(table.get_add_actions)).select(
            ["modification_time", "path", "num_records", "size_bytes"]
        )
        files = sorted(zip(*(column.to_pylist() for column in added.columns), strict=True))
        schema = pa.schema(table.schema().to_arrow())
    except StorageFailure:
        raise
    except Exception as error:
        raise unreadable_index(storage, error, folder) from None
    properties = dict(metadata.configuration)
    rows = {name: count or 0 for _, name, count, _ in files}
    sizes = {name: size for _, name, _, size in files}
    check_format(storage, properties, MIN_READER)
    seen = with_start_frames(schema)
    snapshot = Snapshot(storage, str(metadata.id), table.version(), seen, rows, properties, sizes, folder)
    return replace(snapshot, stores_start_frames=schema != with_start_frames(schema, False))


def _last_commit_of_ours(snapshot: Snapshot) -> tuple[Commit | None, list[Commit]]:
    """Check the log, and return packlake's last commit and those of other programs since, newest first.

    As a rule that takes one read, since each of our commits has a digest of the version that it makes.
    """
    storage, folder = snapshot.storage, snapshot.folder
    newest = read_commit(storage, snapshot.version, folder)
    if newest.state:
        if newest.state != state_digest(snapshot.sizes, snapshot.schema.names, snapshot.properties):
            reason = f"its log no longer gives what version {newest.version} held. {LOG_REMEDY}"
            raise unreadable_index(storage, reason, folder)
        return newest, []
    log = list_log(storage, folder)
    checkpoint = max((number for number in log.checkpoints.values() if number <= snapshot.version), default=-1)
    ours, later = None, []
    for commit in commits_back_from(storage, snapshot.version, folder, log.commits[0]):
        if not ours and commit.token and commit.command != MEND:
            ours = commit
        elif not ours:
            later.append(commit)
        if ours and commit.version <= checkpoint + 1:
            break
    return ours, later


def _mended(snapshot: Snapshot, ours: Commit | None, later: list[Commit]) -> Snapshot:
    """Delta's restore rolls back the tags and a vacuum's cutoff, and an overwrite may drop the marks of columns."""
    if not ours or not any(commit.changes_metadata for commit in later):
        return snapshot
    before = _through_log(snapshot.storage, ours.version, snapshot.folder, _as_logged)
    names = before.properties.keys() & {TAGS, SUBSETS, VACUUM_CUTOFF, OLDEST_VERSION}
    lost = {name: before.properties[name] for name in names if snapshot.properties.get(name) != before.properties[name]}
    is_restored = any(commit.command == "RESTORE" for commit in later)  # then the marks are those of that version
    marks = {} if is_restored else engines.lost_marks(before.schema, snapshot.schema)
    schema = engines.with_marks(snapshot.schema, marks)
    return replace(
        snapshot, schema=schema, properties=snapshot.properties | lost, lost_properties=lost, lost_marks=marks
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
