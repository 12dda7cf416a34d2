"""What a layout's reader hands on: samples that have been found but not yet read."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packlake._errors import BadSample
from packlake._lake.storage import is_local

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif"}
    | {"heic", "heif", "jxl"}  # so that they are rejected by name, not passed over
)
VIDEO_EXTENSIONS = frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi", "ts", "mts", "m2ts"})
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
TENSOR_EXTENSIONS = frozenset({"npy", "safetensors"})
CAPTION_EXTENSIONS = ("txt", "caption")


class File(NamedTuple):
    filesystem: Any
    path: str
    size: int
    stamp: str
    """Changes when the file does; empty where the filesystem cannot tell."""

    @classmethod
    def at(cls, filesystem: Any, path: str) -> File:
        """A file that cannot be examined is found out when it is read."""
        try:
            info = filesystem.info(path)
        except OSError:
            return cls(filesystem, path, 0, "")
        marks = [str(info[key]) for key in ("mtime", "created", "ETag", "LastModified") if info.get(key)]
        size = (info["size"] or 0) if info["type"] == "file" else -1
        return cls(filesystem, path, size, " ".join([str(size), *marks]) if marks else "")

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]

    def read(self, limit: int) -> bytes:
        if self.size > limit:
            raise BadSample(f"it has {self.size / 2**20:,.1f} MiB, and the limit is {limit >> 20:,} MiB")
        if self.size < 0:
            raise BadSample("it is not a regular file")
        try:
            return self.filesystem.cat_file(self.path)
        except FileNotFoundError:
            raise BadSample("the file is not there") from None
        except OSError as error:
            raise BadSample(f"it cannot be read ({error.strerror or error})") from None


@dataclass
class Item:
    source: Source
    key: str
    media: File
    fields: dict[str, Any] = field(default_factory=dict)
    """From a manifest."""
    texts: dict[str, File] = field(default_factory=dict)
    """Column → the text file that fills it."""
    json: File | None = None
    attached: dict[str, File | list[File]] = field(default_factory=dict)
    frames: list[File] = field(default_factory=list)
    """In order, if `media` is a folder of frames."""
    fault: str | None = None
    """Why it has to be rejected, if the reader can already tell."""

    @property
    def id(self) -> str:
        return f"{self.source.name}/{self.key}"

    @property
    def files(self) -> list[File]:
        attached = [file for one in self.attached.values() for file in (one if isinstance(one, list) else [one])]
        return [*(self.frames or [self.media]), *self.texts.values(), *([self.json] if self.json else []), *attached]


@dataclass(frozen=True)
class Source:
    name: str
    origin: str
    """Where it lies, without anything secret."""
    named_by_default: bool
    whole: bool = True
    """False for a few files of a folder: then the others are not missing."""


@dataclass(frozen=True)
class Settings:
    """The options that change what a file becomes."""

    rename: Mapping[str, str]
    encoding: str | None
    caption_per_line: bool
    animations: bool
    frame_folders_fps: float | None
    decode_all: bool


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def split_name(name: str) -> tuple[str, str]:
    """The stem in NFC, and the extension in lower case."""
    stem, dot, extension = nfc(name).rpartition(".")
    return (stem, extension.lower()) if dot else (extension, "")


def origin_of(filesystem: Any, path: str) -> str:
    if is_local(filesystem):
        return os.path.realpath(path).encode(errors="backslashreplace").decode()
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", filesystem.unstrip_protocol(path))


def list_names(filesystem: Any, folder: str) -> list[str]:
    """Sorted, and without hidden files and the clutter of archivers and file servers."""
    names = (path.rstrip("/").rsplit("/", 1)[-1] for path in filesystem.ls(folder, detail=False))
    return sorted(name for name in names if not name.startswith(".") and name not in ("__MACOSX", "@eaDir"))
