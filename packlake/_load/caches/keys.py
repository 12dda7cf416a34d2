"""The keys of derived values, each a hash of exactly what the function is given for one sample.

What is given is split into facets, such as the media, the crop and the caption. Each is a few 64-bit words for each
sample. A key hashes them all, and a fingerprint also has two bytes for each facet, which tell later what has changed.
All of this is part of the stored format.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_string
from packlake._lake.schema import LOCATOR, is_locator
from packlake._lake.store.locators import Locators, locators_from_arrow
from packlake._load.catalog.counts import count_kind
from packlake._load.plan.batch_plan import BatchPlan, choose_copies
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._media.revisions import may_be_turned
from packlake._plan.arrays import Ints
from packlake._plan.clips import frame_steps
from packlake._plan.crop import Crops

Facets = dict[str, NDArray[np.int64]]
"""A (samples, words) array for each facet, by the phrase that names the facet in messages."""
Fingerprints = NDArray[np.uint8]
"""(samples, bytes): the first half of the key, two bytes for the facets' names, and two for each facet."""

_WORD = np.dtype("<i8")
_KEY_BYTES, _FACET_BYTES = 8, 2
_NULL_IN_LIST = np.iinfo(np.int64).min


def text_keys(texts: Iterable[str]) -> list[bytes]:
    """Return the 16-byte key of each text."""
    return list(map(xxhash.xxh3_128_digest, map(str.encode, texts)))


class KeyMaker:
    """A KeyMaker makes the keys of a plan's samples for a function with these `inputs`, from metadata alone.

    The plan need not have the function's columns or its smaller copies: those are looked up in the selections.
    """

    def __init__(self, plan: SamplePlanner, inputs: Inputs) -> None:
        self.inputs, self.given = inputs, inputs["given"]
        self.is_cache: bool = inputs["on"] != "sample"
        """False for the keys of computed columns."""
        self.is_caption_alone: bool = self.given == ["caption"]
        self.columns: dict[str, dict[str, Any]] = dict(sorted(inputs.get("columns", {}).items()))
        self.parts, self.has_clips, self.background = plan.parts, plan.has_clips, plan.settings.background
        self.pictures = [key for key, column in self.columns.items() if self._holds_pictures(column)]
        self.is_framed = "pixels" in self.given or "geometry" in self.given
        """Whether the function gets the sample's own picture or geometry."""
        self.follows_crop = self.is_framed or any(self.columns[key]["align"] for key in self.pictures)
        self.gets_audio = "audio" in inputs
        self.follows_window = (
            self.is_framed or self.gets_audio or any(self._holds(self.columns[key], "video") for key in self.pictures)
        )
        self.gets_tensors = any(self._holds(column, "tensor") for column in self.columns.values())
        self._caches = [key for key in self.given if key in plan.settings.derived and not self.is_cache]
        number_format = [inputs.get("dtype"), inputs.get("normalize")]
        self._settings = {key: _digest(settings) for key, settings in {"": number_format, **self.columns}.items()}

    def of(self, planned: BatchPlan) -> list[bytes]:
        """Return the keys of samples that are all of one part."""
        if self.is_caption_alone:
            return text_keys(planned.captions)
        return _hash_rows(np.concatenate(list(self.facets(planned).values()), axis=1))

    def fingerprints(self, planned: BatchPlan) -> Fingerprints:
        """Return the fingerprints of samples of any parts."""
        pieces = []
        for number in sorted(set(planned.parts.tolist())):
            facets = self.facets(planned[planned.parts == number])
            words = np.concatenate(list(facets.values()), axis=1)
            names = np.tile(_digest(list(facets)), (len(words), 1))
            short = [_first_bytes(facet, _FACET_BYTES) for facet in (names, *facets.values())]
            pieces.append(np.concatenate([_first_bytes(words, _KEY_BYTES), *short], axis=1))
        return np.concatenate(pieces)[planned.parts.argsort(kind="stable").argsort()]

    def facets(self, planned: BatchPlan) -> Facets:
        """Return the facets of samples that are all of one part. Which facets there are depends only on `inputs`."""
        columns = self.values(planned) if self.columns else {}
        facets = self._view(planned, columns) if self.is_framed or self.gets_audio or columns else {}
        if self.gets_audio:
            facets["audio rate or channels"] = np.tile(self.inputs["audio"], (len(planned), 1))
        for key, texts in (("caption", planned.captions), ("id", planned.ids)):
            if key in self.given:
                facets[key] = _words(text_keys(texts))
        for key, values in columns.items():
            facets[f'column "{key}"'] = np.column_stack([_value_words(values), self._constant(key, planned)])
        for name in self._caches:
            facets[f'cache "{name}"'] = planned.cached[name]["checksum"][:, None]
        return facets

    def values(self, planned: BatchPlan) -> dict[str, pa.Array]:
        """Return the values of the function's columns, for samples of one part. Those that its lake lacks are NULL."""
        part = self.parts[planned.parts[0]]
        known = part.catalog.selection._rows.schema.names
        names = {key: find_column(column["name"] or "", known) for key, column in self.columns.items()}
        rows = part.rows(planned.candidates, filter(None, names.values())) if any(names.values()) else {}
        return {key: rows[name] if name else pa.nulls(len(planned)) for key, name in names.items()}

    def pixel_blobs(self, planned: BatchPlan) -> Locators:
        """Return the blobs that the function's `pixels` are decoded from, for samples of one part."""
        part, wanted = self.parts[planned.parts[0]], self.inputs["media"]
        if wanted == part.media.lower():
            return planned.read_from
        schema = part.catalog.selection._rows.schema
        if wanted == "media" or not (name := find_column(wanted, schema.names)) or schema.field(name).type != LOCATOR:
            return planned.originals
        copies = locators_from_arrow(planned.originals["storage"][0], part.rows(planned.candidates, [name])[name])
        return choose_copies(planned.originals, copies, planned.crops)

    def _view(self, planned: BatchPlan, columns: dict[str, pa.Array]) -> Facets:
        """Return the facets that shape pictures. Each is zero wherever it has no effect on what is given."""
        count, is_video = len(planned), planned.originals["kind"] == "video"
        media, window, length = np.full((3, count), self.is_framed or self.gets_audio)  # whether each counts
        crop, has_background = np.full(planned.crops.shape, self.is_framed), np.zeros(count, bool)
        read, has_bars = np.zeros(count, _WORD), planned.bars.any(axis=1)
        if "pixels" in self.given:
            pixel_blobs = self.pixel_blobs(planned)
            has_background, read = (
                (pixel_blobs["format"] != "jpeg") | has_bars,
                pixel_blobs["checksum"] ^ planned.originals["checksum"],
            )
        for key in self.pictures:
            column, (rows, blobs) = self.columns[key], attached_blobs(planned, columns[key])
            following, missing = rows[blobs["kind"] == "video"], np.bincount(rows, minlength=count) == 0
            length[:] = media[following] = window[following] = True
            has_background[rows[blobs["format"] != "jpeg"]] |= column["mode"] == "RGB"
            crop[missing, 4:6] |= not isinstance(column["size"], list)  # a default has the sample's output size
            if column["align"]:
                crop[has_bars], has_background[has_bars & (column["mode"] == "RGB")] = True, True
                crop[rows] = media[rows[may_be_turned(blobs, planned.originals[rows])]] = True
        frames = np.zeros((count, 3), _WORD)
        if clips := self.parts[planned.parts[0]].catalog.options.clips:
            rates = np.full(count, clips.fps, "<f8").view(_WORD) if clips.fps else frame_steps(clips, planned.fps)
            frames[:, 1:] = np.column_stack([planned.starts, rates]) * (window & is_video)[:, None]
        frames[:, 0] = planned.frames * length * self.has_clips
        hashes = np.array(self.parts[planned.parts[0]].hashes(planned.candidates), "S64")
        return {
            "media": hashes.view(_WORD).reshape(count, -1) * media[:, None],
            "smaller copy": read[:, None],
            "size, crop or flip": crop_words(planned) * crop,
            "frames": frames,
            "background": has_background[:, None] * (1 + int.from_bytes(self.background)),
            "dtype or normalize": self._constant("", planned),
        }

    def _constant(self, key: str, planned: BatchPlan) -> NDArray[np.int64]:
        """Return the hash of a column's settings for each sample, or with "" that of the number format."""
        return np.full((len(planned), 1), self._settings[key])

    def _holds_pictures(self, column: dict[str, Any]) -> bool:
        if column["mode"] != "RGB" or column["size"]:
            return True
        return any(self._blob_columns(column)) and not self._holds(column, "tensor")

    def _holds(self, column: dict[str, Any], kind: str) -> bool:
        return any(count_kind(selection, name, kind) for selection, name in self._blob_columns(column))

    def _blob_columns(self, column: dict[str, Any]) -> Iterator[tuple[Any, str]]:
        """Yield each selection in which a described column holds blobs, with the column's name there."""
        for selection in (part.catalog.selection for part in self.parts):
            schema = selection._rows.schema
            if (name := find_column(column["name"] or "", schema.names)) and is_locator(schema.field(name).type):
                yield selection, name


def crop_words(planned: BatchPlan) -> Crops:
    """Return the samples' crops, with their bars in the upper halves of the width and the height."""
    words = planned.crops.copy()
    words[:, 4:6] += planned.bars << 32
    return words


def attached_blobs(planned: BatchPlan, values: pa.Array) -> tuple[Ints, Locators]:
    """Return the locators of all blobs in a column's values, each with its row. The samples are of one part."""
    if not is_locator(values.type):
        values = pa.nulls(len(values), LOCATOR)
    rows = np.arange(len(values))
    if is_list(values.type):
        rows, values = np.repeat(rows, _lengths(values)), values.flatten()
    is_there = values.is_valid().to_numpy(zero_copy_only=False)
    return rows[is_there], locators_from_arrow(planned.originals["storage"][0], values)[is_there]


def changed_facets(now: Fingerprints, before: Fingerprints, names: list[str]) -> dict[str, NDArray[np.bool_]]:
    """Say for which samples each facet differs. "inputs" stands for all, where the function was given other things."""
    differs = (now != before)[:, _KEY_BYTES:].reshape(len(now), -1, _FACET_BYTES).any(axis=2)
    return {"inputs": differs[:, 0]} | dict(zip(names, differs[:, 1:].T & ~differs[:, 0], strict=True))


def as_bytes(rows: NDArray[Any]) -> list[bytes]:
    """Return the bytes of each row of a two-dimensional array."""
    each: list[bytes] = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()
    return each


def _value_words(values: pa.Array) -> NDArray[np.int64]:
    """Return a hash of each value, and zeros for NULL. A blob that has only moved is the same blob."""
    kind, is_there = values.type, values.is_valid().to_numpy(zero_copy_only=False)
    items = values.flatten() if is_list(kind) else values
    if is_locator(kind):
        numbers = pc.struct_field(items, "checksum").fill_null(0).to_numpy().astype(_WORD)
    elif pa.types.is_floating(items.type):
        numbers = items.cast(pa.float64()).fill_null(np.nan).to_numpy().astype("<f8")
    elif pa.types.is_integer(items.type) or pa.types.is_boolean(items.type):
        numbers = items.cast(pa.int64(), safe=False).fill_null(_NULL_IN_LIST).to_numpy().astype(_WORD)
    else:
        plain = values.to_pylist()
        texts = map(str, plain) if is_string(kind) else map(json.JSONEncoder(default=str).encode, plain)
        return _words(text_keys(texts)) * is_there[:, None]
    data, lengths = numbers.tobytes(), _lengths(values) if is_list(kind) else np.ones(len(values), np.int64)
    pieces = [data[start:stop] for start, stop in pairwise([0, *(lengths.cumsum() * _WORD.itemsize).tolist()])]
    return _words(map(xxhash.xxh3_128_digest, pieces)) * is_there[:, None]


def _lengths(lists: pa.Array) -> Ints:
    lengths: Ints = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _hash_rows(words: NDArray[np.int64]) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, as_bytes(words.astype(_WORD, copy=False))))


def _first_bytes(words: NDArray[np.int64], count: int) -> Fingerprints:
    return _words(_hash_rows(words)).view(np.uint8)[:, :count]


def _words(digests: Iterable[bytes]) -> NDArray[np.int64]:
    """Return 16-byte digests as (N, 2) words."""
    return np.frombuffer(b"".join(digests), _WORD).reshape(-1, 2)


def _digest(settings: object) -> int:
    """Return a hash of JSON-able settings, as one word."""
    return int(_words(text_keys([json.dumps(settings, sort_keys=True)]))[0, 0])


Inputs = dict[str, Any]
"""What `describe_inputs` returns: `on`, and `given`, the sorted keys of the batch. Where they matter, also `dtype`,
`normalize`, `media`, `columns` and `audio`.
"""
