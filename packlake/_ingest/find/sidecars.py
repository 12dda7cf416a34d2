"""Reading the small files that describe a sample: captions, labels and JSON."""

from __future__ import annotations

from typing import Any

from packlake._errors import BadSample
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Settings
from packlake._ingest.find.names import LABEL_EXTENSIONS, split_name
from packlake._media.json_text import parse_json
from packlake._media.text import decode_text

MAX_SIDECAR_BYTES = 4 << 20


def read_sidecar_text(file: File, settings: Settings) -> str:
    """Return the text of a sidecar, or raise `BadSample` with its name."""
    try:
        return decode_text(file.read(MAX_SIDECAR_BYTES), settings.encoding)
    except BadSample as error:
        raise BadSample(f"its sidecar {file.name} cannot be used: {error}") from None


def read_sidecar_fields(name: str, file: File, settings: Settings) -> dict[str, Any]:
    """Return a JSON file's fields, under `name` if it has one. A label such as .cls is a whole number or text."""
    text = read_sidecar_text(file, settings).strip()
    if split_name(file.name)[1] in LABEL_EXTENSIONS:
        is_whole = len(text) < 19 and text.removeprefix("-").isdecimal() and str(int(text)) == text
        return {name: int(text) if is_whole else text or None}
    try:
        document = parse_json(text) if text else {}
    except BadSample as error:
        raise BadSample(f"its sidecar {file.name} cannot be used: {error}") from None
    return document if isinstance(document, dict) and not name else {name or "json": document}
