"""CSV and its relatives, as people and spreadsheets save them. Rows are streamed, and every cell is read as text."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import BadSample, listed
from packlake._media.text import LINE_TOO_LONG

DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_BATCH_ROWS, _BATCH_CHARACTERS = 4096, 4 << 20
_LONGEST_QUOTED_CHARACTERS = 4 << 20
_MOST_CELLS_OVER_LINES = 32
_FORMULA = r"'*[=+\-@\t\r]"
_FILE_NAME = re.compile(r'[^"]*\w\.[a-zA-Z][a-zA-Z\d]{1,4}\s*')


class NoSuchColumn(BadSample):
    """No row of a delimited file has the wanted name. `names` are those of its likely header."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"its columns are {listed(names)}")
        self.names = names


class Header(NamedTuple):
    """The header row of a delimited file, and the delimiter under which it was found."""

    delimiter: str
    names: list[str]
    line: int
    """The number of the line on which the header begins; 0 if the file has none."""


def guard_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `read_delimited` takes it off again."""
    return "'" + text if re.match(_FORMULA, text) else text


def read_delimited(text: str, header_has: Collection[str] | None) -> pa.Table:
    """Return the whole table. Its header is the first row with one of the names `header_has`, below any title."""
    lines = text.split("\n")
    header = find_header(lines, header_has)
    table = pa.concat_tables(batch for _, batch in cell_batches(lines, header))
    kept = [place for place, name in enumerate(header.names) if name or table[place].null_count < len(table)]
    return table.select(kept)


def find_header(lines: Iterable[str | None], header_has: Collection[str] | None) -> Header:
    """Return the first row with one of the names `header_has`, under the delimiter that gives most columns."""
    head = [(line or "")[: 1 << 20] for line in islice(lines, _HEADER_WITHIN_LINES)]
    wanted = {_plain(name) for name in header_has or ()}
    found = []
    for delimiter in DELIMITERS:
        for number, cells in split_rows(head, delimiter):
            names = [cell.strip() for cell in cells]
            if names[0].startswith("sep="):
                continue
            if header_has is None or wanted.intersection(map(_plain, names)):
                found.append(Header(delimiter, names, number))
                if header_has is None or sum(map(bool, names)) > 1:
                    break
    if found:
        return max(found, key=lambda header: sum(map(bool, header.names)))
    names = _likely_header(head)
    raise NoSuchColumn([name.strip()[:60] for name in names]) if names else BadSample("it is empty")


def _likely_header(head: list[str]) -> list[str]:
    """Return the first of the largest group of rows that some delimiter splits into equally many cells."""
    groups: dict[tuple[str, int], list[list[str]]] = {}
    for delimiter in DELIMITERS:
        for _, cells in split_rows(head, delimiter):
            if not cells[0].startswith("sep="):
                groups.setdefault((delimiter, len(cells)), []).append(cells)
    return max(groups.values(), key=lambda rows: (len(rows[0]) > 1, len(rows), len(rows[0])), default=[[]])[0]


def cell_batches(lines: Iterable[str | None], header: Header) -> Iterator[tuple[list[int], pa.Table]]:
    """Yield the rows below the header, with their line numbers. The last batch may be empty. Empty cells are null."""
    width = len(header.names)
    numbers: list[int] = []
    rows: list[list[str]] = []
    characters = 0
    for number, cells in split_rows(lines, header.delimiter):
        if number <= header.line:
            continue
        if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            raise BadSample(
                f"its line {number:,} ({header.delimiter.join(cells)[:80]!r}) has {len(cells)} cells where {width} are "
                f"expected; mend or remove it, and put cells that hold {header.delimiter!r} in double quotes"
            )
        numbers.append(number)
        rows.append(cells[:width] if len(cells) > width else cells)
        characters += sum(map(len, cells))
        if len(rows) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield numbers, _as_table(rows, header.names)
            numbers, rows, characters = [], [], 0
    yield numbers, _as_table(rows, header.names)


def split_rows(lines: Iterable[str | None], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with the number of its first line.

    Quotes count only where they enclose a whole cell; any other quote is a character of its cell. The csv module and
    Arrow instead let a caption that opens a quote swallow the rows after it, and TSV files are seldom quoted at all.
    """
    quotes = _Quotes(delimiter)
    numbered = enumerate(lines, 1)
    looked_at: deque[tuple[int, str | None]] = deque()
    while entry := looked_at.popleft() if looked_at else next(numbered, None):
        number, line = entry
        if line is None:
            raise BadSample(f"its line {number:,} {LINE_TOO_LONG}")
        if '"' not in line:
            cells = line.split(delimiter)
        else:
            cells, is_open = quotes.split(line)
            if is_open:
                cells = quotes.continued(line, cells, looked_at, numbered) or cells
        if cells[0].strip() or "".join(cells).strip():
            yield number, cells


class _Quotes:
    """A splitter for the lines that have quotes."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter, end = delimiter, re.escape(delimiter)
        inside = '(?:[^"]++|"")*+'
        self._cell = re.compile(rf' *+"({inside})" *+{end}|(?=( *+"{inside}\Z)?)([^{end}]*+){end}')

    def split(self, text: str) -> tuple[list[str], bool]:
        """Return the cells, and whether one opens a quote that is not closed. No cells if the text is not one row."""
        found = self._cell.findall(text + self._delimiter)
        is_open = any(opened for _, opened, _ in found)
        if not is_open and "\n" in text and any("\n" in plain for _, _, plain in found):
            return [], False
        return [plain or quoted.replace('""', '"') for quoted, _, plain in found], is_open

    def continued(
        self,
        first: str,
        first_cells: list[str],
        looked_at: deque[tuple[int, str | None]],
        numbered: Iterator[tuple[int, str | None]],
    ) -> list[str]:
        """Return the cells of a row whose quoted cell spans lines, and take those lines. No cells if it is not so."""
        names_at = [place for place, cell in enumerate(first_cells) if _FILE_NAME.fullmatch(cell)]
        taken: list[tuple[int, str | None]] = []
        lines, size, splits = [first], 0, 0
        while size < _LONGEST_QUOTED_CHARACTERS and (
            entry := looked_at.popleft() if looked_at else next(numbered, None)
        ):
            taken.append(entry)
            if (line := entry[1]) is None:
                break
            alone = line.split(self._delimiter)
            if len(alone) == len(first_cells) and any(_FILE_NAME.fullmatch(alone[place]) for place in names_at):
                break  # it names a file where this row does, so it is a row itself
            lines.append(line)
            size += len(line) + 1
            if '"' in line.replace('""', ""):
                cells, is_open = self.split("\n".join(lines))
                if cells and not is_open:
                    return cells
                splits += 1
                if not cells or splits == _MOST_CELLS_OVER_LINES:
                    break
        looked_at.extendleft(reversed(taken))
        return []


def _as_table(rows: Sequence[list[str]], names: list[str]) -> pa.Table:
    columns = []
    for texts in zip(*rows, strict=True) if rows else [()] * len(names):
        cells = pc.utf8_trim_whitespace(pa.array(texts, pa.string()))
        cells = pc.replace_substring_regex(cells, f"^'({_FORMULA})", r"\1")
        columns.append(pc.if_else(pc.equal(cells, ""), None, cells))
    return pa.table(columns, [name or f"column_{place + 1}" for place, name in enumerate(names)])


def _plain(name: str) -> str:
    return re.sub("[ -]", "_", name.lower())
