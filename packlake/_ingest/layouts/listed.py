"""The rows of the manifests inside a folder, kept on disk until the walk comes to their files."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from packlake._ingest.check.fields import simplified
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item, Source, nfc


class Listed:
    def __init__(self, filesystem: Any, source: Source) -> None:
        self._filesystem, self._source = filesystem, source
        self._db: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._db:
            self._db.close()

    def can_wait(self, item: Item) -> bool:
        return not item.fault and all(type(f) is File and f.filesystem is self._filesystem for f in item.files)

    def claim(self, item: Item) -> None:
        """Its files are no samples of their own."""
        if self._db is None:
            self._db = sqlite3.connect("")  # a temporary file
            self._db.executescript(
                "CREATE TABLE rows (path BLOB PRIMARY KEY, row); CREATE TABLE claimed (path BLOB PRIMARY KEY);"
            )
        paths = [[_path(file.path)] for file in item.files if type(file) is File]
        self._db.executemany("INSERT OR IGNORE INTO claimed VALUES (?)", paths)

    def add(self, item: Item) -> bool:
        """False if its file is listed already."""
        assert self._db
        attached = {
            column: [file.path for file in files] if isinstance(files, list) else files.path
            for column, files in item.attached.items()
        }
        row = [item.key, item.media.path, item.fields, item.implied, attached, item.exported]
        values = _path(item.media.path), json.dumps(row, default=simplified)
        return self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?)", values).rowcount == 1

    def pop(self, path: str) -> Item | None:
        if self._db and (found := self._db.execute("SELECT row FROM rows WHERE path = ?", [_path(path)]).fetchone()):
            self._db.execute("DELETE FROM rows WHERE path = ?", [_path(path)])
            return self._item(found[0])
        return None

    def is_claimed(self, path: str) -> bool:
        return bool(self._db and self._db.execute("SELECT 1 FROM claimed WHERE path = ?", [_path(path)]).fetchone())

    def rest(self) -> Iterator[Item]:
        """The rows whose files the walk did not come to: they lie elsewhere, or have an unknown extension."""
        if self._db:
            yield from (self._item(row) for (row,) in self._db.execute("SELECT row FROM rows ORDER BY rowid"))

    def _item(self, row: str) -> Item:
        key, path, fields, implied, attached, exported = json.loads(row)
        item = Item(self._source, key, File.at(self._filesystem, path), fields, implied, exported=exported)
        for column, paths in attached.items():
            files = [File.at(self._filesystem, one) for one in (paths if isinstance(paths, list) else [paths])]
            item.attached[column] = files if isinstance(paths, list) else files[0]
        return item


def _path(path: str) -> bytes:
    return nfc(path).encode(errors="backslashreplace")
