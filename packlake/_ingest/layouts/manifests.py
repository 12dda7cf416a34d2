"""Files that list media by path: CSV, TSV, JSON Lines, JSON, Parquet, and plain lists."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError, listed
from packlake._ingest.check.fields import CAPTION_NAMES, MAX_SIDECAR_BYTES, flatten
from packlake._ingest.find.files import File, reason_of
from packlake._ingest.find.items import MEDIA_EXTENSIONS, Item, plain_name, split_name
from packlake._ingest.find.scan import Reader, Scan
from packlake._ingest.layouts.arrow import parquet_batches, rows_of
from packlake._ingest.layouts.coco import Coco, is_coco
from packlake._ingest.layouts.paths import Paths
from packlake._ingest.layouts.records import PATH_NAMES, Records, Row, names_media
from packlake._lake.edit.delimited import NoSuchColumn, read_delimited, typed
from packlake._lake.edit.tables import check_names, records_in
from packlake._media.text import decode_text, json_values, parse_json

MAX_MANIFEST_BYTES = 1 << 30
MANIFEST_EXTENSIONS = ("csv", "tsv", "jsonl", "ndjson", "json", "parquet", "txt", "list")
_STREAMED_FROM_BYTES = 1 << 20
_EXAMINED_ROWS = 100

_Entry = Row | tuple[str, BadSample]
"""A row, or the name of one that cannot be read and the reason."""


class NoManifest(BadSample):
    """The file can be read, and does not say where any media is."""


class _IsCoco(NoManifest):
    def __init__(self, document: Any) -> None:
        super().__init__("it is a COCO file")
        self.document = document


def open_manifest(file: File, scan: Scan) -> Reader:
    try:
        return Manifest(file, scan)
    except _IsCoco as coco:
        return Coco(file, coco.document, scan)
    except BadSample as error:
        raise PacklakeError(f"{file.path} cannot be read as a manifest: {error}.") from None


class Manifest:
    """Its first rows are read at once, so that a file that is no manifest is refused before anything is written."""

    def __init__(self, file: File, scan: Scan, *, prefix: str = "", implied: dict[str, Any] | None = None) -> None:
        self._file, self._scan = file, scan
        self._base = file.filesystem, posixpath.dirname(file.path)
        self._records = Records(scan, self._base, prefix=prefix, implied=implied)
        self._layout = ""
        self._count: int | None = None
        self._rest = self._rows()
        self._first = list(islice(self._rest, _EXAMINED_ROWS))
        rows = [row for row in self._first if isinstance(row, Row)]
        names = dict.fromkeys(name for row in rows for name, _ in flatten(row.values))
        if not rows:
            raise (
                BadSample(f"{self._first[0][0]}: {self._first[0][1]}") if self._first else NoManifest("it has no rows")
            )
        if not names_media(names, scan.settings.media):
            raise self._no_paths(list(names))

    def count(self) -> int | None:
        return self._count

    def items(self) -> Iterator[Item]:
        for item in self.listed():
            self._scan.attachments.add_to(item)
            yield item

    def listed(self) -> Iterator[Item]:
        self._scan.found(self._layout)
        try:
            for row in chain(self._first, self._rest):
                if not isinstance(row, Row):
                    self._scan.fail(*row)
                elif item := self._records.item(row):
                    yield item
        except BadSample as error:
            self._scan.fail(self._file.path, error)

    def _no_paths(self, names: list[str]) -> NoManifest:
        wanted = self._scan.settings.media
        lack = f'it has no field "{wanted}"' if wanted else "none of its fields is known to hold paths"
        return NoManifest(f"{lack}; it has {listed(names)}, and --media names the one with the paths")

    def _rows(self) -> Iterator[_Entry]:
        extension = split_name(self._file.name)[1]
        self._layout = f"{'Parquet' if extension == 'parquet' else extension.upper()} manifest"
        try:
            if extension == "parquet":
                yield from self._numbered(rows_of(parquet_batches(self._file)))
            elif extension in ("jsonl", "ndjson"):
                yield from self._json_lines()
            elif extension == "json":
                yield from self._json(self._text(self._file))
            elif extension in ("csv", "tsv"):
                yield from self._delimited(self._text(self._file))
            else:
                yield from self._list()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise BadSample(f"it cannot be read ({reason_of(error)})") from None

    def _numbered(self, records: Any) -> Iterator[_Entry]:
        for number, values in enumerate(records, 1):
            yield _row(f"{self._file.path}, row {number}", values)

    def _text(self, file: File, limit: int = MAX_MANIFEST_BYTES) -> str:
        return self._decoded(file.read(limit), file)

    def _decoded(self, data: bytes, file: File) -> str:
        return decode_text(data, self._scan.settings.encoding)

    def _lines(self) -> Iterator[tuple[str, str]]:
        """The lines that are not blank, with their names. A large file in UTF-8 is streamed."""
        for number, line in enumerate(self._all_lines(), 1):
            if line := line.strip().lstrip("\ufeff"):
                yield f"{self._file.path}, line {number}", line

    def _all_lines(self) -> Iterator[str]:
        file = self._file
        head = file.filesystem.cat_file(file.path, start=0, end=1 << 16) if file.size > _STREAMED_FROM_BYTES else b""
        if b"\n" not in head or b"\0" in head:
            yield from self._text(file).split("\n")
            return
        start = 0
        while start < file.size:  # no file stays open between two lines
            block = file.filesystem.cat_file(file.path, start=start, end=min(file.size, start + 2 * MAX_SIDECAR_BYTES))
            end = len(block) if start + len(block) >= file.size else block.rfind(b"\n") + 1
            if not end:
                raise BadSample(f"it has a line longer than the limit of {MAX_SIDECAR_BYTES >> 20} MiB")
            start += end
            yield from self._decoded(block[:end], file).removesuffix("\n").split("\n")

    def _json_lines(self) -> Iterator[_Entry]:
        for place, (name, line) in enumerate(self._lines()):
            if place == 0 and (line == "{" or line.startswith("[")):  # JSON under this name
                yield from self._json(self._text(self._file))
                return
            try:
                yield from (_row(name, values) for values in list(json_values(line)))
            except BadSample as error:
                yield name, error

    def _json(self, text: str) -> Iterator[_Entry]:
        values = list(json_values(text))
        del text
        if len(values) == 1 and is_coco(values[0]):
            raise _IsCoco(values[0])
        if len(values) == 1 and isinstance(values[0], dict) and (records := self._by_path(values[0])):
            self._layout = "JSON captions by path"
        else:
            records = records_in(values)
        self._count = len(records)
        yield from self._numbered(records)

    def _by_path(self, document: dict[str, Any]) -> list[dict[str, Any]] | None:
        """sd-scripts maps each path, perhaps without extension, to fields; diffusion-pipe maps it to captions."""
        wanted = self._scan.settings.media
        are_paths = any(split_name(name)[1] in MEDIA_EXTENSIONS for name in document)
        entries = [value for value in document.values() if isinstance(value, dict)]
        if not are_paths and (len(entries) < len(document) or names_media(document, wanted)):
            return None
        if not are_paths and all(names_media(entry, wanted) for entry in entries):  # the names are keys
            return [{"name": name} | entry for name, entry in document.items()]
        return [
            (value if isinstance(value, dict) else {"caption": value}) | {wanted or PATH_NAMES[0]: name}
            for name, value in document.items()
        ]

    def _delimited(self, text: str) -> Iterator[_Entry]:
        settings = self._scan.settings
        try:
            table = read_delimited(text, (plain_name(settings.media),) if settings.media else PATH_NAMES)
        except NoSuchColumn as error:
            raise self._no_paths(error.names) from None
        del text
        check_names(table.schema.names)
        stay_text = {*PATH_NAMES, *CAPTION_NAMES, "key", plain_name(settings.media or "")}
        stay_text |= {plain_name(field) for field, column in settings.rename.items() if column.startswith("caption")}
        notes: list[str] = []
        for place, name in enumerate(table.schema.names):
            plain = plain_name(name)
            if plain not in stay_text and not plain.startswith("caption") and plain != plain_name(settings.key or ""):
                try:
                    table = table.set_column(place, name, typed(name, table[name], notes))
                except PacklakeError as error:
                    raise BadSample(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None
        for note in notes:
            self._scan.report._note(note)
        self._count = len(table)
        yield from self._numbered(rows_of(table.to_batches()))

    def _list(self) -> Iterator[_Entry]:
        """One path a line: of media, or of a JSON file that describes one sample, as HunyuanVideo has it."""
        self._layout = "list of files"
        paths = Paths(self._base, self._scan)
        for place, (name, line) in enumerate(self._lines()):
            try:
                written = line.strip('"')
                extension = split_name(written)[1]
                if place == 0 and extension != "json" and extension not in MEDIA_EXTENSIONS:
                    yield from self._delimited(self._text(self._file))
                    return
                if extension != "json":
                    yield Row(name, {self._scan.settings.media or "path": written})
                elif (file := paths.find(written)[1]) is None:
                    raise BadSample(paths.not_found(written))
                else:
                    name = file.path
                    yield _row(name, parse_json(self._text(file, MAX_SIDECAR_BYTES)), posixpath.dirname(name))
            except NoManifest:
                raise
            except BadSample as error:
                yield name, error


def _row(name: str, values: Any, folder: str | None = None) -> _Entry:
    if isinstance(values, dict):
        return Row(name, values, folder=folder)
    return name, BadSample('it is not a JSON object, such as {"path": "1.jpg", "caption": "a cat"}')
