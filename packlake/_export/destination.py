"""The folder that an export goes to. Nothing appears in it until everything has been written."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from packlake._errors import PacklakeError
from packlake._lake.store.storage import PathLike, is_local, locate

_MARK = ".packlake-export"
_UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Folder:
    filesystem: Any
    root: str
    storage_options: Mapping[str, Any] | None

    @property
    def url(self) -> str:
        return self.root if is_local(self.filesystem) else self.filesystem.unstrip_protocol(self.root)

    def create(self, name: str) -> BinaryIO:
        """`name` is made of `safe_name`s."""
        path = f"{self.root}/{name}"
        if not is_local(self.filesystem):
            return self.filesystem.open(path, "wb")
        os.makedirs(posixpath.dirname(path), exist_ok=True)
        return open(path, "xb")  # two names that this filesystem takes for one are an error, and no loss

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)


@contextmanager
def staged(
    destination: PathLike, storage_options: Mapping[str, Any] | None, *, overwrite: bool, keep: Iterable[str]
) -> Iterator[Folder]:
    """`keep` names the lake and the files it links to, which must not be in the way."""
    filesystem, root = locate(destination, storage_options)
    root = root.rstrip("/")
    try:
        existed, old = filesystem.exists(root), _check(filesystem, root, overwrite, keep)
        folder = Folder(filesystem, f"{root}/{_UNFINISHED}", storage_options)
        _remove(filesystem, root, [_UNFINISHED])
        if _MARK not in old:
            Folder(filesystem, root, None).write(_MARK, b"")
        try:
            yield folder
        except BaseException:
            with suppress(OSError):
                _remove(filesystem, root, [_UNFINISHED] if _MARK in old else [_UNFINISHED, _MARK])
                if not existed:
                    filesystem.rmdir(root)
            raise
        _remove(filesystem, root, old - {_MARK})
        _move_up(filesystem, root)
    except OSError as error:
        raise PacklakeError(
            f"Cannot write to {destination}: {error.strerror or error}. Mend the cause and export again."
        ) from error


def _check(filesystem: Any, root: str, overwrite: bool, keep: Iterable[str]) -> set[str]:
    """Returns what the folder holds."""
    if filesystem.isfile(root):
        raise PacklakeError(f"{root} is a file. Export to a new or empty folder.")
    here = _real(filesystem.unstrip_protocol(root))
    for kept in map(_real, keep):
        if kept.startswith(here) or here.startswith(kept):
            raise PacklakeError(f"{root} overlaps {kept.rstrip('/')}, which the lake needs. Export to another folder.")
    old = _names(filesystem, root)
    if old - {_MARK, _UNFINISHED, ".DS_Store", "lost+found"}:
        if _MARK not in old:
            raise PacklakeError(f"{root} is not empty and is no earlier export, so it was left alone. Choose another.")
        if not overwrite:
            raise PacklakeError(f"{root} holds an earlier export. Choose another folder, or give --overwrite.")
    return old - {"lost+found"}


def _real(url: str) -> str:
    path = url.removeprefix("file://")
    return (path if "://" in path else os.path.realpath(path)).rstrip("/") + "/"


def _names(filesystem: Any, folder: str) -> set[str]:
    filesystem.invalidate_cache()
    paths = filesystem.ls(folder, detail=False) if filesystem.exists(folder) else []
    return {posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != folder}


def _remove(filesystem: Any, root: str, names: Iterable[str]) -> None:
    for path in (f"{root}/{name}" for name in names):
        if is_local(filesystem) and os.path.islink(path):
            os.unlink(path)
        elif is_local(filesystem) and filesystem.exists(path):
            filesystem.rm(path, recursive=True)
        elif not is_local(filesystem):
            for found in filesystem.find(path):  # `rm` would take brackets in a name for a pattern
                filesystem.rm_file(found)


def _move_up(filesystem: Any, root: str) -> None:
    staging = f"{root}/{_UNFINISHED}"
    if is_local(filesystem):
        for name in sorted(os.listdir(staging), reverse=True):  # a lake's packs before its index
            os.rename(f"{staging}/{name}", f"{root}/{name}")
        os.rmdir(staging)
        return
    filesystem.invalidate_cache()
    for path in sorted(filesystem.find(staging), reverse=True):
        filesystem.cp_file(path, root + path[len(staging) :])
        filesystem.rm_file(path)
