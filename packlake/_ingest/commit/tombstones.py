"""Tombstones that do not say which picture they stand for, as the first release wrote them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, StorageFailure
from packlake._ingest.commit.ledger import KnownRow, Ledger
from packlake._lake.index.files import read_index_file
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import Snapshot

_BEFORE_DELETION = pa.schema(dict.fromkeys(("id", "hash", "_input"), pa.string()))


class BareTombstones:
    """Finds the hashes of such tombstones in the versions before the deletions, unless a vacuum has removed those."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        unknown: set[str] = set()
        for table in () if ledger.undelete else ledger.tombstones("id", "hash"):
            unknown.update(table["id"].filter(table["hash"].is_null()).to_pylist())
        self._by_hash: dict[str, list[tuple[str, str]]] = defaultdict(list)
        if unknown and ledger.snapshot:
            for row in _deleted_rows(ledger.snapshot, pa.array(unknown)):
                if row["id"] in unknown:
                    unknown.remove(row["id"])
                    self._by_hash[row["hash"]].append((row["id"], row["_input"]))
        self.unknown = sorted(unknown)
        """The ids of those whose picture cannot be found out."""

    def with_hash(self, media_hash: str) -> Iterator[KnownRow]:
        """Yield the tombstones that have turned out to stand for these media bytes."""
        for sample_id, digest in self._by_hash.get(media_hash, ()):
            if (known := self._ledger.known(sample_id)) and known.deleted:
                yield known._replace(hash=media_hash, input=digest)


def _deleted_rows(snapshot: Snapshot, ids: pa.Array) -> Iterator[dict[str, str]]:
    """Yield these rows as they were before they were deleted, the latest deletion first."""
    for commit in commits_back_from(snapshot.storage, snapshot.version):
        for name in commit.removed if commit.command == "delete" else ():
            try:
                table = read_index_file(replace(snapshot, sizes=commit.removed), name, _BEFORE_DELETION)
            except StorageFailure:
                raise
            except PacklakeError:  # a vacuum has removed it
                continue
            yield from table.filter(pc.and_(pc.is_in(table["id"], ids), table["hash"].is_valid())).to_pylist()
