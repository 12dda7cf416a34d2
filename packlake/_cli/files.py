"""The files that commands' arguments name: listings to write, and SQL to read."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from packlake._common.replacing import replacing
from packlake._errors import BadSample, PacklakeError


class CsvListing:
    """The CSV file that an option names, if it was given. Making one refuses a path that holds any other file."""

    def __init__(self, option: str, path: str | None, header: Sequence[str]) -> None:
        self._option, self._path, self._header = option, path, header
        if path:
            self._check(Path(path))

    @contextmanager
    def writer(self) -> Iterator[Callable[[Iterable[Sequence[str]]], None]]:
        """Yield a function that writes rows of text."""
        if not self._path:
            yield lambda rows: None
            return
        from packlake._lake.edit.delimited import guard_formula

        with replacing(Path(self._path), self._check) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self._header)
            yield lambda rows: writer.writerows(map(guard_formula, row) for row in rows)

    def _check(self, path: Path) -> None:
        """Refuse a file that is neither empty nor an earlier listing, which a spreadsheet may have saved again."""
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if file.readline(100) not in ("", ",".join(self._header) + "\n"):
                    raise PacklakeError(f"{path} exists and is no earlier listing. Give {self._option} another name.")


def sql_text(sql: str) -> str:
    """Return the SQL that an argument holds, or that of the .sql file that it names."""
    if not sql.lower().endswith(".sql"):
        return sql
    from packlake._media.text import decode_text

    try:
        return decode_text(Path(sql).read_bytes())
    except (OSError, BadSample) as error:
        raise PacklakeError(f"{sql} cannot be read: {getattr(error, 'strerror', error)}.") from None
