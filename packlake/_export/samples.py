"""Reading the rows of a selection, each with its blobs, for the writers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import BadSample, PacklakeError, listed
from packlake._export.values import as_list
from packlake._lake.column_types import is_list, is_string
from packlake._lake.local.threads import RequestThreads, SizedCall
from packlake._lake.schema import BUILT_IN, CAPTION_COLUMNS, is_locator, visible
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.sql.references import connect_table, references_sql
from packlake._lake.store.blobs import Locator, digest_and_checksum, open_blob
from packlake._lake.store.byte_ranges import ABSENT, is_absent
from packlake._lake.store.compressed import FILE_SQL
from packlake._lake.store.cuts import CUT_FORMAT, cut_range
from packlake._media.file_bytes import Bytes
from packlake._media.geometry import has_swapped_ratio

SHARD_BYTES = 256 << 20
SHARD_ROWS = 10_000
_THREADS = 8
_READ_AHEAD_BYTES = 64 << 20
_READ_AHEAD_ROWS = 256
# Ingest knows an exported sample by these. They say nothing that its id and its bytes do not.
_ALWAYS = ("id", "source", "key", "kind", "hash", "media")


class LoadedBlob(NamedTuple):
    """A blob with its bytes. They are empty if it is absent, or a video that an earlier sample has brought."""

    locator: Locator
    data: Bytes


class ExportedSample(NamedTuple):
    """A row with its blobs, which take `size` bytes together."""

    row: dict[str, Any]
    media: LoadedBlob
    blobs: dict[str, LoadedBlob | list[LoadedBlob]]
    """The blobs other than the media, by column."""
    size: int


def columns_to_export(selection: Selection) -> list[str]:
    """Return the columns that the selection's SQL gives, and the captions unless it excludes them by name.

    SQL that gives nothing but `id` only chooses samples, and leaves out no more than it excludes.
    """
    given, names = selection._facts["columns"], visible(selection._rows.schema)
    implied = [
        name
        for name in (names if given == ["id"] else CAPTION_COLUMNS)
        if name.lower() not in selection._facts["excluded"]
    ]
    return [name for name in names if name in (*given, *implied, *_ALWAYS)]


class SampleReader:
    """Reads a selection for the writers. A row has the exported columns and the built-in ones, and no others.

    Args:
        further: columns to export even if the SQL leaves them out.
        passed_over: for each row, whether it is left to another writer.
        pictures_in: the only columns whose pictures and videos are read. The others come as absent. None is all.
    """

    def __init__(
        self,
        selection: Selection,
        advance: Callable[[], None] = lambda: None,
        further: Collection[str] = (),
        passed_over: NDArray[np.bool_] | None = None,
        pictures_in: Collection[str] | None = None,
    ) -> None:
        self._rows, self._advance, self._pictures_in = selection._rows, advance, pictures_in
        self._passed_over = np.zeros(len(selection), bool) if passed_over is None else passed_over
        self.snapshot = selection._snapshot
        names = {*columns_to_export(selection), *further}
        shown = [self._rows.schema.field(name) for name in visible(self._rows.schema) if name in names]
        built_in = [field for field in self._rows.schema if field.name in BUILT_IN and field not in shown]
        self.schema = pa.schema(shown + built_in)
        self.blob_columns = [field.name for field in shown if is_locator(field.type) and field.name != "media"]
        self.plain = pa.schema([field.remove_metadata() for field in shown if not is_locator(field.type)])
        self.computed: list[str] = selection._facts["computed"]
        """The columns whose values the SQL has made."""
        self.bytes_read = 0

    def ids(self) -> pa.ChunkedArray:
        """Return the ids of the samples that `read` gives, in its order."""
        return self._rows.read(["id"])["id"].filter(pa.array(~self._passed_over))

    def sources(self) -> list[str]:
        """Return the sources of the rows. With the keys, they give the files their names."""
        for name in ("source", "key"):
            has_gaps = any(batch[name].null_count for batch in self._rows.scan([name]))
            if has_gaps or not is_string(self.schema.field(name).type):
                raise PacklakeError(f'Files are named after "{name}", so the SQL must give text for it in every row.')
        return sorted(
            {name for batch in self._rows.scan(["source"]) for name in pc.unique(batch["source"]).to_pylist()}
        )

    def check_built_in_columns(self) -> None:
        """Refuse SQL that changes a column such as `width` or `hash`, which a lake trusts to describe its media."""
        names = [name for name in visible(self.schema) if name in BUILT_IN]
        tests = ", ".join(f"bool_or(given.{name}::VARCHAR IS DISTINCT FROM samples.{name}::VARCHAR)" for name in names)
        given = pa.RecordBatchReader.from_batches(pa.schema(map(self.schema.field, names)), self._rows.batches(names))
        with connect(self.snapshot, {"given": given}, frugal=True) as db:
            (differs,) = db.execute(f"SELECT {tests} FROM given LEFT JOIN samples USING (id)").fetchall()
        if changed := [name for name, found in zip(names, differs, strict=True) if found]:
            raise PacklakeError(
                f"The SQL changes {listed(['id'] if 'id' in changed else changed)}, which only packlake may set in a "
                "lake. Give what it computes another name."
            )

    def distinct(self, column: str, field: str) -> set[str]:
        """Return the values that this field of a column's locators has."""
        found: set[str] = set()
        for batch in self._rows.scan([column]):
            locators = batch[column].flatten() if is_list(batch[column].type) else batch[column]
            found.update(pc.unique(locators.drop_null().field(field)).to_pylist())
        return found

    def linked_files(self) -> Iterator[str]:
        """Yield the files outside the lake that it links to, also for rows that are not exported."""
        with connect_table(self.snapshot) as db:
            linked = f"FROM ({references_sql(self.snapshot.schema)}) WHERE contains(pack, '://')"
            files = db.sql(f"SELECT DISTINCT {FILE_SQL} AS file {linked}").to_arrow_table()["file"]
        yield from (file.as_py() for file in files)

    def read(self, source: str | None = None, *, cut: bool = True) -> Iterator[ExportedSample]:
        """Yield the samples in the selection's order, a little ahead of the writer.

        With `cut`, each range of a video comes as a file of its own. Without, a video comes whole, and only the first
        sample that has it gets its bytes.
        """
        with RequestThreads(_THREADS, "packlake-export") as pool:
            reads = self._reads(source, cut)
            samples = pool.run_in_order(reads, most_items=_READ_AHEAD_ROWS, most_bytes=_READ_AHEAD_BYTES)
            yield from map(self._counted, samples)

    def _reads(self, source: str | None, cut: bool) -> Iterator[SizedCall[ExportedSample]]:
        """Yield the call that reads each sample, with the bytes that it will hold."""
        seen: set[tuple[int, int]] = set()
        for row in self._rows_of(source):
            if self._pictures_in is not None:
                row = self._without_pictures(row, self._pictures_in)
            blobs = (blob for name in ("media", *self.blob_columns) for blob in as_list(row[name]))
            present = [blob for blob in blobs if not is_absent(blob["pack"])]
            videos = set() if cut else {video_key(blob) for blob in present if blob["kind"] == "video"}
            repeated = videos & seen
            seen |= videos
            size = sum(
                (row["bytes"] or 0) if cut and blob["start_frame"] is not None else blob["size"]
                for blob in present
                if video_key(blob) not in repeated
            )
            yield SizedCall(partial(self._sample, row, cut, repeated), size)

    def load_blob(self, locator: Locator, sample_id: str) -> LoadedBlob:
        """Read a blob. `sample_id` names its sample if it is damaged."""
        if is_absent(locator["pack"]) and self._pictures_in is not None:
            return LoadedBlob(locator, b"")
        with naming_damage(sample_id):
            return LoadedBlob(locator, open_blob(self.snapshot.storage, locator))

    def fields(self, sample: ExportedSample) -> dict[str, Any]:
        """Return a sample's exported values, without its blobs."""
        return {name: sample.row[name] for name in self.plain.names}

    def _rows_of(self, source: str | None) -> Iterator[dict[str, Any]]:
        for number, batch in enumerate(self._rows.batches([] if source is None else ["source"])):
            rows = np.arange(len(batch)) if source is None else pc.indices_nonzero(pc.equal(batch["source"], source))
            rows = number * BATCH_ROWS + np.asarray(rows, np.int64)
            rows = rows[~self._passed_over[rows]]
            for start in range(0, len(rows), _READ_AHEAD_ROWS):
                yield from self._rows.take(rows[start : start + _READ_AHEAD_ROWS], self.schema.names)

    def _without_pictures(self, row: dict[str, Any], kept: Collection[str]) -> dict[str, Any]:
        """Return a row whose pictures and videos are marked as absent, but for those of some columns.

        A photo stays if one of those may take its turn from the photo's tag.
        """

        def size(blob: Locator) -> tuple[int, int]:
            return blob["width"] or 1, blob["height"] or 1

        stills = [blob for name in kept for blob in as_list(row.get(name)) if blob["kind"] == "image"]
        is_needed = row["kind"] == "image" and any(has_swapped_ratio(size(blob), size(row["media"])) for blob in stills)
        for name in {*self.blob_columns, *["media"] * (not is_needed)} - set(kept):
            blobs = [
                blob if blob["kind"] == "tensor" else blob | {"pack": ABSENT, "offset": 0}
                for blob in as_list(row[name])
            ]
            row[name] = blobs if isinstance(row[name], list) else next(iter(blobs), None)
        return row

    def _sample(self, row: dict[str, Any], cut: bool, repeated: Collection[tuple[int, int]]) -> ExportedSample:
        """Read a row's blobs, but for the videos that are `repeated`."""

        def read(locator: Locator) -> LoadedBlob:
            if video_key(locator) in repeated:
                return LoadedBlob(locator, b"")
            if not cut or locator["start_frame"] is None:
                return self.load_blob(locator, row["id"])
            with naming_damage(row["id"]):
                return LoadedBlob({**locator, "format": CUT_FORMAT}, cut_range(self.snapshot.storage, row, locator))

        media, blobs = read(row["media"]), dict[str, LoadedBlob | list[LoadedBlob]]()
        for name in self.blob_columns:
            if found := list(map(read, as_list(row[name]))):
                blobs[name] = found if isinstance(row[name], list) else found[0]
        size = sum(len(blob.data) for value in (media, *blobs.values()) for blob in as_list(value))
        if cut and media.locator["start_frame"] is not None:
            digest, _ = digest_and_checksum(media.data)
            of_cut = {"format": CUT_FORMAT, "codec": "h264", "bytes": len(media.data), "hash": digest.hex()}
            row = row | {name: value for name, value in of_cut.items() if type(row.get(name)) is type(value)}
        return ExportedSample(row, media, blobs, size)

    def _counted(self, sample: ExportedSample) -> ExportedSample:
        self.bytes_read += sample.size
        self._advance()
        return sample


def video_key(locator: Locator) -> tuple[int, int]:
    """Return what all ranges of one file share."""
    return locator["checksum"], locator["size"]


@contextmanager
def naming_damage(sample_id: str) -> Iterator[None]:
    """Turn damage that is met while a sample is read into an error that names it."""
    try:
        yield
    except BadSample as error:
        raise PacklakeError(
            f'The sample "{sample_id}" is damaged: {error}. Restore that file, or leave the sample out with SQL.'
        ) from None


def cut_into_shards(samples: Iterator[ExportedSample]) -> Iterator[Iterator[ExportedSample]]:
    """Yield the samples of each shard as they are read. Use one shard up before asking for the next."""

    def shard(first: ExportedSample) -> Iterator[ExportedSample]:
        sample: ExportedSample | None = first
        size = count = 0
        while sample:
            yield sample
            size, count = size + sample.size, count + 1
            sample = next(samples, None) if size < SHARD_BYTES and count < SHARD_ROWS else None

    return map(shard, samples)
