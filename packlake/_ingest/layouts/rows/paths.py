"""Paths as manifests spell them: relative or absolute, from Windows or another machine, with or without extension."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from functools import lru_cache
from typing import Any

from packlake._errors import BadSample, PacklakeError, StorageFailure
from packlake._ingest.find.files import ArchiveTree, File, Location, origin_of
from packlake._ingest.find.folders import list_folder
from packlake._ingest.find.names import MEDIA_EXTENSIONS, nfc, split_name, without_query
from packlake._ingest.find.scan import SourceScan

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def find_file(filesystem: Any, path: str) -> File | None:
    """Return the file at a path, with accents in either Unicode form, or None."""
    spellings = [path]
    if not path.isascii():
        cuts = [found.end() for found in re.finditer("/", path)]  # the folders that lead there are spelled rightly
        spellings += [path[:at] + unicodedata.normalize(form, path[at:]) for at in cuts for form in ("NFC", "NFD")]
    return next((file for spelling in dict.fromkeys(spellings) if (file := File.find(filesystem, spelling))), None)


class PathFinder:
    """Finds the files that rows name, from the folder `base` or from --root."""

    def __init__(self, base: Location, scan: SourceScan, *, of_manifest: bool = False) -> None:
        """A manifest's files are also looked for in the archives on their way, and its keys may begin with ../."""
        self._filesystem, self._base = scan.root or base
        self._base, self._scan = self._base.rstrip("/"), scan
        self._of_manifest = of_manifest
        self._in_archives = of_manifest and not isinstance(self._filesystem, ArchiveTree)
        self._moved_from: str | None = None
        self._stems = lru_cache(4)(self._list_stems)

    def find(self, written: str, also_in: str | None = None) -> tuple[str, File | None]:
        """Return a path's key and its file. Without a file, the key is the one it would have. a.jpg finds a.JPG too."""
        stem, _, extension = written.strip().rpartition(".")
        found = self._find(written.strip(), also_in)
        if found[1] or "://" in written or extension.lower() not in MEDIA_EXTENSIONS:
            return found
        other = self._find(f"{stem}.{extension.upper() if extension.islower() else extension.lower()}", also_in)
        return other if other[1] else found

    def _find(self, text: str, also_in: str | None) -> tuple[str, File | None]:
        if "://" in text:
            try:
                filesystem, path = self._scan.locate(text)
            except StorageFailure:
                raise
            except PacklakeError as error:
                raise BadSample(str(error)) from None
            return self._key(filesystem, path), find_file(filesystem, path)
        text = posixpath.normpath(text.replace("\\", "/"))
        if _ABSOLUTE.match(text):
            file = self._moved(text) or self._at(text)
            path = text
        else:
            path = self._below(self._base, text)
            file = self._at(path) or (self._at(self._below(also_in, text)) if also_in else None)
            if not file and self._in_archives and not text.startswith(".."):
                return self._key(self._filesystem, path), self._scan.archives.find(self._filesystem, self._base, text)
            if self._of_manifest and text.startswith("../") and not path.startswith(f"{self._base}/"):
                return nfc(posixpath.relpath(file.path if file else path, self._base)), file
        return self._key(self._filesystem, file.path if file else path), file

    def not_found(self, written: str) -> str:
        """Return the reason for rejecting a row whose file is not there."""
        written = written if len(written) <= 200 else f"{written[:100]}…{written[-60:]}"
        if _ABSOLUTE.match(written.strip().replace("\\", "/")) or "://" in written:
            return f"the file {written} is not there; if the data has moved, name its folder with --root"
        return f"the file {written} is not in {self._base}; --root names the folder that paths start from"

    @staticmethod
    def _below(folder: str, relative: str) -> str:
        protocol, mark, rest = folder.rpartition("://")
        return protocol + mark + posixpath.normpath(f"{rest}/{relative}")

    def _key(self, filesystem: Any, path: str) -> str:
        if path.startswith(self._base + "/"):
            return nfc(without_query(path)[len(self._base) + 1 :])
        if "://" in path:
            return nfc(origin_of(filesystem, path).partition("://")[2])
        return nfc(path.lstrip("/"))

    def _moved(self, path: str) -> File | None:
        """Look for an absolute path under --root. All lose one beginning: a lost file must not get another's pixels."""
        if self._scan.root is None or path.startswith(self._base + "/"):
            return None
        if self._moved_from is not None:
            rest = path.removeprefix(self._moved_from)
            return self._at(f"{self._base}/{rest}") if rest != path else None
        if self._at(path):
            return None
        for cut in re.finditer("/", path):
            if file := self._at(f"{self._base}/{path[cut.end() :]}"):
                self._moved_from = path[: cut.end()]
                self._scan.report._note(f"Paths that begin with {self._moved_from} are looked for in {self._base}.")
                return file
        return None

    def _at(self, path: str) -> File | None:
        """Return the file at a path, which may lack its extension."""
        file = find_file(self._filesystem, path)
        if (file and file.size >= 0) or split_name(path)[1] in MEDIA_EXTENSIONS:
            return file
        folder, stem = posixpath.split(path)
        names = self._stems(folder).get(nfc(stem), [])
        if len(names) > 1:
            raise BadSample(f"both {names[0]} and {names[1]} could be meant; give the extension")
        return File.at(self._filesystem, f"{folder}/{names[0]}") if names else file

    def _list_stems(self, folder: str) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        try:
            names = list_folder(self._filesystem, folder).files
        except (OSError, ValueError):
            names = []
        for name in names:
            stem, extension = split_name(name)
            if extension in MEDIA_EXTENSIONS:
                stems.setdefault(stem, []).append(name)
        return stems
