"""The captions and fields that a pack holds beside its blobs, and telling when the index no longer has them."""

from __future__ import annotations

import io
import json
import math
from typing import Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from packlake._lake.schema import BUILT_IN, CAPTION_COLUMNS, COMPUTED, has_mark, is_locator, visible
from packlake._lake.sql.quoting import quote
from packlake._lake.store.checked_reads import Row
from packlake._lake.store.storage import Storage

DESCRIPTION = (*CAPTION_COLUMNS, "metadata")
"""The columns of a pack that repeat what the index says of a sample."""

# A row group's descriptions lie side by side, so as a rule one request of this size fetches them all.
_READ_BYTES = 32 << 10


def description_sql(schema: pa.Schema, *, with_computed: bool) -> tuple[str, ...]:
    """Return the SQL that gives each column of `DESCRIPTION` for a row of `samples`."""
    fields = [schema.field(name) for name in visible(schema) if name not in (*BUILT_IN, *CAPTION_COLUMNS)]
    pairs = ", ".join(
        f"{quote(field.name)} := {quote(field.name)}"
        for field in fields
        if not is_locator(field.type) and (with_computed or not has_mark(field, COMPUTED))
    )
    metadata = f"json_merge_patch('{{}}', to_json(struct_pack({pairs})))::VARCHAR" if pairs else "'{}'"
    return (*CAPTION_COLUMNS, f"{metadata} AS metadata")


def read_descriptions(storage: Storage, pack: str) -> list[Row]:
    """Return the `id` and description of each blob in a pack, or nothing if it is no longer a Parquet file."""

    def read() -> list[Row]:
        with storage.open(pack) as raw, io.BufferedReader(cast("io.RawIOBase", raw), _READ_BYTES) as file:
            try:
                parquet, columns = pq.ParquetFile(file, pre_buffer=False), ["id", *DESCRIPTION]
                groups = (parquet.read_row_group(n, columns, use_threads=False) for n in range(parquet.num_row_groups))
                return [row for group in groups for row in group.to_pylist()]
            except (pa.ArrowException, UnicodeDecodeError):
                return []
            except OSError as error:
                if "thrift" in str(error).lower() or "zstd" in str(error).lower():
                    return []
                raise

    try:
        return storage.ask(read)
    except FileNotFoundError:
        return []


def is_outdated(packed: Row, sample: Row | None) -> bool:
    """Tell whether a pack's row says something that its sample no longer does. What that has gained does not count.

    A blob that is shared lives on, so its row may describe a sample that is deleted: then `sample` is None.
    """
    if sample is None:
        return packed["id"] is not None
    if not all(_still_has(sample.get(name), packed[name]) for name in CAPTION_COLUMNS):
        return True
    if packed["metadata"] in (None, "{}", sample.get("metadata")):
        return False
    try:
        return not _still_has(json.loads(sample.get("metadata", "{}")), json.loads(packed["metadata"]))
    except ValueError:
        return True


def _still_has(now: Any, before: Any) -> bool:
    """Compare two JSON values, allowing for how ingest fits a value into the type and spelling of a column."""
    if before is None or before == now or (isinstance(before, float) and math.isnan(before)):
        return True
    if isinstance(now, str) and not isinstance(before, str):
        return now == json.dumps(before, ensure_ascii=False)
    if isinstance(before, dict):
        fields = {name.lower(): value for name, value in now.items()} if isinstance(now, dict) else {}
        return all(_still_has(fields.get(name.lower()), value) for name, value in before.items())
    if isinstance(before, list):
        items = now if isinstance(now, list) else [None] * len(before)
        return len(items) == len(before) and all(map(_still_has, items, before))
    return now == [before]
