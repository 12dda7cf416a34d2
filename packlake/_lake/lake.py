"""The part of a lake's handle that needs nothing but the stored lake: selecting, editing and upkeep."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError, check_flag, check_number, check_whole
from packlake._lake.frames import to_frame
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.remote.disk_cache import checked_size
from packlake._lake.selections.binding import bind_for_selection, bind_sql
from packlake._lake.selections.selection import Selection, open_subset
from packlake._lake.store.blobs import read_blob
from packlake._lake.store.storage import PathLike, Storage

if TYPE_CHECKING:
    import polars as pl

    from packlake._lake.derived.entries import Entry
    from packlake._lake.edit.annotating.writing import AnnotateReport
    from packlake._lake.edit.deleting import DeleteReport
    from packlake._lake.edit.undoable.calls import RetagReport, UndoReport
    from packlake._lake.sql.params import Params
    from packlake._lake.upkeep.compact import CompactReport
    from packlake._lake.upkeep.reindex import ReindexReport
    from packlake._lake.upkeep.vacuum import VacuumReport
    from packlake._lake.upkeep.verify import VerifyReport


class BaseLake:
    """A handle to a lake, with the methods that need no other room. The public `Lake` adds those that do."""

    def __init__(
        self,
        lake: PathLike,
        *,
        version: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        cache_bytes = 0 if cache_size is None else checked_size(cache_size)
        self._storage = replace(Storage.at(lake, storage_options), cache_bytes=cache_bytes)
        self._pinned = version is not None
        self._seen = read_snapshot(self._storage, version)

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
        return open_subset(self._snapshot, name)

    def subsets(self) -> pl.DataFrame:
        """List each named subset's `name`, `rows` and `version`, when it was `saved`, and its `sql`."""
        from packlake._lake.index.subsets import list_subsets

        return to_frame(list_subsets(self._snapshot))

    def remove_subset(self, name: str) -> None:
        """Forget a named subset, so that a vacuum may remove its version. No sample is deleted.

        Args:
            name: the name that it was saved under.
        """
        from packlake._lake.index.subsets import remove_subset

        remove_subset(self._writable(), name)

    def read(self, id: str) -> bytes:
        """Return a sample's media, exactly as it was ingested. A range of a video is cut, and comes as an mp4.

        Args:
            id: the sample's, as in "photos/cats/1.jpg".
        """
        from packlake._lake.sql.engine import connect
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

    def annotate(
        self,
        table: Any = None,
        *,
        on: str = "id",
        encoding: str | None = None,
        pictures: str | Sequence[str] = (),
        set: Mapping[str, str] | None = None,
        where: str | None = None,
        tables: Mapping[str, Any] | None = None,
        params: Params | None = None,
        drop: str | Sequence[str] | None = None,
    ) -> AnnotateReport:
        """Set columns from a table or from SQL, or drop some. Media is not touched.

        Args:
            table: a Polars, Arrow or pandas table, a dict of lists, a list of dicts, or the path of a CSV, TSV, JSON,
                JSON Lines or Parquet file. In Python a value may also be a Pillow image, an array or a tensor.
            on: the column, in both the table and the lake, that says which sample a row belongs to.
            encoding: how to read a text file without a byte-order mark; by default UTF-8.
            pictures: the table's columns whose arrays, bytes or paths are pictures, such as depths or masks. Pillow
                images, and arrays of their samples' own size, are so without it.
            set: column → a SQL expression, such as {"pixels": "width * height"}.
            where: the samples that `set` applies to; by default all.
            tables: further tables for `set` and `where`, as in `select`.
            params: values for the placeholders of `set` and `where`, as in `select`.
            drop: columns to remove.
        """
        from packlake._lake.edit.annotating.dropping import drop_columns
        from packlake._lake.edit.annotating.from_sql import set_columns
        from packlake._lake.edit.annotating.from_table import annotate

        storage = self._writable()
        if (table is not None) + (set is not None) + bool(drop) != 1:
            raise PacklakeError("annotate takes one of three: a table, set= (--set) or drop= (--drop).")
        if set is not None:
            if not isinstance(set, Mapping):
                set = {}
            (*values, where), named = bind_sql([*set.values(), where], tables, params)
            return set_columns(storage, dict(zip(set, values, strict=True)), where, named)
        if where is not None or tables or params:
            raise PacklakeError("where=, tables= and params= (--where, --table, --param) go with set= (--set) only.")
        named_pictures = [pictures] if isinstance(pictures, str) else list(pictures)
        return drop_columns(storage, drop) if drop else annotate(storage, table, on, encoding, named_pictures)

    def delete(
        self, where: str, *, tables: Mapping[str, Any] | None = None, params: Params | None = None
    ) -> DeleteReport:
        """Delete the samples that a condition or a `SELECT id …` gives. Ingest leaves them out from then on.

        Earlier versions still have them, and their bytes stay until `compact` and `vacuum`.

        Args:
            where: the condition or SELECT.
            tables: further tables for the SQL, as in `Lake.select`.
            params: values for its placeholders, as in `Lake.select`.
        """
        from packlake._lake.edit.deleting import delete

        (where,), named = bind_sql([where], tables, params)
        return delete(self._writable(), where, named)

    def retag(
        self,
        *,
        add: str | Sequence[str] | None = None,
        remove: str | Sequence[str] | None = None,
        replace: Mapping[str, str] | None = None,
        where: str | None = None,
        tables: Mapping[str, Any] | None = None,
        params: Params | None = None,
        column: str | Sequence[str] | None = None,
        first: bool = False,
        text: bool = False,
        separator: str = ",",
        dry_run: bool = False,
    ) -> RetagReport:
        """Add, remove and replace tags or text in captions, as one edit that `undo` can take back.

        Args:
            add: tags to add where they are missing, as a list or as in "a, b".
            remove: tags to remove. A tag matches only as a whole, and in the same letter case.
            replace: old tag → new tag.
            where: a condition, or a whole SELECT of ids; by default all samples.
            tables: further tables for `where`, as in `select`.
            params: values for the placeholders in `where`, as in `select`.
            column: one or several columns of text, or of lists of text; by default `caption` and `captions`. Tags are
                added to those in which a sample has text, or else to the first.
            first: put the added tags in front, and move them there if a caption has them elsewhere.
            text: work on any piece of text, exactly as it is given, in place of whole tags.
            separator: what separates tags.
            dry_run: change nothing, and only report the count and examples.
        """
        from packlake._lake.edit.undoable.calls import retag
        from packlake._lake.edit.undoable.tags import checked_change

        if not check_flag("dry_run", dry_run):
            self._writable()
        change = checked_change(add, remove, replace, first, text, separator)
        (where,), named = bind_sql([where], tables, params)
        return retag(self._snapshot, change, column, where, named, dry_run=dry_run)

    def edits(self, *, limit: int | None = None) -> pl.DataFrame:
        """List the edits of the viewer and of `retag`, newest first.

        The columns are `edit`, which is its name, `version`, `time`, `title`, `samples` and `undone`.

        Args:
            limit: list only so many.
        """
        from packlake._lake.edit.undoable.calls import list_edits

        return to_frame(list_edits(self._snapshot, None if limit is None else check_whole("limit", limit)))

    def undo(self, edit: str | None = None, *, redo: bool = False) -> UndoReport:
        """Take back one edit of the viewer or of `retag`, in a new version. What others have done since stays.

        Args:
            edit: its name, as `edits` lists it; by default the latest that is not undone.
            redo: make an undone edit again; by default the one that was undone last.
        """
        from packlake._lake.edit.undoable.calls import undo

        self._writable()
        return undo(self._snapshot, edit, redo=check_flag("redo", redo))

    def history(self, *, limit: int | None = None) -> pl.DataFrame:
        """List this version and earlier ones: `version`, `time`, `command`, `changes`, `tags`, and if it is `kept`.

        Args:
            limit: list only so many of the newest.
        """
        from packlake._lake.upkeep.versions import history

        return to_frame(history(self._snapshot, None if limit is None else check_whole("limit", limit)))

    def diff(self, since: int | str) -> pl.DataFrame:
        """List the samples that differ from an earlier version: `id`, `change` and the changed `columns`.

        Args:
            since: that version's number or tag.
        """
        from packlake._lake.upkeep.versions import diff

        return to_frame(diff(read_snapshot(self._storage, since), self._snapshot))

    def tag(self, name: str, *, remove: bool = False) -> int:
        """Name this version, so that it opens by that name and no vacuum removes it. Returns its number.

        Args:
            name: the tag, as in "before-cleanup".
            remove: take the tag away from whichever version has it.
        """
        from packlake._lake.upkeep.versions import tag

        return tag(self._storage, name, self.version, check_flag("remove", remove))

    def restore(self, version: int | str) -> int:
        """Make a new version with the samples and columns of an earlier one. Returns its number.

        Args:
            version: the earlier one's number or tag.
        """
        from packlake._lake.upkeep.versions import restore

        return restore(self._writable(), version)

    def compact(self, *, rewrite_all: bool = False, adopt: bool = False) -> CompactReport:
        """Merge small packs and index files, and rewrite the packs that hold what the lake no longer has.

        Args:
            rewrite_all: rewrite every pack, so that each also holds the captions and columns that were added since.
            adopt: copy linked media into the lake, which then no longer needs the linked files.
        """
        from packlake._lake.upkeep.compact import compact

        return compact(self._writable(), check_flag("rewrite_all", rewrite_all), check_flag("adopt", adopt))

    def vacuum(self, *, keep_days: float = 30, dry_run: bool = False) -> VacuumReport:
        """Remove, for good, the files that no kept version needs.

        Args:
            keep_days: keep every version that was current in this time, besides the latest and the tagged.
            dry_run: only report what would be removed.
        """
        from packlake._lake.upkeep.vacuum import vacuum

        return vacuum(self._writable(), check_number("keep_days", keep_days), check_flag("dry_run", dry_run))

    def reindex(self, *, progress: bool | None = None) -> ReindexReport:
        """Index the sound of the videos that an earlier release has ingested, and fill their `has_audio`.

        Args:
            progress: show a progress bar; by default only on a terminal.
        """
        from packlake._lake.upkeep.reindex import reindex

        return reindex(self._writable(), progress)

    def verify(self, *, progress: bool | None = None) -> VerifyReport:
        """Read every blob and compare it with its checksum. The report's `damaged` names the samples that fail.

        The files of subsets and of the records of edits are checked too, and `damaged_files` names those that fail.

        Args:
            progress: show a progress bar; by default only on a terminal.
        """
        from packlake._lake.upkeep.verify import verify

        return verify(self._snapshot, progress)

    @property
    def _snapshot(self) -> Snapshot:
        if not self._pinned and not self._seen.is_latest():
            self._seen = read_snapshot(self._storage)
        return self._seen

    def _writable(self) -> Storage:
        if self._pinned:
            raise PacklakeError(f"This lake was opened at version {self.version}. To change it, open it without one.")
        return self._storage

    def _query(self, sql: str, tables: Mapping[str, Any] | None = None, params: Params | None = None) -> pa.Table:
        from packlake._lake.sql.querying import stream_query

        (sql,), named = bind_sql([sql], tables, params)
        with stream_query(self._snapshot, sql, named) as reader:
            return reader.read_all()
