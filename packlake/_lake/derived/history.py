"""What a lake's history tells about results that the first release stored without a record of their inputs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import pyarrow as pa

from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list
from packlake._lake.edit.computations.columns import columns_of
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import is_locator, visible
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote


def versions_filled_from(cache: Snapshot, revision: str) -> list[int]:
    """Return the versions of the lake that were the latest whenever entries were added to a revision of a cache."""
    lake = read_snapshot(cache.storage)
    commits, times = list(commits_back_from(lake.storage, lake.version))[::-1], []
    for commit in commits_back_from(cache.storage, cache.version, cache.folder):
        if commit.command == "drop" and commit.summary.get("revision", revision) == revision:
            break
        if commit.summary.get("revision") == revision and "added" in commit.summary:
            times.append(commit.time_ms)
    starts = [commit.time_ms for commit in commits[1:]]
    return _kept(lake, (commits[bisect_right(starts, time)].version for time in times))


def versions_computed_in(lake: Snapshot, name: str) -> list[int]:
    """Return the last version of each unbroken series of commits by the computation `name`."""
    columns = set(columns_of(lake.schema, name))
    commits = commits_back_from(lake.storage, lake.version)
    computed = {c.version for c in commits if c.command == "derive" and columns & set(c.summary.get("columns", ()))}
    return _kept(lake, (version for version in computed if version + 1 not in computed))


def changed_since(lake: Snapshot, versions: Iterable[int], columns: Sequence[str], receipt: str = "") -> pa.Array:
    """Return the ids of the samples that had another value in any of these columns in any of these versions.

    With the name of a `receipt` column, a version counts for a sample only if the receipt was then what it is now.
    """
    found = [pa.array([], pa.string())]
    for earlier in (read_snapshot(lake.storage, version) for version in versions if columns):
        shared = [receipt] if receipt in lake.schema.names and receipt in earlier.schema.names else []
        differ = (f"{_text('samples', lake, c)} IS DISTINCT FROM {_text('earlier', earlier, c)}" for c in columns)
        same = ", ".join(map(quote, ["id", "hash", *shared]))
        with connect(lake, reveal=shared, earlier=earlier, frugal=True, as_stored=True) as db:
            rows = db.sql(f"SELECT id FROM samples JOIN earlier USING ({same}) WHERE {' OR '.join(differ)}")
            found += rows.to_arrow_table()["id"].cast(pa.string()).chunks
    return pa.chunked_array(found).unique()


def _kept(lake: Snapshot, versions: Iterable[int]) -> list[int]:
    """Return the versions in order. The oldest that can still be read stands for those that a vacuum removed."""
    return sorted({version if lake.keeps(version) else lake.oldest_version for version in versions})


def _text(view: str, snapshot: Snapshot, column: str) -> str:
    """Return SQL for a column's value as text, in which a blob is its checksum."""
    if not (name := find_column(column, visible(snapshot.schema))):
        return "NULL"
    kind, value = snapshot.schema.field(name).type, f"{view}.{quote(name)}"
    if is_locator(kind):
        value = f"[blob.checksum FOR blob IN {value}]" if is_list(kind) else f"{value}.checksum"
    return f"({value})::VARCHAR"
