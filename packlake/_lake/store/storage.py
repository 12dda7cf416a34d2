"""The files of one lake, in a folder or in object storage.

A lake in a folder needs only `os`. fsspec, which brings asyncio and ssl with it, is imported where it is first used.
"""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.local import cache_folder
from packlake._lake.local.disk import files_below, open_for_reading
from packlake._lake.local.retry import from_disk
from packlake._lake.remote.options import STORES, Options, protocol_of
from packlake._lake.remote.secrets import StorageOptions, redact

PathLike = str | os.PathLike[str]
T = TypeVar("T")

PROBE_PREFIX = "index/_probe-"
"""Begins the names of short-lived files, by which a writer finds out what the storage can do."""
# The first request tells of a wrong address, so it gives up sooner than those of a running job.
_FIRST_PATIENCE_SECONDS = 8.0


def locate(path: object, storage_options: Options | None = None) -> tuple[Any, str]:
    """Return the filesystem and the absolute path of a path or URL. The options are for object storage only.

    Whatever is not a local file is behind a `RemoteFileSystem`, which retries its requests.
    """
    from packlake._lake.local.filesystem import DISK
    from packlake._lake.remote.filesystem import filesystem_at

    if "://" not in (text := _absolute(path)):
        return DISK, text
    filesystem, path = filesystem_at(text, storage_options)
    return DISK if is_local(filesystem) else filesystem, path


def _absolute(path: object) -> str:
    """Return a local path in its absolute form, and a URL as it is."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise PacklakeError(f"Expected a path, not {path!r}.")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")


def is_local(filesystem: Any) -> bool:
    """Tell whether an fsspec filesystem is this machine's own."""
    return "file" in filesystem.protocol


class Stat(NamedTuple):
    """The size and age of a file."""

    size: int
    modified_ns: int
    """When it was last written, by the clock of the storage, which need not be this machine's."""


@dataclass(frozen=True)
class Storage:
    """The place of one lake, with the operations on its files. Their names are relative to the lake.

    It holds only plain values, so that it can cross a fork.
    """

    root: str
    options: StorageOptions = field(default_factory=StorageOptions, repr=False, compare=False)
    cache_bytes: int = field(default=0, repr=False, compare=False)
    """The limit of the disk cache for remote media; 0 is none."""

    @classmethod
    def at(cls, lake: PathLike, storage_options: Options | None = None) -> Storage:
        """Return the storage at a path or URL, which need not exist. One that Delta would misread is refused."""
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise PacklakeError('storage_options must be a dict, such as {"endpoint_url": …, "key": …, "secret": …}.')
        options = StorageOptions.of(storage_options)
        if protocol_of(str(lake)) != "file":
            return cls(_checked_url(str(lake)), options)
        root = locate(lake)[1] if "://" in str(lake) else _absolute(lake)
        if re.search(rf"/({'|'.join(STORES)}):/", root):
            raise PacklakeError(f"{lake} looks like a URL that has lost a slash. Pass it as text, not as a Path.")
        if found := re.search(r"\\|%[0-9a-fA-F]{2}", os.path.realpath(root).replace(os.sep, "/")):
            raise PacklakeError(f'Delta Lake misreads the "{found[0]}" in the path {root}. Choose another folder.')
        return cls(root, options)

    @property
    def is_remote(self) -> bool:
        """Whether the lake lies in object storage."""
        return "://" in self.root

    @property
    def filesystem(self) -> Any:
        """The lake's fsspec filesystem, under the retry policy."""
        from packlake._lake.local.filesystem import DISK
        from packlake._lake.remote.filesystem import filesystem_at

        return filesystem_at(self.root, self.options)[0] if self.is_remote else DISK

    def delta_options(self) -> dict[str, str] | None:
        """Return the `storage_options` that deltalake needs for this lake at this moment."""
        if not self.is_remote:
            return None
        from packlake._lake.remote.delta import delta_options

        return delta_options(self.root, self.options)

    def ask_delta(self, call: Callable[[], T]) -> T:
        """Run a call of deltalake, and repeat it while the store fails. Errors that are not the store's pass."""
        if not self.is_remote:
            return call()
        from packlake._lake.remote.delta import ask_delta

        return ask_delta(self.root, self.options, call)

    def redact(self, text: object) -> str:
        """Return a message without the credentials that it may quote."""
        return redact(str(text), self.options)

    def path(self, name: str) -> str:
        """Return the path or URL of one of the lake's files."""
        return f"{self.root}/{name}"

    def ask(self, request: Callable[[], T]) -> T:
        """Run a request on the lake's files. Any failure but a file's absence or presence is a `StorageFailure`."""
        try:
            return request() if self.is_remote else from_disk(self.root, request)  # `filesystem` retries by itself
        except (FileNotFoundError, FileExistsError):
            raise
        except NotADirectoryError as error:
            raise FileNotFoundError(*error.args) from None
        except OSError as error:
            check = "that file" if self.is_remote else "its disk and permissions"
            raise StorageFailure(f"The lake {self.root} cannot be used: {error}. Check {check}.") from None

    def stat(self, name: str, *, first: bool = False) -> Stat | None:
        """Return a file's size and age, or None if it is missing.

        `first` marks the request with which a command opens the lake, which gives up sooner.
        """
        try:
            if not self.is_remote:
                found = self.ask(partial(os.stat, self.path(name)))
                return Stat(found.st_size, found.st_mtime_ns)
            info = self.filesystem.with_patience(_FIRST_PATIENCE_SECONDS if first else None).info(self.path(name))
        except FileNotFoundError:
            return None
        return stat_of(info) if info["type"] == "file" else None

    def names(self, folder: str = "") -> list[str]:
        """Return the names of what a folder holds; none if it does not exist."""
        try:
            if not self.is_remote:
                return self.ask(lambda: os.listdir(self.path(folder)))
            paths = self.ask(partial(self.filesystem.ls, self.path(folder), detail=False))
        except FileNotFoundError:
            return []
        marker = self.filesystem._strip_protocol(self.path(folder)).rstrip("/")  # some tools store folders as objects
        return [path.rstrip("/").rsplit("/", 1)[-1] for path in paths if path.rstrip("/") != marker]

    def files(self, folder: str) -> dict[str, Stat]:
        """Return every file at any depth below a folder, by its name in the lake."""
        top = self.filesystem._strip_protocol(self.root).rstrip("/") + "/"
        if self.is_remote:
            found = self.ask(partial(self.filesystem.find, self.path(folder), detail=True))
            return {path.removeprefix(top): stat_of(info) for path, info in found.items() if info["type"] == "file"}
        names = (path.replace(os.sep, "/").removeprefix(top) for path in files_below(self.path(folder)))
        return {name: stat for name in names if (stat := self.stat(name))}

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading. On a store, each read is a request for exactly its bytes."""
        path = self.path(name)
        return self.filesystem.open(path, "rb", cache_type="none") if self.is_remote else open_for_reading(path)

    def read(self, name: str) -> bytes:
        """Return a whole file. Raises `FileNotFoundError` if it is missing."""
        path = self.path(name)
        return self.ask(partial(self.filesystem.cat_file, path) if self.is_remote else Path(path).read_bytes)

    def draft(self, name: str) -> str:
        """Return where on this machine a new file lies until `sync`."""
        return f"{cache_folder.scratch_folder()}/{name.replace('/', '-')}" if self.is_remote else self.path(name)

    def create(self, name: str) -> BinaryIO:
        """Open a new file for writing. Close it and call `sync` to make it part of the lake."""
        with self.writing():
            os.makedirs(os.path.dirname(self.draft(name)), exist_ok=True)
            return open(self.draft(name), "wb")

    def write(self, name: str, content: bytes | memoryview) -> None:
        """Write a new file, and make it durable."""
        with self.writing(), self.create(name) as file:
            file.write(content)
        self.sync(name)

    def remove(self, name: str) -> None:
        """Drop a file that nothing refers to, without waiting or failing. If it stays, a vacuum takes it."""
        with suppress(OSError, PacklakeError):
            os.unlink(self.draft(name))
            return  # it was not uploaded, so an interrupted writer need not wait for a store that may be down
        if self.is_remote:
            with suppress(FileNotFoundError, PacklakeError):
                self.filesystem.with_patience(0).rm_file(self.path(name))

    def delete(self, name: str) -> None:
        """Delete a file if it is there. Unlike `remove`, this waits out an outage and raises if it fails."""
        with suppress(FileNotFoundError):
            self.ask(partial(self.filesystem.rm_file, self.path(name)))

    def abort_uploads(self, is_leftover: Callable[[str, int], bool]) -> None:
        """Abort uploads that killed writers left unfinished. `is_leftover` gets a file's name and its start in ms."""
        if self.is_remote:
            top = self.filesystem._strip_protocol(self.root).rstrip("/") + "/"
            self.filesystem.abort_uploads(
                top, lambda path, began: is_leftover(path.removeprefix(top), int(began.timestamp() * 1000))
            )

    def sync(self, name: str) -> None:
        """Make a closed file durable: upload it, or sync it and the folders that lead to it."""
        with self.writing():
            if self.is_remote:
                self.filesystem.put_file(self.draft(name), self.path(name))
                os.unlink(self.draft(name))
            elif os.name == "posix":
                for depth in range(name.count("/") + 2):
                    sync_path(self.path(name).rsplit("/", depth)[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` in this block into a `StorageFailure` which says that the lake cannot be written to."""
        try:
            yield
        except OSError as error:
            raise StorageFailure(
                f"Cannot write to the lake {self.root}: {self.redact(error.strerror or error)}. "
                "What was committed is safe; mend the cause and run this again."
            ) from (None if self.is_remote else error)

    def check_commits(self) -> None:
        """Refuse a storage on which two writers would lose each other's commits.

        A commit has to create its file only if no other writer has: by a hard link, or by a conditional write.
        """
        name = PROBE_PREFIX + uuid.uuid4().hex
        try:
            with self.writing():
                reason = self._why_no_conditional_writes(name) if self.is_remote else self._why_no_links(name)
        finally:
            self.remove(name)
        if reason:
            raise PacklakeError(
                f"The lake {self.root} cannot commit safely: {reason}. Write the lake on a local disk, NFS or S3 (for "
                "a mounted bucket, use its URL); a copy of it can be read from here."
            )

    def _why_no_links(self, name: str) -> str | None:
        self.create(name).close()
        try:
            os.link(self.path(name), self.path(name + "-link"))
        except FileNotFoundError:  # a vacuum took the probe for a leftover
            return self._why_no_links(name)
        except OSError as error:
            if error.strerror and re.search("space|quota", error.strerror):
                raise
            return f"its filesystem has no hard links ({error.strerror})"
        self.remove(name + "-link")
        return None

    def _why_no_conditional_writes(self, name: str) -> str | None:
        def create() -> bool:
            try:
                self.filesystem.pipe_file(self.path(name), b"probe", mode="create")
            except FileExistsError:
                return False
            return True

        if not all(create() for _ in range(3)):  # a vacuum may take the first for a leftover
            return None
        return "its server ignores conditional writes (If-None-Match)"


def sync_path(path: str) -> None:
    """Make a local file, or the list of a folder's names, outlast a power cut."""
    descriptor = os.open(path or "/", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stat_of(info: Mapping[str, Any]) -> Stat:
    """Return the `Stat` in a store's `info`. Each has its own word for the time; a file without one is never old."""
    moment = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified"))), None)
    seconds = moment.timestamp() if isinstance(moment, datetime) else 2**33
    return Stat(info["size"], int(seconds * 1000) * 1_000_000)


def _checked_url(url: str) -> str:
    """Return a lake's URL in its plain form, or refuse it."""
    protocol, rest = protocol_of(url), url.partition("://")[2].rstrip("/")
    if protocol not in STORES:
        raise PacklakeError(f"A lake cannot be kept at {protocol}://. Use a folder, s3://, gs:// or az://.")
    if "?" in rest or ":" in rest.partition("/")[0]:
        raise PacklakeError("A lake's URL is a bucket and a prefix. Put credentials and endpoint in storage_options.")
    if not rest or (found := re.search(r"[^\w./=@+-]|(^|/)\.{0,2}/", rest + "/", re.ASCII)):
        what = f'"{found[0]}" in' if rest and found else "missing bucket of"
        raise PacklakeError(f"Delta Lake misreads the {what} {url}. Use ASCII letters, digits and . _ - = + in a URL.")
    return f"{protocol}://{rest}"
