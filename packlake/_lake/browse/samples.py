"""Looking samples up by id, in a time that hardly grows with the lake."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from packlake._errors import PacklakeError
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import has_shots
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.selecting import with_cut_videos


class SampleLookup:
    """All samples of one version, mapped and sorted by id. They are the same files that `lake.select()` uses."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version
        self.rows = Selection(snapshot, None, {})._rows
        self.selected_ids = self.rows.ids()
        """The ids that `lake.select()` gives, which leaves out the videos that have been cut into shots."""
        if has_shots(snapshot.schema):
            self.rows = Selection(snapshot, with_cut_videos(snapshot.schema), {})._rows
        self.ids = self.rows.ids()

    def take(self, ids: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return some columns of these samples. It is quickest for ids that follow each other."""
        places: list[int] = []
        for sample_id in ids:
            places.append(self._place(sample_id, places[-1] + 1 if places else 0))
        return self.rows.take(places, columns) if places else []

    def whole(self, sample_id: str) -> dict[str, Any]:
        """Return all columns of one sample, without copying any for the other samples."""
        row: dict[str, Any] = self.rows.read(self.rows.schema.names, [self._place(sample_id, 0)]).to_pylist()[0]
        return row

    def _place(self, sample_id: str, guess: int) -> int:
        if self._holds(guess, sample_id):
            return guess
        place = bisect_left(self.ids, sample_id, key=lambda scalar: scalar.as_py())
        if not self._holds(place, sample_id):
            raise PacklakeError(f'Version {self._version} of the lake has no sample "{sample_id}".')
        return place

    def _holds(self, place: int, sample_id: str) -> bool:
        return place < len(self.ids) and self.ids[place].as_py() == sample_id
