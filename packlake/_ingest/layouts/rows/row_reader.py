"""Making items of rows of named values. Tables, manifests and Python's dicts all come through here."""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from packlake._errors import BadSample
from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.field_names import plain_name
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.keys import fields_in, fill_pattern, is_exported, key_text
from packlake._ingest.layouts.roles import BlobRoles
from packlake._ingest.layouts.rows.held_blobs import HeldBlobs
from packlake._ingest.layouts.rows.named_files import NamedFiles
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import (
    KEY_NAMES,
    PATH_NAMES,
    TableRow,
    download_failure,
    is_cut_already,
    names_media,
    videos_named,
)
from packlake._ingest.layouts.rows.time_ranges import RangeOfRow, ranges_of
from packlake._lake.store.pack_file import MAX_BLOB_BYTES


class RowReader:
    """Makes items of the rows of one table: it finds each row's media, further files, key and ranges."""

    def __init__(
        self,
        scan: SourceScan,
        paths: PathFinder,
        *,
        prefix: str = "",
        implied: Mapping[str, Any] | None = None,
        id_prefix: str = "",
    ) -> None:
        """`prefix` goes before every key, and `id_prefix` before one that is a row's id. Every row gets `implied`."""
        self._id_prefix = id_prefix
        self._scan, self._prefix, self._implied = scan, prefix, dict(implied or {})
        self._roles, self._held = BlobRoles(scan, wanted=scan.settings.media), HeldBlobs(scan, paths)
        self._named = NamedFiles(scan, paths, self._roles, self._held)

    def items(self, row: TableRow, blob_fields: Collection[str] = ()) -> list[Item]:
        """Return a row's sample, or one for each range of time that it names; none if it was rejected without a key.

        `blob_fields` hold blobs in other rows.
        """
        ranges = ranges_of(row.values, self._scan.settings)
        if ranges and not self._scan.settings.range_fields and is_cut_already(row.values):
            ranges = None
        try:
            if ranges is None:
                return [self._item(row, blob_fields)]
            return [self._range_item(row, blob_fields, of_range, len(ranges) > 1) for of_range in ranges]
        except BadSample as error:
            if failure := download_failure(row.values):
                self._scan.report._reject(row.name, failure)
            else:
                self._scan.fail(row.name, error)
            return []

    def _range_item(
        self, row: TableRow, blob_fields: Collection[str], of_range: RangeOfRow, is_one_of_many: bool
    ) -> Item:
        """Return the sample of one range. Its key ends in its times, unless --key gives it one of its own."""
        values = {name: value for name, value in row.values.items() if name not in of_range.values}
        values |= {name: value for name, value in of_range.values.items() if value is not None}
        settings = self._scan.settings
        if not (settings.media or blob_fields or names_media(values, None)) and (named := videos_named(values)):
            values[PATH_NAMES[0]] = named[0]
        item = self._item(row._replace(values=values), blob_fields)
        item.times, item.row, item.numbered, item.fault = of_range.times, row.name, False, item.fault or of_range.fault
        fields = set(map(plain_name, fields_in(settings.key or "{key}")))
        is_own_key = fields & set(map(plain_name, of_range.values)) or not (
            is_one_of_many or "{key}" in (settings.key or "{key}")
        )
        item.key += "" if is_own_key else of_range.label
        return item

    def _item(self, row: TableRow, blob_fields: Collection[str]) -> Item:
        item = Item(
            self._scan.source, "", HeldFile.of(row.name, b""), dict(row.values), exported=is_exported(row.values)
        )
        item.fault = row.fault
        blobs = self._held.take(item, row)
        path_field = self._named.media_field(item, blobs)
        key = None
        if path_field:
            key = self._named.take_media(item, row, *path_field, blobs)
        else:
            names = ("media", row.values["kind"]) if item.exported else ()
            known = next((blob for name in names for blob in blobs if blob.name == name), None)
            empty = [name for name in blob_fields if row.values.get(name) in (None, [])]
            item.media = self._roles.take_media(blobs, known=known, empty=empty, keep_tensor=not item.exported)
            if isinstance(item.media, HeldFile):
                item.media = replace(item.media, path=row.name)
        self._named.take_further(item, row, path_field and path_field[0], blobs)
        item.attached = self._roles.attached(blobs)
        item.path_fields = {
            name: blob.name for name in item.attached for blob in blobs if blob.files is item.attached[name]
        }
        item.key = self._prefix + self._key(item, row, key)
        if key and key.startswith("../"):  # it starts at the source, or else at the folder that the path climbs to
            item.key = re.sub(r"^(\.\./)+", "", posixpath.normpath(item.key))
        if not item.exported:
            item.implied = dict(self._implied)
        return item

    def _key(self, item: Item, row: TableRow, from_path: str | None) -> str:
        """Return a row's key: by --key, else from its path, its own field, its place, or its media's digest."""
        names = {plain_name(str(name)): name for name in row.values}
        from_field = next((text for n in KEY_NAMES if n in names and (text := key_text(row.values[names[n]]))), None)
        key = (
            row.values["key"]
            if item.exported
            else from_path or (from_field and self._id_prefix + from_field) or row.key
        )
        if key is None:
            key = hashlib.sha256(row.digested(item.media.read(MAX_BLOB_BYTES))).hexdigest()[:32]
        pattern = self._scan.settings.key
        item.numbered = (
            bool(row.key) and not (item.exported or from_path or from_field) and "{key}" in (pattern or "{key}")
        )
        if pattern:
            item.numbered |= bool(row.key) and "row" not in names and "row" in fields_in(pattern)
            return fill_pattern("--key", pattern, row.values, **{"key": key, "row": row.key} | self._implied)
        if from_field and item.fields.get("__key__") == from_field and key == self._id_prefix + from_field:
            del item.fields["__key__"]
        return str(key)
