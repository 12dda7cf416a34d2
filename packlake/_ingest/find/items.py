"""What a layout's reader hands on: samples that have been found but not yet read, with their source and options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from packlake._ingest.find.files import File
from packlake._lake.ranges import FrameRange, TimeRange


@dataclass
class Item:
    """A sample that has been found and not yet read: its key, its files, and the fields that are known so far."""

    source: Source
    key: str
    media: File
    fields: dict[str, Any] = field(default_factory=dict)
    """The values from its row of a manifest or table."""
    implied: dict[str, Any] = field(default_factory=dict)
    """The fields from where it lies: split, shard, repeats. One of its own with the same name comes first."""
    texts: dict[str, File] = field(default_factory=dict)
    """Column → the text file that fills it."""
    jsons: dict[str, File] = field(default_factory=dict)
    """Name → the JSON file that fills it. The fields of the one named "" are the sample's own."""
    attached: dict[str, File | list[File]] = field(default_factory=dict)
    """Column → the further picture, video or tensor that fills it, or a list of them."""
    path_fields: dict[str, str] = field(default_factory=dict)
    """Attached column → the field of the row that names its file, for messages."""
    empty_attachments: tuple[str, ...] = ()
    """The rules of --attach whose folder has nothing at all, as an unmounted disk. What they gave before stays."""
    frames: list[File] = field(default_factory=list)
    """The frames in order, if `media` is a folder of them."""
    fault: str | None = None
    """Why it has to be rejected, if the reader can already tell."""
    remarks: list[str] = field(default_factory=list)
    """What the report is to say about it, if it is taken in."""
    exported: bool = False
    """True if `fields` is a row that `export` wrote, with packlake's own columns."""
    declared: Mapping[str, pa.Field] | None = None
    """For a sample of another lake: the type and the marks of each column. Its `fields` are stored as they are."""
    place_in_shard: tuple[Any, int] | None = None
    """On Ray, if its bytes were left behind by the worker that listed it: its `Shard`, and its number there."""
    numbered: bool = False
    """True if `key` is made from the row's place in a table, so that only its content tells which sample it is."""
    digests: tuple[str, str] | None = None
    """The hash of a numbered item's media and the digest of its whole input, if a worker has found them out."""
    listed_key: str | None = None
    """The key that the reader gave a numbered item, if the item has since taken that of its sample in the lake."""
    times: TimeRange | FrameRange | None = None
    """The stretch of its video that the sample is; None for all of its media."""
    row: str | None = None
    """The name of its row in a table, if that was searched for ranges."""
    is_continued: bool = False
    """True if the next item is a further range of the same file. Nothing is sealed or committed between the two."""

    @property
    def name(self) -> str:
        """The name that messages give it."""
        if self.row is None:
            return self.media.path
        return f"{self.row} ({self.key})"

    def continues(self, previous: Item) -> bool:
        """Tell whether both are ranges of one file. If so, they share its bytes from now on."""
        is_same = bool(self.times and previous.times and not self.frames and self.media.is_same_as(previous.media))
        previous.is_continued = is_same
        if is_same:
            self.media = previous.media
        return is_same

    @property
    def id(self) -> str:
        """The id of its sample."""
        return f"{self.source.name}/{self.key}"

    @property
    def files(self) -> list[File]:
        """All its files, with the media or its frames first."""
        attached = [
            file for files in self.attached.values() for file in (files if isinstance(files, list) else [files])
        ]
        return [*(self.frames or [self.media]), *self.texts.values(), *self.jsons.values(), *attached]

    def replace_files(self, replacement: Callable[[File], File]) -> None:
        """Call `replacement` once for each of `files`, and keep what it returns."""
        self.frames = [replacement(file) for file in self.frames]
        self.media = self.media if self.frames else replacement(self.media)
        self.texts = {column: replacement(file) for column, file in self.texts.items()}
        self.jsons = {name: replacement(file) for name, file in self.jsons.items()}
        for column, files in self.attached.items():
            self.attached[column] = list(map(replacement, files)) if isinstance(files, list) else replacement(files)

    @property
    def size(self) -> int:
        """The bytes of all its files."""
        return sum(max(file.size, 0) for file in self.files)


@dataclass(frozen=True)
class Source:
    """One input of ingest, whose name is the first part of its samples' ids."""

    name: str
    origin: str
    """Where it lies, without anything secret."""
    named_by_default: bool
    """Whether the name is that of its folder or file, and not one that the user gave."""
    whole: bool = True
    """False for a few files of a folder: then the others are not missing."""


@dataclass(frozen=True)
class Settings:
    """The options of `ingest` that change what a file becomes.

    The `repr`, with the names of this class and its fields, is a part of every stamp that lakes have stored.
    """

    rename: Mapping[str, str]
    encoding: str | None
    caption_per_line: bool
    animations: bool
    frame_folders_fps: float | None
    decode_all: bool
    media: str | None
    key: str | None
    kohya: bool
    link: bool
    blobs: tuple[str, ...] = ()
    range_fields: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The field that each of --start, --end and --ranges names. A sample's stamp has its times instead."""

    @cached_property
    def text(self) -> str:
        """The options as a part of each sample's stamp. When this text changes, a rerun reads every file once."""
        return ascii(self)
