"""Turning the JSON that a page sends into the library's edits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.browse.listing import TextTable
from packlake._lake.edit.undoable.actions import Action, BringBack, Reject, Retag, SetValue, Undo, UserEdit
from packlake._lake.edit.undoable.calls import retag_title
from packlake._lake.edit.undoable.cells import Cell, as_cells, editable_columns, from_cells, text_columns
from packlake._lake.edit.undoable.tags import checked_change, is_storable
from packlake._lake.index.snapshot import Snapshot
from packlake._view.listings import Listing
from packlake._view.messages import Unwanted
from packlake._view.queries import query_of
from packlake._view.viewer import Viewer

T = TypeVar("T")
Json = Mapping[str, Any]

_TITLE_CHARACTERS, _CELL_CHARACTERS = 300, 1_000_000
_FEW_SAMPLES = 1000


def json_field(given: object, name: str, kind: type[T]) -> T:
    """Return one field of a JSON object, or raise if it is missing or of another type."""
    value = given.get(name) if isinstance(given, dict) else None
    if not isinstance(value, kind) or (kind is str and not is_storable(value)):
        raise PacklakeError(f'The page has sent no usable "{name}". Reload it.')
    return value


def json_texts(given: object, name: str) -> list[str]:
    """Return one field of a JSON object that is a list of texts."""
    return [json_field({name: text}, name, str) for text in json_field(given, name, list)]


class EditReader:
    """Reads what one request holds. Samples and places in a view are those of the version that the page shows."""

    def __init__(self, viewer: Viewer, newest: Snapshot, unwanted: Unwanted) -> None:
        self._viewer, self._newest, self._unwanted = viewer, newest, unwanted

    def edit(self, given: Json) -> UserEdit:
        """Return the edit that a JSON object describes."""
        if not re.fullmatch(r"[0-9a-f]{10}", name := json_field(given, "name", str)):
            raise PacklakeError('The page has sent no usable "name". Reload it.')
        actions = tuple(
            self.action(action, json_field(given, "version", int)) for action in json_field(given, "actions", list)
        )
        if not actions or (len(actions) > 1 and any(isinstance(action, Undo) for action in actions)):
            raise PacklakeError('The page has sent no usable "actions". Reload it.')
        title = retag_title(actions[0]) if isinstance(actions[0], Retag) else json_field(given, "title", str)
        return UserEdit(title[:_TITLE_CHARACTERS], actions, json_field(given, "since", int), name)

    def action(self, given: Json, version: int) -> Action:
        """Return one action of an edit that was made on `version`."""
        match json_field(given, "kind", str):
            case "set":
                return self._set_value(given, version)
            case "reject":
                ids = self.ids(given, version)
                return Reject(pa.table({"id": ids, "hash": self._hashes(ids, version)}))
            case "back":
                return BringBack(json_field(given, "id", str))
            case "retag":
                return self.retag(given, version)
            case "undo":
                return Undo(json_field(given, "of", str))
        raise PacklakeError('The page has sent no usable "kind". Reload it.')

    def retag(self, given: Json, version: int) -> Retag:
        """Return an action that changes caption tags."""
        flags = bool(given.get("first")), bool(given.get("text"))
        change = checked_change(given.get("add"), given.get("remove"), given.get("replace"), *flags, ",")
        return Retag(self.ids(given, version), text_columns(self._newest.schema, given.get("column")), change)

    def listing(self, given: Json, version: int) -> Listing:
        """Return the rows of the view that `query` describes, with the fields that the page's address has."""
        query = json_field(given, "query", dict)
        fields = {name: json_field(query, name, str) for name in query}
        listing = self._viewer.listing(self._newest.resolve(version), query_of(fields), self._unwanted)
        if isinstance(listing, TextTable):
            raise PacklakeError("This SQL gives a table. To edit samples, select their id.")
        return listing

    def ids(self, given: Json, version: int) -> pa.ChunkedArray:
        """Return the samples that are named by `ids`, or else by `runs` of places in a view."""
        if "ids" in given:
            return pa.chunked_array([list(dict.fromkeys(json_texts(given, "ids")))], pa.string())
        ids = self.listing(given, version).rows["id"]
        is_marked = np.zeros(len(ids), bool)
        for run in json_field(given, "runs", list):
            is_marked[json_field(run, "start", int) : json_field(run, "stop", int)] = True
        return ids.filter(is_marked).cast(pa.string())

    def _hashes(self, ids: pa.ChunkedArray, version: int) -> pa.Array:
        """Return the hashes of the media that the page showed, so that an edit never lands on a replaced picture."""
        samples = self._viewer.versions.samples(self._newest.resolve(version))
        if len(ids) <= _FEW_SAMPLES:
            return pa.array([row["hash"] for row in samples.take(ids.to_pylist(), ["hash"])], pa.string())
        places = pc.index_in(ids, samples.ids.cast(pa.string()))
        if places.null_count:
            raise PacklakeError("The page names samples that its version does not have. Reload it.")
        return samples.rows.read(["hash"], places.to_numpy())["hash"]

    def _set_value(self, given: Json, version: int) -> SetValue:
        sample, column = json_field(given, "id", str), json_field(given, "column", str)
        field = next((editable for editable in editable_columns(self._newest.schema) if editable.name == column), None)
        if field is None:
            raise PacklakeError(f'The lake has no column "{column}" that can be edited.')
        (value,) = as_cells(from_cells([_cell(given, "value")], field)).to_pylist()
        (media_hash,) = self._hashes(pa.chunked_array([[sample]]), version).to_pylist()
        return SetValue(sample, media_hash, column, _cell(given, "seen"), value)


def _cell(given: Json, name: str) -> Cell:
    """Return one field of a JSON object that is a cell: null, or a list of texts and nulls."""
    if given.get(name) is None:
        return None
    cell = [item if item is None else json_field({name: item}, name, str) for item in json_field(given, name, list)]
    if name == "value" and sum(len(item or "") for item in cell) > _CELL_CHARACTERS:
        raise PacklakeError(f"A value may have up to {_CELL_CHARACTERS:,} characters here. For more, use annotate.")
    return cell
