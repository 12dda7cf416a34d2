"""The rows of manifests, kept on disk until their files' turn comes."""

from __future__ import annotations

import io
import os
import pickle
import posixpath
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import groupby
from typing import Any

from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.files import ArchiveTree, File, RemoteFile
from packlake._ingest.find.items import Item, Settings, Source
from packlake._ingest.find.names import nfc
from packlake._ingest.layouts.rows.merging import held_picture, merge_rows
from packlake._lake.store.storage import is_local

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (folder, name, item);
CREATE INDEX by_path ON rows (folder, name);
CREATE TABLE claimed (folder, name, PRIMARY KEY (folder, name)) WITHOUT ROWID;
"""
_OUTSIDE = "real:"


class WaitingRows:
    """The items of rows by the path of their media, in a temporary database.

    `root` is the folder on this machine whose walk will ask for them. A row may spell the path of a file in there
    another way, past a symbolic link. So paths outside `root` wait under their real folder, marked by `_OUTSIDE`.
    """

    def __init__(self, settings: Settings, root: str | None = None) -> None:
        self._settings, self._root = settings, root
        self._has_outside, self._real_path = False, lru_cache(64)(os.path.realpath)
        self.doubts: dict[str, str | None] = {}
        """Folder with a manifest → the first row there that could not be read."""
        self._db: sqlite3.Connection | None = None
        self._shared: dict[int, Any] = {}
        """What items refer to and is not written with them: sources, filesystems and archives."""

    def close(self) -> None:
        """Delete the database."""
        if self._db:
            self._db.close()

    def add(self, item: Item) -> bool:
        """Keep a row, and note that its files are no samples of their own. Return False if it has none to wait for."""
        if self._db is None:
            self._db = sqlite3.connect("", check_same_thread=False)  # a temporary file
            self._db.executescript(_TABLES)
        further = [self._place_of(file) for file in item.files[1:] if not isinstance(file, HeldFile)]
        if further:
            self._db.executemany("INSERT OR IGNORE INTO claimed VALUES (?, ?)", further)
        if isinstance(item.media, HeldFile):
            return False
        self._shared |= {id(file.filesystem): file.filesystem for file in item.files if file.filesystem}
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        pickler.shared = self._shared
        try:
            pickler.dump(item)
        except (pickle.PicklingError, TypeError, AttributeError):
            return False  # a value from Python, which will be rejected as one that cannot be stored
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?)", (*self._place_of(item.media), pickled.getvalue()))
        return True

    def names_in(self, folder: str) -> tuple[set[str], set[str]]:
        """Return the names, in NFC, of the folder's files that are the media of rows, and of their further files."""

        def names(table: str) -> set[str]:
            found = self._ask(f"SELECT name FROM {table} WHERE folder = ?", _place(f"{folder}/")[:1])
            return {name.decode(errors="surrogatepass") for (name,) in found}

        if self._has_outside:
            spellings = tuple(_place(f"{path}/")[0] for path in (folder, _OUTSIDE + os.path.realpath(folder)))
            for table in ("rows", "claimed"):
                self._ask(f"UPDATE OR IGNORE {table} SET folder = ? WHERE folder = ?", spellings)
        return names("rows"), names("claimed")

    def pop(self, path: str) -> list[Item]:
        """Remove the rows that name this file, and return their samples."""
        rows = self._ask("SELECT item FROM rows WHERE folder = ? AND name = ? ORDER BY rowid", _place(path))
        items = self._merged(row for (row,) in rows)
        self._ask("DELETE FROM rows WHERE folder = ? AND name = ?", _place(path))
        return items

    def forget(self, folder: str) -> None:
        """Drop the rows for the files at any depth below a folder."""
        top = _place(f"{folder}/")[0]
        self._ask("DELETE FROM rows WHERE folder = ?1 OR substr(folder, 1, length(?2)) = ?2", (top, top + b"/"))

    def rest(self) -> Iterator[Item]:
        """Yield the samples that have not been popped, in the order of their first rows."""
        first = "SELECT min(rowid) FROM rows GROUP BY folder, name ORDER BY 1"
        same = "SELECT b.item FROM rows a JOIN rows b USING (folder, name) WHERE a.rowid = ? ORDER BY b.rowid"
        for number in self._ask(first, ()):
            yield from self._merged(row for (row,) in self._ask(same, number))

    def doubt_about(self, folder: str) -> str | None:
        """Return an unreadable row of a manifest in this folder or above it."""
        return next((row for top, row in self.doubts.items() if row and f"{folder}/".startswith(f"{top}/")), None)

    def _place_of(self, file: File) -> tuple[bytes, bytes]:
        is_outside = self._root is not None and not file.path.startswith(f"{self._root}/")
        if not (is_outside and type(file) is File and is_local(file.filesystem)):
            return _place(file.path)
        self._has_outside = True
        return _place(f"{_OUTSIDE}{self._real_path(posixpath.dirname(file.path))}/{file.name}")

    def _ask(self, query: str, values: tuple[Any, ...]) -> Iterable[tuple[Any, ...]]:
        return self._db.execute(query, values) if self._db else ()

    def _merged(self, rows: Iterable[bytes]) -> list[Item]:
        by_key: dict[object, list[Item]] = {}
        for row in rows:
            unpickler = _Unpickler(io.BytesIO(row))
            unpickler.shared = self._shared
            item = unpickler.load()
            by_key.setdefault((item.key, item.times, item.row and item.fault and item.row), []).append(item)
        return [merge_rows(items, self._settings) for items in by_key.values()]


class _Pickler(pickle.Pickler):
    """Writes an item without the `shared` objects that it refers to."""

    shared: dict[int, Any]

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Source | ArchiveTree | RemoteFile):
            self.shared[id(value)] = value
        return id(value) if id(value) in self.shared else None


class _Unpickler(pickle.Unpickler):
    """Reads an item, and gives it back its `shared` objects."""

    shared: dict[int, Any]

    def persistent_load(self, number: int) -> Any:
        return self.shared[number]


def one_per_picture(items: Iterable[Item], settings: Settings) -> Iterator[Item]:
    """Join the rows of each picture: anywhere in the table if they name a file, and side by side if they hold it."""
    with closing(WaitingRows(settings)) as waiting:
        unlisted = (item for item in items if not waiting.add(item))
        for _, same in groupby(unlisted, held_picture):
            yield merge_rows(list(same), settings)
        yield from waiting.rest()


def _place(path: str) -> tuple[bytes, bytes]:
    folder, _, name = nfc(path).encode(errors="surrogatepass").rpartition(b"/")
    return folder, name
