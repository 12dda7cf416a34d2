"""Dropping the entries of a cache that no sample can ask for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from packlake._lake.derived.table import PRUNED_FOR, remove_entries
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.sql.references import connect_table
from packlake._lake.upkeep.needed_files import tagged_snapshot


def prune(cache: IndexWriter) -> int:
    """Drop the entries that no sample can ask for, and return how many.

    Those are of media that neither the latest version nor a tagged one has, and the spare one of two with one key.
    """
    dropped = 0

    def prepare(edit: IndexEdit) -> None:
        nonlocal dropped
        lake = read_snapshot(edit.snapshot.storage)  # after the cache, so that it has the media of every entry
        files, sizes = dict(lake.files), dict(lake.sizes)
        for version in set(lake.tags.values()):
            tagged = tagged_snapshot(lake, version)
            files, sizes = files | tagged.files, sizes | tagged.sizes
        hashes = replace(lake, schema=pa.schema([lake.schema.field("hash")]), files=files, sizes=sizes)
        with connect_table(edit.snapshot, reveal=("_file", "_row"), earlier=hashes) as db:
            reader = db.sql(
                "SELECT _file, list(_row) AS rows FROM ("
                "SELECT _file, _row FROM samples ANTI JOIN earlier USING (hash) WHERE hash IS NOT NULL UNION "
                "SELECT _file, _row FROM samples "
                "QUALIFY row_number() OVER (PARTITION BY revision, key ORDER BY tensors.checksum, _file, _row) > 1"
                ") GROUP BY _file"
            ).to_arrow_reader(16)
            dead = {
                file.as_py(): rows.values.to_numpy()
                for batch in reader
                for file, rows in zip(*batch.columns, strict=True)
            }
        dropped = (
            remove_entries(edit, lambda file, table: np.isin(np.arange(len(table)), dead.get(file, []))) if dead else 0
        )
        edit.summary = {"dropped": dropped, PRUNED_FOR: lake.version}

    cache.transact("compact", prepare)
    return dropped
