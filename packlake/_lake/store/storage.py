"""The files of one lake, in a folder or in object storage."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.local import cache_folder
from packlake._lake.local.disk import DISK, files_below
from packlake._lake.local.retry import from_disk
from packlake._lake.remote.delta import ask_delta, delta_options
from packlake._lake.remote.filesystem import filesystem_at
from packlake._lake.remote.options import STORES, Options, protocol_of
from packlake._lake.remote.secrets import StorageOptions, redact

PathLike = str | os.PathLike[str]
T = TypeVar("T")

PROBE_PREFIX = "index/_probe-"
# The first request tells of a wrong address, so it gives up sooner than those of a running job.
_FIRST_PATIENCE_SECONDS = 8.0


def locate(path: object, storage_options: Options | None = None) -> tuple[Any, str]:
    """Return the filesystem and the absolute path of a path or URL. The options are for object storage only.

    Whatever is not a local file is behind a `RemoteFileSystem`, which retries its requests.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise PacklakeError(f"Expected a path, not {path!r}.")
    text = os.fspath(path)
    if "://" not in text:
        return DISK, os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    filesystem, path = filesystem_at(text, storage_options)
    return DISK if is_local(filesystem) else filesystem, path


def is_local(filesystem: Any) -> bool:
    return "file" in filesystem.protocol


class Stat(NamedTuple):
    size: int
    modified_ns: int
    """By the clock of the storage, which need not be this machine's."""


@dataclass(frozen=True)
class Storage:
    """Holds only plain values, so that it can cross a fork. Names are relative to the lake."""

    root: str
    options: StorageOptions = field(default_factory=StorageOptions, repr=False, compare=False)
    cache_bytes: int = field(default=0, repr=False, compare=False)
    """The limit of the disk cache for remote media; 0 is none."""

    @classmethod
    def at(cls, lake: PathLike, storage_options: Options | None = None) -> Storage:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise PacklakeError('storage_options must be a dict, such as {"endpoint_url": …, "key": …, "secret": …}.')
        options = StorageOptions.of(storage_options)
        if protocol_of(str(lake)) != "file":
            return cls(_checked_url(str(lake)), options)
        _, root = locate(lake)
        if re.search(rf"/({'|'.join(STORES)}):/", root):
            raise PacklakeError(f"{lake} looks like a URL that has lost a slash. Pass it as text, not as a Path.")
        if found := re.search(r"\\|%[0-9a-fA-F]{2}", os.path.realpath(root).replace(os.sep, "/")):
            raise PacklakeError(f'Delta Lake misreads the "{found[0]}" in the path {root}. Choose another folder.')
        return cls(root, options)

    @property
    def is_remote(self) -> bool:
        return "://" in self.root

    @property
    def filesystem(self) -> Any:
        return filesystem_at(self.root, self.options)[0] if self.is_remote else DISK

    def delta_options(self) -> dict[str, str] | None:
        return delta_options(self.root, self.options) if self.is_remote else None

    def ask_delta(self, call: Callable[[], T]) -> T:
        """Run a call of deltalake, and repeat it while the store fails. Errors that are not the store's pass."""
        return ask_delta(self.root, self.options, call) if self.is_remote else call()

    def redact(self, text: object) -> str:
        return redact(str(text), self.options)

    def path(self, name: str) -> str:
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
        """Return None if there is no such file. `first` marks the request with which a command opens the lake."""
        try:
            if not self.is_remote:
                found = self.ask(partial(os.stat, self.path(name)))
                return Stat(found.st_size, found.st_mtime_ns)
            info = self.filesystem.with_patience(_FIRST_PATIENCE_SECONDS if first else None).info(self.path(name))
        except FileNotFoundError:
            return None
        return stat_of(info) if info["type"] == "file" else None

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing if it does not exist."""
        try:
            paths = self.ask(partial(self.filesystem.ls, self.path(folder), detail=False))
        except FileNotFoundError:
            return []
        marker = self.filesystem._strip_protocol(self.path(folder)).rstrip("/")  # some tools store folders as objects
        return [path.rstrip("/").rsplit("/", 1)[-1] for path in paths if path.rstrip("/") != marker]

    def files(self, folder: str) -> dict[str, Stat]:
        """Every file at any depth below a folder."""
        top = self.filesystem._strip_protocol(self.root).rstrip("/") + "/"
        if self.is_remote:
            found = self.ask(partial(self.filesystem.find, self.path(folder), detail=True))
            return {path.removeprefix(top): stat_of(info) for path, info in found.items() if info["type"] == "file"}
        names = (path.replace(os.sep, "/").removeprefix(top) for path in files_below(self.path(folder)))
        return {name: stat for name in names if (stat := self.stat(name))}

    def open(self, name: str) -> BinaryIO:
        return self.filesystem.open(self.path(name), "rb", **({"cache_type": "none"} if self.is_remote else {}))

    def read(self, name: str) -> bytes:
        return self.ask(partial(self.filesystem.cat_file, self.path(name)))

    def draft(self, name: str) -> str:
        """Where on this machine a new file lies until `sync`."""
        return f"{cache_folder.scratch_folder()}/{name.replace('/', '-')}" if self.is_remote else self.path(name)

    def create(self, name: str) -> BinaryIO:
        with self.writing():
            os.makedirs(os.path.dirname(self.draft(name)), exist_ok=True)
            return open(self.draft(name), "wb")

    def write(self, name: str, content: bytes | memoryview) -> None:
        """Write a new file, and make it durable."""
        with self.writing(), self.create(name) as file:
            file.write(content)
        self.sync(name)

    def remove(self, name: str) -> None:
        """Drop a file that nothing refers to. If that fails, a vacuum will."""
        with suppress(OSError, PacklakeError):
            os.unlink(self.draft(name))
            return  # it was not uploaded, so an interrupted writer need not wait for a store that may be down
        if self.is_remote:
            with suppress(FileNotFoundError, PacklakeError):
                self.filesystem.with_patience(0).rm_file(self.path(name))

    def delete(self, name: str) -> None:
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
        try:
            yield
        except OSError as error:
            raise StorageFailure(
                f"Cannot write to the lake {self.root}: {self.redact(error.strerror or error)}. "
                "What was committed is safe; mend the cause and run this again."
            ) from (None if self.is_remote else error)

    def check_commits(self) -> None:
        """A commit creates a file only if no other writer has. Without that, two writers would lose each other's."""
        name = PROBE_PREFIX + uuid.uuid4().hex
        try:
            with self.writing():
                reason = self._overwrites(name) if self.is_remote else self._cannot_link(name)
        finally:
            self.remove(name)
        if reason:
            raise PacklakeError(
                f"The lake {self.root} cannot commit safely: {reason}. Write the lake on a local disk, NFS or S3 (for "
                "a mounted bucket, use its URL); a copy of it can be read from here."
            )

    def _cannot_link(self, name: str) -> str | None:
        self.create(name).close()
        try:
            os.link(self.path(name), self.path(name + "-link"))
        except FileNotFoundError:  # a vacuum took the probe for a leftover
            return self._cannot_link(name)
        except OSError as error:
            if error.strerror and re.search("space|quota", error.strerror):
                raise
            return f"its filesystem has no hard links ({error.strerror})"
        self.remove(name + "-link")
        return None

    def _overwrites(self, name: str) -> str | None:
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
    descriptor = os.open(path or "/", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stat_of(info: Mapping[str, Any]) -> Stat:
    """Each store has its own word for the time. A file without one never counts as old."""
    moment = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified"))), None)
    seconds = moment.timestamp() if isinstance(moment, datetime) else 2**33
    return Stat(info["size"], int(seconds * 1000) * 1_000_000)


def _checked_url(url: str) -> str:
    protocol, rest = protocol_of(url), url.partition("://")[2].rstrip("/")
    if protocol not in STORES:
        raise PacklakeError(f"A lake cannot be kept at {protocol}://. Use a folder, s3://, gs:// or az://.")
    if "?" in rest or ":" in rest.partition("/")[0]:
        raise PacklakeError("A lake's URL is a bucket and a prefix. Put credentials and endpoint in storage_options.")
    if not rest or (found := re.search(r"[^\w./=@+-]|(^|/)\.{0,2}/", rest + "/", re.ASCII)):
        what = f'"{found[0]}" in' if rest and found else "missing bucket of"
        raise PacklakeError(f"Delta Lake misreads the {what} {url}. Use ASCII letters, digits and . _ - = + in a URL.")
    return f"{protocol}://{rest}"
