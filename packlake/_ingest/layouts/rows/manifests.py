"""Files that list media by path: CSV, TSV, JSON Lines, JSON, Parquet, and plain lists."""

from __future__ import annotations

import gzip
import posixpath
import re
import zlib
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property, reduce
from itertools import islice
from typing import IO, Any, cast

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError, counted, listed
from packlake._ingest.find.field_names import flatten, plain_name
from packlake._ingest.find.files import File, Location, RemoteFile, reason_of
from packlake._ingest.find.items import Item
from packlake._ingest.find.members import with_members_read
from packlake._ingest.find.names import MEDIA_EXTENSIONS, is_gzipped, split_name
from packlake._ingest.find.scan import SourceReader, SourceScan
from packlake._ingest.find.sidecars import MAX_SIDECAR_BYTES
from packlake._ingest.layouts.folder_names import implied_by
from packlake._ingest.layouts.rows.arrow import rows_of
from packlake._ingest.layouts.rows.coco import CocoReader, is_coco
from packlake._ingest.layouts.rows.parquet import parquet_batches
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import PATH_NAMES, TableRow, lists_ranges_of_videos, names_media
from packlake._ingest.layouts.rows.row_reader import RowReader
from packlake._ingest.layouts.rows.sheets import Sheet, begins_with_a_path
from packlake._ingest.layouts.rows.time_ranges import unused_times
from packlake._ingest.layouts.rows.waiting import one_per_picture
from packlake._ingest.layouts.unused import COCO_FILE
from packlake._lake.edit.delimited import NoSuchColumn
from packlake._lake.edit.tables import records_in
from packlake._media.json_text import json_values, parse_json
from packlake._media.text import LINE_TOO_LONG, decode_text, text_lines

MAX_JSON_BYTES = 1 << 30
_PATH_LISTS = ("videos.txt", "video.txt", "images.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt")
_EXAMINED_ROWS = 100

_Entry = TableRow | tuple[str, BadSample]
"""A row, or the name of one that cannot be read and the reason."""


class NoManifest(BadSample):
    """The file can be read, and does not say where any media is."""


class _IsCoco(NoManifest):
    """The file is a COCO file, which has a reader of its own. It carries what has been parsed."""

    def __init__(self, document: Any) -> None:
        super().__init__(COCO_FILE)
        self.document = document


def open_manifest(file: File, scan: SourceScan) -> SourceReader:
    """Return the reader for a manifest that was given as a source, or raise `PacklakeError`."""
    try:
        return ManifestReader(file, (file.filesystem, posixpath.dirname(file.path)), scan, "", {})
    except _IsCoco as coco:
        return CocoReader(file, coco.document, scan)
    except BadSample as error:
        raise PacklakeError(f"{file.path} cannot be read as a manifest: {error}.") from None


def lists_paired_with(name: str, beside: Collection[str]) -> dict[str, str]:
    """Return the lists beside a list of paths that go with it line by line, by the field that each fills.

    CogVideoX and finetrainers pair videos.txt with prompt.txt, and with first frames in images.txt.
    """
    captions = next((other for other in _CAPTION_LISTS if other in beside), None) if name in _PATH_LISTS else None
    if captions and "images.txt" in beside and any(videos in beside for videos in _PATH_LISTS[:2]):
        return {} if name == "images.txt" else {"caption": captions, "first_frame_path": "images.txt"}
    return {"caption": captions} if captions else {}


class ManifestReader:
    """Reads one manifest, of any of these formats.

    Its first rows are read at once, so that a file that is no manifest is refused before anything is written. `base` is
    the folder that it lies in. `prefix` goes before every key, and every row gets the fields `implied`.
    """

    def __init__(self, file: File, base: Location, scan: SourceScan, prefix: str, implied: dict[str, Any]) -> None:
        self.first_unread: str | None = None
        """The name of the first row that could not be read."""
        self._file, self._base, self._scan = RemoteFile.if_remote(file), base, scan
        self._paths = PathFinder(base, scan, of_manifest=True)
        self._reader = RowReader(scan, self._paths, prefix=prefix, implied=implied)
        self._extension = split_name(file.name)[1]
        self._layout = f"{'Parquet' if self._extension == 'parquet' else self._extension.upper()} manifest"
        self._count: int | None = None
        self.lists_read: list[str] = []
        """The names of the files beside it that are paired with it line by line."""
        with closing(self._rows()) as entries:  # a run may have more manifests than it can keep open
            first = list(islice(entries, _EXAMINED_ROWS))
        rows = [row for row in first if isinstance(row, TableRow)]
        if not rows:
            raise BadSample(f"{first[0][0]}: {first[0][1]}") if first else NoManifest("it has no rows")
        names = dict.fromkeys(name for row in rows for name, _ in flatten(row.values))
        has_ranges = any(lists_ranges_of_videos(row.values, scan.settings) for row in rows)
        if not (has_ranges or names_media(names, scan.settings.media)):
            raise self._no_paths(list(names))
        present = {plain_name(str(name)) for row in rows for name in row.values}
        for option, field in scan.settings.range_fields.items():
            if plain_name(field) not in present:
                raise BadSample(f'it has no field "{field}", which {option} names; it has {listed(names)}')
        if note := unused_times([row.values for row in rows], scan.settings):
            scan.report._note(note)

    def count(self) -> int | None:
        """Return the number of rows, if the file has been read whole."""
        return self._count

    def items(self) -> Iterator[Item]:
        """Yield the samples of a manifest that was given as a source."""
        root = (self._scan.root or self._base)[1].rstrip("/")
        try:
            with closing(self._scan.archives):
                for item in with_members_read(
                    one_per_picture(self.row_items(), self._scan.settings), self._scan.settings.link
                ):
                    if item.media.path.startswith(f"{root}/") and not item.exported:
                        folders = item.media.path[root.rfind("/") + 1 :].split("/")[:-1]
                        item.implied = reduce(
                            lambda above, name: implied_by(name, above, kohya=False), folders, item.implied
                        )
                    yield self._scan.attachments.add_to(item)
        except BadSample as error:
            self._scan.fail(self._file.path, error)

    def row_items(self) -> Iterator[Item]:
        """Yield an item for each row. Raises BadSample if the rest of the file cannot be read."""
        self._scan.found(self._layout)
        for row in self._rows():
            if not isinstance(row, TableRow):
                self._scan.fail(*row)
                self.first_unread = self.first_unread or row[0]
            else:
                yield from self._reader.items(row)

    def _no_paths(self, names: list[str]) -> NoManifest:
        wanted = self._scan.settings.media
        lack = f'it has no field for "{wanted}"' if wanted else "none of its fields is known to hold paths"
        return NoManifest(f"{lack}; it has {listed(names)}, and --media names the one with the paths")

    def _rows(self) -> Generator[_Entry]:
        """Yield the file's rows, by its format."""
        try:
            if self._extension == "parquet":
                yield from self._numbered(rows_of(parquet_batches(self._file)))
            elif self._extension in ("jsonl", "ndjson"):
                yield from self._json_lines()
            elif self._extension == "json":
                yield from self._numbered(self._json_records)
            elif self._is_plain_list:
                yield from self._list()
            else:
                self._count = self._sheet.count
                yield from self._sheet.rows(self._file.path)
        except NoSuchColumn as error:
            if path := next((name for name in error.names if split_name(name)[1] in MEDIA_EXTENSIONS), None):
                raise NoManifest(f"it has a title but no header; remove what stands above {path}") from None
            raise self._no_paths(error.names) from None
        except (OSError, EOFError, ValueError, zlib.error, pa.ArrowException) as error:
            raise BadSample(f"it cannot be read ({reason_of(error)})") from None
        finally:
            if isinstance(self._file, RemoteFile):
                self._file.release()

    def _numbered(self, records: Iterable[Any]) -> Iterator[_Entry]:
        for number, values in enumerate(records, 1):
            yield _row(f"{self._file.path}, row {number}", values)

    def _lines(self, file: File) -> Iterator[str | None]:
        with file.open() as stream:
            unpacked = cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_gzipped(file.name) else stream
            yield from text_lines(unpacked, self._scan.settings.encoding)

    def _filled_lines(self, file: File) -> Iterator[tuple[str, str | None]]:
        """Yield the lines that are not blank, with their names. None stands for an overlong one."""
        for number, line in enumerate(self._lines(file), 1):
            if line is None or (line := line.strip()):
                yield f"{file.path}, line {number}", line

    def _json_lines(self) -> Iterator[_Entry]:
        for place, (name, line) in enumerate(self._filled_lines(self._file)):
            if place == 0 and line and (line == "{" or line.startswith("[")):  # JSON under this name
                yield from self._numbered(self._json_records)
                return
            try:
                yield from (_row(name, values) for values in list(json_values(_whole(line))))
            except BadSample as error:
                yield name, error

    @cached_property
    def _json_records(self) -> list[Any]:
        values = list(json_values(decode_text(self._file.read(MAX_JSON_BYTES), self._scan.settings.encoding)))
        if len(values) == 1 and is_coco(values[0]):
            raise _IsCoco(values[0])
        if len(values) == 1 and isinstance(values[0], dict) and (records := self._by_path(values[0])):
            self._layout = "JSON captions by path"
        else:
            records = records_in(values)
        self._count = len(records)
        return records

    def _by_path(self, document: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Return the records of an object whose names are paths or keys, or None if it is no such object.

        sd-scripts maps each path, perhaps without extension, to fields; diffusion-pipe maps it to captions.
        """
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

    @cached_property
    def _sheet(self) -> Sheet:
        return Sheet(lambda: self._lines(self._file), self._scan)

    @cached_property
    def _is_plain_list(self) -> bool:
        """Whether its first line is one path, and nothing else."""
        line = next((line or "" for _, line in self._filled_lines(self._file)), "").strip('"')
        has_cells = "\t" in line or (self._extension in ("csv", "tsv") and re.search("[,;|]", line))
        return split_name(line)[1] in (*MEDIA_EXTENSIONS, "json") and not (has_cells or begins_with_a_path(line))

    def _list(self) -> Iterator[_Entry]:
        """Yield a row for each line's path: of media, or of a JSON file for one sample, as in HunyuanVideo."""
        self._layout, self.lists_read = "list of files", [file.name for file in self._paired_lists.values()]
        lists = map(self._filled_lines, (self._file, *self._paired_lists.values()))
        for (name, line), *others in zip(*lists, strict=True):
            try:
                written = _whole(line).strip('"')
                if split_name(written)[1] != "json":
                    path = {self._scan.settings.media or "path": written}
                    name = next((overlong for overlong, text in others if text is None), name)
                    yield TableRow(
                        name, path | dict(zip(self._paired_lists, (_whole(t) for _, t in others), strict=True))
                    )
                elif (file := self._paths.find(written)[1]) is None:
                    raise BadSample(self._paths.not_found(written))
                else:
                    name, text = file.path, decode_text(file.read(MAX_SIDECAR_BYTES), self._scan.settings.encoding)
                    yield _row(name, parse_json(text), posixpath.dirname(name))
            except BadSample as error:
                yield name, error

    @cached_property
    def _paired_lists(self) -> dict[str, File]:
        names = (*_CAPTION_LISTS, *_PATH_LISTS) if self._file.name in _PATH_LISTS else ()
        beside = {name: file for name in names if (file := File.find(self._base[0], f"{self._base[1]}/{name}"))}
        if self._file.name == "images.txt":  # it is read only if it is meant to be the media
            beside = {name: file for name, file in beside.items() if name in _CAPTION_LISTS}
        paired = lists_paired_with(self._file.name, beside)
        for field, name in paired.items():
            try:
                paths, lines = (sum(1 for _ in self._filled_lines(file)) for file in (self._file, beside[name]))
            except BadSample as error:
                raise BadSample(f"it or {name} cannot be used: {error}") from None
            if paths != lines:
                raise BadSample(
                    f"it has {counted(paths, 'line')} and {name} has {lines:,}, so they cannot be paired; "
                    f"give each path a {'caption' if field == 'caption' else 'first frame'} on the same line"
                )
        return {field: beside[name] for field, name in paired.items()}


def _whole(line: str | None) -> str:
    if line is None:
        raise BadSample(f"it {LINE_TOO_LONG}")
    return line


def _row(name: str, values: Any, folder: str | None = None) -> _Entry:
    if isinstance(values, dict):
        return TableRow(name, values, folder=folder)
    return name, BadSample('it is not a JSON object, such as {"path": "1.jpg", "caption": "a cat"}')
