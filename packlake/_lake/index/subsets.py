"""Named subsets: a Parquet file of ids under subsets/, and a tag that keeps their version from any vacuum."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from packlake._errors import PacklakeError
from packlake._lake.index.checksums import new_name
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot import SUBSET_TAG, SUBSETS, SUBSETS_FOLDER, TAGS, Snapshot
from packlake._lake.store.storage import Storage

_RECORD = b"packlake.subset"


def save_subset(snapshot: Snapshot, name: object, rows: pa.Table, record: Mapping[str, Any], replace: bool) -> None:
    """Store `rows`, which are of this version, with a record of where they came from."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise PacklakeError(f'{name!r} cannot name a subset. Use letters, digits and . _ + -, as in "train-v3".')
    storage, sink = snapshot.storage, pa.BufferOutputStream()
    stored = rows.replace_schema_metadata({_RECORD: json.dumps(record, sort_keys=True)})
    pq.write_table(stored, sink, compression="zstd", write_page_checksum=True)
    content = sink.getvalue()

    def prepare(edit: IndexEdit) -> None:
        latest = edit.snapshot
        if latest.table_id != snapshot.table_id:
            raise PacklakeError(f"The lake {storage.root} has been made anew since this selection. Select again.")
        latest.resolve(snapshot.version)
        file = new_name(content)
        if (earlier := latest.subsets.get(name)) and not replace:
            if earlier["file"][-24:] == file[-24:]:  # by their checksums, this has been saved already
                return
            raise PacklakeError(
                f'The subset "{name}" already has {earlier["rows"]:,} rows of version {earlier["version"]}. '
                "Choose another name, or pass replace=True (--replace)."
            )
        # Written at each attempt: a vacuum that got in first may have removed the file of the one before.
        storage.write(f"{SUBSETS_FOLDER}/{file}", content)
        saved = datetime.now(UTC).isoformat(timespec="seconds")
        subset = {"file": file, "bytes": len(content), "rows": len(rows), "version": snapshot.version, "saved": saved}
        _register(edit, latest.subsets | {name: subset})
        edit.summary = {"saved": f"{name} (version {snapshot.version})", "rows": len(rows)}

    IndexWriter(storage).transact("subset", prepare)


def remove_subset(storage: Storage, name: str) -> None:
    """Forget a subset. Its file and its version go with a later vacuum."""

    def prepare(edit: IndexEdit) -> None:
        edit.snapshot.find_subset(name)
        _register(edit, {other: subset for other, subset in edit.snapshot.subsets.items() if other != name})
        edit.summary = {"removed": name}

    IndexWriter(storage).transact("subset", prepare)


def _register(edit: IndexEdit, subsets: Mapping[str, Mapping[str, Any]]) -> None:
    """Make these the lake's subsets, each with the tag that keeps its version."""
    tags = {name: version for name, version in edit.snapshot.tags.items() if not name.startswith(SUBSET_TAG)}
    tags |= {SUBSET_TAG + name: subset["version"] for name, subset in subsets.items()}
    edit.properties = {SUBSETS: json.dumps(subsets, sort_keys=True), TAGS: json.dumps(tags, sort_keys=True)}


def read_subset_record(snapshot: Snapshot, name: str) -> dict[str, Any]:
    """Return the record that `save_subset` was given."""
    return json.loads(pq.read_schema(snapshot.subset_path(name)).metadata[_RECORD])


def read_subset_rows(snapshot: Snapshot, name: str) -> pa.Table:
    """Return a subset's ids in their order, and the columns that its SQL computed."""
    with pq.ParquetFile(snapshot.subset_path(name)) as parquet:
        return parquet.read().replace_schema_metadata()


def list_subsets(snapshot: Snapshot) -> pa.Table:
    """Return each subset's `name`, `rows`, `version`, the time when it was `saved`, and its `sql`."""
    rows = [
        subset | {"name": name, "saved": datetime.fromisoformat(subset["saved"])} | read_subset_record(snapshot, name)
        for name, subset in snapshot.subsets.items()
    ]
    kinds = {"name": pa.string(), "rows": pa.int64(), "version": pa.int64(), "saved": pa.timestamp("ms", tz="UTC")}
    return pa.Table.from_pylist(rows, pa.schema(kinds | {"sql": pa.string()}))
