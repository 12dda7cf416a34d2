"""The edits that pages have sent and that are not yet in the lake, and the thread that saves them."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from packlake._errors import PacklakeError, StorageFailure, counted
from packlake._lake.edit.undoable.actions import EditOutcome, UserEdit
from packlake._lake.edit.undoable.saving import Editor

# Edits are saved after a pause in the work, or when the oldest has waited long enough. A commit rewrites index files,
# so the next one keeps its distance: a multiple of the time that the last one took, within these limits.
_PAUSE_SECONDS, _LONGEST_WAIT_SECONDS = 2.0, 10.0
_DISTANCE_FACTOR, _LEAST_DISTANCE_SECONDS, _MOST_DISTANCE_SECONDS = 10, 10.0, 30.0
_RETRY_SECONDS = 5.0
_KEPT_OUTCOMES = 10_000


class Progress(NamedTuple):
    """How far saving has got at one moment, with the `edits` that are still waiting."""

    edits: list[UserEdit]
    outcomes: dict[str, EditOutcome]
    """The outcomes of the edits that were asked about and are saved, by name."""
    failure: str | None
    """Why the last attempt to save failed. Another will follow."""


class UnsavedEdits:
    """Gathers edits into commits. An edit has an outcome only once its commit is durable. Threads may share it."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._edits: dict[str, UserEdit] = {}
        self._outcomes: dict[str, EditOutcome] = {}
        self._failure: str | None = None
        self._first_added = self._last_added = self._not_before = 0.0
        self._is_urgent = self._is_closed = False
        self._attempts = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_saving, name="packlake-saving", daemon=True).start()

    def __contains__(self, name: str) -> bool:
        with self._changed:
            return name in self._edits or name in self._outcomes

    def add(self, edit: UserEdit) -> None:
        """Queue an edit, unless one of its name is already waiting or saved."""
        with self._changed:
            if self._is_closed:
                raise StorageFailure("The viewer is stopping. Start it again, and open its new address.")
            if edit.name not in self:
                self._last_added = time.monotonic()
                self._first_added = self._first_added if self._edits else self._last_added
                self._edits[edit.name] = edit
                self._changed.notify_all()

    def progress(self, names: Iterable[str] = ()) -> Progress:
        """Return how far saving has got, with the outcomes of the edits of these names."""
        with self._changed:
            outcomes = {name: self._outcomes[name] for name in names if name in self._outcomes}
            return Progress(list(self._edits.values()), outcomes, self._failure)

    def hurry(self) -> None:
        """Begin to save what is waiting."""
        with self._changed:
            self._is_urgent = bool(self._edits)
            self._changed.notify_all()

    def save(self) -> None:
        """Return once all edits that have been added so far are saved, or raise why they are not."""
        with self._changed:
            names, attempts = list(self._edits), self._attempts
            while any(name in self._edits for name in names):
                if self._failure and self._attempts > attempts:
                    raise PacklakeError(f"{counted(len(self._edits), 'edit')} could not be saved. {self._failure}")
                self.hurry()
                self._changed.wait_for(lambda seen=self._attempts: self._attempts > seen)  # type: ignore[misc]

    def close(self, *, saving: bool = True) -> None:
        """Take no more edits, and end the thread."""
        with self._changed:
            self._is_closed = True
            try:
                if saving:
                    self.save()
            finally:
                self._edits.clear()
                self._changed.notify_all()

    def _seconds_to_wait(self) -> float | None:
        """Return the time until the next commit is due, or None if no edit is waiting."""
        if not self._edits:
            return None
        due = max(min(self._last_added + _PAUSE_SECONDS, self._first_added + _LONGEST_WAIT_SECONDS), self._not_before)
        return 0 if self._is_urgent else max(0, due - time.monotonic())

    def _keep_saving(self) -> None:
        while True:
            with self._changed:
                while (seconds := self._seconds_to_wait()) != 0:
                    if self._is_closed and not self._edits:
                        return
                    self._changed.wait(seconds)
                edits, self._is_urgent = list(self._edits.values()), False
            self._attempt(edits)

    def _attempt(self, edits: list[UserEdit]) -> None:
        """Try to commit these edits, and note their outcomes or the failure."""
        started, outcomes, failure = time.monotonic(), dict[str, EditOutcome](), None
        try:
            outcomes = self.editor.save(edits)[1]
        except PacklakeError as error:
            failure = str(error)
        except Exception as error:
            failure = f"The viewer failed ({error!r}). Its terminal has more."
            traceback.print_exc()
        with self._changed:
            now = time.monotonic()
            distance = min(max(_DISTANCE_FACTOR * (now - started), _LEAST_DISTANCE_SECONDS), _MOST_DISTANCE_SECONDS)
            self._not_before = now + (_RETRY_SECONDS if failure else distance)
            self._edits = {name: edit for name, edit in self._edits.items() if name not in outcomes}
            self._outcomes = dict([*self._outcomes.items()][-_KEPT_OUTCOMES:]) | outcomes
            self._failure, self._attempts = failure, self._attempts + 1
            self._is_urgent &= bool(self._edits) and not failure
            self._changed.notify_all()
