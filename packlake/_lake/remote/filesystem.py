"""The filesystem behind every URL. It retries each request, and tells a missing file from a failing store."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import IO, Any, TypeVar

from fsspec import AbstractFileSystem

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.local.retry import TryAgain, retrying
from packlake._lake.local.threads import wait_for
from packlake._lake.remote.failures import classify_failure, http_status
from packlake._lake.remote.options import HUB, STORES, WEB_PROTOCOLS, Options, client_for, protocol_of, store_of
from packlake._lake.remote.secrets import StorageOptions, without_debug_logs
from packlake._lake.remote.streams import Download, Upload
from packlake._media.file_bytes import ByteRangeReader

T = TypeVar("T")

# By the id of a client. The client is kept too, so that no other can get its id.
_by_client: dict[int, tuple[Any, RemoteFileSystem]] = {}


def filesystem_at(url: str, options: Options | None = None) -> tuple[Any, str]:
    """Return the filesystem of a URL, which is the same object for URLs that share a client, and the path in it."""
    client, path = client_for(url, options or {})
    if "file" in client.protocol:
        return client, path
    if id(client) not in _by_client:
        filesystem = RemoteFileSystem(client, url, StorageOptions.of(options if protocol_of(url) in STORES else None))
        if not client.cachable:  # as that of one zip file, which must not stay open
            return filesystem, path
        _by_client.setdefault(id(client), (client, filesystem))
    return _by_client[id(client)][1], path


def _from_pickle(url: str, options: StorageOptions) -> RemoteFileSystem:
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
        # All web addresses share one filesystem, so its pickle must not hold the password or token of the first.
        self._url = store_of(url) if protocol_of(url) in WEB_PROTOCOLS else url
        self._options, self._process = options, os.getpid()
        self._patience_seconds: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_pickle, (self._url, self._options)

    def __copy__(self) -> RemoteFileSystem:
        view = object.__new__(RemoteFileSystem)
        view.__dict__ = dict(vars(self))
        return view

    __eq__, __hash__ = object.__eq__, object.__hash__

    def with_patience(self, seconds: float | None) -> RemoteFileSystem:
        """Return a view of this filesystem whose requests give up sooner. None is the usual patience."""
        view = copy.copy(self)
        view._patience_seconds = seconds
        return view

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return self._request("info", path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        return self._request("ls", path, detail=detail)

    def invalidate_cache(self, path: str | None = None) -> None:
        """Make the Hub's client forget its listings. Those of stores and web servers keep none."""
        if self.protocol == HUB:
            self.client.invalidate_cache()

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: Any
    ) -> Any:
        """List the files below a folder: on a store as one prefix, and elsewhere folder by folder."""
        if maxdepth is None and protocol_of(self._url) in STORES:
            return self._request("find", path, withdirs=withdirs, detail=detail)
        return super().find(path, maxdepth, withdirs, detail)

    def exists(self, path: str, **_: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        """Tell whether the path is a folder. On a web server, that is a page with links."""
        if protocol_of(self._url) not in WEB_PROTOCOLS:
            return self._type_of(path) == "directory"
        with suppress(FileNotFoundError):
            return bool(self.ls(path))
        return False

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a file, or a byte range of it, by one request. That comes short only where the file ends."""
        if start is None and end is None:
            # s3fs would first ask for the size, to see whether to fetch the file in parts.
            return self._request("cat_file", path, **({"max_concurrency": 1} if "s3" in self.protocol else {}))
        start, end = start or 0, self.size(path) if end is None else end
        data = self._byte_range_or_whole(path, start, end)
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
            self._call_once("put_file", lpath, rpath)
            with suppress(FileNotFoundError):
                if self._call_once("info", rpath)["size"] == size:
                    return
            raise TryAgain(f"{rpath} did not arrive whole")

        self.run_with_retries(rpath, upload)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        self._request("cp_file", path1, path2)

    def rm_file(self, path: str) -> None:
        self._request("rm_file", path)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        self._request("mkdir", path, create_parents=create_parents)

    def rmdir(self, path: str) -> None:
        """Remove an empty folder. A store has none, and its own `rmdir` would remove the bucket."""
        if protocol_of(self._url) not in STORES:
            self.client.rmdir(path)

    def abort_uploads(self, folder: str, is_leftover: Callable[[str, datetime], bool]) -> None:
        """Abort unfinished uploads below a folder on S3, whose parts no listing of files shows but are paid for.

        `is_leftover` gets each upload's path and when it began. A store that fails or refuses is left as it is.
        """
        if "s3" not in self.protocol:
            return
        bucket, prefix, _ = self.client.split_path(folder)
        page: dict[str, Any] = {"Prefix": f"{prefix.rstrip('/')}/".lstrip("/")}
        call = partial(self.with_patience(0)._request_of_s3, folder, Bucket=bucket)
        with suppress(FileNotFoundError, StorageFailure):
            while page:
                found = call("list_multipart_uploads", **page)
                for upload in found.get("Uploads", ()):
                    if is_leftover(f"{bucket}/{upload['Key']}", upload["Initiated"]):
                        call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
                markers = {name: found.get(f"Next{name}") for name in ("KeyMarker", "UploadIdMarker")}
                page = page | markers if found.get("IsTruncated") else {}

    def begin_download(self, path: str, size: int | None = None) -> Download:
        """Return a reader of the file that fetches no byte twice. Knowing its `size` spares a request."""
        if size is None and (size := self.size(path)) is None:  # a web server need not tell
            return Download.of_bytes(self.cat_file(path))
        return Download(partial(self._byte_range_or_whole, path), size)

    def _open(self, path: str, mode: str = "rb", size: int | None = None, **options: Any) -> IO[bytes]:
        """Return the stream behind `open`. With `cache_type="none"`, each read requests exactly its bytes."""
        if mode != "rb":
            return Upload(partial(self.put_file, rpath=path))
        if options.get("cache_type") == "none":
            return ByteRangeReader(partial(self.cat_file, path), self.size(path) if size is None else size)  # type: ignore[return-value]
        return self.begin_download(path, size).open()

    def run_with_retries(self, path: str, request: Callable[[], T]) -> T:
        """Run `request`, which uses `client` itself and concerns `path`, under the retry policy."""
        url = self.unstrip_protocol(path)

        def attempt() -> T:
            try:
                with without_debug_logs():
                    return request()
            except (PacklakeError, TryAgain, MemoryError):
                raise
            except Exception as error:
                failure = classify_failure(error, url, self._options)
            raise failure  # outside the handler, so that no traceback holds the client's words

        return retrying(store_of(url), attempt, self._patience_seconds)

    def _request(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        return self.run_with_retries(path, partial(self._call_once, method, path, *arguments, **options))

    def _request_of_s3(self, path: str, operation: str, **parameters: Any) -> Any:
        return self.run_with_retries(path, partial(self._call_once, "call_s3", operation, **parameters))

    def _call_once(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the client once, in a way that can be called off while the server is silent."""
        if self._process != os.getpid():  # an asynchronous client does not survive a fork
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

    def _byte_range_or_whole(self, path: str, start: int, end: int) -> bytes:
        """Return a byte range, as far as the file has it. A simple web server gives the whole file instead."""
        # The Hub's client would list the folder for the file's size, and then read 5 MB ahead.
        exactly = {"cache_type": "none", "size": end} if self.protocol == HUB else {}

        def attempt() -> bytes:
            try:
                data = self._call_once("cat_file", path, start=start, end=end, **exactly)
            except Exception as error:
                if http_status(error) != 416:  # the byte range starts past the end
                    raise
                data = b""
            if len(data) != end - start:
                self.invalidate_cache()
                size = self._call_once("info", path)["size"]
                if size is not None and len(data) == size <= end - start:
                    return data[start:end]
                if size is not None and len(data) not in (size, max(0, min(end, size) - start)):
                    raise TryAgain(f"{len(data):,} bytes came for a range of {end - start:,}")
            return data

        return self.run_with_retries(path, attempt) if start < end else b""
