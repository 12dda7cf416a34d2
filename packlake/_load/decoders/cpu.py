"""The decoders that every batch uses, in the order in which they are tried."""

from __future__ import annotations

from packlake._load.decoders.image import IMAGES
from packlake._load.decoders.video import VIDEOS

CPU_DECODERS = (IMAGES, VIDEOS)
"""A new decoder for `pixels` joins this tuple. Those for a GPU come before it, in `DeviceChoice.pipeline`."""
