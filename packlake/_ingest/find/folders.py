"""Listing one folder: on a disk, in object storage or inside an archive."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from packlake._ingest.find.files import ArchiveTree, File
from packlake._ingest.find.names import is_hidden
from packlake._lake.local.disk import is_folder
from packlake._lake.local.retry import from_disk
from packlake._lake.store.storage import is_local


@dataclass
class FolderContents:
    """The names in one folder, of a filesystem or of an archive. Each list is sorted."""

    filesystem: Any
    folder: str
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    """Files and folders that are in neither of the other lists."""
    described: dict[str, File] = field(default_factory=dict)
    """The files whose size and time came with their names."""

    @staticmethod
    def of(filesystem: Any, folder: str, entries: Iterable[tuple[str, bool]]) -> FolderContents:
        """Sort a folder's entries, each of which is a name and whether it is a folder's."""
        contents = FolderContents(filesystem, folder)
        for name, leads_on in sorted(set(entries)):
            (contents.hidden if is_hidden(name) else contents.folders if leads_on else contents.files).append(name)
        return contents

    def file(self, name: str) -> File:
        """Return the file of this name."""
        return self.described.get(name) or File.at(self.filesystem, f"{self.folder}/{name}")


def list_folder(filesystem: Any, folder: str) -> FolderContents:
    """Return the names in a folder, or raise `OSError`."""
    if isinstance(filesystem, ArchiveTree):
        return FolderContents.of(filesystem, folder, filesystem.entries(folder))
    if is_local(filesystem):
        return from_disk(folder, partial(_list_on_disk, filesystem, folder))
    # Object stores list a folder's own marker.
    infos = [info for info in filesystem.ls(folder, detail=True) if info["name"].rstrip("/") != folder]
    named = [(info["name"].rstrip("/").rpartition("/")[2], info) for info in infos]
    contents = FolderContents.of(filesystem, folder, ((name, info["type"] == "directory") for name, info in named))
    for name, info in named:
        if info["type"] == "file" and (file := File.described(filesystem, f"{folder}/{name}", info)).stamp:
            contents.described[name] = file
    return contents


def _list_on_disk(filesystem: Any, folder: str) -> FolderContents:
    with os.scandir(folder or "/") as entries:
        return FolderContents.of(filesystem, folder, ((entry.name, is_folder(entry)) for entry in entries))
