"""The archives that lie in a folder: which are read, and which member a path of a manifest means."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

from packlake._errors import BadSample
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File
from packlake._ingest.find.folders import FolderContents, list_folder
from packlake._ingest.find.names import MEDIA_EXTENSIONS, archive_stem, nfc, split_name


class ArchivesBeside:
    """The archives in which a manifest's missing files are looked for, as if each were unpacked where it lies."""

    def __init__(self, encoding: str | None, only: Collection[str] | None = None) -> None:
        self._encoding, self._only = encoding, only
        self.opened: dict[str, Archive] = {}
        self._holders: dict[str, dict[str, list[Archive]]] = {}
        """Folder → the first step of a path → the archives of the folder that have it, or are named so."""

    def find(self, filesystem: Any, folder: str, relative: str) -> File | None:
        """Return the member that a path means, looking in each folder on its way. Raises BadSample if two could be."""
        first, _, rest = nfc(relative).partition("/")
        found = []
        for archive in self._holders_in(filesystem, folder).get(first, ()):
            is_named = first in (archive.file.name, archive_stem(archive.file.name))
            paths = [f"{archive.file.path}/{inside}" for inside in (nfc(relative), rest)[: 1 + is_named]]
            found += [file for path in paths if (file := archive.find(path))][:1]
        if len(found) > 1:
            raise BadSample(f"both {found[0].path} and {found[1].path} could be meant; put the archive's name in front")
        if found or not rest or not filesystem.isdir(f"{folder}/{first}"):
            return found[0] if found else None
        return self.find(filesystem, f"{folder}/{first}", rest)

    def close(self) -> None:
        """Let go of the files of all archives that were opened."""
        for archive in self.opened.values():
            archive.close()

    def _holders_in(self, filesystem: Any, folder: str) -> dict[str, list[Archive]]:
        if folder not in self._holders:
            holders = self._holders[folder] = {}
            with suppress(OSError, ValueError):
                contents = list_folder(filesystem, folder)
                for name in archives_to_read(contents, self._only):
                    # The walk reports an archive that cannot be read.
                    with suppress(BadSample), closing(Archive(contents.file(name), self._encoding)) as archive:
                        self.opened[archive.file.path] = archive
                        top = list_folder(archive, archive.file.path)
                        for step in {*top.files, *top.folders, name, str(archive_stem(name))}:
                            holders.setdefault(step, []).append(archive)
        return self._holders[folder]


def archives_to_read(contents: FolderContents, only: Collection[str] | None) -> list[str]:
    """Return the names of the archives in a folder that count as shards.

    One beside loose media or a folder of its own name is most likely those same files, packed.
    """
    names = [name for name in contents.files if archive_stem(name) is not None]
    if only is not None:
        return [name for name in names if name in only]
    if names and any(split_name(name)[1] in MEDIA_EXTENSIONS for name in contents.files):
        return []
    return [name for name in names if archive_stem(name) not in contents.folders]
