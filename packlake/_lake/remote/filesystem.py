"""The filesystem behind every URL. It retries each request, and tells a missing file from a failing store."""

from __future__ import annotations

import asyncio
import copy
import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

from fsspec import AbstractFileSystem

from packlake._errors import PacklakeError, StorageFailure, without_url_secrets
from packlake._lake.remote.options import STORES, Options, client_for, protocol_of
from packlake._lake.remote.retry import TryAgain, retrying, wait_for
from packlake._lake.remote.secrets import StorageOptions, redact
from packlake._lake.remote.streams import Download, RangeReader, Upload

T = TypeVar("T")

# Beside these and the 5xx, every status means that the same request would fail again. S3 gives 400 for a slow upload.
_PASSING_STATUSES = (400, 408, 409, 425, 429)
_LASTING_ERRORS = (PermissionError, TypeError, ValueError, NotImplementedError, IsADirectoryError)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError")
_WRONG_SETTINGS = ("ProfileNotFound", "InvalidConfigError", "ParamValidationError", "ConfigParseError")

# By the id of a client. The client is kept too, so that no other can get its id.
_by_client: dict[int, tuple[Any, RemoteFileSystem]] = {}


def filesystem_at(url: str, options: Options | None = None) -> tuple[Any, str]:
    """Return the filesystem of a URL, which is the same object for URLs that share a client, and the path in it."""
    client, path = client_for(url, options or {})
    if "file" in client.protocol:
        return client, path
    if id(client) not in _by_client:
        made = RemoteFileSystem(client, url, StorageOptions.of(options if protocol_of(url) in STORES else None))
        if not client.cachable:  # as that of one zip file, which must not stay open
            return made, path
        _by_client.setdefault(id(client), (client, made))
    return _by_client[id(client)][1], path


def _unpickled(url: str, options: StorageOptions) -> RemoteFileSystem:
    return filesystem_at(url, options)[0]


class RemoteFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """An fsspec client under the retry policy. Many threads can use it at once.

    A request raises `FileNotFoundError` or `FileExistsError` only if the store has said so. Every other failure is a
    `StorageFailure`, also in `exists`, `isfile` and `isdir`, where fsspec itself would answer False.
    """

    cachable = False

    def __init__(self, client: Any, url: str, options: StorageOptions) -> None:
        super().__init__()
        self.client, self.protocol, self.root_marker = client, client.protocol, client.root_marker
        self._strip_protocol, self._parent = client._strip_protocol, client._parent
        self.unstrip_protocol = client.unstrip_protocol
        self._url, self._options, self._process = url, options, os.getpid()
        self._is_web = protocol_of(url) in ("http", "https")
        self._patience_seconds: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._url, self._options)

    def __copy__(self) -> RemoteFileSystem:
        twin = object.__new__(RemoteFileSystem)
        twin.__dict__ = dict(vars(self))
        return twin

    __eq__, __hash__ = object.__eq__, object.__hash__

    def with_patience(self, seconds: float | None) -> RemoteFileSystem:
        """Return a view of this filesystem whose requests give up sooner. None is the usual patience."""
        twin = copy.copy(self)
        twin._patience_seconds = seconds
        return twin

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return self._request("info", path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        return self._request("ls", path, detail=detail)

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: Any
    ) -> Any:
        """A store lists a whole prefix at once. Else fsspec walks the folders, here with a retry for each."""
        if maxdepth is None and protocol_of(self._url) in STORES:
            return self._request("find", path, withdirs=withdirs, detail=detail)
        return super().find(path, maxdepth, withdirs, detail)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        """A web server's folder is a page with links."""
        if not self._is_web:
            return self._type_of(path) == "directory"
        with suppress(FileNotFoundError):
            return bool(self.ls(path))
        return False

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a file, or a range of it, by one request. A range comes short only where the file ends."""
        if start is None and end is None:
            # s3fs would first ask for the size, to see whether to fetch the file in parts.
            return self._request("cat_file", path, **({"max_concurrency": 1} if "s3" in self.protocol else {}))
        start, end = start or 0, self.size(path) if end is None else end
        data = self._range_or_whole(path, start, end)
        if start and len(data) > end - start:
            raise StorageFailure(
                f"The server of {self.unstrip_protocol(path)} cannot send parts of a file. Download the file first."
            )
        return data[: end - start]

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        self._request("pipe_file", path, value, mode=mode)

    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        """Upload a local file, and see that all of it has arrived."""
        size = os.path.getsize(lpath)

        def upload() -> None:
            self._call("put_file", lpath, rpath)
            with suppress(FileNotFoundError):
                if self._call("info", rpath)["size"] == size:
                    return
            raise TryAgain(f"{rpath} did not arrive whole")

        self.ask(rpath, upload)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        self._request("cp_file", path1, path2)

    def rm_file(self, path: str) -> None:
        self._request("rm_file", path)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        self._request("mkdir", path, create_parents=create_parents)

    def rmdir(self, path: str) -> None:
        """The folders of a store exist only through their files, and its `rmdir` is for whole buckets."""
        if protocol_of(self._url) not in STORES:
            self.client.rmdir(path)

    def download(self, path: str, size: int | None = None) -> Download:
        """Return a reader of the file's ranges that fetches no byte twice. Knowing its `size` spares a request."""
        if size is None and (size := self.size(path)) is None:  # a web server need not tell
            return Download.of_bytes(self.cat_file(path))
        return Download(partial(self._range_or_whole, path), size)

    def _open(self, path: str, mode: str = "rb", size: int | None = None, **options: Any) -> IO[bytes]:
        """What `open` builds on. With `cache_type="none"`, each read is a request for exactly its bytes."""
        if mode != "rb":
            return Upload(partial(self.put_file, rpath=path))
        if options.get("cache_type") == "none":
            return RangeReader(partial(self.cat_file, path), self.size(path) if size is None else size)  # type: ignore[return-value]
        return self.download(path, size).open()

    def ask(self, path: str, request: Callable[[], T]) -> T:
        """Run `request`, which uses `client` itself and concerns `path`, under the retry policy."""

        def attempt() -> T:
            try:
                return request()
            except (PacklakeError, TryAgain, MemoryError):
                raise
            except Exception as error:
                failure = self._translated(error, path)
            raise failure  # outside the handler, so that no traceback holds the client's words

        return retrying(store_of(self.unstrip_protocol(path)), attempt, self._patience_seconds)

    def _request(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        return self.ask(path, partial(self._call, method, path, *arguments, **options))

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Make one attempt. fsspec's own blocking methods could not be called off while a server is silent."""
        if self._process != os.getpid():
            self.client, self._process = client_for(self._url, self._options)[0], os.getpid()
        if not self.client.async_impl:
            return getattr(self.client, method)(*arguments, **options)
        running = asyncio.run_coroutine_threadsafe(
            getattr(self.client, f"_{method}")(*arguments, **options), self.client.loop
        )
        try:
            return wait_for(running)
        finally:
            running.cancel()

    def _type_of(self, path: str) -> str | None:
        with suppress(FileNotFoundError):
            return self.info(path)["type"]
        return None

    def _range_or_whole(self, path: str, start: int, end: int) -> bytes:
        """Return the range, as far as the file has it. A simple web server gives the whole file instead."""

        def attempt() -> bytes:
            try:
                data = self._call("cat_file", path, start=start, end=end)
            except Exception as error:
                if _status_of(error) != 416:  # the range starts past the end
                    raise
                data = b""
            if len(data) != end - start:
                size = self._call("info", path)["size"]
                if size is not None and len(data) == size <= end - start:
                    return data[start:end]
                if size is not None and len(data) not in (size, max(0, min(end, size) - start)):
                    raise TryAgain(f"{len(data):,} bytes came for a range of {end - start:,}")
            return data

        return self.ask(path, attempt) if start < end else b""

    def _translated(self, error: Exception, path: str) -> Exception:
        """Each client has errors of its own, so all count as passing but those that are known to last."""
        if self._is_web and isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # fsspec calls a web address missing, whatever went wrong
        status, kinds = _status_of(error), {kind.__name__ for kind in type(error).__mro__}
        url, causes = without_url_secrets(self.unstrip_protocol(path)), " ".join(map(str, _with_causes(error)))
        is_missing = isinstance(error, FileNotFoundError) or status in (404, 410) or "InvalidURL" in kinds
        if is_missing and not re.search("NoSuchBucket|NoSuchUpload", causes):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        if isinstance(error, FileExistsError) or status == 412:
            return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
        if kinds.intersection(_NO_CREDENTIALS):
            return no_credentials(url)
        reason = redact(str(error) or type(error).__name__, self._options).rstrip(".")
        if status is not None:
            lasts = isinstance(error, PermissionError) or (300 <= status < 500 and status not in _PASSING_STATUSES)
        else:
            lasts = isinstance(error, _LASTING_ERRORS) or bool(kinds.intersection(_WRONG_SETTINGS))
        return refused(url, reason) if lasts else TryAgain(reason)


def store_of(url: str) -> str:
    """Return the protocol and the bucket or host of a URL. Requests to one such store share their deadline."""
    return "/".join(without_url_secrets(url).split("/")[:3])


def refused(url: str, reason: str) -> StorageFailure:
    return StorageFailure(
        f"A request for {url} was refused: {reason}. Nothing is lost: check the address, the region and the "
        "credentials, which may have expired, and run this again."
    )


def no_credentials(url: str) -> StorageFailure:
    return StorageFailure(
        f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give storage_options "
        '"key" and "secret", "profile", or "anon" for a public bucket. A lake loaded from a pickle has no keys.'
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of boto, aiohttp, gcsfs, Azure or requests, if a reply came at all."""
    for cause in _with_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for holder, name in ((cause, "status"), (response, "status_code"), (cause, "code")):
            if isinstance(status := getattr(holder, name, None), int) and status >= 100:
                return status
    return None
