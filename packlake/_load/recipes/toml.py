"""TOML files as people write them, read so that every error names the file and the key."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packlake._errors import BadSample, PacklakeError, StorageFailure, did_you_mean, listed
from packlake._lake.store.storage import PathLike
from packlake._media.text import decode_text, without_encoding_advice

MAX_BYTES = 4 << 20
_BACKSLASHES = "Between double quotes a backslash is an escape: write a path with /, or put it in 'single quotes'."
_SECRET_KEY = re.compile(r"(?i)secret|password|access_key|\b(key|token|\w+_token)\b")
# What a line that does not parse may hold, and the remedy.
_SLIPS = (
    (r'"[^"]*\\', _BACKSLASHES),
    (r"[“”‘’„]", "Use straight quotes."),
    (r"[\xa0\u200b\u3000]", "It holds a no-break or invisible space: type the line again."),
    (r"=\s*(True|False)\b", "TOML spells them true and false."),
    (r"=\s*(None|null)\b", "TOML has no None: write false, or leave the key out."),
    (r"^\s*[\w-]+\s*=\s*(?!true|false)([^\W\d]|\d+x\d)", "Text goes in quotes."),
    (r"^\s*[\w-]+\s*:", "Write key = value."),
)


def read_text(path: Path, limit: int = MAX_BYTES, encoding: str | None = None) -> str:
    """Return the text of a file of at most `limit` bytes. `encoding` is given by commands that have --encoding."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > limit else file.read(size or MAX_BYTES + 1)
        if size > limit or (not size and len(data) > MAX_BYTES):
            raise BadSample(f"it is larger than {(limit if size else MAX_BYTES) >> 20:,} MiB")
        return decode_text(data, encoding)
    except (OSError, BadSample) as error:
        reason = str(getattr(error, "strerror", error))
        raise PacklakeError(
            f"{path} cannot be read: {reason if encoding else without_encoding_advice(reason)}."
        ) from None


def read_toml(path: PathLike) -> TomlTable:
    """Return the top table of a TOML file. A syntax error shows its line, and the remedy for a common slip."""
    if not isinstance(path, str | os.PathLike):
        raise PacklakeError(f"Give the path of a TOML file, not {path!r}.")
    file = Path(path).expanduser()
    text = read_text(file)
    try:
        return TomlTable(tomllib.loads(text), file)
    except RecursionError:
        raise PacklakeError(f"{file} is nested too deeply to be read.") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        line = line.strip(" \t")[:200]
        remedy = next((remedy + " " for slip, remedy in _SLIPS if re.search(slip, line)), "")
        raise PacklakeError(f"{file} is not valid TOML: {error}. {remedy}{_quoted(line, text)}".rstrip()) from None


def _quoted(line: str, text: str) -> str:
    """Show a line of the file `text`, but only its key if the value may be a secret."""
    if not re.search("(?i)storage.?opt", text) and not _SECRET_KEY.search(line):
        return f"The line is: {line}"
    return f"The line starts with: {key[0]}" if (key := re.match(r"[a-z_]+ *[=:]", line)) else ""


class TomlError(PacklakeError):
    """An error whose message already names its file and key."""


@dataclass(frozen=True)
class TomlTable:
    """A TOML table that knows its file and its place in it, so that its errors can name them."""

    values: dict[str, Any]
    file: Path | None = None
    place: str = ""
    """The keys that lead to it, such as "mix[1].captions"; empty at the top."""

    def where(self, key: str = "") -> str:
        """Return the whole name of one of its keys, or its own."""
        return ".".join(filter(None, (self.place, key)))

    def error(self, key: str, message: str) -> PacklakeError:
        """Return an error about one of its keys, or with "" about the table."""
        origin = ", ".join(filter(None, (str(self.file), self.where(key)))) if self.file else ""
        return TomlError(f"{origin}: {message}" if origin else message)

    @contextmanager
    def at(self, key: str = "") -> Iterator[None]:
        """Make the errors that are raised in the block name this key."""
        try:
            yield
        except (TomlError, StorageFailure):
            raise
        except PacklakeError as error:
            raise self.error(key, str(error)) from None

    def table(self, key: str) -> TomlTable:
        """Return the table under a key. An absent table is an empty one."""
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            shown = "" if key == "storage_options" else f", not {value!r}"
            raise self.error(key, f"This must be a table, under the heading [{key}]{shown}.")
        return TomlTable(value, self.file, self.where(key))

    def tables(self, key: str) -> list[TomlTable]:
        """Return the tables under a heading with two brackets."""
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.error(key, f"Each of these is a table, under a heading with two brackets: [[{key}]].")
        return [TomlTable(value, self.file, f"{self.where(key)}[{number}]") for number, value in enumerate(values)]

    def only(self, known: Collection[str], *, at_the_top: Collection[str] = ()) -> None:
        """Raise for a key that is not `known`. One that is known `at_the_top` of the file gets that hint."""
        for key in self.values:
            if key not in known:
                hint = did_you_mean(key, known)
                if key in at_the_top:
                    hint = " It belongs at the top of the file, above the first [heading]."
                raise self.error(key, f"This key is not known here.{hint} Keys: {listed(known, 40)}.")

    def path(self, key: str, start: Path | None = None) -> str:
        """Return a key's value as a place: a URL as it is, or a path from `start`, by default the file's folder."""
        value = self.values[key]
        if not isinstance(value, str) or not value.strip():
            raise self.error(key, f"This must be a path in quotes, not {value!r}.")
        if re.search(r"[\x00-\x1f]", value):
            raise self.error(key, f"{value!r} is not a path. {_BACKSLASHES}")
        if "://" in value or self.file is None:
            return value
        start = start or self.file.parent
        if os.sep == "/" and not os.path.lexists(start / value):
            if re.match(r"[A-Za-z]:[\\/]|\\\\", value):
                raise self.error(key, f"{value} is a path on Windows. Give the place that it has on this machine.")
            value = value.replace("\\", "/")
        return str(start / os.path.expanduser(value))
