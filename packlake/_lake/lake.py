"""The handle to a lake."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError, check_whole
from packlake._lake.blobs import read_blob
from packlake._lake.selection import Selection
from packlake._lake.snapshot import Snapshot, log_name, read_snapshot
from packlake._lake.storage import PathLike, Storage
from packlake._lake.tables import named_tables

if TYPE_CHECKING:
    import polars as pl

    from packlake._lake.annotate import AnnotateReport


def open(lake: PathLike, *, version: int | None = None) -> Lake:
    """Open a lake: at `version` for good, or else following its latest version."""
    return Lake(Storage.at(lake), None if version is None else check_whole("version", version, least=0))


class Lake:
    """Made by `packlake.open`. It holds no connection, so it can be pickled and can cross a fork."""

    def __init__(self, storage: Storage, version: int | None) -> None:
        self._storage, self._pinned = storage, version is not None
        self._seen = read_snapshot(storage, version)

    def __repr__(self) -> str:
        return f"<Lake {self._storage.root} at version {self.version}>"

    @property
    def version(self) -> int:
        return self._snapshot.version

    def select(self, sql: str | None = None, *, tables: Mapping[str, Any] | None = None) -> Selection:
        """The rows that a predicate or a whole `SELECT … FROM samples` gives, pinned to the current version.

        Args:
            sql: None selects every sample.
            tables: further tables for the SQL, by name: data frames, files, or lists (which become a column `id`).
        """
        return Selection(self._snapshot, sql, named_tables(tables))

    def sql(self, sql: str, *, tables: Mapping[str, Any] | None = None) -> pl.DataFrame:
        """The result of any SELECT over `samples`. It cannot write, or read other files."""
        import polars as pl

        return pl.DataFrame(self._query(sql, tables))

    def read(self, id: str) -> bytes:
        """A sample's media, exactly as it was ingested."""
        from packlake._lake.engine import connect

        with connect(self._snapshot) as db:
            found = db.execute(
                "SELECT media FROM samples WHERE id = ?", [unicodedata.normalize("NFC", str(id))]
            ).fetchall()
        if not found:
            raise PacklakeError(f'The lake has no sample "{id}". An id is source/key, as in "photos/cats/1.jpg".')
        try:
            return read_blob(self._storage, found[0][0])
        except BadSample as error:
            raise PacklakeError(f'The sample "{id}" is damaged: {error}. Restore that pack from a copy.') from None

    def annotate(self, table: Any, *, on: str = "id", encoding: str | None = None) -> AnnotateReport:
        """Add or change columns for the samples that the table's rows match. Media is not touched.

        Args:
            table: a Polars, Arrow or pandas table, a dict of lists, a list of dicts, or the path of a CSV, TSV, JSON,
                JSON Lines or Parquet file.
            on: the column, in both the table and the lake, that says which sample a row belongs to.
            encoding: of a text file that is not Unicode; by default it is guessed, and the report says so.
        """
        from packlake._lake.annotate import annotate

        if self._pinned:
            raise PacklakeError(f"This lake was opened at version {self.version}. To change it, open it without one.")
        return annotate(self._storage, table, on, encoding)

    @property
    def _snapshot(self) -> Snapshot:
        if not self._pinned and self._storage.filesystem.exists(self._storage.path(log_name(self._seen.version + 1))):
            self._seen = read_snapshot(self._storage)
        return self._seen

    def _query(self, sql: str, tables: Mapping[str, Any] | None = None) -> pa.Table:
        from packlake._lake.querying import stream_query

        with stream_query(self._snapshot, sql, named_tables(tables)) as reader:
            return reader.read_all()
