"""Hiding how well a caption fitted its picture, once that caption has changed.

Beside each fit lies a digest of its caption. They are compared when the index is read, so this holds whichever
command or engine changes the caption.
"""

from __future__ import annotations

from collections.abc import Iterator

import duckdb
import pyarrow as pa

from packlake._lake.column_types import is_list
from packlake._lake.schema import COMPUTED_BY, TEXT_DIGEST_PREFIX


def digest_column(fit: str, captions: str) -> str:
    """Return the name of the hidden column that has the digests of the texts which the column `fit` was made from."""
    return f"{TEXT_DIGEST_PREFIX}{captions}_in_{fit}"


def fitted_columns(schema: pa.Schema) -> Iterator[tuple[str, str, str]]:
    """Yield each column of fits, with that of its captions, which may have been dropped, and that of their digests."""
    for field in schema:
        if field.name.startswith(TEXT_DIGEST_PREFIX):
            fit = (field.metadata or {}).get(COMPUTED_BY, b"").decode()
            if fit in schema.names:
                yield fit, field.name.removeprefix(TEXT_DIGEST_PREFIX).removesuffix(f"_in_{fit}"), field.name


def digest_sql(captions: pa.Field) -> str:
    """Return SQL for the digest of a column's text, or of its list of texts."""
    column = '"' + captions.name.replace('"', '""') + '"'
    if is_list(captions.type):
        column = f"array_to_string(list_transform({column}, lambda _text: coalesce(_text::VARCHAR, '')), chr(31))"
    return f"left(md5({column}::VARCHAR), 16)"


def with_digests(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Add the digests that `schema` has columns for. The fits in `rows` are as SQL gave them, and so are current."""
    for _, captions, digest in fitted_columns(schema):
        if captions in rows.schema.names:
            with duckdb.connect() as db:
                texts = db.from_arrow(rows.select([captions]))
                digests = texts.project(digest_sql(rows.schema.field(captions))).to_arrow_table()[0]
            rows = rows.append_column(digest, digests)
    return rows
