"""From a row of named values to an item. Tables, manifests and Python's dicts all come through here."""

from __future__ import annotations

import base64
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from packlake._errors import BadSample
from packlake._ingest.check.contents import kind_of
from packlake._ingest.check.fields import flatten
from packlake._ingest.find.files import File, Held, Link, without_query
from packlake._ingest.find.items import (
    CAPTION_NAMES,
    MEDIA_EXTENSIONS,
    TENSOR_EXTENSIONS,
    VIDEO_EXTENSIONS,
    Item,
    Settings,
    plain_name,
    split_name,
)
from packlake._ingest.find.scan import Scan
from packlake._ingest.layouts.paths import Paths
from packlake._ingest.layouts.roles import MEDIA_NAMES, Part, Roles, filled_in, is_exported, key_text, rank
from packlake._ingest.layouts.time_ranges import RangeOfRow, ranges_of
from packlake._lake.store.pack_file import MAX_BLOB_BYTES

# What manifests call the path of the media, best first.
_GENERAL_PATH_NAMES = ("path", "file_path", "filepath", "file", "filename")
PATH_NAMES = (
    *("file_name", "video_path", "video_file", "video", "image_path", "image_file", "img_path", "image", "img"),
    *("media_path", "media", "image_base64", "image_b64", *_GENERAL_PATH_NAMES),
)
_LIST_NAMES = tuple(f"{name}s" for name in PATH_NAMES)
_BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=[\w+/\s=-]{88,}\Z)", re.ASCII)
_LONGEST_PATH = 1024
VIDEO_ID_NAMES = ("videoid", "video_id")
KEY_NAMES = ("key", "__key__", "id")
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
    fault: str | None = None
    """Why its sample has to be rejected, if the table's reader can already tell."""
    digested: Callable[[bytes], bytes] = bytes
    """From the media's bytes to those whose digest is the key of a row that has no other."""
    link_to: Callable[[str, bytes], Link | None] = lambda field, data: None
    """From a field and bytes that it holds to where those lie, in an ingest that links."""


class Records:
    def __init__(
        self,
        scan: Scan,
        paths: Paths,
        *,
        prefix: str = "",
        implied: Mapping[str, Any] | None = None,
        id_prefix: str = "",
    ) -> None:
        """`prefix` goes before every key, and `id_prefix` before one that is a row's id. Every row gets `implied`."""
        self._id_prefix = id_prefix
        self._scan, self._prefix, self._implied = scan, prefix, dict(implied or {})
        self._paths, self._roles = paths, Roles(scan, wanted=scan.settings.media)
        self._blobs = set(map(plain_name, scan.settings.blobs))
        self._examined: set[str] = set()

    def items(self, row: Row, blob_fields: Collection[str] = ()) -> list[Item]:
        """Return a row's sample, or one for each range of time that it names; none if it was rejected without a key.

        `blob_fields` hold blobs in other rows.
        """
        ranges = ranges_of(row.values, self._scan.settings)
        if ranges and not self._scan.settings.range_fields and _is_cut_already(row.values):
            ranges = None
        try:
            if ranges is None:
                return [self._item(row, blob_fields)]
            return [self._range_item(row, blob_fields, one, len(ranges) > 1) for one in ranges]
        except BadSample as error:
            if failure := download_failure(row.values):
                self._scan.report._reject(row.name, failure)
            else:
                self._scan.fail(row.name, error)
            return []

    def _range_item(self, row: Row, blob_fields: Collection[str], part: RangeOfRow, is_one_of_many: bool) -> Item:
        """Return the sample of one range. Its key ends in its times, unless --key gives it one of its own."""
        values = {name: value for name, value in row.values.items() if name not in part.values}
        values |= {name: value for name, value in part.values.items() if value is not None}
        settings = self._scan.settings
        if not (settings.media or blob_fields or names_media(values, None)) and (named := _videos_named(values)):
            values[PATH_NAMES[0]] = named[0]
        item = self._item(row._replace(values=values), blob_fields)
        item.times, item.row, item.numbered, item.fault = part.times, row.name, False, item.fault or part.fault
        fields = set(map(plain_name, fields_in(settings.key or "{key}")))
        is_own_key = fields & set(map(plain_name, part.values)) or not (
            is_one_of_many or "{key}" in (settings.key or "{key}")
        )
        item.key += "" if is_own_key else part.label
        return item

    def _item(self, row: Row, blob_fields: Collection[str]) -> Item:
        item = Item(self._scan.source, "", Held.of(row.name, b""), dict(row.values), exported=is_exported(row.values))
        item.fault = row.fault
        parts = self._take_blobs(item, row)
        path_field = self._path_field(item, parts)
        key = None
        if path_field:
            key = self._take_media_path(item, row, *path_field, parts)
        else:
            names = ("media", row.values["kind"]) if item.exported else ()
            known = next((part for name in names for part in parts if part.name == name), None)
            empty = [name for name in blob_fields if row.values.get(name) in (None, [])]
            item.media = self._roles.take_media(parts, known=known, empty=empty, keep_tensor=not item.exported)
            if isinstance(item.media, Held):
                item.media = replace(item.media, path=row.name)
        self._take_further_paths(item, row, path_field and path_field[0], parts)
        item.attached = self._roles.attached(parts)
        item.path_fields = {
            name: part.name for name in item.attached for part in parts if part.files is item.attached[name]
        }
        item.key = self._prefix + self._key(item, row, key)
        if key and key.startswith("../"):  # it starts at the source, or else at the folder that the path climbs to
            item.key = re.sub(r"^(\.\./)+", "", posixpath.normpath(item.key))
        if not item.exported:
            item.implied = dict(self._implied)
        return item

    def _key(self, item: Item, row: Row, from_path: str | None) -> str:
        names = {plain_name(str(name)): name for name in row.values}
        own = next((text for n in KEY_NAMES if n in names and (text := key_text(row.values[names[n]]))), None)
        key = row.values["key"] if item.exported else from_path or (own and self._id_prefix + own) or row.key
        if key is None:
            key = hashlib.sha256(row.digested(item.media.read(MAX_BLOB_BYTES))).hexdigest()[:32]
        pattern = self._scan.settings.key
        item.numbered = bool(row.key) and not (item.exported or from_path or own) and "{key}" in (pattern or "{key}")
        if pattern:
            item.numbered |= bool(row.key) and "row" not in names and "row" in fields_in(pattern)
            return filled_in("--key", pattern, row.values, **{"key": key, "row": row.key} | self._implied)
        if own and item.fields.get("__key__") == own and key == self._id_prefix + own:
            del item.fields["__key__"]
        return str(key)

    def _take_blobs(self, item: Item, row: Row) -> list[Part]:
        parts = []
        for name, value in row.values.items():
            if isinstance(value, str | list) and self._is_for_blobs(str(name)):
                value = [_from_base64(entry) for entry in value] if isinstance(value, list) else _from_base64(value)
            entries = [entry for entry in value if entry is not None] if isinstance(value, list) else [value]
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
            if None in kinds and not self._is_for_blobs(name) and isinstance(entries[0], bytes):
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
                else Held.of(f"{row.name}/{name}", data, stamp, row.link_to(name, data))
                for entry, data in zip(entries, datas, strict=True)
            ]
            if isinstance(value, dict) and value["path"] and not item.exported:
                item.fields.setdefault(f"{name}_path", value["path"])
            parts.append(Part(name, name, kinds == {"tensor"}, files if isinstance(value, list) else files[0]))
        return parts

    def _is_for_blobs(self, name: str) -> bool:
        """True if the field's name, or an option, says that it holds a picture, a video or a tensor."""
        plain = plain_name(name)
        is_named = plain in self._blobs or plain == plain_name(self._scan.settings.media or "")
        return is_named or rank(plain.removesuffix("_base64").removesuffix("_b64")) < len(MEDIA_NAMES)

    def _path_field(self, item: Item, parts: list[Part]) -> tuple[str, list[str]] | None:
        """Return the name and the paths of the field that says where the media is, unless the row holds it itself."""
        wanted = self._scan.settings.media
        if wanted and "{" in wanted:
            return "", [filled_in("--media", wanted, item.fields)]
        names = (plain_name(wanted),) if wanted else (*PATH_NAMES, *_LIST_NAMES)
        fields = {plain: (name, value) for name, value in flatten(item.fields) if (plain := plain_name(name)) in names}
        found = [(fields[n][0], paths) for n in names if n in fields and (paths := _as_paths(fields[n][1]))]
        found = [pair for pair in found if wanted or plain_name(pair[0]) in PATH_NAMES or _names_a_blob(pair[1][0])]
        if not found:
            return None
        if wanted or item.exported:
            is_held = any(item.exported or plain_name(part.name) == names[0] for part in parts)
            return None if is_held else found[0]
        if any(
            not part.is_tensor and self._is_for_blobs(part.name) and plain_name(part.name) not in self._blobs
            for part in parts
        ):
            return None
        found.sort(key=lambda pair: split_name(pair[1][0])[1] not in MEDIA_EXTENSIONS)
        others = [pair for pair in found[1:] if plain_name(pair[0]) in _GENERAL_PATH_NAMES]
        if not others and not parts:
            return found[0]
        there = next((pair for pair in (found[0], *others) if self._paths.find(pair[1][0])[1]), None)
        return there or (None if parts else found[0])

    def _take_media_path(self, item: Item, row: Row, name: str, paths: list[str], parts: list[Part]) -> str:
        """Find the media, and return its key."""
        found = [self._paths.find(written, row.folder) for written in paths]
        item.fields.pop(name, None)
        for written, (_, file) in zip(paths, found, strict=True):
            item.fault = item.fault or (None if file else self._paths.not_found(written))
        item.media = found[0][1] or item.media
        parts += self._roles.rest_of(name, [file for _, file in found[1:] if file])
        return found[0][0]

    def _take_further_paths(self, item: Item, row: Row, main: str | None, parts: list[Part]) -> None:
        """Take the files that --blob names, and in a manifest those of fields such as control_path."""
        for name, value in list(item.fields.items()):
            plain = plain_name(str(name))
            match = _FURTHER_PATH.fullmatch(plain) if main is not None else None
            is_asked = plain in self._blobs
            entries = _as_paths(value) if is_asked or match or name not in self._examined else []
            if not entries or not (is_asked or all(map(_names_a_blob, entries))):
                continue
            is_listed = bool(match and match["ending"] == "file_name" and main == "file_name")
            if not is_asked and (main is None or (item.exported and not is_listed)):
                continue
            files = [self._paths.find(entry, row.folder)[1] for entry in entries]
            if not (is_asked or match):
                self._examined.add(name)
                if all(file and file.path != item.media.path for file in files):
                    self._scan.report._note(
                        f'"{name}" names files, and is stored as text. --blob "{name}" stores the files; '
                        f'in a lake that has the text already, add --rename "{name}={name}_file" --prune.'
                    )
                continue
            column = name[: len(match["column"])] + (match["number"] or "") if match else name
            if all(files):
                found = [file for file in files if file]
                parts.append(Part(name, column, False, found if isinstance(value, list) else found[0]))
                del item.fields[name]
            elif is_asked or (
                match and (match["column"] in ("control", "mask") or (is_listed and match["column"] != "original"))
            ):
                item.fault = item.fault or self._paths.not_found(entries[files.index(None)])
            else:
                self._scan.report._note(f'Where the file in "{name}" is not there, only its path is stored.')

    def _file(self, written: str, row: Row) -> File:
        if (file := self._paths.find(written, row.folder)[1]) is None:
            raise BadSample(self._paths.not_found(written))
        return file


def names_media(names: Collection[str], wanted: str | None) -> bool:
    """Return whether rows with these fields can say where their media is. `wanted` is the value of --media."""
    present = set(map(plain_name, names))
    if wanted:
        return present.issuperset(map(plain_name, fields_in(wanted)))
    return not present.isdisjoint((*PATH_NAMES, *_LIST_NAMES))


def lists_ranges_of_videos(values: Mapping[str, Any], settings: Settings) -> bool:
    """Tell whether a row without a path names ranges of a video by its id or URL, as Panda-70M's rows do."""
    return bool(not settings.media and _videos_named(values) and ranges_of(values, settings))


def _is_cut_already(values: Mapping[str, Any]) -> bool:
    """Tell whether a row is one that video2dataset or an export wrote, which has the range beside the cut clip."""
    holds_files = any(isinstance(value, bytes) or _is_file_struct(value) for value in values.values())
    return holds_files or is_exported(values) or {"status", "error_message"} <= values.keys()


def _videos_named(values: Mapping[str, Any]) -> list[str]:
    """Return a row's video id, which is the stem of a downloaded file, and its URL if that is a file's."""
    named = {plain_name(str(name)): key_text(value) or "" for name, value in values.items()}
    found = [named[name] for name in VIDEO_ID_NAMES if named.get(name)]
    return found + [url for url in [named.get("url", "")] if split_name(without_query(url))[1] in VIDEO_EXTENSIONS]


def fields_in(pattern: str) -> list[str]:
    """Return the fields that a value of --media names: itself, or those in its braces."""
    return re.findall(r"\{([^{}]*)\}", pattern) or ([pattern] if pattern else [])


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


def _as_paths(value: Any) -> list[str]:
    """Return the paths in a field: one, several, or none if it holds something else. A number may be a file's stem."""
    entries = [
        os.fspath(v) if isinstance(v, os.PathLike) else v for v in (value if isinstance(value, list) else [value])
    ]
    if isinstance(value, list) and not all(isinstance(entry, str) for entry in entries):
        return []
    return [entry if isinstance(entry, str) else text for entry in entries if (text := key_text(entry))]


def _from_base64(value: Any) -> Any:
    """Return the bytes that a data: URI or base64 in either alphabet stands for, and any other value as it is."""
    if not isinstance(value, str) or not (start := _BASE64.match(value)):
        return value
    try:
        data = base64.b64decode(value[start.end() :] + "==", altchars=b"-_")
    except ValueError:
        data = b"damaged"  # it is rejected like any file that holds no picture
    return data if start.end() or len(value) > _LONGEST_PATH or kind_of(data) else value
