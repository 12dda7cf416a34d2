"""Another lake as a source: its samples with their ids, captions, columns, attached files and vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, listed
from packlake._ingest.find.field_names import renamed
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item
from packlake._ingest.find.lake_files import StoredFile, StoredVector
from packlake._ingest.find.scan import SourceScan
from packlake._lake import schema as rules
from packlake._lake.column_types import storable_type
from packlake._lake.derived.table import cache_table_folders
from packlake._lake.edit.computations.columns import owner_of, receipt_column
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.ranges import FrameRange

_ROWS_AT_ONCE = 1024


def sources_by_file(lake: Snapshot) -> dict[str, Counter[str]]:
    """Return, for each index file, how many samples of each source it has."""
    layout = pa.schema(map(lake.schema.field, ("source", "_deleted")))
    counts = {file: pc.value_counts(_live(read_index_file(lake, file, layout))["source"]) for file in lake.files}
    return {
        file: Counter({pair["values"]: pair["counts"] for pair in found.to_pylist()}) for file, found in counts.items()
    }


class OtherLakeReader:
    """Reads one source of a lake, or all of them.

    Args:
        files: the index files that hold the samples, each with their number.
        only: the source to read. With None, the samples of sources other than the scan's have their id as their key.
    """

    def __init__(self, lake: Snapshot, files: dict[str, int], only: str | None, scan: SourceScan) -> None:
        self._lake, self._files, self._only, self._scan = lake, files, only, scan
        self._stored = [field for field in lake.schema if _is_carried(field)]
        self._copies = [
            field.name for field in self._stored if (field.metadata or {}).get(rules.COMPUTED_WITH) == b"shrink"
        ]
        """The columns of smaller copies. A video's is left out: probing it would not give its frame index."""
        self._columns = {field.name: self._column(field) for field in self._stored}
        self._declared = {column.name: column for column in self._columns.values()}
        if twice := [
            name for name, count in Counter(c.name.lower() for c in self._columns.values()).items() if count > 1
        ]:
            raise PacklakeError(f'Two columns of {lake.storage.root} would both be "{twice[0]}". Rename one more.')

    def count(self) -> int:
        """Return the number of samples."""
        return sum(self._files.values())

    def items(self) -> Iterator[Item]:
        """Yield an item for each sample that is not deleted, and note what is not taken in."""
        self._scan.found("a lake")
        self._note_what_stays_behind()
        for file in self._files:
            rows = _live(read_index_file(self._lake, file, self._lake.schema))
            rows = rows if self._only is None else rows.filter(pc.equal(rows["source"], self._only))
            for batch in rows.drop_columns(["_frame_index"]).to_batches(_ROWS_AT_ONCE):
                yield from (self._scan.attachments.add_to(self._item(row)) for row in batch.to_pylist())

    def _item(self, row: dict[str, Any]) -> Item:
        key = row["key"] if row["source"] == self._scan.source.name else row["id"]
        item = Item(self._scan.source, key, self._file(row["media"], row["id"]), declared=self._declared)
        if (first := (media := row["media"])["start_frame"]) is not None:
            item.times, item.row = FrameRange(first, first + media["frames"]), self._lake.storage.root
            item.media = self._file(media, f"{media['pack']}@{media['offset']}")  # one name for all of its ranges
        if rules.has_shots(self._lake.schema):
            row |= _of_shots(row, "" if key == row["key"] else f"{self._scan.source.name}/")
        if row["kind"] == "video":
            row |= dict.fromkeys(self._copies)
        for field in (field for field in self._stored if row[field.name] is not None):
            column, value = self._columns[field.name].name, row[field.name]
            if rules.is_vector(field):
                item.fields[column] = StoredVector(self._file(value, field.name))
            elif value and rules.is_locator(field.type):
                files: list[File] = [
                    self._file(locator, row["id"]) for locator in (value if type(value) is list else [value])
                ]
                item.attached[column] = files if isinstance(value, list) else files[0]
            else:
                item.fields[column] = value
        return item

    def _file(self, locator: Any, name: str) -> StoredFile:
        return StoredFile.of(self._lake.storage, locator, f"{self._lake.storage.root}/{name}")

    def _column(self, field: pa.Field) -> pa.Field:
        """Return the column that a stored one goes to. Under another name it is no longer a computation's."""
        seen = rules.as_seen(field)
        seen = seen.with_type(storable_type(seen.name, seen.type))
        name = None if field.name.startswith("_") else renamed(field.name, self._scan.settings.rename)
        return pa.field(name, seen.type) if name else seen

    def _note_what_stays_behind(self) -> None:
        lake, report = self._lake, self._scan.report
        computed = {field.name: owner for field in self._stored if (owner := owner_of(field))}
        relative = [
            field.name
            for field in self._stored
            if field.name in computed
            and not (field.name.startswith("_") or rules.is_locator(field.type))
            and computed[field.name] != rules.SHOTS
            and receipt_column(computed[field.name]) not in lake.schema.names
        ]
        if relative:
            report._note(
                f"These were computed among the samples of {lake.storage.root} alone: {listed(relative)}. "
                "Compute them again here, if this lake has others too."
            )
        if caches := [folder.rpartition("/")[2] for folder in cache_table_folders(lake.storage)]:
            report._note(f"The caches of {lake.storage.root} are not taken in: {listed(caches)}. Derive them here.")


def _of_shots(row: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the values by which a shot and its video name each other, once ids have this in front.

    A shot loses the record by which it follows its video, since ingest keeps it in step with the other lake.
    """
    if parent := row[rules.PARENT]:
        return {rules.PARENT: prefix + parent, rules.SHOTS_RECORD: None}
    record = row.get(rules.SHOTS_RECORD)
    return {rules.SHOTS_RECORD: record and record | {"id": prefix + record["id"]}}


def _is_carried(field: pa.Field) -> bool:
    """Tell the user's columns, and the hidden ones by which a computation knows what it has done."""
    return field.name not in rules.BUILT_IN and (not field.name.startswith("_") or owner_of(field) is not None)


def _live(rows: pa.Table) -> pa.Table:
    return rows.filter(pc.invert(rows["_deleted"].fill_null(False)))
