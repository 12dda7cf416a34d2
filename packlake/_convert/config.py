"""Reading the keys of a trainer's file. A key that nothing asks for is reported, so that none is lost in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packlake._errors import PacklakeError, check_flag, check_number, check_whole, did_you_mean
from packlake._load.recipes.toml import TomlTable
from packlake._plan.buckets import parse_size


class PathResolver:
    """Finds the files and folders that a trainer's file names.

    Trainers start relative paths where they are run. The data may also have moved, from Windows for one.
    """

    def __init__(self, config: Path, root: Path | None, encoding: str) -> None:
        self.encoding = encoding
        """The encoding of the caption and metadata files."""
        if root and not root.is_dir():
            raise PacklakeError(f"--root {root} is not a folder. Give the folder that the paths start from.")
        self._root = root
        self._starts = [root] if root else [Path(), config.parent]
        self._moved_from: str | None = None

    def find(self, written: str, starts: Sequence[Path] | None = None) -> Path:
        """Return the absolute path that a written one means, or else the first place where it might have been."""
        text = os.path.expanduser(written if os.path.exists(written) else written.replace("\\", "/"))
        if re.match(r"/|[A-Za-z]:/", text):
            places = [Path(text) if os.path.exists(text) else self._moved(text)]
        else:
            places = [start / text for start in (self._starts if starts is None else starts)]
        return Path(os.path.abspath(next(filter(os.path.exists, places), places[0])))

    def near(self, file: Path) -> list[Path]:
        """Return the folders that the relative paths inside a file may start from."""
        return [self._starts[0], file.parent, *self._starts[1:]]

    def _moved(self, path: str) -> Path:
        """Look for an absolute path under --root. All lose one beginning: a lost file must not get another's pixels."""
        if self._root and self._moved_from is None:
            beginnings = (path[: cut.end()] for cut in re.finditer("/", path.rstrip("/")))
            self._moved_from = next(
                (beginning for beginning in beginnings if os.path.exists(self._root / path[len(beginning) :])), None
            )
        if self._root and self._moved_from and path.startswith(self._moved_from):
            return self._root / path.removeprefix(self._moved_from)
        return Path(path)


@dataclass(frozen=True)
class ConfigTable:
    """A table of a trainer's file, with the tables that it inherits keys from, innermost first."""

    tables: Sequence[TomlTable]
    paths: PathResolver
    asked: set[tuple[str, str]] = field(default_factory=set)
    """(table, key), shared by all the tables of a file."""

    @property
    def place(self) -> str:
        """The table's name in messages."""
        return self.tables[0].place

    def below(self, table: TomlTable) -> ConfigTable:
        """Return a table that inherits from this one."""
        return ConfigTable([table, *self.tables], self.paths, self.asked)

    def ask(self, *keys: str) -> None:
        """Count these keys as carried over, without reading them."""
        self.asked.update((table.place, key) for table in self.tables for key in keys)

    def has(self, key: str) -> bool:
        """Tell whether a key is set here or inherited. That does not count as asking for it."""
        return any(key in table.values for table in self.tables)

    def error(self, key: str, message: str) -> PacklakeError:
        """Return an error that names the key, and the table that sets it."""
        return self._owner(key).error(key, message)

    def at(self, key: str) -> AbstractContextManager[None]:
        """Return a context that puts the key's place in front of the errors raised in it."""
        return self._owner(key).at(key)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value unchecked, and count the key as carried over."""
        self.ask(key)
        return self._owner(key).values.get(key, default)

    def flag(self, key: str) -> bool:
        """Return a key's true or false. It is false by default."""
        with self.at(key):
            return check_flag("This", self.get(key, False))

    def whole(self, key: str, default: int, least: int = 1) -> int:
        """Return a key's whole number, which must be at least `least`."""
        with self.at(key):
            return check_whole("This", self.get(key, default), least)

    def number(self, key: str, most: float = 1) -> float:
        """Return a key's number, from 0 to `most`. It is 0 by default."""
        with self.at(key):
            return check_number("This", self.get(key, 0), most=most)

    def text(self, key: str, default: str = "") -> str:
        """Return a key's text."""
        if not isinstance(value := self.get(key, default), str):
            raise self.error(key, f"This must be text in quotes, not {value!r}.")
        return value

    def size(self, key: str) -> tuple[int, int] | None:
        """Return the width and height that a key gives as one number or as two. None if it is not set."""
        if (value := self.get(key)) is None:
            return None
        with self.at(key):
            return parse_size("x".join(map(str, value)) if isinstance(value, list) else str(value).replace(",", "x"))

    def path(self, key: str, *, folder: bool) -> Path:
        """Return the folder or the file that a key names, which must exist."""
        written = self.text(key)
        if re.search(r"[\x00-\x1f]", written) or not written:
            self._owner(key).path(key)  # says what is wrong with it
        path = self.paths.find(written)
        if not (os.path.isdir(path) if folder else os.path.isfile(path)):
            raise self.error(
                key,
                f"There is no {'folder' if folder else 'file'} {written}. If the trainer runs in another folder, or "
                "the data has moved, name that folder with --root.",
            )
        return path

    def _owner(self, key: str) -> TomlTable:
        return next((table for table in self.tables if key in table.values), self.tables[0])


def not_carried(table: TomlTable, asked: set[tuple[str, str]], advice: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each key that nothing has asked for, in this table and those inside it.

    `advice` has what to say of the keys that packlake has no match for.
    """
    for key, value in table.values.items():
        if key == "general" and not table.place:
            yield from not_carried(table.table(key), asked, advice)
        elif key in ("datasets", "subsets") and (table.place, key) in asked:
            for inner in table.tables(key):
                yield from not_carried(inner, asked, advice)
        elif (table.place, key) not in asked and (value or key not in advice):
            hint = did_you_mean(key, {name for _, name in asked} - {key} | set(advice))
            yield f"{table.where(key)}: {advice.get(key) or 'It is not known, or does not apply here.' + hint}"
