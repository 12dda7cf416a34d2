"""Making one request for several processes of this machine: the first fetches the bytes, and leaves them in a file.

Each reader adds one byte to the file's end, and the last removes it. So a file that a kill has left half written is
too short, and is written again. The bytes are not checked here.
"""

from __future__ import annotations

import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from packlake._lake.local import cache_folder

_FORGOTTEN_AFTER_SECONDS = 600


def relayed(key: object, size: int, readers: int, fetch: Callable[[], bytes]) -> bytes | mmap.mmap:
    """Return the `size` bytes that `fetch` gives. Of `readers` processes that ask with one key, only one runs it."""
    data: bytes | mmap.mmap | None = None
    if readers > 1 and sys.platform != "win32":
        import fcntl

        path = _folder() / xxhash.xxh3_128_hexdigest(ascii(key).encode())
        with suppress(OSError):  # a disk that cannot be written costs only requests
            path.parent.mkdir(exist_ok=True)
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    if file.seek(0, os.SEEK_END) > size:
                        data = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
                    else:
                        file.seek(0)
                        file.write(data := fetch())
                    file.write(b".")
                    file.flush()
                    if file.tell() >= size + readers:
                        path.unlink()
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # the mapping would keep the lock
    return fetch() if data is None else data


def remove_forgotten() -> None:
    """Remove the files that some reader has not come for, as after a loop that broke off."""
    with suppress(OSError):
        for path in _folder().iterdir():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _FORGOTTEN_AFTER_SECONDS:
                    path.unlink()


def _folder() -> Path:
    return cache_folder.scratch_folder() / "relayed"
