"""Reading what a packet's headers say about it. A container's keyframe flags alone do not make seeking exact."""

from __future__ import annotations

from typing import NamedTuple

from packlake._media.video.nal import START_CODE, length_bytes, nal_units

_MPEG4_PICTURE = START_CODE + b"\xb6"
_MPEG4_EMPTY_PICTURE_BYTES = 8
_ZEROS = bytes(64)
_ONE_FRAME_A_PACKET = {"av1", "dnxhd", "ffv1", "mjpeg", "png", "prores"}


class PacketTraits(NamedTuple):
    """What a packet's headers say about its frame."""

    key: bool  # decoding may start here
    shown: bool = True
    regular: bool = True  # if not, only decoding tells which frames the stream gives
    referenced: bool = True  # by frames of its own temporal layer
    layer: int = 0


class PacketInspector:
    """Reads the headers of one stream's packets, given in decoding order."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        self._ended = False
        self.configure(extradata)

    def configure(self, extradata: bytes) -> None:
        """Take a new configuration record of the codec, which holds for the packets from here on."""
        self._extradata = extradata
        self._parameters_changed = False
        self._length_bytes = length_bytes(self._codec, extradata)

    def inspect(self, payload: bytes, flagged_key: bool) -> PacketTraits:
        """Return the next packet's traits. `flagged_key` is whether the container calls it a keyframe."""
        try:
            if self._codec == "h264":
                return self._h264(payload, flagged_key)
            if self._codec == "hevc":
                return self._hevc(payload)
            if self._codec == "vp8":
                return PacketTraits(not payload[0] & 1, bool(payload[0] & 0x10), regular=any(payload[:16]))
            if self._codec == "vp9":
                return _vp9(payload)
            if self._codec == "mpeg4":
                return _mpeg4(payload)
        except (IndexError, ValueError):
            return PacketTraits(key=False, regular=False)
        return PacketTraits(flagged_key, regular=self._codec in _ONE_FRAME_A_PACKET and any(payload[:16]))

    def has_zeroed_stretch(self, payload: bytes) -> bool:
        """Whether zeros interrupt a picture of H.264 or HEVC, whose coding never has three zero bytes in a row."""
        if self._codec not in ("h264", "hevc") or _ZEROS not in payload:
            return False
        try:
            units = [bytes(unit).rstrip(b"\0") for unit in nal_units(payload, self._length_bytes)]
        except ValueError:
            return False  # `inspect` calls the packet irregular, so that decoding decides
        is_slice = (lambda first: first & 0x1F <= 5) if self._codec == "h264" else (lambda first: first >> 1 < 32)
        return any(_ZEROS in unit and is_slice(unit[0]) for unit in units)

    def _h264(self, payload: bytes, flagged_key: bool) -> PacketTraits:
        kinds, referenced, recovers = set(), False, False
        for unit in nal_units(payload, self._length_bytes):
            kind = unit[0] & 0x1F
            kinds.add(kind)
            if kind in (1, 5):
                referenced |= unit[0] & 0x60 != 0
            elif kind == 6 and flagged_key:
                recovers |= _recovers_at_once(bytes(unit[1:]))
            elif kind in (7, 8):
                self._note_parameters(unit)
        key = (5 in kinds or recovers) and (kinds >= {7, 8} or not self._parameters_changed)
        shown = bool(kinds & {1, 5})
        return PacketTraits(key and shown, shown, shown, referenced or not kinds <= {1, 6, 9, 12})

    def _hevc(self, payload: bytes) -> PacketTraits:
        regular = not self._ended  # the end of a sequence changes which of the next pictures are shown
        kinds, layer = set(), 0
        for unit in nal_units(payload, self._length_bytes):
            kind = unit[0] >> 1 & 0x3F
            kinds.add(kind)
            if kind < 32:
                layer = (unit[1] & 7) - 1
                # A broken link drops the pictures that lead it; no_output_of_prior_pics drops those still waiting.
                regular &= not (16 <= kind <= 18 or (kind in (19, 20) and unit[2] & 0x40))
            elif kind <= 34:
                self._note_parameters(unit)
        self._ended = bool(kinds & {36, 37})
        pictures = {kind for kind in kinds if kind < 32}
        key = bool(pictures) and min(pictures) >= 16 and (kinds >= {33, 34} or not self._parameters_changed)
        referenced = not kinds <= {0, 2, 4, 6, 8, 35, 38, 39, 40}
        return PacketTraits(key, bool(pictures), regular and bool(pictures), referenced, layer)

    def _note_parameters(self, unit: memoryview) -> None:
        # From here on the stored parameter sets are stale, and only a keyframe that brings its own is a start.
        self._parameters_changed |= bytes(unit).rstrip(b"\0") not in self._extradata


def starts_alpha(codec: str, alpha: bytes) -> bool:
    """Whether decoding may start at this packet of WebM's transparency, a second stream with its own keyframes."""
    return PacketInspector(codec, b"").inspect(alpha, flagged_key=True).key


def _recovers_at_once(sei: bytes) -> bool:
    """Whether there is a recovery point with a count of zero: an open GOP has one, a rolling refresh does not."""
    sei, at = sei.replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(sei):
        kind, at = _sei_number(sei, at)
        size, at = _sei_number(sei, at)
        if kind == 6:
            return bool(sei[at] & 0x80)
        at += size
    return False


def _sei_number(sei: bytes, at: int) -> tuple[int, int]:
    start = at
    while sei[at] == 255:
        at += 1
    return 255 * (at - start) + sei[at], at + 1


def _vp9(payload: bytes) -> PacketTraits:
    if payload[0] >> 6 != 2:
        raise ValueError("no frame marker")
    bits = payload[0] << 1 if payload[0] & 0x30 == 0x30 else payload[0]  # profile 3 has one more bit
    if bits & 8:  # shows a frame decoded earlier
        return PacketTraits(key=False)
    superframe = payload[-1] & 0xE0 == 0xC0  # hidden frames, then one that is shown
    return PacketTraits(key=not bits & 4, shown=bool(bits & 2) or superframe)


def _mpeg4(payload: bytes) -> PacketTraits:
    at = payload.index(_MPEG4_PICTURE)
    # DivX and Xvid pack two pictures into a packet, and fill the gaps with pictures that give no frame.
    regular = len(payload) - at > _MPEG4_EMPTY_PICTURE_BYTES and payload.find(_MPEG4_PICTURE, at + 4) < 0
    return PacketTraits(key=payload[at + 4] >> 6 == 0, regular=regular)
