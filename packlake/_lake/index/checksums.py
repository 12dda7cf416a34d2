"""Telling that an index file is as it was written. DuckDB checks nothing, and would read a flipped bit as a value.

The checksum is part of the file's name, where it outlives the checkpoints and restores of every engine.
"""

from __future__ import annotations

import os
import re
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from packlake._errors import StorageFailure
from packlake._lake.local import cache_folder
from packlake._lake.local.retry import from_disk

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData

OUR_FILE = re.compile(r"part-[0-9a-f]{32}(?:-(?P<checksum>[0-9a-f]{16}))?\.parquet")
"""The name of an index file that packlake wrote. Those of the first release have no checksum."""

_BLOCK_BYTES = 1 << 20
_WEEK_SECONDS = 7 * 86400


class DamagedFile(Exception):
    """An index file is not as it was written. The message is the reason alone."""


def new_name(content: pa.Buffer) -> str:
    """Return a name for an index file with these bytes, which holds their checksum and is never given twice."""
    return f"part-{uuid.uuid4().hex}-{xxhash.xxh3_64_hexdigest(content)}.parquet"


def checksum_in(name: str) -> str | None:
    """Return the checksum that the name of an index file holds, if it has one."""
    return found["checksum"] if (found := OUR_FILE.fullmatch(name)) else None


def check(path: str, name: str, size: int, rows: int | None) -> None:
    """Read a whole file, and raise DamagedFile unless it is the file that the log describes (as far as it does)."""

    def read() -> None:
        if size and os.path.getsize(path) != size:
            raise DamagedFile(f"it has {os.path.getsize(path):,} bytes, and was written with {size:,}")
        if not (expected := checksum_in(name)):
            _check_pages(path, rows, with_statistics=bool(OUR_FILE.fullmatch(name)))
        elif _checksum_of(path) != expected:
            raise DamagedFile("its bytes do not match their checksum")

    try:
        from_disk(path, read)
    except FileNotFoundError:
        raise DamagedFile("it is missing") from None
    except PermissionError as error:
        raise StorageFailure(
            f"The index file {path} cannot be read: {error.strerror}. Check its permissions."
        ) from None
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise DamagedFile(str(error).strip().rstrip(".")) from None


def check_once(path: str, name: str, size: int, rows: int | None) -> None:
    """Do what `check` does, unless this machine has found a large file sound this week and it is untouched since."""
    if size <= _BLOCK_BYTES and checksum_in(name):  # quicker than asking the cache folder
        return check(path, name, size, rows)
    try:
        found = os.stat(path)
    except OSError:
        return check(path, name, size, rows)

    def note_as_sound(_: Path) -> dict[str, Any]:
        check(path, name, size, rows)
        return {}

    stamp = found.st_size, found.st_mtime_ns, found.st_ctime_ns, time.time() // _WEEK_SECONDS
    cache_folder.fill(cache_folder.result_path("sound index file", path, size, rows, *stamp), note_as_sound)
    return None


def _checksum_of(path: str) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _check_pages(path: str, rows: int | None, with_statistics: bool) -> None:
    """Decode a file that has no checksum in its name, by the checksums of its pages where it has those.

    No checksum covers the footer, so that is compared with itself and with the values.
    """
    import pyarrow.parquet as pq

    with pa.OSFile(path) as file:
        parquet, found = pq.ParquetFile(file, page_checksum_verification=True), 0
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            chunks = [group.column(place) for place in range(group.num_columns)]
            # The footer has each column's name twice, and a misspelt column would read as null.
            if [chunk.path_in_schema for chunk in chunks] != [leaf.path for leaf in parquet.schema]:
                raise DamagedFile("its footer is damaged")
            values = pa.Table.from_batches(parquet.iter_batches(8192, [number]), parquet.schema_arrow)
            found += len(values)
            plain = (chunk for chunk, leaf in zip(chunks, parquet.schema, strict=True) if leaf.name == leaf.path)
            if with_statistics and not all(_bounds_hold(chunk, values) for chunk in plain):
                raise DamagedFile("the statistics in its footer are damaged")
        if found != parquet.metadata.num_rows or rows not in (None, found):
            raise DamagedFile("it does not hold the rows that it was written with")


def _bounds_hold(chunk: ColumnChunkMetaData, rows: pa.Table) -> bool:
    """Tell whether a plain column's statistics cover its values. DuckDB leaves out whole row groups by them."""
    import pyarrow.compute as pc

    stated = chunk.statistics
    if stated is None:
        return True
    values = rows[chunk.path_in_schema]
    if stated.has_null_count and stated.null_count != values.null_count:
        return False
    if not stated.has_min_max:
        return True
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64())
    elif pa.types.is_string(values.type):
        values = values.cast(pa.binary())
    least, most = pc.min_max(values).as_py().values()
    return least is not None and stated.min_raw <= least and most <= stated.max_raw
