"""Telling which columns of text hold numbers or true/false, and converting them."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import BadSample, PacklakeError

# How people write "no value", and the errors of spreadsheets: #DIV/0!, #NAME?, #N/A, Err:502.
_NOTHING = r"^(|na|n/a|nan|null|none|-|#n/?[av]|#[\pL/0]+[!?]|err:\d+)$"
_WHOLE = r"[+-]?(0|[1-9]\d*)"  # a leading zero marks a code, not a number
_EXPONENT = r"(e[+-]?\d+)?"
_POINT = rf"^({_WHOLE}(\.\d*)?|[+-]?\.\d+){_EXPONENT}$|^[+-]?inf$"
_COMMA = rf"^{_WHOLE}(,\d+)?{_EXPONENT}$"
_SPACERS = "[ '’\xa0\u202f]"
# Thousands that cannot be taken for decimals, each with its separator: 1 200; 1,200.5 and 1,200,000; 1.200,5.
_GROUPED = (
    (rf"^[+-]?[1-9]\d{{0,2}}({_SPACERS}\d{{3}})+([.,]\d+)?$", _SPACERS),
    (r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+|,\d{3})$", ","),
    (r"^[+-]?[1-9]\d{0,2}(\.\d{3})+,\d+$", r"\."),
)
_FORMS = {
    "flag": "^(true|false)$",
    "whole": f"^{_WHOLE}$",
    "point": _POINT,
    "comma": _COMMA,
    "thousands by comma": r"^[+-]?[1-9]\d{0,2},\d{3}$",
    "thousands by point": r"^[+-]?[1-9]\d{0,2}\.\d{3}$",
    "padded": r"^[+-]?[1-9]\d{0,2}\.\d\d0$",
    "small": r"^[+-]?(0|[1-9]\d{0,2})$",
    "code": r"^0\d+$|^\d+\.\d+\.\d",
}


class CellSurvey:
    """A survey of a column's cells, which sees them a batch at a time and then settles on one type for all."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self.type, self._form = pa.string(), ""

    def see(self, cells: pa.ChunkedArray) -> None:
        """Count the forms that these cells are written in."""
        self._counts["filled"] += len(cells) - cells.null_count
        cells = cells.drop_null()
        # Only short cells can be numbers, and captions are not worth a dozen searches.
        short = cells.filter(pc.less(pc.binary_length(cells), 400))
        values, grouped = _tidied(short)
        self._counts["values"] += len(cells) - values.null_count
        self._counts["grouped"] += grouped
        for form, pattern in _FORMS.items():
            matches = short.filter(pc.match_substring_regex(values, pattern))
            self._counts[form] += len(matches)
            if len(matches):
                self._examples.setdefault(form, matches[0].as_py())
        if len(odd := short.filter(pc.invert(pc.match_substring_regex(values, f"{_POINT}|{_COMMA}")))):
            self._examples.setdefault("odd", odd[0].as_py())
        try:
            _as_numbers(values, "whole", pa.int64())
        except pa.ArrowInvalid:
            self._counts["too long"] += 1

    def settle(self, notes: list[str], *, expect_numbers: bool = False) -> None:
        """Choose the type. Raises PacklakeError where a comma or a point could mark decimals or thousands."""
        counts = self._counts
        total = counts["values"]
        form = "whole" if counts["point"] == counts["comma"] == counts["whole"] else "point"
        form = "comma" if counts["comma"] > counts["point"] else form
        odd = total - counts[form]
        # Words are usual among whole numbers (sizes, titles), and are slips among measurements.
        has_slips = not counts["code"] and 2 * odd <= total and (form != "whole" or 10 * odd <= total)
        if not total:
            self.type = pa.null() if expect_numbers or not counts["filled"] else pa.string()
        elif counts["flag"] == total:
            self.type = pa.bool_()
        elif form == "whole" and counts["too long"]:
            return  # identifiers
        elif expect_numbers or (counts["grouped"] < counts[form] and (not odd or has_slips)):
            self._question_thousands(form, notes)
            self.type, self._form = pa.int64() if form == "whole" else pa.float64(), form
        elif 2 * odd <= total and (example := self._examples.get("odd")):
            notes.append(f'The column "{self._name}" was kept as text, because {example!r} is not a plain number.')

    def converted(self, cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, dict[int, str]]:
        """Return the cells in the settled type, and by their place what is wrong with those that do not fit."""
        if self.type == pa.string():
            return cells, {}
        if self.type == pa.null():
            return pa.chunked_array([pa.nulls(len(cells))]), {}
        values = _tidied(cells)[0]
        if self.type == pa.bool_():
            return pc.equal(values, "true"), {}
        numbers = _as_numbers(values, self._form, self.type)
        misfits = pc.indices_nonzero(pc.and_(values.is_valid(), numbers.is_null()).combine_chunks()).to_pylist()
        return numbers, {place: not_a_number(self._name, cells[place].as_py()) for place in misfits}

    def _question_thousands(self, form: str, notes: list[str]) -> None:
        """Refuse or note numbers whose comma or point could mark thousands.

        Beside whole numbers, 1.234 may be a German 1234. 1.200 is no usual decimal there: that is written 1.2.
        """
        counts = self._counts
        if form == "whole" or counts["small"] + counts["grouped"] + counts[f"thousands by {form}"] < counts[form]:
            return
        if form == "comma" and counts["thousands by comma"]:
            example, remedy = (
                self._examples["thousands by comma"],
                "with a decimal point and without thousands separators",
            )
        elif counts["small"] and counts["padded"]:
            example, remedy = (
                self._examples["padded"],
                "without thousands separators, or all with equally many decimals",
            )
        else:
            if counts["small"] and (pointed := self._examples.get("thousands by point")):
                notes.append(f'In the column "{self._name}", the point of {pointed} was read as a decimal point.')
            return
        raise PacklakeError(
            f'In the column "{self._name}", the {form} of {example} could mark decimals or thousands. '
            f"Save the numbers {remedy}."
        )


def typed_cells(
    name: str, cells: pa.ChunkedArray, notes: list[str], *, expect_numbers: bool = False
) -> pa.ChunkedArray:
    """Return a column of text as whole numbers, numbers or true/false if it holds those, and else as it is."""
    survey = CellSurvey(name)
    survey.see(cells)
    survey.settle(notes, expect_numbers=expect_numbers)
    values, misfits = survey.converted(cells)
    for place, reason in misfits.items():
        raise PacklakeError(f"Row {place + 1:,} of the table cannot be used: {reason}.")
    return values


@lru_cache(1024)
def number_in(name: str, text: str) -> int | float | None:
    """Return the number that a field of numbers gives as text, or None for "n/a" and the like. Raises BadSample."""
    try:
        (value,) = typed_cells(name, pa.chunked_array([[text.strip()]]), [], expect_numbers=True).to_pylist()
    except PacklakeError:
        value = text
    if isinstance(value, str | bool):
        raise BadSample(not_a_number(name, text))
    return value


def not_a_number(name: str, cell: str) -> str:
    """Return the reason for refusing a cell in a column of numbers."""
    return f'"{name}" holds numbers, and {cell[:60]!r} is not written like them; mend or empty that cell'


def _tidied(cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    """Return the cells in lower case and without separators of thousands, and how many had those."""
    values = pc.replace_substring(pc.utf8_lower(cells), "\u2212", "-")
    values = pc.if_else(pc.match_substring_regex(values, _NOTHING), None, values)
    grouped = 0
    for pattern, separator in _GROUPED:
        matches = pc.match_substring_regex(values, pattern)
        if count := pc.sum(matches).as_py():
            values = pc.if_else(matches, pc.replace_substring_regex(values, separator, ""), values)
            grouped += count
    return values, grouped


def _as_numbers(values: pa.ChunkedArray, form: str, kind: pa.DataType) -> pa.ChunkedArray:
    """Convert the values that are written in this form. Those of another become null."""
    fitting = pc.if_else(pc.match_substring_regex(values, _FORMS[form]), values, None)
    return pc.replace_substring(pc.utf8_ltrim(fitting, "+"), ",", ".").cast(kind)
