"""Further files of a sample (masks, control images, tensors, captions), matched by its exact stem."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from packlake._errors import PacklakeError, counted
from packlake._ingest.find.files import File, list_names, origin_of
from packlake._ingest.find.items import (
    CAPTION_EXTENSIONS,
    MEDIA_EXTENSIONS,
    TENSOR_EXTENSIONS,
    Item,
    nfc,
    split_name,
)
from packlake._lake.schema import clean_name, user_column
from packlake._lake.store.storage import PathLike, locate

_EXTENSIONS = MEDIA_EXTENSIONS | TENSOR_EXTENSIONS | set(CAPTION_EXTENSIONS)


class _Rule:
    """A folder, or a pattern with {stem} and perhaps {n}, which may have a folder in front."""

    def __init__(self, column: str, where: PathLike, filesystem: Any, root: str) -> None:
        if not isinstance(column, str) or user_column(clean_name(column)) != column:
            raise PacklakeError(f"{column!r} cannot name an attached column. Choose a name that is not packlake's own.")
        text = str(where)
        folder, pattern = posixpath.split(text) if "{stem}" in text else (text, "{stem}")
        if (
            "{" in folder
            or pattern.count("{stem}") != 1
            or re.search(r"[{}]", re.sub(r"\{(stem|n)\}", "", pattern, count=2))
        ):
            raise PacklakeError(f'attach takes a folder, or a file name with {{stem}} and perhaps {{n}}, not "{text}".')
        self.column, self.is_list = column, "{n}" in pattern
        stem, extension = split_name(pattern)
        self._extensions = {extension} if extension in _EXTENSIONS else _EXTENSIONS
        escaped = re.escape(stem if extension in _EXTENSIONS else nfc(pattern))
        self._pattern = re.compile(escaped.replace(r"\{stem\}", "(?P<stem>.+)").replace(r"\{n\}", r"(?P<n>\d+)"))
        self.filesystem, self.folder = filesystem, None
        if folder:
            places = [(filesystem, posixpath.normpath(posixpath.join(root, folder))), locate(folder)]
            found = [place for place in places if place[0].isdir(place[1])]
            if not found:
                raise PacklakeError(f'The folder "{folder}" to attach as "{column}" is neither in {root} nor here.')
            self.filesystem, self.folder = found[0]
        self._listed: tuple[str, dict[str, list[str]]] = ("", {})

    def names_in(self, folder: str) -> dict[str, list[str]]:
        """Stem → its files, by number."""
        if self._listed[0] != folder:
            found: dict[str, list[tuple[int, str]]] = {}
            for name in list_names(self.filesystem, folder) if self.filesystem.isdir(folder) else []:
                stem, extension = split_name(name)
                if extension in self._extensions and (match := self._pattern.fullmatch(stem)):
                    found.setdefault(match["stem"], []).append((int(match["n"]) if self.is_list else 0, name))
            self._listed = folder, {stem: [name for _, name in sorted(names)] for stem, names in found.items()}
        return self._listed[1]


class Attachments:
    def __init__(self, attach: Mapping[str, PathLike], filesystem: Any, root: str) -> None:
        self._rules = [_Rule(column, where, filesystem, root) for column, where in attach.items()]
        self._lacking: Counter[str] = Counter()

    @property
    def folders(self) -> list[str]:
        """What these hold is attached, and is no sample."""
        return [origin_of(rule.filesystem, rule.folder) for rule in self._rules if rule.folder]

    def claimed(self, folder: str, media: list[str]) -> set[str]:
        """The files of this folder that belong to a sample beside them."""
        return {
            found
            for rule in self._rules
            if rule.folder is None
            for name in media
            for found in _names_for(rule, folder, name)
            if found != name
        }

    def add_to(self, item: Item) -> None:
        for rule in self._rules:
            is_loose = type(item.media) is File  # a sample in a shard or table goes by its key
            folder, own_name = posixpath.split(item.media.path if is_loose else item.key)
            if rule.folder is not None:
                depth = item.key.count("/")
                folder = "/".join([rule.folder, *(folder.split("/")[-depth:] if depth else [])])
            names = _names_for(rule, folder, own_name) if is_loose or rule.folder else []
            paths = [f"{folder}/{name}" for name in names]
            files = [File.at(rule.filesystem, path) for path in paths if path != item.media.path]
            blobs = [file for file in files if split_name(file.name)[1] not in CAPTION_EXTENSIONS]
            if len(blobs or files) > 1 and not (rule.is_list and blobs):
                item.fault = f'both {files[0].name} and {files[1].name} could be its "{rule.column}"; remove one'
            elif blobs:
                item.attached[rule.column] = blobs if rule.is_list else blobs[0]
            elif files:
                item.texts[rule.column] = files[0]
            else:
                self._lacking[rule.column] += 1

    def notes(self) -> list[str]:
        return [f'No file to attach as "{name}" for {counted(n, "sample")}.' for name, n in self._lacking.items()]


def _names_for(rule: _Rule, folder: str, media_name: str) -> list[str]:
    """The files named after the whole name (a.jpg.png), else those named after the stem."""
    names = rule.names_in(folder)
    return names.get(nfc(media_name)) or names.get(split_name(media_name)[0], [])
