"""From a row of named values to an item. Tables, manifests and Python's dicts all come through here."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from packlake._errors import BadSample
from packlake._ingest.check.fields import CAPTION_NAMES, flatten
from packlake._ingest.check.samples import kind_of
from packlake._ingest.find.files import File, Held
from packlake._ingest.find.items import MEDIA_EXTENSIONS, TENSOR_EXTENSIONS, Item, plain_name, split_name
from packlake._ingest.find.scan import Place, Scan
from packlake._ingest.layouts.paths import Paths
from packlake._ingest.layouts.roles import MEDIA_NAMES, Part, Roles, is_exported, key_from, key_text, rank
from packlake._lake.store.packs import MAX_BLOB_BYTES

# What manifests call the path of the media, best first.
_GENERAL_PATH_NAMES = ("path", "file_path", "filepath", "file", "filename")
PATH_NAMES = (
    *("file_name", "video_path", "video_file", "video", "image_path", "image_file", "img_path", "image", "img"),
    *("media_path", "media", *_GENERAL_PATH_NAMES),
)
_KEY_NAMES = ("key", "__key__", "id")
_FURTHER_PATH = re.compile(r"(?P<column>.+?)_(?P<ending>path|file_name)s?(?P<number>_\d+)?")
_LONGEST_PLAIN_BYTES = 64  # a digest or a UUID


class Row(NamedTuple):
    name: str
    """For messages."""
    values: Mapping[str, Any]
    key: str | None = None
    """If it names no file and has no key of its own. Without any, the media's digest serves."""
    stamp: str = ""
    folder: str | None = None
    """A second place that its paths may start from."""


class Records:
    def __init__(self, scan: Scan, base: Place, *, prefix: str = "", implied: Mapping[str, Any] | None = None) -> None:
        """`prefix` goes before every key, and `implied` holds the fields that every row gets."""
        self._scan, self._prefix, self._implied = scan, prefix, dict(implied or {})
        self._paths, self._roles = Paths(base, scan), Roles(scan)

    def item(self, row: Row, blob_fields: Collection[str] = ()) -> Item | None:
        """None if it had to be rejected before its key was known. `blob_fields` hold blobs in other rows."""
        try:
            return self._item(row, blob_fields)
        except BadSample as error:
            if failure := download_failure(row.values):
                self._scan.report._reject(row.name, failure)
            else:
                self._scan.fail(row.name, error)
            return None

    def _item(self, row: Row, blob_fields: Collection[str]) -> Item:
        item = Item(self._scan.source, "", Held.of(row.name, b""), dict(row.values), exported=is_exported(row.values))
        parts = self._take_blobs(item, row)
        path_field = self._path_field(item, parts)
        key = None
        if path_field:
            key = self._take_paths(item, row, path_field, parts)
        else:
            names = ("media", row.values["kind"]) if item.exported else ()
            media = next((part for name in names for part in parts if part.name == name), None)
            media = media or self._roles.media_among(parts, [n for n in blob_fields if row.values.get(n) is None])
            assert isinstance(media.files, File)
            item.media = media.files
            if isinstance(item.media, Held):
                item.media = Held(None, row.name, item.media.size, item.media.stamp, item.media.data)
            if not media.is_tensor or item.exported:  # a tensor keeps its name, by which a loader will ask for it
                parts.remove(media)
        item.attached = self._roles.attached(parts)
        item.key = self._prefix + self._key(item, row, key)
        if not item.exported:
            item.implied = dict(self._implied)
        return item

    def _key(self, item: Item, row: Row, from_path: str | None) -> str:
        names = {plain_name(str(name)): name for name in row.values}
        own = next((text for n in _KEY_NAMES if n in names and (text := key_text(row.values[names[n]]))), None)
        key = row.values["key"] if item.exported else from_path or own or row.key
        if key is None:
            key = hashlib.sha256(item.media.read(MAX_BLOB_BYTES)).hexdigest()[:32]
        pattern = self._scan.settings.key
        item.numbered = bool(row.key) and not (item.exported or from_path or own) and "{key}" in (pattern or "{key}")
        if pattern:
            return key_from(pattern, row.values, key=key, **self._implied)
        if item.fields.get("__key__") == key:
            del item.fields["__key__"]
        return str(key)

    def _take_blobs(self, item: Item, row: Row) -> list[Part]:
        parts = []
        for name, value in row.values.items():
            entries = value if isinstance(value, list) else [value]
            if not entries or not all(isinstance(entry, bytes) or _is_file_struct(entry) for entry in entries):
                continue
            name, stamp = str(name), row.stamp and f"{row.stamp} {name}"
            if isinstance(value, bytes) and plain_name(name) in (*CAPTION_NAMES, "json"):
                target = item.jsons if plain_name(name) == "json" else item.texts
                column = "" if target is item.jsons else name if "caption" in item.texts else "caption"
                target[column] = Held.of(f"{row.name}/{name}", item.fields.pop(name), stamp)
                continue
            datas = [entry["bytes"] if isinstance(entry, dict) else entry for entry in entries]
            kinds = {"image" if data is None else kind_of(data) for data in datas}
            is_media = rank(name) < len(MEDIA_NAMES) or plain_name(name) == plain_name(self._scan.settings.media or "")
            if None in kinds and not is_media and isinstance(entries[0], bytes):
                if any(len(data) > _LONGEST_PLAIN_BYTES for data in datas):
                    self._scan.report._note(f'Where "{name}" holds no image, video or tensor, it is not stored.')
                    del item.fields[name]
                continue
            del item.fields[name]
            if isinstance(value, dict) and value["bytes"] is None and not value["path"]:
                continue
            files = [
                self._file(entry["path"] or "", row) if data is None else Held.of(f"{row.name}/{name}", data, stamp)
                for entry, data in zip(entries, datas, strict=True)
            ]
            if isinstance(value, dict) and value["path"] and not item.exported:
                item.fields.setdefault(f"{name}_path", value["path"])
            parts.append(Part(name, name, kinds == {"tensor"}, files if isinstance(value, list) else files[0]))
        return parts

    def _path_field(self, item: Item, parts: list[Part]) -> tuple[str, str] | None:
        """The name and value of the field that says where the media is, unless the row holds it itself."""
        texts = {
            plain_name(name): (name, text)
            for name, value in flatten(item.fields)
            if (text := os.fspath(value) if isinstance(value, os.PathLike) else key_text(value) and _as_text(value))
        }
        if wanted := self._scan.settings.media:
            return (
                None if any(plain_name(p.name) == plain_name(wanted) for p in parts) else texts.get(plain_name(wanted))
            )
        found = [texts[name] for name in PATH_NAMES if name in texts]
        if item.exported:
            return None if parts or not found else found[0]
        if not found or any(not part.is_tensor and rank(part.name) < len(MEDIA_NAMES) for part in parts):
            return None
        found.sort(key=lambda pair: split_name(pair[1])[1] not in MEDIA_EXTENSIONS)
        others = [pair for pair in found[1:] if plain_name(pair[0]) in _GENERAL_PATH_NAMES]
        if not others and not parts:
            return found[0]
        there = next((pair for pair in (found[0], *others) if self._paths.find(pair[1])[1]), None)
        return there or (None if parts else found[0])

    def _take_paths(self, item: Item, row: Row, path_field: tuple[str, str], parts: list[Part]) -> str:
        """Returns the key."""
        main, written = path_field
        key, file = self._paths.find(written, row.folder)
        item.fields.pop(main, None)
        if file is None:
            item.fault = self._paths.not_found(written)
        item.media = file or item.media
        for name, value in list(item.fields.items()):
            match = _FURTHER_PATH.fullmatch(plain_name(str(name)))
            entries = value if isinstance(value, list) else [value]
            if not match or not entries or not all(_names_a_blob(entry) for entry in entries):
                continue
            is_listed = match["ending"] == "file_name" and main == "file_name"
            if item.exported and not is_listed:
                continue
            files = [self._paths.find(entry, row.folder)[1] for entry in entries]
            if all(files):
                column = name[: len(match["column"])] + (match["number"] or "")
                found = [file for file in files if file]
                parts.append(Part(name, column, False, found if isinstance(value, list) else found[0]))
                del item.fields[name]
            elif match["column"] in ("control", "mask") or (is_listed and match["column"] != "original"):
                item.fault = item.fault or self._paths.not_found(entries[files.index(None)])
            else:
                self._scan.report._note(f'Where the file in "{name}" is not there, only its path is stored.')
        return key

    def _file(self, written: str, row: Row) -> File:
        if (file := self._paths.find(written, row.folder)[1]) is None:
            raise BadSample(self._paths.not_found(written))
        return file


def names_media(names: Collection[str], wanted: str | None) -> bool:
    """Whether rows with these fields can say where their media is."""
    known = PATH_NAMES if wanted is None else (plain_name(wanted),)
    return any(plain_name(name) in known for name in names)


def download_failure(values: Mapping[str, Any]) -> str | None:
    """As img2dataset and video2dataset record it."""
    if "error_message" in values and str(values.get("status")).startswith("failed"):
        return f"it was not downloaded ({values['error_message'] or values['status']})"
    return None


def _is_file_struct(value: Any) -> bool:
    """Hugging Face's image or video."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None)


def _names_a_blob(value: Any) -> bool:
    return isinstance(value, str) and split_name(value.strip())[1] in MEDIA_EXTENSIONS | TENSOR_EXTENSIONS


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else key_text(value)
