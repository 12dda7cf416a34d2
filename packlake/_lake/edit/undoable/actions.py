"""Edits as data, and what became of them."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from packlake._lake.edit.undoable.cells import Cell
from packlake._lake.edit.undoable.tags import TagChange

_LISTED_CLASHES = 100


class SetValue(NamedTuple):
    """Set one column of one sample, provided that its media and that value are still those that were seen."""

    id: str
    hash: str | None
    column: str
    seen: Cell
    value: Cell


class Reject(NamedTuple):
    """Delete the samples whose `id` and `hash` a table has. One that has other media by now stays."""

    samples: pa.Table


class BringBack(NamedTuple):
    """Bring back one sample, whichever edit has rejected it."""

    id: str


class Retag(NamedTuple):
    """Change the tags that samples have at the time of saving, so that nobody's earlier change is lost."""

    ids: pa.ChunkedArray
    columns: tuple[str, ...]
    change: TagChange


class Undo(NamedTuple):
    """Take back the edit of this name, wherever nobody has changed the same since. To undo an undo is to redo."""

    of: str


Action = SetValue | Reject | BringBack | Retag | Undo


@dataclass(frozen=True)
class UserEdit:
    """What a person does at one stroke, and undoes at one stroke. An `Undo` is the only action of its edit."""

    title: str
    actions: tuple[Action, ...]
    since: int
    """A version that is older than the edit. It is saved only if no later version has an edit of its name."""
    name: str = field(default_factory=lambda: secrets.token_hex(5))

    @property
    def undoes(self) -> str | None:
        """The name of the edit that this one takes back, if it is an undo."""
        return next((action.of for action in self.actions if isinstance(action, Undo)), None)


@dataclass
class Clash:
    """A sample that an edit has left as it is, because of what was done to it meanwhile."""

    id: str
    """The sample's id."""
    reason: str
    """What was done to it."""
    column: str | None = None
    """The column, if only one value is concerned."""
    theirs: Cell = None
    """With a `column`, the value that stays."""
    yours: Cell = None
    """With a `column`, the value that the edit would have set."""


@dataclass
class EditOutcome:
    """What an edit has done."""

    changed: int = 0
    """How many samples it changed."""
    clashed: int = 0
    clashes: list[Clash] = field(default_factory=list)
    """The first hundred."""
    refusal: str | None = None
    """Why it did nothing at all."""

    def add_clash(self, clash: Clash) -> None:
        """Count a clash, and keep it if it is among the first."""
        self.clashed += 1
        if len(self.clashes) < _LISTED_CLASHES:
            self.clashes.append(clash)
