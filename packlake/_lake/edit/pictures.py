"""Pictures and arrays from Python as the values of a column: telling them apart, and storing them as blobs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import BadSample
from packlake._lake.schema import LOCATOR, VECTOR_LENGTH
from packlake._lake.store.blobs import Blob, Locator
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.packs import PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._media.geometry import has_swapped_ratio
from packlake._media.image import encode_lossless, probe_image
from packlake._media.tensors import encode_tensors

Size = tuple[int, int]
"""A width and a height."""

_CHANNELS = (1, 3, 4)
# A picture whose ratio is nearer than this to its sample's is stored with its very pixels.
_MOST_STRETCH = 1.1
_QUICKLY = {"compress_level": 3, "compression": "tiff_adobe_deflate"}  # for PNG and for TIFF


def is_matrix(value: object) -> bool:
    """Tell whether a value is an array or a tensor with two axes or more."""
    return getattr(value, "ndim", 0) >= 2 and hasattr(value, "dtype")


def is_wide(matrix: Any) -> bool:
    """Tell whether a matrix has so many numbers in each row that it belongs in a pack, as a long list does."""
    return math.prod(matrix.shape[1:]) >= VECTOR_LENGTH


def picture_size(matrix: Any) -> Size | None:
    """Return the size of an array as a picture: (H, W), (C, H, W) or (H, W, C). None if it has none of these shapes."""
    shape = tuple(matrix.shape)
    if len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        shape = shape[1:] if shape[0] in _CHANNELS else shape[:2]
    return (shape[1], shape[0]) if len(shape) == 2 and all(shape) else None


def picture_blob(value: Any, stretched_from: Size | None = None) -> Blob:
    """Return a Pillow image, an array or a file's bytes as a checked picture. Raises `BadSample` if it is none.

    Args:
        stretched_from: the size of a sample all of which the picture shows. If their ratios differ, it gets that one's.
    """
    if not isinstance(value, bytes):
        picture = value if isinstance(value, Image.Image) else _as_picture(value)
        try:
            value = encode_lossless(_in_ratio_of(picture, stretched_from or picture.size), **_QUICKLY)
        except (OSError, ValueError) as error:
            raise BadSample(f"it cannot be saved ({error})") from None
    return _within_limit(Blob.of(value, "image", *probe_image(value), 1))


def tensor_blob(value: Any) -> Blob:
    """Return an array or a tensor as a safetensors file, in its own dtype. Raises `BadSample` if it is neither."""
    try:
        if not hasattr(value, "dtype"):
            raise ValueError(f"it is a {type(value).__name__}, and others in its column are arrays")
        return _within_limit(Blob.of(encode_tensors(value), "tensor", "safetensors"))
    except BadSample:
        raise
    except Exception as error:  # safetensors has an error of its own for a dtype that it lacks
        raise BadSample(f"it cannot be stored as a tensor ({error})") from None


class ColumnPacks:
    """The packs for the pictures and tensors of columns. Equal bytes are stored once."""

    def __init__(self, storage: Storage) -> None:
        self._packs, self._placed = PackWriter(storage, splits=True), dict[bytes, Locator]()

    @property
    def size(self) -> int:
        """The bytes that have been added to the packs."""
        return self._packs.size

    def add(self, blob: Blob | None, column: str, sample_id: str | None = None) -> Locator | None:
        """Return where a blob goes. The locator gets its offset in `seal`."""
        if blob is not None and blob.digest not in self._placed:
            self._placed[blob.digest] = self._packs.add(blob, id=sample_id, column=column)
        return None if blob is None else self._placed[blob.digest]

    def seal(self) -> list[SealedPack]:
        """Make the last pack durable, and return all. Call it once, after the last `add`."""
        self._packs.seal()
        return self._packs.sealed

    def discard(self) -> None:
        """Remove the packs, when no commit will name them."""
        self._packs.discard()


def locator_column(locators: Sequence[Locator | None]) -> pa.Array:
    """Return sealed locators as the values of a column."""
    return pa.array(locators, LOCATOR)


def _as_picture(value: Any) -> Image.Image:
    if not is_matrix(value) or picture_size(value) is None:
        what = f"its shape is {tuple(value.shape)}" if hasattr(value, "shape") else f"it is a {type(value).__name__}"
        raise BadSample(f"{what}, and a picture is a Pillow image or an array of (H, W), (C, H, W) or (H, W, C)")
    if hasattr(value, "detach"):  # NumPy has no bfloat16
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    array = np.asarray(value)
    array = np.moveaxis(array, 0, 2) if array.ndim == 3 and len(array) in _CHANNELS else np.atleast_3d(array)
    if array.dtype.kind not in "biuf":
        raise BadSample(f"its values are {array.dtype}, and no real numbers")
    levels = array * np.uint8(255) if array.dtype == bool else array
    return Image.fromarray(np.ascontiguousarray(_grey(levels[:, :, 0]) if levels.shape[2] == 1 else _colours(levels)))


def _grey(values: NDArray[Any]) -> NDArray[Any]:
    """Return one channel in a type that a file holds: uint8, uint16, int32 or float32."""
    if values.dtype == np.uint8 or values.dtype.kind == "f":
        return values if values.dtype == np.uint8 else values.astype(np.float32)
    for kind in (np.uint16, np.int32):
        if np.iinfo(kind).min <= values.min() and values.max() <= np.iinfo(kind).max:
            return values.astype(kind)
    raise BadSample("its whole numbers do not fit into 32 bits")


def _colours(values: NDArray[Any]) -> NDArray[np.uint8]:
    white = 1 if values.dtype.kind == "f" else 255
    if not ((values >= -0.001) & (values <= white + 0.001)).all():
        raise BadSample(
            f"it has {values.shape[2]} channels with values from {values.min():g} to {values.max():g}, and colours go "
            f"from 0 to {white}; scale them to that, or store each channel as a picture of its own"
        )
    colours: NDArray[np.uint8] = np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
    return colours


def _in_ratio_of(picture: Image.Image, size: Size) -> Image.Image:
    """Return a picture in the ratio of `size`.

    Lengthen one side. Grey levels that are whole numbers may be classes, so they are not blended.
    """
    stretch = picture.width * size[1] / (picture.height * size[0])
    if 1 / _MOST_STRETCH <= stretch <= _MOST_STRETCH and not has_swapped_ratio(picture.size, size):
        return picture
    wanted = round(picture.width / min(stretch, 1)), round(picture.height * max(stretch, 1))
    may_blend = picture.mode in ("RGB", "RGBA") or (picture.mode == "F" and np.isfinite(np.asarray(picture)).all())
    return picture.resize(wanted, Image.Resampling.BILINEAR if may_blend else Image.Resampling.NEAREST)


def _within_limit(blob: Blob) -> Blob:
    if len(blob.data) > MAX_BLOB_BYTES:
        raise BadSample(f"it has {len(blob.data) >> 20:,} MiB, and the limit is {MAX_BLOB_BYTES >> 20:,} MiB")
    return blob
