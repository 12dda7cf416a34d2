"""Opening a lake and reading from it."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError
from packlake._lake.frames import to_frame
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.remote.disk_cache import checked_size
from packlake._lake.selections.binding import bind_for_selection, bind_sql
from packlake._lake.store.storage import PathLike, Storage

if TYPE_CHECKING:
    import polars as pl

    from packlake._lake.derived.entries import Entry
    from packlake._lake.selections.selection import Selection
    from packlake._lake.sql.params import Params


def open_for_reading(
    lake: PathLike,
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_size: int | str | None = None,
) -> BaseLake:
    """Open a lake as `packlake.open` does, for the rooms that may not import the public `Lake`."""
    return BaseLake(storage_of(lake, storage_options, cache_size), version)


def storage_of(lake: PathLike, storage_options: Mapping[str, Any] | None, cache_size: int | str | None) -> Storage:
    """Return the storage that these arguments of `packlake.open` describe."""
    cache_bytes = 0 if cache_size is None else checked_size(cache_size)
    return replace(Storage.at(lake, storage_options), cache_bytes=cache_bytes)


class BaseLake:
    """A handle that follows a lake's latest version, or stays at one, and reads from it.

    It is all that recipes, exports and conversions need. The public `Lake`, in `_api`, adds the methods that write.
    """

    def __init__(self, storage: Storage, version: int | str | None) -> None:
        self._storage, self._pinned = storage, version is not None
        self._seen = read_snapshot(storage, version)

    def __repr__(self) -> str:
        return f"<Lake {self._storage.root} at version {self.version}>"

    def _repr_html_(self) -> str:
        from packlake._lake.show.notebook import lake_html

        return lake_html(self._snapshot)

    @property
    def version(self) -> int:
        """The number of the version that this handle reads: the latest, unless it was opened at another."""
        return self._snapshot.version

    def select(
        self, sql: str | None = None, *, tables: Mapping[str, Any] | None = None, params: Params | None = None
    ) -> Selection:
        """Select the rows that a condition or a whole `SELECT … FROM samples` gives, pinned to the current version.

        Args:
            sql: that SQL, or "@NAME" for a ready-made query. None selects every sample. A video that `shots` has cut is
                left out, unless the SQL names `shots`.
            tables: further tables for the SQL, by name: selections, data frames, files, or lists (which become a
                column `id`).
            params: values for the SQL's placeholders: a dict for `$name`, or a list for `?`. Text stays text.
        """
        from packlake._lake.selections.selection import Selection

        return Selection(self._snapshot, *bind_for_selection(sql, tables, params))

    def sql(self, sql: str, *, tables: Mapping[str, Any] | None = None, params: Params | None = None) -> pl.DataFrame:
        """Run any SELECT over `samples`, and return its result. It cannot write, or read other files.

        Args:
            sql: a SELECT, a condition, or "@NAME" for a ready-made query.
            tables: further tables for the SQL, as in `Lake.select`.
            params: values for its placeholders, as in `Lake.select`.
        """
        return to_frame(self._query(sql, tables, params))

    def subset(self, name: str) -> Selection:
        """Select the rows that `Selection.save` has recorded, as they were then.

        Args:
            name: the name that they were saved under.
        """
        from packlake._lake.selections.selection import open_subset

        return open_subset(self._snapshot, name)

    def read(self, id: str) -> bytes:
        """Return a sample's media, exactly as it was ingested. A range of a video is cut, and comes as an mp4.

        Args:
            id: the sample's, as in "photos/cats/1.jpg".
        """
        from packlake._lake.sql.engine import connect
        from packlake._lake.store.blobs import read_blob
        from packlake._lake.store.cuts import cut_range

        with connect(self._snapshot, reveal=["_frame_index"]) as db:
            query = "SELECT id, media, duration, _frame_index FROM samples WHERE id = ?"
            found = db.sql(query, params=[unicodedata.normalize("NFC", str(id))]).to_arrow_table().to_pylist()
        if not found:
            raise PacklakeError(f'The lake has no sample "{id}". An id is source/key, as in "photos/cats/1.jpg".')
        try:
            if (media := found[0]["media"])["start_frame"] is None:
                return read_blob(self._storage, media)
            return cut_range(self._storage, found[0], media)[:]
        except BadSample as error:
            raise PacklakeError(f'The sample "{id}" is damaged: {error}. Ingest its source again.') from None

    def cached(
        self, name: str, revision: str | None = None, *, caption: str | None = None, id: str | None = None
    ) -> Entry | list[Entry]:
        """Look up an entry of a cache: a tensor, or a dict of them, on the CPU and without a batch axis.

        Args:
            name: the cache's name.
            revision: needed only if the cache has several.
            caption: gives the entry of this text, in a cache of captions. That of "" is always there.
            id: gives a list of the entries of this sample's media, in a cache of pixels: one for each crop and window.
        """
        from packlake._lake.derived.entries import entries_of_sample, entry_of_caption

        if (caption is None) == (id is None):
            raise PacklakeError('cached takes either caption= or id=, as in lake.cached("t5", caption="").')
        if id is None:
            return entry_of_caption(self._snapshot, name, revision, caption)
        return entries_of_sample(self._snapshot, name, revision, id)

    @property
    def _snapshot(self) -> Snapshot:
        """The version to read now. A handle that is not pinned looks for a newer one each time."""
        if not self._pinned and not self._seen.is_latest():
            self._seen = read_snapshot(self._storage)
        return self._seen

    def _writable(self) -> Storage:
        """Return the storage to write to, or refuse if this handle is pinned to a version."""
        if self._pinned:
            raise PacklakeError(f"This lake was opened at version {self.version}. To change it, open it without one.")
        return self._storage

    def _query(self, sql: str, tables: Mapping[str, Any] | None = None, params: Params | None = None) -> pa.Table:
        """Do what `sql` does, and return the result as Arrow."""
        from packlake._lake.sql.querying import stream_query

        (sql,), named = bind_sql([sql], tables, params)
        with stream_query(self._snapshot, sql, named) as reader:
            return reader.read_all()
