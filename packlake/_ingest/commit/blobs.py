"""The blobs that the lake has already, by checksum, so that equal bytes are stored once."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._ingest.commit.lookup import Int64Array, RowLookup, set_aside
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import LOCATOR, blob_fields, locators_in

# Equal bytes are looked for among this many of the newest samples: a small ingest into a large lake stays quick.
DEDUPLICATED_ROWS = 1_000_000


class StoredBlobs:
    """Knows the blobs of the newest index files, and of every file that is committed later. It reads on demand."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._too_old: set[str] | None = None
        self._checksums = RowLookup()
        self._places: dict[str, pa.Table] = {}
        self._is_current = False

    def follow(self, snapshot: Snapshot) -> None:
        """Move on to this version. Its index files are read when a blob is next looked for."""
        self._snapshot, self._is_current = snapshot, False

    def places(self, checksum: int) -> list[tuple[str, int, int]]:
        """Return the pack, offset and size of some blobs with this checksum, the newest last."""
        if not self._is_current and self._snapshot is not None:
            self._is_current = True
            with suppress(PacklakeError):  # a vacuum has removed that version; the commit will read the next
                self._catch_up(self._snapshot)
        return [
            tuple(column[row].as_py() for column in self._places[name].columns)
            for name, row in self._checksums.find(checksum)
        ]

    def _catch_up(self, snapshot: Snapshot) -> None:
        if self._too_old is None:
            names = list(reversed(snapshot.files))
            rows = np.cumsum([snapshot.files[name] for name in names])
            self._too_old = set(names[int(rows.searchsorted(DEDUPLICATED_ROWS)) + 1 :])
        self._places = {name: table for name, table in self._places.items() if name in snapshot.files}
        files = dict.fromkeys(name for name in snapshot.files if name not in self._too_old)
        self._checksums.follow(files, lambda name: self._read(snapshot, name))

    def _read(self, snapshot: Snapshot, name: str) -> tuple[Int64Array, Int64Array]:
        """Return the checksums and places of an index file's packed blobs. A linked file may change."""
        layout = pa.schema([*blob_fields(snapshot.schema), snapshot.schema.field("_deleted")])
        table = read_index_file(snapshot, name, layout)
        if pc.any(table["_deleted"]).as_py():
            table = table.filter(pc.invert(pc.fill_null(table["_deleted"], False)))
        blobs = pa.Table.from_struct_array(pa.chunked_array(locators_in(table), LOCATOR))
        checksums = blobs["checksum"].to_numpy()
        packed = np.flatnonzero(pc.starts_with(blobs["pack"], "packs/").to_numpy())
        keys, first = np.unique(checksums[packed], return_index=True)
        packs = blobs["pack"].combine_chunks().dictionary_encode()
        self._places[name] = set_aside(pa.table({"pack": packs, "offset": blobs["offset"], "size": blobs["size"]}))
        return keys, packed[first]
