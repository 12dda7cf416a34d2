"""One change to a table: the files that it adds and removes, before they are committed."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from deltalake.transaction import AddAction
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.column_types import is_float_list
from packlake._lake.index.arrays import conform, patch, take_rows
from packlake._lake.index.checksums import new_name
from packlake._lake.index.files import encode, read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.vectors import write_vectors
from packlake._lake.schema import (
    VECTOR_LENGTH,
    as_seen,
    has_same_columns,
    is_vector,
    locators_in,
    with_start_frames,
    with_vectors,
)
from packlake._lake.store.blobs import Blob, Locator
from packlake._lake.store.compressed import any_compressed
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.packs import PackWriter, SealedPack


class IndexEdit:
    """The files that one commit adds and removes. New ones are durable, but unseen until it is committed.

    `IndexWriter.transact` makes it. To change the columns, set `schema` before writing any file.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        """The version that the edit starts from."""
        self.schema = snapshot.schema
        self.summary: dict[str, Any] = {}
        """What the history will say of the commit."""
        self.added: list[AddAction] = []
        self.removed: set[str] = set()
        self.properties: dict[str, str] = {}
        """Table properties to set. They are a commit of their own, so an edit has either these or files."""
        self.format = snapshot.format
        """The stored format that the added files need. A higher one is committed before them."""
        self.stores_start_frames = snapshot.stores_start_frames
        """Whether locators are stored with `start_frame`. The first range turns it on, and all files are rewritten."""
        self._written: list[str] = []
        self._packs = PackWriter(snapshot.storage, splits=True)

    def read(self, name: str) -> pa.Table:
        """Return the rows of an index file, in the edit's schema."""
        try:
            return read_index_file(self.snapshot, name, self.schema)
        except pa.ArrowInvalid as error:
            raise PacklakeError(f"A column cannot be widened without changing its values: {error}") from None

    def settle_lists(self, column: str, mean_length: float | None) -> None:
        """Keep a column in packs if it is new and holds long lists of floats. Call it before writing any file."""
        is_new = column not in self.snapshot.schema.names
        if is_new and is_float_list(self.schema.field(column).type) and (mean_length or 0) >= VECTOR_LENGTH:
            self.schema = with_vectors(self.schema, column)

    def store_vectors(self, stored: pa.Table, values: pa.Table) -> pa.Table:
        """Write the lists of the columns that are kept in packs, and return the values with locators in their place.

        `stored` has the same rows' `id`, and their present locators if they have any. As with index files, a vacuum
        that could remove the packs makes this edit's commit fail.
        """
        for field in (field for field in self.schema if is_vector(field) and field.name in values.schema.names):
            rows = conform(stored, pa.schema([self.schema.field("id"), field]))
            lists = values[field.name].cast(as_seen(field).type)
            locators = write_vectors(self._packs, rows, lists)
            values = values.set_column(values.schema.get_field_index(field.name), field, locators)
        return values

    def store_blobs(self, blobs: Iterable[Blob], column: str) -> list[Locator]:
        """Write blobs into packs, and return their locators. The packs are as safe as those of `store_vectors`."""
        locators = [self._packs.add(blob, column=column) for blob in blobs]
        self._packs.seal()
        return locators

    def may_name(self, packs: Iterable[SealedPack], *, begun_after: Snapshot) -> bool:
        """Tell whether no vacuum can be removing these packs, which were written outside this edit.

        `begun_after` is a version that was read before the first of them was begun.
        """
        return all(pack.outlives(begun_after.vacuum_cutoff_ms, self.snapshot.vacuum_cutoff_ms) for pack in packs)

    def patched(self, table: pa.Table, rows: NDArray[Any], values: pa.Table) -> pa.Table:
        """Return the rows of an index file with `values`, which are as SQL sees them, set in some."""
        vectors = [name for name in values.schema.names if is_vector(self.schema.field(name))]
        if vectors:
            values = self.store_vectors(take_rows(table.select(["id", *vectors]), rows), values)
        return patch(table, rows, values)

    def append(self, table: pa.Table) -> None:
        """Write these rows as a new index file. Columns that they lack are null."""
        if not len(table):
            return
        table = conform(table, self.schema)
        self.format = max(self.format, format_needed(table))
        if not self.stores_start_frames and has_ranges(table):
            self.stores_start_frames = True
            self._write_added_again()
        content = encode(table.cast(self.stored_schema))
        name = new_name(content)
        self._written.append(name)
        self.snapshot.storage.write(f"{self.snapshot.folder}/{name}", content)
        self.include(name, len(table), len(content))

    def include(self, name: str, rows: int, size: int) -> None:
        """Add an index file that is already there."""
        stats = {"numRecords": rows} if rows else {}  # another engine need not have given the count
        self.added.append(AddAction(name, size, {}, int(time.time() * 1000), True, json.dumps(stats)))

    def replace(self, name: str, table: pa.Table) -> None:
        """Write these rows in place of an index file."""
        self.append(table)
        self.removed.add(name)

    def rewrite(self, names: Iterable[str]) -> None:
        """Write these files again, in the edit's schema."""
        for name in names:
            self.replace(name, self.read(name))

    def merge(self, names: Collection[str]) -> None:
        """Write the rows of these files again, as one."""
        self.append(pa.concat_tables(map(self.read, names)))
        self.removed.update(names)

    def discard(self) -> None:
        """Remove the index files and packs that this edit has written. It must not have been committed."""
        self._packs.discard()
        for name in self._written:
            self.snapshot.storage.remove(f"{self.snapshot.folder}/{name}")

    @property
    def stored_schema(self) -> pa.Schema:
        """`schema` as the log and the files hold it."""
        return with_start_frames(self.schema, self.stores_start_frames)

    @property
    def is_reshaped(self) -> bool:
        """Whether the stored columns differ in any way from those of the version that the edit starts from."""
        is_alike = self.stores_start_frames == self.snapshot.stores_start_frames
        return not (is_alike and has_same_columns(self.schema, self.snapshot.schema))

    def _write_added_again(self) -> None:
        """Replace the files that this edit has written with ones in its present `stored_schema`."""
        files, self.added = self.added, []
        written = replace(self.snapshot, sizes={file.path: file.size for file in files})
        for file in files:
            self.append(read_index_file(written, file.path, self.schema))
            self.snapshot.storage.remove(f"{self.snapshot.folder}/{file.path}")

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to commit. New columns alone are not worth a version."""
        keeps_columns = set(self.snapshot.schema.names) <= set(self.schema.names)
        return keeps_columns and not (self.added or self.removed or self.properties)


def has_ranges(table: pa.Table) -> bool:
    """Tell whether some locator in these rows stands for a range of a video."""
    return any(locators.field("start_frame").null_count < len(locators) for locators in locators_in(table))


def format_needed(table: pa.Table) -> int:
    """Return the lowest stored format that can hold these rows."""
    columns = list(locators_in(table))
    if has_ranges(table) or any((pc.max(locators.field("size")).as_py() or 0) > MAX_BLOB_BYTES for locators in columns):
        return 3
    return 2 if any(any_compressed(locators.field("pack")) for locators in columns) else 1
