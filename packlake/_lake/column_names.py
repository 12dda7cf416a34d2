"""The names of columns: finding one as the user spelled it, and naming the column that a user's field goes to."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

import pyarrow as pa

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.column_types import is_text
from packlake._lake.schema import BUILT_IN, CAPTION_COLUMNS, ROW_NUMBER, visible


def is_named_as_caption(name: str) -> bool:
    """Tell whether a column of text with this name is taken for a caption where people look and search."""
    return bool(re.search(r"(?i)caption|prompt|description|^(text|txt|tags)$", name))


def caption_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of text that look like captions by their names, the usual two first."""
    named = [name for name in visible(schema) if is_text(schema.field(name).type) and is_named_as_caption(name)]
    return sorted(named, key=lambda name: name not in CAPTION_COLUMNS)


def find_column(name: str, names: Iterable[str]) -> str | None:
    """Return the spelling that a name has among `names`, if any. Delta and DuckDB both ignore letter case."""
    return next((other for other in names if other.lower() == name.lower()), None)


def find_plain_column(name: object, schema: pa.Schema) -> str:
    """Return the spelling of a column that holds one text, number, flag or date for each row. Others are refused."""
    plain = [column for column in visible(schema) if not pa.types.is_nested(schema.field(column).type)]
    if found := find_column(str(name), plain):
        return found
    raise PacklakeError(
        f'"{name}" is no column with one value for each row.{did_you_mean(str(name), plain)} '
        f"Those are: {listed(plain, 40)}."
    )


def clean_name(name: str) -> str:
    """Return a name without the backtick, which breaks Delta's SQL, and without control characters or outer spaces."""
    return re.sub(r"[`\x00-\x1f]", "_", unicodedata.normalize("NFC", name).strip())


def user_column(name: str) -> str:
    """Return the column that a user's field of this name goes to."""
    if name.lower() in CAPTION_COLUMNS:
        return name.lower()
    taken = name.lower() in BUILT_IN or name.lower() == ROW_NUMBER
    return f"meta_{name}" if taken or not name or name.startswith("_") else name
