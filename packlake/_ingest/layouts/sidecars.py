"""Which text and JSON files belong to which media file."""

from __future__ import annotations

import re

from packlake._ingest.find.items import CAPTION_EXTENSIONS, MEDIA_EXTENSIONS, nfc, split_name

_SIDECAR_EXTENSIONS = (*CAPTION_EXTENSIONS, "json")


def match_sidecars(media: list[str], names: list[str]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Owner's stem or whole name → (sidecar, its suffix), and the files that are neither media nor a sidecar.

    The suffix is "json", "" for the main caption, or the `long` of name.long.txt.
    """
    owners = {owner for name in media for owner in (split_name(name)[0], nfc(name))}
    taken = set(media)
    sidecars: dict[str, list[tuple[str, str]]] = {}
    unused = []
    for name in reversed(names):  # so that .txt comes before .caption
        if name in taken:
            continue
        stem, extension = split_name(name)
        if extension in _SIDECAR_EXTENSIONS and stem in owners:
            sidecars.setdefault(stem, []).append((name, "json" if extension == "json" else ""))
            continue
        base, label = split_name(stem)
        if extension in CAPTION_EXTENSIONS and base in owners and _is_label(label):
            sidecars.setdefault(base, []).append((name, label.replace("-", "_")))
        else:
            unused.append(name)
    return sidecars, unused[::-1]


def _is_label(word: str) -> bool:
    """Not the "png" of a.png.txt or the "0001" of a.0001.txt, whose own picture is missing."""
    return bool(re.fullmatch(r"[^\W\d][\w-]{0,31}", word)) and word not in MEDIA_EXTENSIONS and word != "json"
