"""The methods of `Lake` that change captions and columns, and delete samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packlake._errors import PacklakeError, check_flag, check_whole
from packlake._lake.frames import to_frame
from packlake._lake.lake import BaseLake
from packlake._lake.selections.binding import bind_sql

if TYPE_CHECKING:
    import polars as pl

    from packlake._lake.edit.annotating.writing import AnnotateReport
    from packlake._lake.edit.deleting import DeleteReport
    from packlake._lake.edit.undoable.calls import RetagReport, UndoReport
    from packlake._lake.sql.params import Params


class EditingMethods(BaseLake):
    """The part of `Lake` that can change captions and columns, and delete samples."""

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
