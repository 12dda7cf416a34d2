"""Writing a selection's result into the cache folder, for `Rows` to map."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packlake._errors import PacklakeError
from packlake._lake.local import cache_folder
from packlake._lake.local.flat_columns import ColumnWriter

PICKED = "picked"


def write_rows(
    folder: Path, reader: pa.RecordBatchReader, schema: pa.Schema, files: dict[str, int]
) -> cache_folder.Facts:
    """Write a selection's result, and return its facts. Their `digest` is that of the ids.

    Args:
        reader: `id` and the other columns that the index lacks, and last each row's place there, if it has one.
        schema: all columns of the selection.
        files: each index file with its rows, in the order that places count them.
    """
    writers = {
        field.name: ColumnWriter(folder / str(number), field.type)
        for number, field in enumerate(list(reader.schema)[:-1])
    }
    picked, text, lengths = np.zeros(sum(files.values()), bool), xxhash.xxh3_128(), xxhash.xxh3_128()
    places: list[pa.Array] = []
    for batch in filter(len, reader):
        needed = batch["media"] if "media" in writers else batch.columns[-1]
        if batch["id"].null_count or needed.null_count:
            stray = batch["id"].filter(needed.is_null()).to_pylist()[:1]
            raise PacklakeError(f"The selection has a row that is no sample of this lake (id {stray or None}).")
        for writer, values in zip(writers.values(), batch.columns, strict=False):
            writer.append(values)
        places.append(batch.columns[-1].cast(pa.uint32()))
        picked[places[-1].drop_null().to_numpy()] = True
        ids = batch["id"].cast(pa.large_string())
        offsets = np.frombuffer(ids.buffers()[1], np.int64)[ids.offset : ids.offset + len(ids) + 1]
        text.update(memoryview(ids.buffers()[2])[offsets[0] : offsets[-1]])
        lengths.update(np.diff(offsets).astype("<i8").tobytes())
    slots, counted = ColumnWriter(folder / "slots", pa.int64()), picked.cumsum(dtype=np.uint32)
    for piece in places:
        slots.append(pc.subtract(pa.array(counted).take(piece), pa.scalar(1, pa.int64())))
    (folder / PICKED).write_bytes(np.packbits(picked).data)
    starts = np.cumsum([0, *files.values()]).tolist()
    return {
        "digest": xxhash.xxh3_128_hexdigest(text.digest() + lengths.digest()),
        "schema": schema.serialize().hex().decode(),
        "own": {name: writer.finish() for name, writer in writers.items()},
        "slots": slots.finish(),
        "has_distinct_places": int(picked.sum()) == sum(map(len, places)),
        "files": list(files),
        "first_places": starts,
        "first_slots": [int(counted[start - 1]) if start else 0 for start in starts],
    }
