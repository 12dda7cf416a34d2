"""PNG files: a fast path for plain RGB ones, their orientation, and a check that needs no room for their pixels."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple, cast

from packlake._errors import BadSample
from packlake._media.image.orientation_tags import exif_orientation, xmp_orientation
from packlake._media.resample import Pixels

_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PICTURE, _ANIMATION = (b"IHDR", b"PLTE", b"tRNS", b"IDAT"), (b"acTL", b"fcTL", b"fdAT", b"IEND")
# Any other chunk may change the pixels (tRNS, iCCP, acTL), or is rare enough to leave to Pillow.
_HARMLESS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME", b"tEXt", b"sRGB", b"gAMA", b"cHRM", b"bKGD"}
_HEADER = struct.Struct(">IIBBxx?")
_RGB = 2  # a colour type
_XMP_KEYWORD, _EXIF_KEYWORDS = b"XML:com.adobe.xmp\0", (b"Raw profile type exif\0", b"Raw profile type APP1\0")
_MOST_TEXT_BYTES, _PIECE_BYTES, _INFLATED_BYTES = 16 << 20, 1 << 16, 1 << 20
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
# Each pass of an interlaced picture: its first column and row, and its steps across and down.
_PASSES = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_LAST_FILTER = 4


class PngHeader(NamedTuple):
    """The fields of a PNG's first chunk. `bits` are those of one channel."""

    width: int
    height: int
    bits: int
    colour_type: int
    is_interlaced: bool


def read_header(data: bytes) -> PngHeader:
    """Return the header of a PNG file. Fields that a short file lacks are 0."""
    return PngHeader(*_HEADER.unpack(data[16:29].ljust(_HEADER.size, b"\0")))


def decode(data: bytes) -> Pixels | None:
    """Return the pixels of a plain 8-bit RGB PNG, or None for any other, which is left to Pillow.

    FFmpeg undoes the row filters a third faster than Pillow does. It also forgives more, so this is for files that
    ingest has checked.
    """
    names = [name for name, _, _ in _chunks(data)]
    header = read_header(data)
    if (header.bits, header.colour_type) != (8, _RGB) or names[-1:] != [b"IEND"] or not _HARMLESS.issuperset(names):
        return None
    import av  # a run over JPEG files need not load FFmpeg

    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    try:
        frames = decoder.decode(av.Packet(data))
    except av.FFmpegError:
        return None
    return cast(Pixels, frames[0].to_ndarray()) if frames and frames[0].format.name == "rgb24" else None


def essential_chunks(data: bytes, *, frames: bool = False) -> bytes:
    """Return the file with only the chunks that decide the pixels of its first picture, or of all its `frames`.

    Pillow refuses a PNG for a wrong checksum on any chunk, and for the megabytes of text that image generators embed.
    """
    view, wanted = memoryview(data), _PICTURE + _ANIMATION if frames else _PICTURE
    kept = [
        view[at:stop]
        for name, at, stop in _chunks(data)
        if name in wanted or (name == b"iCCP" and _has_right_checksum(view[at:stop]))
    ]
    return b"".join([view[:8], *kept])


def has_animation_chunk(data: bytes) -> bool:
    """Tell whether a PNG announces an animation before its pixel data."""
    return next((name for name, _, _ in _chunks(data) if name in (b"acTL", b"IDAT")), None) == b"acTL"


def orientations(data: bytes) -> tuple[int, int]:
    """Return the orientation by the EXIF chunk, and that by EXIF or XMP in a text chunk. Each is 0 if there is none."""
    by_chunk = by_text = by_xmp = 0
    for name, at, stop in _chunks(data):
        if name == b"eXIf":
            by_chunk = exif_orientation(data[at + 8 : stop - 4])
        elif name in _TEXT and data.startswith((_XMP_KEYWORD, *_EXIF_KEYWORDS), at + 8):
            try:
                text = _text(name, data[at + 8 : stop - 4])
                if data.startswith(_XMP_KEYWORD, at + 8):
                    by_xmp = xmp_orientation(text)
                else:  # as ImageMagick writes it: an empty line, a name, a length, and hexadecimal digits
                    by_text = by_text or exif_orientation(bytes.fromhex(text.split(b"\n", 3)[-1].decode()))
            except (ValueError, zlib.error):
                continue  # viewers skip a damaged side chunk too
    return by_chunk, by_text or by_xmp


def check_pixel_data(data: bytes) -> None:
    """Raise BadSample unless the pixel data has every row. It is inflated piece by piece, and not kept."""
    width, height, bits, colour_type, is_interlaced = read_header(data)
    passes: list[range] = []  # of each, the offsets at which its rows start in the inflated data
    needed = 0
    for left, top, across, down in _PASSES if is_interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row_bytes = 1 + (columns * bits * _CHANNELS[colour_type] + 7) // 8
            passes.append(range(needed, needed := needed + row_bytes * len(range(top, height, down)), row_bytes))
    done = 0
    for piece in _inflated(data):
        for rows in passes:
            first = rows.start - done if rows.start >= done else (rows.start - done) % rows.step
            if max(piece[first : max(0, rows.stop - done) : rows.step], default=0) > _LAST_FILTER:
                raise BadSample("the PNG data is damaged (a row has an unknown filter)")
        done += len(piece)
        if done > 2 * needed + _INFLATED_BYTES:
            raise BadSample("the PNG data is damaged (it is far too long)")
    if done < needed:
        raise BadSample("the PNG data is cut off")


def _inflated(data: bytes) -> Iterator[bytes]:
    """Yield a PNG's inflated pixel data, a megabyte at a time."""
    view, inflater = memoryview(data), zlib.decompressobj()
    for name, at, stop in _chunks(data):
        for start in range(at + 8, min(stop - 4, len(data)), _PIECE_BYTES) if name == b"IDAT" else ():
            piece = inflater.decompress(view[start : min(start + _PIECE_BYTES, stop - 4)], _INFLATED_BYTES)
            while piece:
                yield piece
                piece = inflater.decompress(inflater.unconsumed_tail, _INFLATED_BYTES)
            if inflater.eof:
                return
    # The stream's own checksum is missing, so those of its chunks have to do.
    if not all(
        _has_right_checksum(view[at:stop]) for name, at, stop in _chunks(data) if name == b"IDAT" and stop <= len(data)
    ):
        raise BadSample("the PNG data is damaged (a checksum is wrong)")


def _text(name: bytes, body: bytes) -> bytes:
    """Return the text in the body of a chunk of this name, without its keyword."""
    text = body.partition(b"\0")[2]
    if name == b"tEXt":
        return text
    if name == b"zTXt":
        is_compressed, text = True, text[1:]
    else:  # a flag, a method, a language and a translated keyword come first
        is_compressed, text = text[:1] == b"\1", text[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES) if is_compressed else text


def _has_right_checksum(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, and where it starts and stops."""
    at = 8
    while at + 8 <= len(data):
        name, stop = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        yield name, at, stop
        if name == b"IEND" or not name.isalnum():  # the end, or damage such as a run of zeros
            return
        at = stop
