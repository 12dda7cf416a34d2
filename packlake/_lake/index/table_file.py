"""Getting a checked copy of one of a lake's Parquet files onto this machine, where DuckDB and Arrow read it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import NamedTuple

from packlake._lake.index import checksums
from packlake._lake.local import cache_folder
from packlake._lake.store.storage import Storage

REQUEST_BYTES = 16 << 20
"""How much of a remote file one request fetches."""


class TableFile(NamedTuple):
    """A file of rows that never changes: an index file, or the file of a subset or of a record of edits."""

    storage: Storage
    table_id: str
    folder: str
    name: str
    size: int
    rows: int | None
    """How many rows it was written with, if that is known."""

    @property
    def stored_path(self) -> str:
        """The file's path or URL in the lake."""
        return self.storage.path(f"{self.folder}/{self.name}")

    @property
    def local_path(self) -> str:
        """Where `checked_path` finds or puts the file: a prefix of one length for a table's files, and the name."""
        return str(self._download_folder() / self.name) if self.storage.is_remote else self.stored_path

    def checked_path(self) -> str:
        """Return `local_path` once the file lies there as it was written, or raise `DamagedFile`.

        A remote file is downloaded and checked once per machine, and the cache folder watches over the copy.
        """
        if self.storage.is_remote:
            cache_folder.fill(self._download_folder(), self._download)
        else:
            checksums.check_once(self.stored_path, self.name, self.size, self.rows)
        return self.local_path

    def check_stored(self) -> None:
        """Raise `DamagedFile` unless the lake's own file is sound now. No copy or earlier check is trusted."""
        if self.storage.is_remote:
            with tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as folder:
                self._download(Path(folder))
        else:
            checksums.check(self.stored_path, self.name, self.size, self.rows)

    def _download_folder(self) -> Path:
        return cache_folder.result_path("index file", self.table_id, self.name)

    def _download(self, folder: Path) -> cache_folder.Facts:
        from packlake._lake.store.byte_ranges import ByteRange, BytesLost, fetch

        copy = folder / self.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            with copy.open("wb") as file:
                for at in range(0, self.size, REQUEST_BYTES):
                    wanted = ByteRange(f"{self.folder}/{self.name}", at, min(REQUEST_BYTES, self.size - at))
                    file.write(fetch(self.storage, wanted))
        except BytesLost:
            raise checksums.DamagedFile("it is missing or cut off") from None
        checksums.check(str(copy), self.name, self.size, self.rows)
        return {}
