"""`Lake.dedupe`: marking groups of near-duplicates, and the best sample of each."""

from __future__ import annotations

import binascii
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._derive.hash_groups import PictureHashes, group_leaders
from packlake._derive.measure import PREFIX_REMEDY, measure, sketch_column
from packlake._errors import PacklakeError, check_number, counted, warn
from packlake._lake.column_names import find_column
from packlake._lake.edit.computations.columns import checked_column, open_index, unfinished
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.arrays import has_text
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import CAPTION_COLUMNS, SHOTS, has_shots, locator_fields
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.store.storage import Storage
from packlake._media.measures import HASH_BYTES, SKETCH_BYTES, VIDEO_FRAMES
from packlake._plan.arrays import Ints
from packlake._search.extra import faiss_threads
from packlake._search.neighbours import vector_leaders
from packlake._search.vectors import Vectors

_THRESHOLD = 0.9


@dataclass
class DedupeReport:
    """What `Lake.dedupe` found."""

    samples: int = 0
    """How many samples were compared."""
    groups: int = 0
    """How many groups have two or more samples."""
    duplicates: int = 0
    """Samples that are not the best of their group."""
    measured: int = 0
    """How many samples had to be measured first."""
    failed: dict[str, str] = field(default_factory=dict)
    """The id of each sample that could not be read, and why."""
    without_vector: int = 0
    """With `by`: the images and videos that have no vector, and so were grouped only with identical files."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were filled."""


def dedupe(
    storage: Storage, *, prefix: str, threads: int | None, by: str | None = None, threshold: float | None = None
) -> DedupeReport:
    """Group by the vectors of the column `by`, or else by perceptual hashes, after measuring any that lack."""
    if by is None and threshold is not None:
        raise PacklakeError('threshold= (--threshold) goes with by= (--by), as in by="embedding".')
    least = _THRESHOLD if threshold is None else check_number("threshold", threshold, most=1)
    index, name = open_index(storage), f"{prefix}dedupe"
    group, best = (
        checked_column(index.snapshot.schema, f"{prefix}duplicate_{what}", name, PREFIX_REMEDY)
        for what in ("group", "best")
    )
    report = DedupeReport(columns=[group, best])
    if by is None:
        measured = measure(storage, prefix=prefix, threads=threads)
        report.measured, report.failed = measured.measured, measured.failed
        index.refresh()
        if not (files := _read_hashes(index.snapshot, name, prefix)):
            return report
        samples = pa.concat_tables(files)
        leader = _hash_leaders(samples)
    else:
        with faiss_threads(threads):
            samples, leader, report.without_vector = _vector_leaders(index.snapshot, by, least)
    ids, is_best = samples["id"].cast(pa.large_string()).combine_chunks(), leader == np.arange(len(leader))
    report.samples, report.duplicates = len(leader), int((~is_best).sum())
    report.groups = int(np.count_nonzero(np.bincount(leader[~is_best])))
    with ComputedWriter(index, "dedupe", name, None, PREFIX_REMEDY) as results:
        for first in range(0, len(samples), BATCH_ROWS):
            rows = slice(first, first + BATCH_ROWS)
            results.add(samples[rows], {group: ids.take(leader[rows]), best: pa.array(is_best[rows])})
    if report.without_vector:
        warn(
            f'{counted(report.without_vector, "sample")} without a vector in "{by}" could be grouped only with '
            "identical files. Run packlake embed, and then dedupe again."
        )
    return report


def _read_hashes(snapshot: Snapshot, name: str, prefix: str) -> list[pa.Table]:
    """Return the samples with the columns that `_hash_leaders` needs, as a table for each file of the index."""
    phash = pa.field(find_column(f"{prefix}phash", snapshot.schema.names) or f"{prefix}phash", pa.string())
    columns = ["width", "height", "bytes", "duration", phash, pa.field(sketch_column(prefix), pa.binary())]
    columns.append(locator_fields("media", "checksum"))
    renamed = {phash.name: "phash", sketch_column(prefix): "sketch"}
    files = unfinished(snapshot, name, None, [*columns, *_for_trimming(snapshot)])
    return list(filter(len, (_trimmed(table).rename_columns(renamed) for table, _ in files)))


def _for_trimming(snapshot: Snapshot) -> list[str]:
    """Return the columns that `_trimmed` needs."""
    return [*CAPTION_COLUMNS, *[SHOTS] * has_shots(snapshot.schema)]


def _trimmed(table: pa.Table) -> pa.Table:
    """Replace the captions, which are large, by `_lacks_caption`.

    Videos that were cut into shots are dropped: one could be the best of its only shot, and no selection holds it.
    """
    table = table.filter(table[SHOTS].is_null()) if SHOTS in table.schema.names else table
    lacks_caption = pa.array(~has_text(table, CAPTION_COLUMNS))
    return table.drop_columns(list(CAPTION_COLUMNS)).append_column("_lacks_caption", lacks_caption)


def _identical_files(table: pa.Table) -> tuple[Ints, Ints]:
    """Return one row for each distinct file, in the order of their hashes, and for each row that of its file.

    Among identical files it is the first id that has a caption.
    """
    digests = _unhex(table["hash"], 32).view(">u8")[:, :2].astype(np.uint64)
    keys = pa.table({"high": digests[:, 0], "low": digests[:, 1], "lacks": table["_lacks_caption"], "id": table["id"]})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.schema.names]).to_numpy().astype(np.int64)
    digests = digests.take(order, axis=0)
    is_first = np.concatenate([[True], (digests[1:] != digests[:-1]).any(1)])
    distinct, leader = order[is_first], np.empty(len(table), np.int64)
    leader[order] = distinct[np.cumsum(is_first) - 1]
    return distinct, leader


def _best_first(table: pa.Table, rows: Ints) -> Ints:
    """Sort some rows by the most pixels, and then the most bytes."""
    width, height, size = (pc.fill_null(table[name], 0).to_numpy()[rows] for name in ("width", "height", "bytes"))
    return rows[np.lexsort((-size, -width * height))]


def _vector_leaders(snapshot: Snapshot, by: str, threshold: float) -> tuple[pa.Table, Ints, int]:
    """Return all samples, the row of each one's best, and how many pictures have no vector. Kinds are kept apart."""
    columns = ["kind", "width", "height", "bytes", locator_fields("media", "checksum"), *_for_trimming(snapshot)]
    vectors = Vectors(snapshot, by, columns=columns, trim=_trimmed)
    table = vectors.samples
    distinct, leader = _identical_files(table)
    vector_of, near = np.full(len(table), -1), np.arange(len(table))
    vector_of[leader[vectors.rows]] = np.arange(len(vectors))  # any copy of a file may be the one that has it
    for kind in pc.unique(table["kind"]):
        is_wanted = pc.equal(table["kind"], kind).to_numpy() & (vector_of >= 0)
        if len(rows := _best_first(table, distinct[is_wanted[distinct]])) > 1:
            near[rows] = rows[vector_leaders(vectors, vector_of[rows], threshold)]
    files = pc.struct_field(table["media"], "checksum").to_numpy()
    near = np.where(files[near] == files, np.arange(len(table)), near)  # ranges of one file are no copies of each other
    lacking = (vector_of[leader] < 0) & pc.not_equal(table["kind"], "tensor").to_numpy()
    return table.select(["id", "hash", "_file"]), near[leader], int(lacking.sum())


def _hash_leaders(table: pa.Table) -> Ints:
    """Return the row of each sample's best, going by the columns of `measure`."""
    distinct, leader = _identical_files(table)
    seconds = pc.fill_null(table["duration"], 0).to_numpy()
    # Blank pictures have no hash, and a user may have set another kind. Those are grouped by their bytes alone.
    has_hash = pc.match_substring_regex(table["phash"], f"^[0-9a-f]{{{2 * HASH_BYTES}}}$")
    lengths = pc.fill_null(pc.if_else(has_hash, pc.binary_length(table["sketch"]), 0), 0).to_numpy()
    near = np.arange(len(table))
    for length in (SKETCH_BYTES, VIDEO_FRAMES * SKETCH_BYTES):
        rows = distinct[lengths[distinct] == length]
        if len(rows) > 1:
            rows = _best_first(table, rows)
            chosen = lengths == length
            places = (np.cumsum(chosen) - 1)[rows]
            pictures = PictureHashes(
                _unhex(table["phash"].filter(chosen), HASH_BYTES).view("<u8").take(places, axis=0),
                np.concatenate([_joined_bytes(chunk) for chunk in table["sketch"].filter(chosen).chunks if len(chunk)])
                .reshape(-1, length)
                .take(places, axis=0),
                seconds[rows].astype(np.float32),
                pc.struct_field(table["media"], "checksum").to_numpy()[rows],
            )
            near[rows] = rows[group_leaders(pictures)]
    return near[leader]


def _unhex(texts: pa.ChunkedArray, size: int) -> NDArray[np.uint8]:
    """Return texts in hexadecimal as (texts, size) bytes."""
    pieces = [
        np.frombuffer(binascii.unhexlify(_joined_bytes(chunk).data), np.uint8) for chunk in texts.chunks if len(chunk)
    ]
    return np.concatenate(pieces).reshape(-1, size)


def _joined_bytes(values: pa.Array) -> NDArray[np.uint8]:
    """Return all values of an array of text or binary end to end, without a copy."""
    offsets = np.frombuffer(values.buffers()[1], np.int32)
    return np.frombuffer(values.buffers()[2], np.uint8)[offsets[values.offset] : offsets[values.offset + len(values)]]
