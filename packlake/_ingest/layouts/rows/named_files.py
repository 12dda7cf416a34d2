"""The files that a row names by their paths: its media, and further ones such as a mask."""

from __future__ import annotations

import os
import re
from typing import Any

from packlake._ingest.find.field_names import flatten, plain_name
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import MEDIA_EXTENSIONS, TENSOR_EXTENSIONS, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.keys import fill_pattern, key_text
from packlake._ingest.layouts.roles import BlobRoles, NamedBlob
from packlake._ingest.layouts.rows.held_blobs import HeldBlobs
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import (
    GENERAL_PATH_NAMES,
    PATH_LIST_NAMES,
    PATH_NAMES,
    TableRow,
)

_FURTHER_PATH = re.compile(r"(?P<column>.+?)_(?P<ending>path|file_name)s?(?P<number>_\d+)?")


class NamedFiles:
    """Finds the fields of rows that hold paths, and the files that those mean."""

    def __init__(self, scan: SourceScan, paths: PathFinder, roles: BlobRoles, held: HeldBlobs) -> None:
        self._scan, self._paths, self._roles, self._held = scan, paths, roles, held
        self._asked = set(map(plain_name, scan.settings.blobs))
        self._examined: set[str] = set()
        """The fields that have been tried for paths, although neither their name nor an option says so."""

    def media_field(self, item: Item, blobs: list[NamedBlob]) -> tuple[str, list[str]] | None:
        """Return the name and the paths of the field that says where the media is, unless the row holds it itself."""
        wanted = self._scan.settings.media
        if wanted and "{" in wanted:
            return "", [fill_pattern("--media", wanted, item.fields)]
        names = (plain_name(wanted),) if wanted else (*PATH_NAMES, *PATH_LIST_NAMES)
        fields = {plain: (name, value) for name, value in flatten(item.fields) if (plain := plain_name(name)) in names}
        found = [(fields[n][0], paths) for n in names if n in fields and (paths := _as_paths(fields[n][1]))]
        found = [pair for pair in found if wanted or plain_name(pair[0]) in PATH_NAMES or _names_a_blob(pair[1][0])]
        if not found:
            return None
        if wanted or item.exported:
            is_held = any(item.exported or plain_name(blob.name) == names[0] for blob in blobs)
            return None if is_held else found[0]
        if any(
            not blob.is_tensor and self._held.is_for_blobs(blob.name) and plain_name(blob.name) not in self._asked
            for blob in blobs
        ):
            return None
        found.sort(key=lambda pair: split_name(pair[1][0])[1] not in MEDIA_EXTENSIONS)
        others = [pair for pair in found[1:] if plain_name(pair[0]) in GENERAL_PATH_NAMES]
        if not others and not blobs:
            return found[0]
        there = next((pair for pair in (found[0], *others) if self._paths.find(pair[1][0])[1]), None)
        return there or (None if blobs else found[0])

    def take_media(self, item: Item, row: TableRow, name: str, paths: list[str], blobs: list[NamedBlob]) -> str:
        """Set the item's media from the `paths` of the field `name`, and return its key."""
        found = [self._paths.find(written, row.folder) for written in paths]
        item.fields.pop(name, None)
        for written, (_, file) in zip(paths, found, strict=True):
            item.fault = item.fault or (None if file else self._paths.not_found(written))
        item.media = found[0][1] or item.media
        blobs += self._roles.rest_of(name, [file for _, file in found[1:] if file])
        return found[0][0]

    def take_further(self, item: Item, row: TableRow, main: str | None, blobs: list[NamedBlob]) -> None:
        """Take the files that --blob names, and in a manifest those of fields such as control_path."""
        for name, value in list(item.fields.items()):
            plain = plain_name(str(name))
            match = _FURTHER_PATH.fullmatch(plain) if main is not None else None
            is_asked = plain in self._asked
            entries = _as_paths(value) if is_asked or match or name not in self._examined else []
            if not entries or not (is_asked or all(map(_names_a_blob, entries))):
                continue
            is_listed = bool(match and match["ending"] == "file_name" and main == "file_name")
            if not is_asked and (main is None or (item.exported and not is_listed)):
                continue
            files = [self._paths.find(entry, row.folder)[1] for entry in entries]
            if not (is_asked or match):
                self._examined.add(name)
                if all(file and file.path != item.media.path for file in files):
                    self._scan.report._note(
                        f'"{name}" names files, and is stored as text. --blob "{name}" stores the files; '
                        f'in a lake that has the text already, add --rename "{name}={name}_file" --prune.'
                    )
                continue
            column = name[: len(match["column"])] + (match["number"] or "") if match else name
            if all(files):
                found = [file for file in files if file]
                blobs.append(NamedBlob(name, column, False, found if isinstance(value, list) else found[0]))
                del item.fields[name]
            elif is_asked or (
                match and (match["column"] in ("control", "mask") or (is_listed and match["column"] != "original"))
            ):
                item.fault = item.fault or self._paths.not_found(entries[files.index(None)])
            else:
                self._scan.report._note(f'Where the file in "{name}" is not there, only its path is stored.')


def _names_a_blob(value: Any) -> bool:
    return isinstance(value, str) and split_name(value.strip())[1] in MEDIA_EXTENSIONS | TENSOR_EXTENSIONS


def _as_paths(value: Any) -> list[str]:
    """Return the paths in a field: one, several, or none if it holds something else. A number may be a file's stem."""
    entries = [
        os.fspath(v) if isinstance(v, os.PathLike) else v for v in (value if isinstance(value, list) else [value])
    ]
    if isinstance(value, list) and not all(isinstance(entry, str) for entry in entries):
        return []
    return [entry if isinstance(entry, str) else text for entry in entries if (text := key_text(entry))]
