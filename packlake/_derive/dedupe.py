"""Marking groups of near-duplicates, and the best of each."""

from __future__ import annotations

import binascii
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._derive.grouping import Fingerprints, Numbers, leaders
from packlake._derive.measure import PREFIX_REMEDY, measure, sketch_column
from packlake._lake.edit.computed import checked_column, open_index, unfinished
from packlake._lake.edit.results import Results
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.rows import has_text
from packlake._lake.schema import CAPTION_COLUMNS, find_column
from packlake._lake.store.storage import Storage
from packlake._media.measures import HASH_BYTES, SKETCH_BYTES, VIDEO_FRAMES


@dataclass
class DedupeReport:
    samples: int = 0
    groups: int = 0
    """Of two or more."""
    duplicates: int = 0
    """Samples that are not the best of their group."""
    measured: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)


def dedupe(storage: Storage, *, prefix: str, threads: int | None) -> DedupeReport:
    """Measures first what has not been measured."""
    index, name = open_index(storage), f"{prefix}dedupe"
    group, best = (
        checked_column(index.snapshot.schema, f"{prefix}duplicate_{what}", name, PREFIX_REMEDY)
        for what in ("group", "best")
    )
    measured = measure(storage, prefix=prefix, threads=threads)
    report = DedupeReport(measured=measured.measured, failed=measured.failed, columns=[group, best])
    index.refresh()
    files = _read(index.snapshot, name, prefix)
    if not files:
        return report
    ids = pa.concat_arrays([chunk.cast(pa.large_string()) for table in files for chunk in table["id"].chunks])
    leader = _leaders(pa.concat_tables(files), ids)
    is_best = leader == np.arange(len(leader))
    report.samples, report.duplicates = len(leader), int((~is_best).sum())
    report.groups = int(np.count_nonzero(np.bincount(leader[~is_best])))
    with Results(index, "dedupe", name, None, PREFIX_REMEDY) as results:
        start = 0
        for table in files:
            own = slice(start, start := start + len(table))
            results.add(table, {group: ids.take(leader[own]), best: pa.array(is_best[own])})
    return report


def _read(snapshot: Snapshot, name: str, prefix: str) -> list[pa.Table]:
    phash = pa.field(find_column(f"{prefix}phash", snapshot.schema.names) or f"{prefix}phash", pa.string())
    columns = ["width", "height", "bytes", "duration", phash, pa.field(sketch_column(prefix), pa.binary())]
    renamed = {phash.name: "phash", sketch_column(prefix): "sketch"}
    tables = []
    for table, _ in unfinished(snapshot, name, None, [*columns, *CAPTION_COLUMNS]):
        if len(table):
            lacks_caption = pa.array(~has_text(table, CAPTION_COLUMNS))
            table = table.drop_columns(list(CAPTION_COLUMNS)).append_column("_lacks_caption", lacks_caption)
            tables.append(table.rename_columns(renamed))
    return tables


def _leaders(table: pa.Table, ids: pa.Array) -> Numbers:
    """The best has the most pixels, then the most bytes; among identical files, the first id with a caption."""
    digests = _unhex(table["hash"], 32).view(">u8")[:, :2].astype(np.uint64)
    keys = pa.table({"high": digests[:, 0], "low": digests[:, 1], "lacks": table["_lacks_caption"], "id": ids})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.schema.names]).to_numpy().astype(np.int64)
    digests = digests.take(order, axis=0)
    is_first = np.concatenate([[True], (digests[1:] != digests[:-1]).any(1)])
    distinct, leader = order[is_first], np.empty(len(table), np.int64)
    leader[order] = distinct[np.cumsum(is_first) - 1]

    width, height, size, seconds = (
        pc.fill_null(table[name], 0).to_numpy() for name in ("width", "height", "bytes", "duration")
    )
    # Blank pictures have no hash, and a user may have set another kind. Those are grouped by their bytes alone.
    has_hash = pc.match_substring_regex(table["phash"], f"^[0-9a-f]{{{2 * HASH_BYTES}}}$")
    lengths = pc.fill_null(pc.if_else(has_hash, pc.binary_length(table["sketch"]), 0), 0).to_numpy()
    near = np.arange(len(table))
    for length in (SKETCH_BYTES, VIDEO_FRAMES * SKETCH_BYTES):
        rows = distinct[lengths[distinct] == length]
        if len(rows) > 1:
            rows = rows[np.lexsort((-size[rows], -(width * height)[rows]))]
            chosen = lengths == length
            places = (np.cumsum(chosen) - 1)[rows]
            prints = Fingerprints(
                _unhex(table["phash"].filter(chosen), HASH_BYTES).view("<u8").take(places, axis=0),
                np.concatenate([_bytes(chunk) for chunk in table["sketch"].filter(chosen).chunks if len(chunk)])
                .reshape(-1, length)
                .take(places, axis=0),
                seconds[rows].astype(np.float32),
            )
            near[rows] = rows[leaders(prints)]
    return near[leader]


def _unhex(texts: pa.ChunkedArray, size: int) -> NDArray[np.uint8]:
    pieces = [np.frombuffer(binascii.unhexlify(_bytes(chunk).data), np.uint8) for chunk in texts.chunks if len(chunk)]
    return np.concatenate(pieces).reshape(-1, size)


def _bytes(values: pa.Array) -> NDArray[np.uint8]:
    """All the values of text or binary, end to end."""
    offsets = np.frombuffer(values.buffers()[1], np.int32)
    return np.frombuffer(values.buffers()[2], np.uint8)[offsets[values.offset] : offsets[values.offset + len(values)]]
