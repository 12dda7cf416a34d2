"""Matching the rows of a user's table with the lake's samples."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, counted, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.edit.annotating.writing import AnnotateReport
from packlake._lake.edit.tables import UserTable
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.quoting import quote

# One row may speak for many samples only where that is the point of the column.
_SHARED_ON_PURPOSE = ("hash", "source")


def keys_in(given: UserTable, on: str, known: pa.Schema) -> pa.ChunkedArray:
    """Return the table's column that says which sample a row belongs to, as the lake holds such values."""
    names = given.table.schema.names
    if (spelling := find_column(on, names)) is None:
        raise PacklakeError(f'The table has no column "{on}". Its columns are {listed(names)}; on= names one of them.')
    return _keys(given.table[spelling], on, schema.as_seen(known.field(on)).type)


def _keys(values: pa.ChunkedArray, on: str, kind: pa.DataType) -> pa.ChunkedArray:
    try:
        keys = values.cast(kind)
    except pa.ArrowException as error:
        raise PacklakeError(
            f'"{on}" is {schema.describe_type(kind)} in the lake, and not in the table: {error}'
        ) from None
    if on in ("id", "key", "source"):
        return pa.chunked_array(map(_as_stored, keys.chunks), kind)
    return keys


def _as_stored(names: pa.Array) -> pa.Array:
    """Return names as ingest stores them. Most need no change, and a copy of millions of them would count."""
    plain = pc.replace_substring_regex(pc.replace_substring(pc.utf8_normalize(names, "NFC"), "\\", "/"), r"^\./", "")
    return names if plain.equals(names) else plain


def match_rows(db: Connection, on: str, report: AnnotateReport) -> None:
    """Fill in the report's `matched` and `unmatched` for the table `_given`. Refuse a match that is unclear."""

    def column(sql: str) -> list[Any]:
        return db.sql(sql).to_arrow_table().column(0).to_pylist()

    key = f"samples.{quote(on)}"
    repeated = "SELECT _on FROM _given WHERE _on IS NOT NULL GROUP BY _on HAVING count(*) > 1"
    if twice := column(
        f"SELECT _on FROM (SELECT DISTINCT * FROM _given WHERE _on IN ({repeated})) "
        "GROUP BY _on HAVING count(*) > 1 ORDER BY _on LIMIT 3"
    ):
        raise PacklakeError(
            f'The table has several different rows for the same "{on}", such as {listed(twice)}. '
            "Keep one row for each. Nothing was changed."
        )
    matching = f"FROM samples SEMI JOIN _given ON {key} = _on"
    if on not in ("id", *_SHARED_ON_PURPOSE) and (
        shared := column(f"SELECT {key} {matching} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 3")
    ):
        raise PacklakeError(
            f'Several samples have the same "{on}", such as {listed(shared)}, so it is unclear which one is meant. '
            'Match on "id" (source/key) instead. Nothing was changed.'
        )
    report.matched = column(f"SELECT count(*) {matching}")[0]
    report.unmatched = column(f"SELECT _on FROM _given ANTI JOIN samples ON {key} = _on ORDER BY _on")
    if report.unmatched and not report.matched:
        ours = column(f"SELECT {key} FROM samples WHERE {key} IS NOT NULL ORDER BY 1 LIMIT 2")
        raise PacklakeError(
            f'None of the table\'s {counted(len(report.unmatched), "row")} matches a sample on "{on}". '
            f"The table has values such as {listed(report.unmatched[:2])}, and the lake has {listed(ours)}."
        )
