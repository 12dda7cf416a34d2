"""A new lake that holds only these samples, with their ids, and needs neither the old one nor linked files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from packlake._export.files import ExportFolder
from packlake._export.receipts import read_receipts, receipt_columns
from packlake._export.samples import ExportedSample, LoadedBlob, SampleReader, cut_into_shards, naming_damage, video_key
from packlake._export.values import as_list, to_json
from packlake._lake import schema as rules
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_unknown, storable_type
from packlake._lake.derived.table import cache_table_folders
from packlake._lake.edit.widening import with_room_for
from packlake._lake.index.arrays import mean_length
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.log import INDEX, log_name
from packlake._lake.index.new_table import create_lake
from packlake._lake.sql.views.caption_fits import fitted_columns, with_digests
from packlake._lake.store.blobs import Blob, Locator, digest_and_checksum
from packlake._lake.store.byte_ranges import is_absent
from packlake._lake.store.packs import PackWriter
from packlake._lake.store.storage import Storage


def write_lake(parts: Sequence[SampleReader], folder: ExportFolder) -> None:
    """Write the samples of one selection or of several, which have no id in common."""
    for samples in parts:
        samples.check_built_in_columns()
    storage = Storage.at(folder.url, folder.storage_options)
    schema = reduce(_joined_schemas, map(_schema, parts))
    create_lake(storage)
    index, videos = IndexWriter(storage), dict[tuple[int, int], Locator]()
    for table in (table for samples in parts for table in _pack(samples, storage, videos)):

        def prepare(edit: IndexEdit, table: pa.Table = table) -> None:
            edit.summary = {"added": len(table)}
            if not edit.snapshot.files:
                edit.schema = schema
                for name in set(schema.names) & set(table.schema.names):
                    edit.settle_lists(name, mean_length([table[name]]))
            table = table.rename_columns([find_column(n, edit.schema.names) or n for n in table.schema.names])
            edit.append(edit.store_vectors(table.select(["id"]), with_digests(table, edit.schema)))

        index.transact("export", prepare)


def _pack(samples: SampleReader, storage: Storage, videos: dict[tuple[int, int], Locator]) -> Iterator[pa.Table]:
    """Write the samples' packs, and yield the rows of each."""
    receipts, done = read_receipts(samples), 0
    for shard in cut_into_shards(samples.read(cut=False)):
        table = pa.Table.from_pylist(_PackFiller(samples, storage, videos).fill(shard), samples.schema)
        for name in receipts.schema.names:
            table = table.append_column(name, receipts[name].slice(done, len(table)))
        done += len(table)
        yield table


def forget_locations(folder: ExportFolder) -> None:
    """Delta notes a new table's absolute path in its first commit, which here is that of a draft."""
    for table in (INDEX, *cache_table_folders(Storage.at(folder.url, folder.storage_options))):
        actions = [json.loads(line) for line in (folder.read(log_name(0, table)) or b"").splitlines()]
        for action in actions:
            action.get("commitInfo", {}).get("operationParameters", {}).pop("location", None)
        folder.delete(log_name(0, table))
        folder.write(log_name(0, table), "\n".join(map(json.dumps, actions)).encode())


def _joined_schemas(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    """Return the columns of two parts. One that both have gets a type that holds the values of both."""
    refusal = (
        '"{column}" is {old} in one part and {new} in another. Leave it out of one, with SELECT * EXCLUDE ({column}).'
    )
    for field in other:
        if (name := find_column(field.name, schema.names)) is None:
            schema = schema.append(field)
        else:
            schema = with_room_for(schema, name, rules.as_seen(field).type, refusal)
    return schema


def _schema(samples: SampleReader) -> pa.Schema:
    """Return the old lake's columns, without those that the SQL left out, and with those that it made or changed."""
    kept = {*rules.SCHEMA.names, *samples.schema.names, *receipt_columns(samples)}
    kept |= {digest for *columns, digest in fitted_columns(samples.snapshot.schema) if kept.issuperset(columns)}
    schema = pa.schema([field for field in samples.snapshot.schema if field.name in kept])
    for field in (*samples.plain, *map(samples.schema.field, samples.blob_columns)):
        if field.name not in rules.SCHEMA.names and not is_unknown(field.type):
            schema = rules.with_column(schema, field.name, storable_type(field.name, field.type))
    return schema


class _PackFiller:
    """Fills one pack of the new lake. `videos` has the videos and frame indexes of all its packs, by `video_key`."""

    def __init__(self, samples: SampleReader, storage: Storage, videos: dict[tuple[int, int], Locator]) -> None:
        self._samples, self._writer, self._videos = samples, PackWriter(storage), videos
        self._packed: dict[bytes, Locator] = {}
        self._moved: list[tuple[Locator, Locator]] = []
        """Each locator of the rows, with that of its bytes, whose offset is known once the pack is sealed."""

    def fill(self, shard: Iterator[ExportedSample]) -> list[dict[str, Any]]:
        """Write the blobs of these samples, and return their rows with the new locators."""
        with self._writer:
            rows = [self._row(sample) for sample in shard]
        for locator, placed in self._moved:
            locator["pack"], locator["offset"] = placed["pack"], placed["offset"]
        return rows

    def _row(self, sample: ExportedSample) -> dict[str, Any]:
        row = sample.row
        fields = {
            k: v for k, v in self._samples.fields(sample).items() if k not in rules.SCHEMA.names and v is not None
        }
        fields = {name: value for name, value in fields.items() if not rules.is_long_list(value)}
        captions = {name: row.get(name) for name in rules.CAPTION_COLUMNS}
        placed = {"media": self._add(sample.media, row, "media", **captions, metadata=to_json(fields).decode())}
        for column, blobs in sample.blobs.items():
            locators = [self._add(blob, row, column) for blob in as_list(blobs)]
            placed[column] = locators if isinstance(blobs, list) else locators[0]
        blobs_held = [row[column] for column in placed]
        indexes = [
            entry | {"blob": self._add(self._frame_index(entry["blob"], row), row, "_frame_index")}
            for entry in as_list(rules.needed_frame_indexes(as_list(row["_frame_index"]), blobs_held))
        ]
        return row | placed | {"_frame_index": indexes or None}

    def _frame_index(self, locator: Locator, row: dict[str, Any]) -> LoadedBlob:
        is_packed = video_key(locator) in self._videos
        return LoadedBlob(locator, b"") if is_packed else self._samples.load_blob(locator, row["id"])

    def _add(self, stored: LoadedBlob, row: dict[str, Any], column: str, **described: Any) -> Any:
        """Put a blob into the pack, unless its bytes are stored already. Return its new locator."""
        if is_absent(stored.locator["pack"]):
            return stored.locator
        old = stored.locator
        blob = Blob(stored.data, old["checksum"], b"", old["kind"], old["format"], old["width"], old["height"])
        blob = blob._replace(frames=old["frames"], start_frame=old["start_frame"])
        about = {"id": row["id"], **described}
        if old["kind"] in ("video", "frame_index"):
            if video_key(old) not in self._videos:
                is_of_range = row["media"]["start_frame"] is not None  # as at ingest, a pack names no range
                with naming_damage(row["id"]):
                    self._videos[video_key(old)] = self._writer.add(blob, column=column, **{} if is_of_range else about)
            placed = self._videos[video_key(old)]
        else:
            digest = digest_and_checksum(stored.data)[0] + old["kind"].encode()
            if digest not in self._packed:
                self._packed[digest] = self._writer.add(blob, column=column, **about)
            placed = self._packed[digest]
        self._moved.append((old.copy(), placed))
        return self._moved[-1][0]
