"""The fields that are read from the boxes of AVIF, HEIC and JPEG XL files, as their decoders do not report them."""

from __future__ import annotations

from collections.abc import Iterator

from packlake._media.boxes import walk_boxes

_CODESTREAM = (b"jxlc", b"jxlp")
_JXL_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}


def coded_colours(data: bytes) -> tuple[int, int] | None:
    """Return the primaries and the transfer function of an AVIF or HEIC file, by their numbers in ITU-T H.273.

    They are those of the main picture: a gain map in the same file has others. None means that it states none.
    """
    meta = dict(_bodies(dict(_bodies(memoryview(data))).get(b"meta", memoryview(b""))[4:]))
    item_properties = dict(_bodies(meta.get(b"iprp", memoryview(b""))))
    if b"pitm" not in meta or b"ipco" not in item_properties or len(item_properties.get(b"ipma", b"")) < 8:
        return None
    # pitm names the main item, ipco lists properties, and ipma links each item to the numbers of its properties.
    main, properties, links = (
        int.from_bytes(meta[b"pitm"][4:]),
        list(_bodies(item_properties[b"ipco"])),
        item_properties[b"ipma"],
    )
    id_bytes, index_bytes = 4 if links[0] else 2, 2 if links[3] & 1 else 1
    at = 8
    while at + id_bytes < len(links):
        item, start = int.from_bytes(links[at : at + id_bytes]), at + id_bytes + 1
        at = start + links[start - 1] * index_bytes
        for place in range(start, at, index_bytes) if item == main else ():
            number = int.from_bytes(links[place : place + index_bytes]) & ((1 << 8 * index_bytes - 1) - 1)
            kind, body = properties[number - 1] if 0 < number <= len(properties) else (b"", memoryview(b""))
            if kind == b"colr" and bytes(body[:4]) == b"nclx":
                return int.from_bytes(body[4:6]), int.from_bytes(body[6:8])
    return None


def jxl_size(data: bytes) -> tuple[int, int]:
    """Return the stored width and height of a JPEG XL file, from the first bits of its codestream."""
    head = data[:16]
    if not data.startswith(b"\xff\x0a"):
        boxes = _bodies(memoryview(data))
        pieces = (body[4 if kind == b"jxlp" else 0 :] for kind, body in boxes if kind in _CODESTREAM)
        head = b"".join(piece[:16] for piece in pieces)[:16]
    bits = int.from_bytes(head[2:], "little")

    def take(count: int) -> int:
        nonlocal bits
        value, bits = bits & ((1 << count) - 1), bits >> count
        return value

    is_small = take(1)

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    height = side()
    ratio = _JXL_RATIOS.get(take(3))
    return height * ratio[0] // ratio[1] if ratio else side(), height


def _bodies(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the name and the body of each box in `data`, up to the first whose size cannot be right."""
    for box in walk_boxes(lambda offset, size: bytes(data[offset : offset + size]), 0, len(data)):
        if box.end < box.body:
            return
        yield box.name, data[box.body : box.end]
