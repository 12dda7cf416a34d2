"""Bringing HDR and wide-gamut pictures to sRGB. HDR follows a fixed curve, so that a clip cannot flicker."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import av

_PQ, _HLG = 16, 18  # FFmpeg's numbers for transfer functions
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12  # and for primaries
_WHITE_NITS = 203.0  # diffuse white in HDR, after ITU-R BT.2408
_PEAK_NITS = 1000.0
_KNEE = 0.5  # light below this share of diffuse white stays as it is
_SDR_GAMMA = 2.4
_BT2020_TO_BT709 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
_DISPLAY_P3_TO_BT709 = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983))
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_LIGHT_STEPS = 65535

HDR_TRANSFERS = (_PQ, _HLG)
WIDE_PRIMARIES = {_BT2020: _BT2020_TO_BT709, _DISPLAY_P3: _DISPLAY_P3_TO_BT709}
"""The primaries that are converted, each with its matrix to BT.709's, which are sRGB's too."""


def is_hdr(frame: av.VideoFrame) -> bool:
    """Whether a frame's transfer function is PQ or HLG."""
    return frame.color_trc in HDR_TRANSFERS


def to_srgb_primaries(planes: Sequence[np.ndarray], primaries: int) -> list[np.ndarray]:
    """Convert the 8-bit R, G and B planes of an SDR picture with one of `WIDE_PRIMARIES`, clipping what sRGB lacks."""
    to_light, to_level = _srgb_tables()
    light = [to_light.take(plane) for plane in planes]
    return [to_level.take(_mix(light, row).astype(np.intp), mode="clip") for row in WIDE_PRIMARIES[primaries]]


def tone_map(planes: Sequence[np.ndarray], transfer: int, primaries: int) -> list[np.ndarray]:
    """Turn the R, G and B planes of an HDR signal, 12 bits each, into 8-bit SDR."""
    light = [_linear_table(transfer).take(plane, mode="clip") for plane in planes]  # 1 is diffuse white
    if transfer == _HLG:  # HLG codes the scene's light; a display of 1,000 nits applies a gamma of 1.2 to it
        gain = _mix(light, _BT2020_LUMINANCE) ** np.float32(0.2) * np.float32(_PEAK_NITS / _WHITE_NITS)
        light = [plane * gain for plane in light]
    if primaries != _BT709:
        light = [_mix(light, row) for row in WIDE_PRIMARIES.get(primaries, _BT2020_TO_BT709)]

    # One gain for all three channels keeps the hue. Above the knee it follows Reinhard's curve, up to 1 at the peak.
    brightest = np.maximum(np.maximum(light[0], light[1]), np.maximum(light[2], _KNEE))
    over = (brightest - _KNEE) / (1 - _KNEE)
    peak = (_PEAK_NITS / _WHITE_NITS - _KNEE) / (1 - _KNEE)
    gain = (_KNEE + (1 - _KNEE) * np.minimum(over * (1 + over / peak**2) / (1 + over), 1)) / brightest
    return [(np.clip(plane * gain, 1e-9, 1) ** (1 / _SDR_GAMMA) * 255 + 0.5).astype(np.uint8) for plane in light]


def _mix(planes: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    return planes[0] * weights[0] + planes[1] * weights[1] + planes[2] * weights[2]


@cache
def _srgb_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the light of each 8-bit sRGB level, from 0 to `_LIGHT_STEPS`, and the level nearest to each light."""
    levels = np.arange(256) / 255
    light = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) * _LIGHT_STEPS
    nearest = np.searchsorted((light[1:] + light[:-1]) / 2, np.arange(_LIGHT_STEPS + 1))
    return light.astype(np.float32), nearest.astype(np.uint8)


@cache
def _linear_table(transfer: int) -> np.ndarray:
    """Return the light that each 12-bit code stands for, after ITU-R BT.2100."""
    signal = np.minimum(np.arange(4096) / (255 << 4), 1)  # FFmpeg's scaler puts white at 255 shifted up, not at 4095
    if transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        power = signal ** (1 / 78.84375)
        share = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        light = share * 10_000 / _WHITE_NITS
    return light.astype(np.float32)
