"""Copying the entries of caches into an exported lake."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from packlake._common.progress import Advance
from packlake._errors import PacklakeError, listed, warn
from packlake._lake.column_types import is_list, is_text
from packlake._lake.derived.table import CACHE_SCHEMA, Revision, cache_name_of, cache_table_folders
from packlake._lake.derived.writer import CacheWriter, PackedEntries
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import BUILT_IN, visible
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.sql.references import connect_table
from packlake._lake.store import packs
from packlake._lake.store.blobs import Blob
from packlake._lake.store.checked_reads import read_checked
from packlake._lake.store.packs import PackWriter
from packlake._lake.store.storage import Storage

ENTRY_COLUMNS = pa.schema(map(CACHE_SCHEMA.field, ("key", "id", "hash", "tensors", "fingerprint")))
_ROWS_AT_ONCE, _PACK_ROWS = 16384, 100_000


class CacheEntries(NamedTuple):
    """The entries to copy of one revision of a cache, in one lake."""

    storage: Storage
    name: str
    revision: str
    about: Revision
    total: int
    rows: Iterable[pa.Table]
    """The entries, as tables with `ENTRY_COLUMNS`."""


def entries_of_samples(selections: Sequence[Selection]) -> Iterator[CacheEntries]:
    """Yield the entries of all caches that were made from the media or the captions of these samples."""
    for storage in dict.fromkeys(selection._snapshot.storage for selection in selections):
        of_lake = [selection for selection in selections if selection._snapshot.storage == storage]
        if folders := cache_table_folders(storage):
            tables = {
                "_hashes": _joined("hash", (selection._rows.read(["hash"])["hash"] for selection in of_lake)),
                "_ids": _joined("id", map(_ids_with_these_captions, of_lake)),
                "_keys": _joined(
                    "key", (pa.chunked_array(_caption_keys(selection), pa.string()) for selection in of_lake)
                ),
            }
            for folder in folders:
                yield from _entries_among(read_snapshot(storage, None, folder), tables)


def warn_of_released_keys(found: Sequence[CacheEntries]) -> None:
    """Warn of caches whose entries may have to be checked against the media before they are used."""
    if names := sorted({entries.name for entries in found if entries.about.has_released_keys}):
        warn(
            f"The first release began the cache {listed(names)}. Unless derive has run on it since, training from it "
            "needs the media. To be sure, export the Dataset or the recipe that trains from it."
        )


def copy_entries(entries: CacheEntries, target: Storage, advance: Advance) -> int:
    """Add entries to the cache of the same name in another lake, and return their bytes."""
    writer = CacheWriter(target, entries.name, entries.revision, entries.about.inputs)
    blobs, total = read_checked(entries.storage, _in_stored_order(entries.rows)), 0
    while True:
        rows = list[dict[str, Any]]()
        with PackWriter(target) as pack:
            for sharing, data in blobs:
                if isinstance(data, str):
                    raise PacklakeError(
                        f'The cache "{entries.name}" has a damaged entry for "{sharing[0]["id"]}": {data}. '
                        "Run packlake verify, and then derive again."
                    )
                blob = Blob(data, sharing[0]["checksum"], b"", "tensor", "safetensors")
                locator = pack.add(blob, id=sharing[0]["id"], column=entries.name)
                rows += [row | {"tensors": locator} for row in sharing]
                advance(len(sharing))
                if pack.size >= packs.PACK_BYTES or len(rows) >= _PACK_ROWS:
                    break
            if (sealed := pack.seal()) is None:
                return total
        writer.commit([PackedEntries(sealed, pa.Table.from_pylist(rows, ENTRY_COLUMNS), entries.about.fields)])
        total += sealed.size


def _in_stored_order(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        rows = [row | row["tensors"] for row in table.to_pylist()]
        yield from sorted(rows, key=lambda row: (row["pack"], row["offset"]))


def _entries_among(cache: Snapshot, tables: dict[str, pa.Table]) -> Iterator[CacheEntries]:
    """Yield a cache's entries that go with the `_hashes`, `_ids` and `_keys` in `tables`, by revision.

    An entry without a `hash` may serve many samples, and names only the first that needed it.
    """
    wanted = (
        "FROM samples WHERE (hash IN (FROM _hashes) OR (hash IS NULL AND (id IN (FROM _ids) OR key IN (FROM _keys))))"
    )
    columns = ", ".join(name if name in cache.schema.names else f"NULL::BLOB AS {name}" for name in ENTRY_COLUMNS.names)

    def rows(revision: str) -> Iterator[pa.Table]:
        with connect_table(cache, tables) as db:
            found = db.sql(f"SELECT {columns} {wanted} AND revision = {literal(revision)} ORDER BY tensors")
            yield from (pa.Table.from_batches([batch]) for batch in found.to_arrow_reader(_ROWS_AT_ONCE))

    with connect_table(cache, tables) as db:
        found = db.sql(
            f"SELECT revision, min(inputs), min(fields), count(*) {wanted} GROUP BY ALL ORDER BY ALL"
        ).fetchall()
    for revision, inputs, fields, count in found:
        yield CacheEntries(
            cache.storage, cache_name_of(cache), revision, Revision(inputs, fields), count, rows(revision)
        )


def _ids_with_these_captions(selection: Selection) -> pa.ChunkedArray:
    """Return the ids of the selected samples, and of the others that have one of their captions."""
    names = [name for name in _text_columns(selection._snapshot.schema) if name.lower().startswith("caption")]
    alike = (f"{name} IN (SELECT {name} FROM samples SEMI JOIN _chosen USING (id))" for name in map(quote, names))
    with connect_table(selection._snapshot, {"_chosen": selection._rows.read(["id"])}) as db:
        return db.sql(f"SELECT id FROM samples WHERE id IN (FROM _chosen) OR {' OR '.join(alike)}").to_arrow_table()[
            "id"
        ]


def _caption_keys(selection: Selection) -> Iterator[list[str]]:
    """Yield the keys of the empty caption, and of every text that the samples have."""
    yield [xxhash.xxh3_128_hexdigest(b"")]
    for name in _text_columns(selection._rows.schema):
        for batch in selection._rows.scan([name]):
            texts = batch[name].flatten() if is_list(batch[name].type) else batch[name]
            yield [xxhash.xxh3_128_hexdigest(text.encode()) for text in texts.drop_null().unique().to_pylist()]


def _text_columns(schema: pa.Schema) -> list[str]:
    return [name for name in visible(schema) if name not in BUILT_IN and is_text(schema.field(name).type)]


def _joined(name: str, columns: Iterable[pa.ChunkedArray]) -> pa.Table:
    return pa.concat_tables(pa.table({name: column.cast(pa.large_string())}) for column in columns)
