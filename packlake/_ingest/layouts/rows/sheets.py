"""CSV and TSV manifests, with or without a header. They are read twice: for the columns' types, and for the rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError
from packlake._ingest.find.field_names import CAPTION_NAMES, plain_name
from packlake._ingest.find.names import MEDIA_EXTENSIONS, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.keys import fields_in
from packlake._ingest.layouts.rows.row import PATH_NAMES, VIDEO_ID_NAMES, TableRow
from packlake._ingest.layouts.rows.time_ranges import RANGE_LIST_NAMES
from packlake._lake.edit.delimited import DELIMITERS, Header, cell_batches, find_header, split_rows
from packlake._lake.edit.numbers import CellSurvey
from packlake._lake.edit.tables import check_names

_PATH_AND_REST = re.compile(rf'(?i)"?(.+?\.(?:{"|".join(MEDIA_EXTENSIONS)}))"?(?: +(.*))?')


def begins_with_a_path(line: str) -> bool:
    """Tell whether a line is a path with a label or a caption after it."""
    return bool(re.match(rf'(?i).+?\.({"|".join(MEDIA_EXTENSIONS)})"?[ {DELIMITERS}]', line))


class Sheet:
    """A CSV or TSV file. Making it reads all of it, and raises `BadSample` for what would spoil more than a row."""

    def __init__(self, lines: Callable[[], Iterator[str | None]], scan: SourceScan) -> None:
        self._lines, self._settings = lines, scan.settings
        self._is_spaced = self._has_further_paths = False
        media = [plain_name(name) for name in fields_in(scan.settings.media or "")]
        times = [plain_name(name) for name in scan.settings.range_fields.values()]
        self._header = self._without_header() or find_header(lines(), media or (*PATH_NAMES, *RANGE_LIST_NAMES, *times))
        self._names = [name or f"column_{place + 1}" for place, name in enumerate(self._header.names)]
        check_names(self._names)
        stay_text = {*PATH_NAMES, *CAPTION_NAMES, "key", *media, plain_name(scan.settings.key or "")}
        stay_text |= {
            *times,
            *(VIDEO_ID_NAMES if times or set(RANGE_LIST_NAMES) & set(map(plain_name, self._names)) else ()),
        }
        stay_text |= {plain_name(name) for name, column in scan.settings.rename.items() if column.startswith("caption")}
        self._surveys = {
            name: CellSurvey(name)
            for name in self._names
            if plain_name(name) not in stay_text and not plain_name(name).startswith("caption")
        }
        self.count = 0
        for numbers, table in self._batches():
            self.count += len(numbers)
            for name, survey in self._surveys.items():
                survey.see(table[name])
        notes: list[str] = []
        try:
            for survey in self._surveys.values():
                survey.settle(notes)
        except PacklakeError as error:
            raise BadSample(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None
        for note in notes:
            scan.report._note(note)
        if not self._header.line:
            self._name_columns()

    def rows(self, path: str) -> Iterator[TableRow]:
        """Yield the rows, with their numbers converted. `path` names the file in messages."""
        for numbers, table in self._batches():
            columns, faults = [], dict[int, str]()
            for name in table.schema.names:
                values, misfits = (
                    self._surveys[name].converted(table[name]) if name in self._surveys else (table[name], {})
                )
                columns.append(values.to_pylist())
                faults |= misfits
            for place, (number, *values) in enumerate(zip(numbers, *columns, strict=True)):
                fault = f"in line {number:,} of {path}, {faults[place]}" if place in faults else None
                yield TableRow(f"{path}, line {number}", dict(zip(self._names, values, strict=True)), fault=fault)

    def _batches(self) -> Iterator[tuple[list[int], pa.Table]]:
        return cell_batches(map(_with_tab, self._lines()) if self._is_spaced else self._lines(), self._header)

    def _without_header(self) -> Header | None:
        """Return a header for a file that has none, as when its first two rows name media in the same column."""
        head = [(line or "")[: 1 << 20] for line in islice(self._lines(), 30)]
        for delimiter in ("\t", *DELIMITERS, " "):
            self._is_spaced = delimiter == " "
            lines, delimiter = (map(_with_tab, head), "\t") if self._is_spaced else (iter(head), delimiter)
            rows = [cells for _, cells in islice(split_rows(lines, delimiter), 2)]
            named = [{place for place, cell in enumerate(cells) if _is_one_path(cell)} for cells in rows]
            if rows and len(rows[0]) > 1 and (places := set.intersection(*named)):
                path_name, self._has_further_paths = self._settings.media or "path", len(places) > 1
                return Header(delimiter, [path_name if n == min(places) else "" for n in range(len(rows[0]))], 0)
        self._is_spaced = False
        return None

    def _name_columns(self) -> None:
        """Name the columns of a file without a header: its first whole numbers `label`, its first text `caption`."""
        for new_name, kind in (("label", pa.int64()), ("caption", pa.string())):
            names = [name for name in self._names if name in self._surveys and self._surveys[name].type == kind]
            names = [name for name in names if name not in self._settings.rename]
            if names and new_name not in self._settings.rename.values():
                may_be_cut = len(names) > 1 and self._header.delimiter != "\t"
                if new_name == "caption" and (may_be_cut or self._has_further_paths):
                    raise BadSample(
                        "it has no header, so it is not clear which text is the caption; add a first line that names "
                        'each column, as "path", "control_path" or "caption", and put captions that hold '
                        f"{self._header.delimiter!r} in double quotes"
                    )
                self._names[self._names.index(names[0])] = new_name


def _is_one_path(cell: str) -> bool:
    return split_name(cell.strip())[1] in MEDIA_EXTENSIONS and not begins_with_a_path(cell)


def _with_tab(line: str | None) -> str | None:
    """Put a tab between a path, which may have spaces, and the label or caption that follows it after a space."""
    found = _PATH_AND_REST.fullmatch(line.strip()) if line else None
    return f"{found[1]}\t{(found[2] or '').replace(chr(9), ' ')}" if found else line
