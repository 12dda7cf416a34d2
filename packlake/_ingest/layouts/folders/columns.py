"""Which column each file of a sample fills, by what follows the stem in its name."""

from __future__ import annotations

import re

from packlake._ingest.find.field_names import CAPTION_NAMES
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import MEDIA_EXTENSIONS, TENSOR_EXTENSIONS
from packlake._ingest.layouts.roles import NamedBlob

_CAPTION_ORDER = {name: place for place, name in enumerate(("txt", *CAPTION_NAMES))} | {"txt": 0}


def named_blobs(files: list[tuple[str, File]], exported: bool) -> list[NamedBlob]:
    """Name the column of each picture, video and tensor. refs.0.png and refs.1.png are the list `refs`."""

    def column_of(label: str) -> str:
        return (
            re.sub("%([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), label) if exported else label.replace(".", "_")
        )

    blobs = []
    lists: dict[str, list[tuple[int, File]]] = {}
    for suffix, file in files:
        label, _, extension = suffix.rpartition(".")
        if numbered := re.fullmatch(r"(.+)\.(\d{1,9})", label):
            lists.setdefault(numbered[1], []).append((int(numbered[2]), file))
        else:
            blobs.append(NamedBlob(suffix, column_of(label) or extension, extension in TENSOR_EXTENSIONS, file))
    for label, entries in lists.items():
        blobs.append(
            NamedBlob(label, column_of(label), False, [file for _, file in sorted(entries, key=lambda e: e[0])])
        )
    return blobs


def add_sidecars(item: Item, sidecars: list[tuple[str, File]]) -> list[str]:
    """Name the column of each text, label and JSON file. Returns notes for the report."""

    def order(sidecar: tuple[str, File]) -> tuple[int, bool, int, str]:
        """Where both exist, a.jpg.txt is more surely meant for a.jpg than a.txt is."""
        label, _, extension = sidecar[0].rpartition(".")
        return label not in MEDIA_EXTENSIONS, bool(label), _CAPTION_ORDER.get(extension, 0), sidecar[0]

    notes = []
    for suffix, file in sorted(sidecars, key=order):
        label, _, extension = suffix.rpartition(".")
        label = "" if label in MEDIA_EXTENSIONS else re.sub(r"[.-]", "_", label)
        if extension not in CAPTION_NAMES:
            name = label or ("" if extension == "json" else extension)
            item.jsons[suffix.replace(".", "_") if name in item.jsons else name] = file
            continue
        column = (
            "caption" if label.lower() in ("", *CAPTION_NAMES) else "caption_" + label.lower().removeprefix("caption_")
        )
        if column in item.texts:
            first = column
            column = next(name for number in range(2, 2000) if (name := f"{first}_{number}") not in item.texts)
            notes.append(f'Some samples have several files for "{first}". A further one is stored as "{column}".')
        item.texts[column] = file
    return notes
