"""The files that a trainer reads, listed by its rules, as rows for `ingest`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packlake._errors import BadSample, PacklakeError, counted, listed
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._load.recipes.toml import read_text
from packlake._media.json_text import parse_json

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")
VIDEOS = (".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg")
MEDIA_FIELD = "media_path"


@dataclass
class TrainerSource:
    """The files that a trainer reads from one folder or metadata file, which become one source of the lake."""

    origin: Path
    rows: list[dict[str, Any]] = field(default_factory=list)
    """A row for each sample, with `key` and `MEDIA_FIELD`, and perhaps `control_path` or a list `controls_path`."""
    frame_rate: float | None = None
    """The frame rate that its folders of frames get. None for a source of images."""
    name: str = field(default="", compare=False)
    skipped: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """Reason → files."""

    @property
    def control_column(self) -> str | None:
        """The column that its controls go to: "control", "controls" for lists, or None."""
        return next((name for name in ("controls", "control") if any(f"{name}_path" in row for row in self.rows)), None)

    def add(self, key: str, media: Path, controls: list[Path], fields: dict[str, Any]) -> None:
        """Add a sample's row."""
        row = fields | {"key": key.replace("\\", "/"), MEDIA_FIELD: media}
        self.rows.append(row | {"controls_path": controls} if controls else row)

    def skip(self, name: str, reason: str) -> None:
        """Note a file that the trainer would not use."""
        self.skipped.setdefault(reason, []).append(name)

    def finished(self) -> TrainerSource:
        """Return the source once all rows are added. Controls stay a list only if some sample has several."""
        if all(len(row.get("controls_path", ())) <= 1 for row in self.rows):
            for row in self.rows:
                if "controls_path" in row:
                    (row["control_path"],) = row.pop("controls_path")
        return self

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the rows for ingest, which reads files by their paths. A folder of frames goes as bytes."""
        for row in self.rows:
            paths = {name: row[name] for name in (MEDIA_FIELD, "control_path") if name in row}
            if self.frame_rate and any(map(os.path.isdir, paths.values())):
                try:
                    blobs = {name: _read_or_pack_frames(path, self.frame_rate) for name, path in paths.items()}
                except (OSError, BadSample) as error:
                    self.skip(row["key"], f"its frames cannot be read ({getattr(error, 'strerror', error)})")
                    continue
                others = {name: value for name, value in row.items() if name not in paths}
                yield others | {name if name == MEDIA_FIELD else "control": data for name, data in blobs.items()}
            else:
                lists = {"controls_path": list(map(str, row["controls_path"]))} if "controls_path" in row else {}
                yield row | {name: str(path) for name, path in paths.items()} | lists

    def skipped_lines(self) -> list[str]:
        """Return a sentence for each reason for which files were skipped."""
        return [
            f"{counted(len(names), 'file')} of {self.origin}, because {reason}: {listed(names, 3)}"
            for reason, names in self.skipped.items()
        ]


def _read_or_pack_frames(path: Path, rate: float) -> bytes:
    from packlake._media.video import pack_frames

    files = files_in(path, IMAGES) if path.is_dir() else [path]
    if sum(file.stat().st_size for file in files) > MAX_BLOB_BYTES:
        raise BadSample(f"the limit is {MAX_BLOB_BYTES >> 20:,} MiB")
    return pack_frames(((file.name, file.read_bytes()) for file in files), rate) if path.is_dir() else path.read_bytes()


def files_in(folder: Path, extensions: Collection[str] | None = None) -> list[Path]:
    """Return a folder's files with these extensions, but no hidden ones. Without `extensions`, its folders too."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise PacklakeError(f"{folder} cannot be listed: {error.strerror}.") from None
    return [folder / name for name in names if extensions is None or os.path.splitext(name)[1].lower() in extensions]


def caption_of(media: Path, extension: str, encoding: str) -> str | None:
    """Return the text of a media file's caption file, or None if it has none."""
    file = media.parent / (media.stem + extension)
    return read_text(file, encoding=encoding).strip() if os.path.isfile(file) else None


def controls_by_stem(folder: Path, stems: Collection[str], extensions: Collection[str]) -> dict[str, list[Path]]:
    """Return each stem's controls: a.png, or a_0.png, a_1.png and so on. With videos, a folder of frames is one."""
    found: dict[str, list[tuple[int, Path]]] = {}
    for path in files_in(folder):
        is_frames = ".mp4" in extensions and path.is_dir()
        if is_frames or path.suffix.lower() in extensions:
            stem = path.name if is_frames else path.stem
            numbered = None if stem in stems else re.fullmatch(r"(.+)_(\d+)", stem)
            found.setdefault(numbered[1] if numbered else stem, []).append((int(numbered[2]) if numbered else -1, path))
    return {stem: [path for _, path in sorted(paths)] for stem, paths in found.items()}


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    """Parse a JSON object. `where` names the text in errors."""
    try:
        value = parse_json(text)
    except BadSample as error:
        raise PacklakeError(f"{where} cannot be read: {error}.") from None
    if not isinstance(value, dict):
        raise PacklakeError(f"{where} is not a JSON object.")
    return value


def json_lines(file: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, with its place for messages."""
    for number, line in enumerate(read_text(file, MAX_BLOB_BYTES, encoding).split("\n"), 1):
        if line.strip():
            where = f"{file}, line {number}"
            yield where, parse_json_object(line.lstrip("\ufeff"), where)


def text_field(record: dict[str, Any], name: str, where: str, default: str | None = None) -> str:
    """Return a record's field, which must be text, and must be there unless it has a `default`."""
    value = default if record.get(name) is None else record[name]
    if not isinstance(value, str):
        raise PacklakeError(f'{where} needs "{name}", as text.')
    return value
