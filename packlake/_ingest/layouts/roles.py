"""Which of a sample's blobs is its media, which columns the others go to, and what its key is."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from packlake._errors import BadSample, listed
from packlake._ingest.check.fields import flatten, renamed, whole_characters
from packlake._ingest.find.files import File
from packlake._ingest.find.items import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, nfc, plain_name, split_name
from packlake._ingest.find.scan import Scan
from packlake._lake.schema import clean_name, user_column

# What layouts call the media, best first. A picture beside a video is its thumbnail or first frame.
_PICTURE_NAMES = ("image", "img", "output_image", "jpg", "jpeg", "png", *sorted(IMAGE_EXTENSIONS))
MEDIA_NAMES = tuple(dict.fromkeys(("media", "video", *sorted(VIDEO_EXTENSIONS), *_PICTURE_NAMES)))
_NEVER_MEDIA = re.compile(r"mask|control|condition|depth|thumbnail")


class Part(NamedTuple):
    """A blob of a sample, or a list of them."""

    name: str
    """As the layout has it: "mask.png"."""
    column: str
    is_tensor: bool
    files: File | list[File]


class Roles:
    """Remembers what has been a further blob, so that a sample that lacks its picture does not get its mask instead."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._further: set[str] = set()

    def media_among(self, parts: Sequence[Part], empty: Collection[str] = ()) -> Part:
        """`empty` names the blob fields that are null in this sample."""
        if wanted := self._scan.settings.media:
            named = [part for part in parts if plain_name(wanted) in (plain_name(part.name), plain_name(part.column))]
            if not named or isinstance(named[0].files, list):
                raise BadSample(f'it has no single "{wanted}" (--media); it has {listed(p.name for p in parts)}')
            return named[0]
        single = sorted((part for part in parts if not isinstance(part.files, list)), key=_preference)
        if not single:
            raise BadSample("it has no image, video or tensor, nor a path to one; --media names the field for it")
        best = single[0]
        is_named = rank(best.name) < len(MEDIA_NAMES)
        lacking = [name for name in empty if rank(name) < len(MEDIA_NAMES) or (not best.is_tensor and name < best.name)]
        if not is_named and lacking:
            raise BadSample(f'its "{lacking[0]}" is empty')
        if best.name in self._further or _NEVER_MEDIA.search(best.name.lower()):
            raise BadSample(f'it lacks its media, and has only "{best.name}"; if that is the media, give --media')
        self._further.update(part.name for part in single[1:])
        if len(single) > 1 and single[1].is_tensor == best.is_tensor and not _preference(single[1])[0]:
            self._scan.report._note(
                f'"{best.name}" is the media, and "{single[1].name}" a further column. --media picks another.'
            )
        return best

    def attached(self, parts: Sequence[Part]) -> dict[str, File | list[File]]:
        columns: dict[str, File | list[File]] = {}
        rename = self._scan.settings.rename
        for part in sorted(parts, key=_preference):
            column = renamed(part.name, rename) or renamed(part.column, rename) or _blob_column(part.column)
            if column.lower() in map(str.lower, columns):
                column = _blob_column(part.name.replace(".", "_"))
            while column.lower() in map(str.lower, columns):
                column = f"meta_{column}"
            columns[column] = part.files
        return columns


def rank(name: str) -> int:
    label = plain_name(split_name(name)[0])
    return MEDIA_NAMES.index(label) if label in MEDIA_NAMES else len(MEDIA_NAMES)


def _preference(part: Part) -> tuple[bool, bool, int, bool, str]:
    is_video = split_name(part.name)[1] in VIDEO_EXTENSIONS
    return bool(_NEVER_MEDIA.search(part.name.lower())), part.is_tensor, rank(part.name), not is_video, part.name


def _blob_column(name: str) -> str:
    column = user_column(clean_name(whole_characters(name)))
    return f"meta_{column}" if column in ("caption", "captions") else column


def is_exported(record: Mapping[str, Any]) -> bool:
    """True for a row that `export` wrote."""
    return "hash" in record and "kind" in record and record.get("id") == f"{record.get('source')}/{record.get('key')}"


def key_from(pattern: str, record: Mapping[str, Any], **known: Any) -> str:
    """`pattern` is a field's name, or text with names in braces. `known` stands in for fields that the record lacks."""
    values = known | {plain_name(name): value for name, value in flatten(record)}

    def fill(name: str) -> str:
        if (text := key_text(values.get(plain_name(name)))) is None:
            raise BadSample(f'it has no "{name}" to make its key from (--key); it has {listed(values)}')
        return text

    return re.sub(r"\{([^{}]*)\}", lambda found: fill(found[1]), pattern) if "{" in pattern else fill(pattern)


def key_text(value: Any) -> str | None:
    """Keys stay text, so 007 keeps its zeros; 7 and 7.0 are "7"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool | list | dict | bytes) or value is None or value != value:
        return None
    return nfc(str(value).strip().replace("\\", "/")) or None
