"""Answering what the page posts under /edit/, as plain data."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake import schema
from packlake._lake.browse.curating import common_tags, duplicate_groups
from packlake._lake.column_names import caption_columns
from packlake._lake.column_types import is_list, is_text
from packlake._lake.edit.undoable.actions import UserEdit
from packlake._lake.edit.undoable.calls import preview_retag
from packlake._lake.edit.undoable.cells import as_cells, editable_columns, holds_captions, text_columns
from packlake._lake.edit.undoable.saving import Editor
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.selecting import with_cut_videos
from packlake._lake.sql.views.duplicates import dedupe_columns
from packlake._lake.sql.views.samples import computed_on_reading
from packlake._view.edit.reading import EditReader, Json, json_field, json_texts
from packlake._view.edit.unsaved import UnsavedEdits
from packlake._view.messages import Answer, Unwanted
from packlake._view.viewer import Viewer

_MOST_IDS, _FIRST_EXAMPLES = 2000, 5


class _EditRequest(NamedTuple):
    """A posted body, with the newest version and all else that its answer needs."""

    body: Json
    newest: Snapshot
    reader: EditReader
    unsaved: UnsavedEdits
    unwanted: Unwanted


class Editing:
    """The viewer's only way to write to the lake. It exists only with `--edit`, and threads may share it."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer, self._lock = viewer, threading.Lock()
        newest = viewer.versions.newest()
        IndexWriter(newest.storage).check_commits()  # before anyone has typed what cannot be saved
        self._unsaved = UnsavedEdits(Editor(newest))

    def count_unsaved(self) -> int:
        """Return how many edits are waiting to be saved."""
        return len(self._unsaved.progress().edits)

    def close(self) -> None:
        """Save what is waiting, or raise why that fails."""
        self._unsaved.close()

    def answer(self, path: str, body: Json, unwanted: Unwanted) -> Answer | None:
        """Return the answer to a posted body, or None if there is no such address."""
        routes: dict[str, Callable[[_EditRequest], Answer]] = {
            "/edit/sync": self._sync,
            "/edit/tags": self._tags,
            "/edit/preview": self._preview,
            "/edit/history": self._history,
            "/edit/duplicates": self._duplicates,
            "/edit/subset": self._subset,
        }
        if path not in routes:
            return None
        newest = self._viewer.versions.newest()
        with self._lock:
            if self._unsaved.editor.table_id != newest.table_id:
                self._unsaved.close(saving=False)
                self._unsaved = UnsavedEdits(Editor(newest))
        if json_field(body, "lake", str) != newest.table_id:
            raise PacklakeError("This page shows another lake than the viewer now has. Reload it.")
        return routes[path](
            _EditRequest(body, newest, EditReader(self._viewer, newest, unwanted), self._unsaved, unwanted)
        )

    def _sync(self, request: _EditRequest) -> Answer:
        """Take a page's unsaved edits, say which are saved by now, and give the samples in view as they will be.

        An edit is sent whole until it is saved, so a viewer that has been started again gets it too.
        """
        body, _, reader, unsaved, _ = request
        names, refused = [], {}
        for given in json_field(body, "edits", list):
            names.append(name := json_field(given, "name", str))
            try:
                if name not in unsaved:
                    unsaved.add(reader.edit(given))
            except StorageFailure:
                raise
            except PacklakeError as error:
                refused[name] = {"changed": 0, "clashed": 0, "clashes": [], "refusal": str(error)}
        if body.get("hurry"):
            unsaved.hurry()
        # In this order, an edit that is saved meanwhile is in both, and the editor knows it by its name.
        progress = unsaved.progress(names)
        newest, ids = self._viewer.versions.newest(), json_texts(body, "ids")
        stamp = xxhash.xxh3_64_hexdigest(repr((newest.version, ids, [edit.name for edit in progress.edits])).encode())
        answer = {
            "outcomes": {name: asdict(outcome) for name, outcome in progress.outcomes.items()} | refused,
            "unsaved": len(progress.edits),
            "failure": progress.failure,
            "newest": newest.version,
            "stamp": stamp,
        }
        if stamp != body.get("stamp"):
            answer["columns"] = _columns(newest.schema)
            answer["samples"] = _samples(unsaved.editor, newest, ids, progress.edits)
        return answer | {"only_edits": unsaved.editor.log.has_only_edits(newest, json_field(body, "version", int))}

    def _tags(self, request: _EditRequest) -> Answer:
        """Give the commonest caption tags of a column, for completion."""
        newest = request.newest
        names = text_columns(newest.schema, request.body.get("column"))
        columns = [(name, is_list(newest.schema.field(name).type)) for name in names]
        return {"tags": self._viewer.run(newest, common_tags, columns, unwanted=request.unwanted)}

    def _preview(self, request: _EditRequest) -> Answer:
        """Give examples of a change of caption tags, and the samples in view with it. `count` also counts all."""
        body, editor, newest = request.body, request.unsaved.editor, self._saved(request)
        action = request.reader.retag(json_field(body, "action", dict), json_field(body, "version", int))
        most = None if body.get("count") else _FIRST_EXAMPLES
        report = preview_retag(editor, newest, action, most, request.unwanted)
        return {
            "matched": report.matched,
            "changed": report.changed,
            "complete": most is None or report.changed < most or report.matched == len(action.ids),
            "examples": report.examples,
            "samples": _samples(editor, newest, json_texts(body, "ids"), [UserEdit("", (action,), newest.version)]),
        }

    def _history(self, request: _EditRequest) -> Answer:
        """List the latest edits, once all are saved."""
        count = max(0, json_field(request.body, "count", int))
        listed = list(islice(request.unsaved.editor.log.listed(self._saved(request)), count + 1))
        edits = [edit._asdict() | {"undone": is_undone, "last": last} for edit, is_undone, last in listed[:count]]
        return {"edits": edits, "more": len(listed) > count}

    def _duplicates(self, request: _EditRequest) -> Answer:
        """Give the next few undecided groups of duplicates that have a member in the view."""
        body, version = request.body, json_field(request.body, "version", int)
        snapshot = self._viewer.versions.snapshot(version)
        sql = request.reader.listing(body, version).sql(snapshot.schema)
        if not (kinds := dict(dedupe_columns(snapshot.schema))):
            raise PacklakeError(
                f"The lake has no groups of duplicates yet. Run: packlake dedupe {snapshot.storage.root}"
            )
        group = next((name for name in kinds if name == body.get("column")), next(iter(kinds)))
        job = sql, group, kinds[group], max(0, json_field(body, "skipped", int))
        count, groups = self._viewer.run(snapshot, duplicate_groups, *job, unwanted=request.unwanted)
        return {"count": count, "groups": groups, "columns": list(kinds), "column": group, "best": kinds[group]}

    def _subset(self, request: _EditRequest) -> Answer:
        """Save the rows of a view, or its marked rows, as they are after all edits."""
        body, reader, version = request.body, request.reader, json_field(request.body, "version", int)
        newest = self._saved(request)
        if "runs" in body:
            ids = reader.ids(body, version)
            tables = {"marked": pa.table({"id": ids, "place": pa.array(range(len(ids)), pa.int64())})}
            every_row = with_cut_videos(newest.schema)
            sql = f"SELECT samples.* FROM samples JOIN marked USING (id) WHERE {every_row} ORDER BY marked.place"
            selection = Selection(newest, sql, tables)
        else:
            shown = self._viewer.versions.snapshot(version)
            selection = Selection(shown, reader.listing(body, version).sql(shown.schema) or None, {})
        name = json_field(body, "name", str)
        if name in newest.subsets and not body.get("replace"):
            return {"taken": newest.subsets[name]["rows"]}
        return {"rows": len(selection.save(name, replace=True))}

    def _saved(self, request: _EditRequest) -> Snapshot:
        """Return a version that has all edits so far."""
        request.unsaved.save()
        return self._viewer.versions.newest()


def _columns(columns: pa.Schema) -> list[Answer]:
    """Describe the editable columns, the captions first."""
    captions = caption_columns(columns)
    fields = sorted(editable_columns(columns), key=lambda field: [*captions, field.name].index(field.name))
    return [
        {
            "name": field.name,
            "type": schema.describe_type(field.type),
            "list": is_list(field.type),
            "text": is_text(field.type),
            "caption": field.name in captions,
            "sentences": holds_captions(field.name),
            "typed": field.name not in computed_on_reading(columns),  # or else SQL may see another value
            "computed": field.name not in captions and schema.has_mark(field, schema.COMPUTED),
        }
        for field in fields
    ]


def _samples(editor: Editor, snapshot: Snapshot, ids: Sequence[str], edits: Sequence[UserEdit]) -> list[Any]:
    """Return each id with its sample's cells, in the order of `_columns`, or with None if there is no such sample."""
    if len(ids) > _MOST_IDS:
        raise PacklakeError(f"The page may ask for up to {_MOST_IDS:,} samples at once.")
    rows = editor.rows(snapshot, ids, edits)
    rows = rows.filter([not is_deleted for is_deleted in rows["_deleted"].to_pylist()]) if len(rows) else rows
    columns = (as_cells(rows[column["name"]]).to_pylist() for column in _columns(snapshot.schema))
    cells = dict(zip(rows["id"].to_pylist(), zip(*columns, strict=True), strict=True))
    return [[sample_id, cells.get(sample_id)] for sample_id in ids]
