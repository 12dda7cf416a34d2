"""`retag`, `undo` and the list of edits, as `Lake` and the commands offer them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake.edit.locating import ArrowTables, matching_ids
from packlake._lake.edit.undoable.actions import Clash, Retag, Undo, UserEdit
from packlake._lake.edit.undoable.applying import retagged
from packlake._lake.edit.undoable.cells import text_columns
from packlake._lake.edit.undoable.records import EditLog, ListedEdit
from packlake._lake.edit.undoable.saving import Editor
from packlake._lake.edit.undoable.tags import TagChange
from packlake._lake.index.snapshot import Snapshot

_EXAMPLES = 5
_EDITS = pa.schema(
    [
        ("edit", pa.string()),
        ("version", pa.int64()),
        ("time", pa.timestamp("ms", tz="UTC")),
        ("title", pa.string()),
        ("samples", pa.int64()),
        ("undone", pa.bool_()),
    ]
)


class Example(NamedTuple):
    """One value that `retag` changes."""

    id: str
    """The sample's id."""
    column: str
    """The column of text."""
    before: Any
    """Its value before the change."""
    after: Any
    """Its value after the change."""


@dataclass
class RetagReport:
    """What `retag` did, or would do."""

    matched: int = 0
    """The samples that were selected."""
    changed: int = 0
    """The selected samples that get other text."""
    examples: list[Example] = field(default_factory=list)
    """Up to five changes, each with `id`, `column`, `before` and `after`."""
    edit: str | None = None
    """The name by which `undo` knows this edit. None if nothing was changed."""
    version: int = 0
    """The lake's version afterwards."""
    dry_run: bool = False
    """Whether this was a dry run, which changes nothing."""


@dataclass
class UndoReport:
    """What `undo` did."""

    edit: str
    """The name of the edit."""
    title: str
    """What that edit did, in words."""
    changed: int
    """The samples in which the edit was taken back, or made again."""
    clashed: int
    """The values and samples that stay as they are, because of what was done to them since."""
    clashes: list[Clash]
    """The first hundred of those, each with `id` and `reason`."""
    version: int
    """The lake's version afterwards."""


def preview_retag(
    editor: Editor, snapshot: Snapshot, action: Retag, most: int | None = None, unwanted: Callable[[], bool] = bool
) -> RetagReport:
    """Count what a change of tags would do to this version. It stops at `most` changed samples, or once `unwanted`."""
    report = RetagReport(version=snapshot.version, dry_run=True)
    for rows in editor.read(snapshot, action.ids, action.columns):
        changed: set[int] = set()
        for column, changes in retagged(rows, action.columns, action.change):
            changed.update(changes)
            for row, new in islice(changes.items(), _EXAMPLES - len(report.examples)):
                report.examples.append(Example(rows["id"][row].as_py(), column, rows[column][row].as_py(), new))
        report.matched += len(rows)
        report.changed += len(changed)
        if (most is not None and report.changed >= most) or unwanted():
            break
    return report


def retag(
    snapshot: Snapshot, change: TagChange, column: object, where: str | None, tables: ArrowTables, *, dry_run: bool
) -> RetagReport:
    """Change the tags of the samples that `where` keeps, as one edit. See `Lake.retag`."""
    columns = text_columns(snapshot.schema, column)
    ids = matching_ids(snapshot, "true" if where is None else where, tables)["id"].cast(pa.string())
    editor, action = Editor(snapshot), Retag(ids, columns, change)
    report = preview_retag(editor, snapshot, action, None if dry_run else _EXAMPLES)
    if dry_run:
        return report
    edit = UserEdit(retag_title(action), (action,), snapshot.version)
    latest, outcomes = editor.save([edit])
    if (outcome := outcomes[edit.name]).refusal:
        raise PacklakeError(f"{outcome.refusal} Nothing was changed.")
    name = edit.name if outcome.changed else None
    return RetagReport(len(action.ids), outcome.changed, report.examples, name, latest.version)


def retag_title(action: Retag) -> str:
    """Return a change of tags in words, for the list of edits."""
    columns: Sequence[str] = () if action.columns == ("caption", "captions") else action.columns
    return action.change.in_words() + (f" in {', '.join(columns)}" if columns else "")


def list_edits(snapshot: Snapshot, limit: int | None) -> pa.Table:
    """Return the table of `Lake.edits`."""
    rows = [
        (edit.name, edit.version, datetime.fromtimestamp(edit.time_ms / 1000, UTC), edit.title, edit.samples, is_undone)
        for edit, is_undone, _ in islice(EditLog(snapshot.storage).listed(snapshot), limit)
    ]
    return pa.Table.from_pylist([dict(zip(_EDITS.names, row, strict=True)) for row in rows], _EDITS)


def find_edit(log: EditLog, snapshot: Snapshot, name: str | None, *, redo: bool) -> ListedEdit:
    """Return the edit of this name, or else the one that `undo` takes by default."""
    verb, listed = "redo" if redo else "undo", log.listed(snapshot)
    if name is None:
        # Edits are undone from the newest back, so they are made again in the opposite order of their undos.
        candidates = {candidate.last: candidate for candidate in listed if candidate.is_undone} if redo else {}
        redone = (candidates[edit.name] for edit in log.newest_first(snapshot) if edit.name in candidates)
        found = next(redone if redo else (candidate for candidate in listed if not candidate.is_undone), None)
        if found is None:
            raise PacklakeError(
                f"There is no edit to {verb}. Only those of the viewer and of retag count, back to the last version "
                "that a vacuum has kept. To take back anything else, use restore."
            )
    elif (found := next((candidate for candidate in listed if candidate.edit.name == name), None)) is None:
        raise PacklakeError(
            f'The lake has no edit "{name}" to {verb}. lake.edits() and packlake undo --list name them.'
        )
    elif found.is_undone != redo:
        state = "has been undone already. To make it again, add redo=True (--redo)"
        raise PacklakeError(f'The edit "{name}" {state if found.is_undone else "has not been undone"}.')
    return found


def undo(snapshot: Snapshot, name: str | None, *, redo: bool) -> UndoReport:
    """Take back an edit, or make it again. See `Lake.undo`."""
    editor = Editor(snapshot)
    target, _, last = find_edit(editor.log, snapshot, name, redo=redo)
    edit = UserEdit(target.title, (Undo(last),), snapshot.version)
    latest, outcomes = editor.save([edit])
    if (outcome := outcomes[edit.name]).refusal:
        raise PacklakeError(outcome.refusal)
    return UndoReport(target.name, target.title, outcome.changed, outcome.clashed, outcome.clashes, latest.version)
