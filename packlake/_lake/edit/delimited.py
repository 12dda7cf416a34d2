"""CSV and its relatives, as spreadsheets save them. Cells are read as text, and typed only where that loses nothing."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from packlake._errors import BadSample, PacklakeError, listed

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_NOTHING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"]
_WHOLE = r"[+-]?(0|[1-9]\d*)"  # a leading zero marks a code, not a number
_EXPONENT = r"([eE][+-]?\d+)?"
_INTEGER = rf"^{_WHOLE}$"
_DECIMAL_POINT = rf"^({_WHOLE}(\.\d*)?|[+-]?\.\d+){_EXPONENT}$|^[+-]?(?i:inf)$"
_DECIMAL_COMMA = rf"^{_WHOLE}(,\d+)?{_EXPONENT}$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})?$"
_POINT_THOUSANDS = r"^[+-]?(0|[1-9]\d{0,2}(\.\d{3})?)$"
_FORMULA = r"'*[=+\-@\t\r]"


class NoSuchColumn(BadSample):
    def __init__(self, names: list[str]) -> None:
        super().__init__(f"its columns are {listed(names)}")
        self.names = names


def guard_formula(text: str) -> str:
    """An apostrophe in front keeps a spreadsheet from running the text. `read_delimited` takes it off again."""
    return "'" + text if re.match(_FORMULA, text) else text


def read_delimited(text: str, header_has: Collection[str] | None) -> pa.Table:
    """The header is the first row that has one of the names `header_has`; what is above it is a title."""
    delimiter, names, header_lines = _find_header(text[: 1 << 20], header_has)
    parts = text.split("\n", header_lines)
    body = parts[-1].encode() if len(parts) > header_lines else b""
    del parts
    misfits = []

    def on_misfit(row: Any) -> str:
        if row.text.strip(delimiter + " \t"):
            misfits.append(row)
        return "skip"

    places = [str(place) for place in range(len(names))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body or b"\n"),
        pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=16 << 20),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_misfit),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    if misfits:
        raise BadSample(
            f"the row {misfits[0].text[:80]!r} has {misfits[0].actual_columns} cells and the header has {len(names)}; "
            f"mend or remove it, and put cells that hold {delimiter!r} in double quotes"
        )
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    cells = [pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1") for column in cells]
    cells = [pc.if_else(pc.equal(column, ""), None, column) for column in cells]
    kept = [
        (name, column) for name, column in zip(names, cells, strict=True) if name or column.null_count < len(column)
    ]
    table = pa.table([column for _, column in kept], [name or f"column_{n + 1}" for n, (name, _) in enumerate(kept)])
    blank = pa.repeat(True, len(table))
    for column in table.columns:
        blank = pc.and_(blank, column.is_null())
    return table.filter(pc.invert(blank))


def _find_header(head: str, header_has: Collection[str] | None) -> tuple[str, list[str], int]:
    """The delimiter, the column names, and the number of lines up to the end of the header."""
    found = []
    first: list[str] = []
    wanted = {_plain(name) for name in header_has or ()}
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in islice(reader, _HEADER_WITHIN_ROWS):
                names = [cell.strip() for cell in row]
                if not any(names) or re.match("sep=", names[0]):
                    continue
                first = max(first, names, key=len)
                if header_has is None or wanted.intersection(map(_plain, names)):
                    found.append((delimiter, names, reader.line_num))
                    if header_has is None or sum(map(bool, names)) > 1:
                        break
        except csv.Error:
            continue
    if found:
        return max(found, key=lambda header: sum(map(bool, header[1])))
    if header_has is None or not first:
        raise BadSample("it is empty")
    raise NoSuchColumn(first)


def _plain(name: str) -> str:
    return re.sub("[ -]", "_", name.lower())


def typed(name: str, cells: pa.ChunkedArray, notes: list[str], *, expect_numbers: bool = False) -> pa.ChunkedArray:
    """Whole numbers, numbers or true/false if every cell is that or stands for nothing; else the text as it is."""
    lower = pc.utf8_lower(cells)
    values = pc.if_else(pc.is_in(lower, pa.array(_NOTHING)), None, pc.replace_substring(lower, "\u2212", "-"))
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(cells))]) if expect_numbers or cells.null_count == len(cells) else cells

    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(values, pattern)).as_py())

    if all_match("^(true|false)$"):
        return pc.equal(values, "true")
    if all_match(_INTEGER):
        try:
            return pc.replace_substring(values, "+", "").cast(pa.int64())
        except pa.ArrowInvalid:
            return cells  # too long for 64 bits: an identifier
    if all_match(_DECIMAL_POINT):
        if all_match(_POINT_THOUSANDS) and not all_match(r"\."):
            _question_points(name, values.filter(pc.match_substring(values, ".")), notes)
        return values.cast(pa.float64())
    if all_match(_DECIMAL_COMMA):
        if all_match(_THOUSANDS):
            example = values.filter(pc.match_substring(values, ","))[0]
            raise PacklakeError(
                f'In the column "{name}", the comma of {example} could mark decimals or thousands. '
                "Save the numbers with a decimal point and without thousands separators."
            )
        return pc.replace_substring(values, ",", ".").cast(pa.float64())
    numbers = pc.match_substring_regex(values, rf"{_DECIMAL_POINT}|{_DECIMAL_COMMA}")
    odd = pc.invert(numbers if not pc.all(numbers).as_py() else pc.match_substring_regex(values, _DECIMAL_POINT))
    example = cells.filter(odd)[0].as_py()
    if expect_numbers:
        raise PacklakeError(
            f'The column "{name}" holds numbers in the lake, and {example!r} is not one. Mend that cell.'
        )
    if pc.mean(pc.match_substring_regex(values, r"^\W?[\d\s.,']+\W?$|" + _DECIMAL_POINT)).as_py() >= 0.5:
        notes.append(f'The column "{name}" was kept as text, because {example!r} is not a plain number.')
    return cells


def _question_points(name: str, pointed: pa.ChunkedArray, notes: list[str]) -> None:
    """Beside whole numbers, 1.234 may be a German 1234. 1.200 is no usual decimal there: it would be written 1.2."""
    padded = pointed.filter(pc.ends_with(pointed, "0"))
    if len(padded):
        raise PacklakeError(
            f'In the column "{name}", the point of {padded[0]} could mark decimals or thousands. '
            "Save the numbers without thousands separators, or all with the same number of decimals."
        )
    notes.append(f'In the column "{name}", the point of {pointed[0]} was read as a decimal point.')
