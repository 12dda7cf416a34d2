"""Splitting the packets and configuration records of H.264 and HEVC into their NAL units."""

from __future__ import annotations

from collections.abc import Iterator

START_CODE = b"\0\0\1"


def length_bytes(codec: str, extradata: bytes) -> int:
    """Return how many bytes state the length of each NAL unit in a packet, or 0 if start codes separate them."""
    at = 4 if codec == "h264" else 21
    is_record = len(extradata) > at and not extradata.startswith((START_CODE, b"\0" + START_CODE))
    return (extradata[at] & 3) + 1 if is_record else 0


def nal_units(payload: bytes, prefix_bytes: int) -> Iterator[memoryview]:
    """Yield a packet's NAL units. `prefix_bytes` is what `length_bytes` gives. Raises ValueError on damage."""
    view, at = memoryview(payload), 0
    if prefix_bytes:
        while at + prefix_bytes < len(payload):
            start = at + prefix_bytes
            at = start + int.from_bytes(payload[at:start])
            if not start < at <= len(payload):
                raise ValueError("a NAL unit does not fit its packet")
            yield view[start:at]
        return
    at = payload.find(START_CODE)
    while at >= 0:
        start, at = at + 3, payload.find(START_CODE, at + 3)
        yield view[start : at if at >= 0 else None]


def stored_parameter_sets(codec: str, extradata: bytes) -> list[bytes]:
    """Return the NAL units of a stream's configuration, without the zeros that may pad them."""
    if not length_bytes(codec, extradata):
        return [bytes(unit).rstrip(b"\0") for unit in nal_units(extradata, 0)]
    units = []
    # An avcC record has two lists, each after a count of one byte. An hvcC record says how many lists it has, and
    # starts each with a type of one byte and a count of two.
    lists, at = (2, 5) if codec == "h264" else (int.from_bytes(extradata[22:23]), 23)
    for number in range(lists):
        if codec == "h264":
            count, at = int.from_bytes(extradata[at : at + 1]) & (0xFF if number else 0x1F), at + 1
        else:
            count, at = int.from_bytes(extradata[at + 1 : at + 3]), at + 3
        for _ in range(count):
            end = at + 2 + int.from_bytes(extradata[at : at + 2])
            units.append(extradata[at + 2 : end].rstrip(b"\0"))
            at = end
    return [unit for unit in units if unit]
