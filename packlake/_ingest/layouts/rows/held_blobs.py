"""The pictures, videos and tensors that a row holds itself: as bytes, as base64, or as Hugging Face has them."""

from __future__ import annotations

import base64
import re
from typing import Any

from packlake._errors import BadSample
from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.field_names import CAPTION_NAMES, plain_name
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item
from packlake._ingest.find.kinds import kind_of
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.roles import MEDIA_NAMES, NamedBlob, media_rank
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import (
    TableRow,
    is_file_struct,
)

_BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=[\w+/\s=-]{88,}\Z)", re.ASCII)
_LONGEST_PATH = 1024
_LONGEST_PLAIN_BYTES = 64  # a digest or a UUID


class HeldBlobs:
    """Takes the blobs out of the fields of rows."""

    def __init__(self, scan: SourceScan, paths: PathFinder) -> None:
        self._scan, self._paths = scan, paths
        self._asked = set(map(plain_name, scan.settings.blobs))

    def take(self, item: Item, row: TableRow) -> list[NamedBlob]:
        """Remove a row's blobs from the item's fields, and return them. Text held as bytes becomes a sidecar."""
        blobs = []
        for name, value in row.values.items():
            if isinstance(value, str | list) and self.is_for_blobs(str(name)):
                value = [_from_base64(entry) for entry in value] if isinstance(value, list) else _from_base64(value)
            entries = [entry for entry in value if entry is not None] if isinstance(value, list) else [value]
            if not entries or not all(isinstance(entry, bytes) or is_file_struct(entry) for entry in entries):
                continue
            name, stamp = str(name), row.stamp and f"{row.stamp} {name}"
            if isinstance(value, bytes) and plain_name(name) in (*CAPTION_NAMES, "json"):
                _take_sidecar(item, name, HeldFile.of(f"{row.name}/{name}", item.fields.pop(name), stamp), row)
                continue
            datas = [entry["bytes"] if isinstance(entry, dict) else entry for entry in entries]
            kinds = {"image" if data is None else kind_of(data) for data in datas}
            if None in kinds and not self.is_for_blobs(name) and isinstance(entries[0], bytes):
                if any(len(data) > _LONGEST_PLAIN_BYTES for data in datas):
                    self._scan.report._note(f'Where "{name}" holds no image, video or tensor, it is not stored.')
                    del item.fields[name]
                continue
            del item.fields[name]
            if isinstance(value, dict) and value["bytes"] is None and not value["path"]:
                continue
            if isinstance(value, list) and len(entries) < len(value):
                self._scan.report._note(f'Where a list in "{name}" has empty places, its later files move up.')
            files = [
                self._file(entry["path"] or "", row)
                if data is None
                else HeldFile.of(f"{row.name}/{name}", data, stamp, row.link_to(name, data))
                for entry, data in zip(entries, datas, strict=True)
            ]
            if isinstance(value, dict) and value["path"] and not item.exported:
                item.fields.setdefault(f"{name}_path", value["path"])
            blobs.append(NamedBlob(name, name, kinds == {"tensor"}, files if isinstance(value, list) else files[0]))
        return blobs

    def is_for_blobs(self, name: str) -> bool:
        """Tell whether a field's name, or an option, says that it holds a picture, a video or a tensor."""
        plain = plain_name(name)
        is_named = plain in self._asked or plain == plain_name(self._scan.settings.media or "")
        return is_named or media_rank(plain.removesuffix("_base64").removesuffix("_b64")) < len(MEDIA_NAMES)

    def _file(self, written: str, row: TableRow) -> File:
        if (file := self._paths.find(written, row.folder)[1]) is None:
            raise BadSample(self._paths.not_found(written))
        return file


def _take_sidecar(item: Item, name: str, file: File, row: TableRow) -> None:
    """Give an item a field of text or JSON that a table holds as bytes. "caption" is the caption, else the first."""
    if plain_name(name) == "json":
        item.jsons[""] = file
    else:
        is_further = "caption" in item.texts or isinstance(row.values.get("caption"), bytes)
        item.texts[name if is_further else "caption"] = file


def _from_base64(value: Any) -> Any:
    """Return the bytes that a data: URI or base64 in either alphabet stands for, and any other value as it is."""
    if not isinstance(value, str) or not (start := _BASE64.match(value)):
        return value
    try:
        data = base64.b64decode(value[start.end() :] + "==", altchars=b"-_")
    except ValueError:
        data = b"damaged"  # it is rejected like any file that holds no picture
    return data if start.end() or len(value) > _LONGEST_PATH or kind_of(data) else value
