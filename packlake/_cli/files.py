"""Writing a command's output file, which replaces only an earlier output of the same command."""

from __future__ import annotations

import csv
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from packlake._errors import PacklakeError


@contextmanager
def replacing(path: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a draft to write to, which takes the place of `path` if the block ends well.

    `check` raises if what lies at the path may not be replaced. A command also calls it before it begins its work.
    """
    try:
        if path.exists() and not path.is_file():  # a pipe or a terminal, which holds nothing to lose
            yield path
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".packlake-{uuid.uuid4().hex}")
        draft.touch(exist_ok=False)
        try:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield draft
            check(path)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PacklakeError(f"{path} cannot be written: {error.strerror}.") from None


class CsvListing:
    """The CSV file that an option names, if it was given. Another file at that path is refused as this is made."""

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
    from packlake._errors import BadSample
    from packlake._media.text import decode_text

    if not sql.lower().endswith(".sql"):
        return sql
    try:
        return decode_text(Path(sql).read_bytes())
    except (OSError, BadSample) as error:
        raise PacklakeError(f"{sql} cannot be read: {getattr(error, 'strerror', error)}.") from None
