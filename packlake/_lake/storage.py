"""The files of one lake."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec

from packlake._errors import PacklakeError

PathLike = str | os.PathLike[str]


def locate(path: object, storage_options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The filesystem and absolute path of a path or URL."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise PacklakeError(f"Expected a path, not {path!r}.")
    text = os.fspath(path)
    if "://" not in text:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
    try:
        return fsspec.url_to_fs(text, **storage_options or {})
    except (ImportError, ValueError) as error:
        raise PacklakeError(f"{text} cannot be opened: {error}") from None


def is_local(filesystem: Any) -> bool:
    return "file" in filesystem.protocol


@dataclass(frozen=True)
class Storage:
    """Holds only a path, so that it can cross a fork. Names are relative to the lake."""

    root: str

    @classmethod
    def at(cls, lake: PathLike, storage_options: Mapping[str, Any] | None = None) -> Storage:
        if "://" in str(lake) and not str(lake).startswith("file://"):
            raise PacklakeError(f"{lake} is a URL, and a lake must be a folder on a local or mounted filesystem.")
        _, root = locate(lake)
        if found := re.search(r"\\|%[0-9a-fA-F]{2}", os.path.realpath(root).replace(os.sep, "/")):
            raise PacklakeError(f'Delta Lake misreads the "{found[0]}" in the path {root}. Choose another folder.')
        return cls(root)

    @property
    def filesystem(self) -> Any:
        return fsspec.filesystem("file")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing if it does not exist."""
        try:
            return [path.rsplit("/", 1)[-1] for path in self.filesystem.ls(self.path(folder))]
        except FileNotFoundError:
            return []

    def open(self, name: str) -> BinaryIO:
        return self.filesystem.open(self.path(name), "rb")

    def create(self, name: str) -> BinaryIO:
        with self.writing():
            self.filesystem.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
            return self.filesystem.open(self.path(name), "wb")

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self.filesystem.rm_file(self.path(name))

    def sync(self, name: str) -> None:
        """Make a closed file durable, and the folders that lead to it."""
        if os.name != "posix":
            return
        with self.writing():
            for depth in range(name.count("/") + 2):
                descriptor = os.open(self.path(name).rsplit("/", depth)[0], os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PacklakeError(
                f"Cannot write to the lake {self.root}: {error.strerror or error}. "
                "What was committed is safe; mend the cause and run this again."
            ) from error
