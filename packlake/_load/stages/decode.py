"""The third stage of a batch: each picture goes to the first decoder of an ordered list that takes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.store.locators import Locators
from packlake._load.device.parcel import Parcel
from packlake._load.stages.read import BlobBuffer
from packlake._media.colour import Colour
from packlake._media.resample import Pixels
from packlake._plan.crop import Crop


class PictureField(NamedTuple):
    """The images and videos of one field of some samples, such as `pixels`, and where their pixels go."""

    locators: Locators
    blobs: BlobBuffer
    crops: list[Crop]
    background: Colour
    canvas: Callable[[int], Pixels]
    """Gives the (3, T, H, W) array that a decoder on the CPU fills for a picture."""
    parcel: Parcel | None = None
    """Takes the pictures that are left for a device to decode or resize."""


class Decoder(NamedTuple):
    """A way to decode pictures, as two functions. Both are called on many threads at once."""

    accepts: Callable[[Locators], NDArray[np.bool_]]
    """Says from their locators which pictures are worth a try."""
    decode: Callable[[PictureField, int], bool]
    """Decodes the picture of this number, or returns False to leave it to the next decoder. Raises BadSample."""


def decode(pictures: PictureField, decoders: Sequence[Decoder]) -> None:
    """Decode all pictures that were read. Those that turn out to be damaged join `pictures.blobs.faults`."""
    faults = pictures.blobs.faults
    waiting = set(range(len(pictures.crops))) - faults.keys()
    for decoder in decoders:
        for number in sorted(waiting.intersection(decoder.accepts(pictures.locators).nonzero()[0].tolist())):
            try:
                if not decoder.decode(pictures, number):
                    continue
            except BadSample as error:
                faults[number] = error
            waiting.remove(number)
        if not waiting:
            return
    faults |= {number: BadSample("it is neither an image nor a video") for number in waiting}
