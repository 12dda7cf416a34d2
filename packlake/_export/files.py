"""Writing, listing and moving the files below one folder, on a disk or in object storage."""

from __future__ import annotations

import os
import posixpath
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from packlake._lake.store.storage import Stat, is_local, stat_of
from packlake._media.file_bytes import Bytes, chunks


@dataclass(frozen=True)
class ExportFolder:
    """A folder that an export writes to. Names are relative to `root`, and no method follows a link below it."""

    filesystem: Any
    root: str
    storage_options: Mapping[str, Any] | None

    @property
    def url(self) -> str:
        """The folder's path, or its URL if it is remote."""
        return self.root if is_local(self.filesystem) else self.filesystem.unstrip_protocol(self.root)

    def below(self, name: str) -> ExportFolder:
        """Return a folder inside this one, which need not exist."""
        return replace(self, root=f"{self.root}/{name}")

    def create(self, name: str) -> BinaryIO:
        """Open a new file. `name` is made of `safe_name`s."""
        path = f"{self.root}/{name}"
        if not is_local(self.filesystem):
            return self.filesystem.open(path, "wb")
        os.makedirs(posixpath.dirname(path), exist_ok=True)
        return open(path, "xb")  # two names that this filesystem takes for one are an error, and no loss

    def write(self, name: str, data: Bytes) -> None:
        """Write a new file whole."""
        with self.create(name) as file:
            file.writelines(chunks(data))

    def read(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if there is no such file."""
        try:
            return self.filesystem.cat_file(f"{self.root}/{name}")
        except FileNotFoundError:
            return None

    def sizes(self) -> dict[str, int]:
        """Return the size of every file at any depth, by name."""
        return {name: stat.size for name, stat in self.stats().items()}

    def stats(self) -> dict[str, Stat]:
        """Return the size of every file at any depth and when it was written, by name. A link counts as a file."""
        if not is_local(self.filesystem):
            self.filesystem.invalidate_cache()
            found = self.filesystem.find(self.root, detail=True).items()
            return {
                path.removeprefix(f"{self.root}/"): stat_of(info)
                for path, info in found
                if info["type"] == "file" and not path.endswith("/")  # some tools store a folder as an object
            }
        stats: dict[str, Stat] = {}
        with suppress(FileNotFoundError), os.scandir(self.root) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        stat = entry.stat(follow_symlinks=False)
                        stats[entry.name] = Stat(stat.st_size, stat.st_mtime_ns)
                elif entry.name != "lost+found":  # at the top of a mounted disk, and only root may open it
                    stats |= {f"{entry.name}/{name}": stat for name, stat in self.below(entry.name).stats().items()}
        return stats

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.rm_file(f"{self.root}/{name}")

    def delete_all(self) -> None:
        """Delete the folder with all that it holds."""
        if is_local(self.filesystem):
            shutil.rmtree(self.root, ignore_errors=True)
        else:
            for name in self.sizes():
                self.delete(name)

    def abort_uploads(self) -> None:
        """Free the parts of uploads to this folder that were never finished."""
        if not is_local(self.filesystem):
            self.filesystem.abort_uploads(self.root, lambda path, began: True)

    def delete_if_empty(self, folders: Iterable[str]) -> None:
        """Delete those of these folders that are empty. Object storage has none, so nothing happens there."""
        for name in sorted(folders, reverse=True) if is_local(self.filesystem) else ():
            with suppress(OSError):
                os.rmdir(posixpath.join(self.root, name))

    def move(self, name: str, target: ExportFolder) -> None:
        """Give a file the same name in another folder. A file that has already gone from here is passed over."""
        old, new = f"{self.root}/{name}", f"{target.root}/{name}"
        with suppress(FileNotFoundError):
            if is_local(self.filesystem):
                os.makedirs(posixpath.dirname(new), exist_ok=True)
                os.replace(old, new)
            else:
                self.filesystem.cp_file(old, new)
                self.filesystem.rm_file(old)
