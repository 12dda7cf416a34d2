"""The names of a sample's fields: comparing them, renaming them, and spelling those of nested objects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

# What layouts call the caption, best first: as a field, or as the extension of a sample's file.
CAPTION_NAMES = ("caption", "text", "txt", "prompt", "input_prompt", "raw_caption_long_caption", "raw_caption", "cap")
# An object is spread over columns only while it looks like a record. Deeper or wider ones are kept as JSON text.
_FLATTENED_LEVELS = 2
_FLATTENED_KEYS = 32


class NestedName(str):
    """The name of a field that lay inside the object `parent`."""

    parent: str

    @classmethod
    def of(cls, name: str, parent: str) -> NestedName:
        """Return a name that remembers its outermost object."""
        nested = cls(name)
        nested.parent = parent
        return nested


def plain_name(name: str) -> str:
    """Return a field's name without what people vary: "Image Path" is image_path."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def renamed(name: str, rename: Mapping[str, str]) -> str | None:
    """Return the column that --rename gives a field, or None."""
    return rename.get(name) or next((new for old, new in rename.items() if plain_name(old) == plain_name(name)), None)


def flatten(record: Mapping[Any, Any], parent: str | None = None, level: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each field's name and value, with those of small nested objects as `exif_iso`."""
    for key, value in record.items():
        name = str(key) if parent is None else NestedName.of(f"{parent}_{key}", getattr(parent, "parent", parent))
        is_record = isinstance(value, dict) and len(value) <= _FLATTENED_KEYS
        if is_record and level < _FLATTENED_LEVELS and not any(str(inner).isdecimal() for inner in value):
            yield from flatten(value, name, level + 1)
        else:
            yield name, value


def whole_characters(text: str) -> str:
    """Replace halves of surrogate pairs. JSON can spell one, as in a caption cut within an emoji; UTF-8 cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
