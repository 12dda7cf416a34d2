"""The little that has to be read from the boxes of AVIF, HEIC and JPEG XL, because their decoders do not tell."""

from __future__ import annotations

from collections.abc import Iterator

_CODESTREAM = (b"jxlc", b"jxlp")
_JXL_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}


def coded_colours(data: bytes) -> tuple[int, int] | None:
    """Primaries and transfer function of the main picture. A gain map in the same file has others."""
    meta = dict(_boxes(dict(_boxes(memoryview(data))).get(b"meta", memoryview(b""))[4:]))
    about = dict(_boxes(meta.get(b"iprp", memoryview(b""))))
    if b"pitm" not in meta or b"ipco" not in about or len(about.get(b"ipma", b"")) < 8:
        return None
    main, properties, links = int.from_bytes(meta[b"pitm"][4:]), list(_boxes(about[b"ipco"])), about[b"ipma"]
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
    """As stored, from the codestream's first bits."""
    head = data[:16]
    if not data.startswith(b"\xff\x0a"):
        pieces = (body[4 if kind == b"jxlp" else 0 :] for kind, body in _boxes(memoryview(data)) if kind in _CODESTREAM)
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


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    at = 0
    while at + 8 <= len(data):
        size, header = int.from_bytes(data[at : at + 4]) or len(data) - at, 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        if size < header:
            return
        yield bytes(data[at + 4 : at + 8]), data[at + header : at + size]
        at += size
