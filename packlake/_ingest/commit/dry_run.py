"""A dry run, which fills the report with what would be written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._errors import BadSample
from packlake._ingest.check.samples import CheckedSample
from packlake._ingest.commit.columns import ColumnFitter
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.matching import WaitingItem
from packlake._ingest.commit.missing import PrunableRows
from packlake._ingest.commit.writer import LakeWriter
from packlake._ingest.find.items import Item
from packlake._ingest.report import IngestReport
from packlake._lake import schema
from packlake._lake.index.snapshot_reader import is_lake, read_snapshot
from packlake._lake.store.blobs import Blob
from packlake._lake.store.storage import Storage

CHECKED_INPUTS = 1000
_SHOWN_ROWS = 5
_SHOWN_BUILT_IN = ("id", "kind", "format", "width", "height", "frames")


class _PendingRow(NamedTuple):
    """A checked sample, without its bytes."""

    path: str
    values: dict[str, Any]
    built_in: dict[str, Any]
    blobs: dict[str, Any]
    declared: Mapping[str, pa.Field] | None


class DryRunWriter(LakeWriter):
    """Stands in for the writer, and changes nothing in the lake."""

    def __init__(self, storage: Storage, ledger: Ledger, report: IngestReport, attached: Mapping[str, str]) -> None:
        super().__init__(storage, ledger, report, attached)
        self._renamed: set[str] = set()
        self._left: set[str | None] = set()
        """The ids whose rows would move to another."""
        self._columns = ColumnFitter(read_snapshot(storage).schema if is_lake(storage) else schema.SCHEMA, set())
        self._filled = set(_SHOWN_BUILT_IN)
        self._added: list[_PendingRow] = []

    def add(self, item: Item, sample: CheckedSample) -> None:
        """Keep a sample's values for the report, without its bytes."""
        blobs = {column: blobs for column, blobs in sample.blobs.items() if column != "media"}
        stand_ins: dict[str, Any] = {column: [{}] if isinstance(cell, list) else {} for column, cell in blobs.items()}
        shown = {name: sample.built_in[name] for name in _SHOWN_BUILT_IN}
        described = {column: _described(cell) for column, cell in blobs.items()}
        self._added.append(_PendingRow(item.name, sample.fields.values | stand_ins, shown, described, item.declared))

    def _admit(self, added: _PendingRow) -> None:
        try:
            row = self._columns.admit(added.path, added.values, added.declared)
        except BadSample as error:
            self._report._reject(added.path, error)
            return
        is_new = self.count(added.built_in["id"])
        self._filled.update(name for name, value in row.items() if value is not None and name[0] != "_")
        has_caption = any(value for name, value in row.items() if name.startswith("caption"))
        self._report.without_caption += is_new and not has_caption
        if len(self._report.rows) < _SHOWN_ROWS:
            self._report.rows.append(added.built_in | {k: v for k, v in row.items() if k[0] != "_"} | added.blobs)

    def count(self, sample_id: str) -> bool:
        """Count an input as added or updated. Return True if it is new."""
        has_row = sample_id not in self._left and self.ask(partial(self._ledger.known, sample_id)) is not None
        is_new = sample_id not in self._renamed and not has_row
        self._report.added += is_new
        self._report.updated += not is_new
        return is_new

    def commit(self) -> list[Item]:
        """Fit the kept samples into columns, and count them. Nothing ever has to be packed again."""
        self._columns.expect(added.values for added in self._added)
        for added in self._added:
            self._admit(added)
        self._added.clear()
        fields = [field for field in self._columns.schema if field.name in self._filled]
        self._report.columns = {field.name: schema.describe_type(schema.as_seen(field).type) for field in fields}
        for note in self._columns.notes.values():
            self._report._note(note)
        return []

    def take_over(self, waiting: Callable[[], Iterable[WaitingItem]]) -> Iterator[WaitingItem]:
        """Count the rows that would get new ids. Yield the inputs that would still be written."""
        self._renamed = {new.id for new in waiting() if new.taken_over}
        self._left = {new.taken_over for new in waiting()}
        return self._unsettled((new, new.taken_over or (None if new.id in self._left else new.id)) for new in waiting())

    def prune(self, choose: Callable[[], PrunableRows]) -> PrunableRows:
        """Return the samples that would be removed."""
        return self.ask(choose)

    def touch(self, item: Item, stamp: str | None) -> None:
        """A dry run stores no stamps."""

    def _follow_moved_videos(self) -> None:
        """A dry run moves nothing."""


def _described(blobs: Blob | list[Blob]) -> Any:
    return [_described(blob) for blob in blobs] if isinstance(blobs, list) else f"<{blobs.format}>"
