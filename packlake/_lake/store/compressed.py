"""Blobs that lie compressed in a linked file: in a page of others' Parquet, or in a zip. These need stored format 2.

The `pack` of such a blob names a `CompressedByteRange`, and its `offset` counts in the expanded bytes.
"""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import BadSample

SEPARATOR = "::"
"""Follows the file's URI in such a `pack`. No file whose own URI holds it is ever linked."""
FILE_SQL = f"split_part(pack, '{SEPARATOR}', 1)"
"""`file_of` in SQL."""
CODECS = ("none", "snappy", "zstd", "gzip", "brotli", "lz4_raw", "deflate")
_MOST_BYTES = 2**31 - 1  # as in a Parquet page
_DESCRIPTION = re.compile(rf"(\d{{1,18}}):(\d{{1,10}}):({'|'.join(CODECS)}):(\d{{1,10}})(?::((?:[0-9a-f]{{2}})+))?")


class CompressedByteRange(NamedTuple):
    """Some bytes of a linked file that can be expanded by themselves."""

    file: str
    start: int
    length: int
    codec: str
    expanded_length: int
    head: bytes = b""
    """The first bytes of the blob, where the file stores only how it differs from the value before it."""

    @staticmethod
    def of(pack: str) -> CompressedByteRange:
        """Parse the `pack` of a locator. Raises `BadSample` if it is malformed."""
        file, _, description = pack.partition(SEPARATOR)
        found = _DESCRIPTION.fullmatch(description)
        if not found or "://" not in file or max(int(found[2]), int(found[4])) > _MOST_BYTES:
            raise BadSample("the index does not say where its bytes are")
        head = bytes.fromhex(found[5] or "")
        return CompressedByteRange(file, int(found[1]), int(found[2]), found[3], int(found[4]), head)

    @property
    def pack(self) -> str:
        """The text for a locator's `pack`. Its start has a fixed width, so that it sorts in the file's order."""
        head = f":{self.head.hex()}" if self.head else ""
        return f"{self.file}{SEPARATOR}{self.start:013}:{self.length}:{self.codec}:{self.expanded_length}{head}"

    def expand(self, stored: bytes | memoryview) -> memoryview:
        """Return the expanded bytes, or none if the codec refuses: they then fail their checksum like any damage."""
        try:
            if self.codec == "none":
                return memoryview(stored)
            if self.codec == "deflate":
                return memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, self.expanded_length or 1))
            if self.codec == "snappy":  # a stream is its expanded length, and then elements such as these
                stored = _varint(self.expanded_length) + stored
            return memoryview(pa.decompress(stored, self.expanded_length, self.codec)).cast("B")
        except (OSError, zlib.error, pa.ArrowInvalid):
            return memoryview(b"")

    def blob_in(self, expanded: memoryview, offset: int, size: int) -> bytes:
        """Return the blob that has this offset and size in what `expand` gave."""
        return self.head + expanded[offset : offset + size - len(self.head)]


def is_compressed(pack: str) -> bool:
    """Tell whether a locator's `pack` names compressed bytes of a linked file."""
    return SEPARATOR in pack


def any_compressed(packs: pa.Array) -> bool:
    """Tell whether any of these values `is_compressed`."""
    return bool(pc.any(pc.match_substring(packs, SEPARATOR)).as_py())


def file_of(pack: str) -> str:
    """Return the pack or linked file that the `pack` of any locator lies in."""
    return pack.partition(SEPARATOR)[0]


def files_of(packs: pa.Array) -> pa.Array:
    """Return `file_of` for each value."""
    return pc.list_element(pc.split_pattern(packs, SEPARATOR), 0) if any_compressed(packs) else packs


def starts_in_files(packs: pa.Array, offsets: pa.Array) -> pa.Array:
    """Return where in its file each blob starts, or the compressed byte range that holds it."""
    if not any_compressed(packs):
        return offsets
    found = pc.extract_regex(packs, rf"{SEPARATOR}(?P<start>\d{{1,18}}):")
    return pc.coalesce(pc.struct_field(found, "start").cast(pa.int64()), offsets)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
