"""Making one batch. Its samples can be filled in any order, on any threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._errors import BadSample, PacklakeError
from packlake._load.collate import collate
from packlake._load.column import BATCH_KEYS
from packlake._load.decoding import Decoder, Window, announce
from packlake._load.faults import Faults, stand_ins
from packlake._load.pixels import RAW, PixelFormat
from packlake._load.plan import Plan, Sample
from packlake._load.state import describe_share
from packlake._media.colour import Colour
from packlake._plan.clips import clip_rate
from packlake._plan.crop import Crop
from packlake._plan.order import Share

Batch = dict[str, Any]
Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any] | None]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Output:
    """The settings that shape a batch without changing which rows it holds."""

    pixel_format: PixelFormat
    background: Colour
    transform: Transform | None
    faults: Faults
    single_rows: bool


class _Filled(NamedTuple):
    sample: Sample
    window: Window
    values: dict[str, Any]
    """The caption, the columns, and whatever the transform added."""
    failures: list[str]


class Draft:
    """With `raw`, pictures stay uint8 until `convert_pictures`."""

    def __init__(self, plan: Plan, output: Output, share: Share, allocate: Allocate, *, raw: bool = False) -> None:
        self._plan, self._output, self._share, self._raw = plan, output, share, raw
        self._format = RAW if raw else output.pixel_format
        self._decoder = Decoder(output.background, plan.has_clips)
        slots = plan.buckets[share.bucket]
        self._shape = slots.bucket
        self._samples = plan.samples(share.epoch, share.bucket, share.slots(slots.size))
        announce(self._samples, plan.columns.values())
        self._filled: dict[int, _Filled] = {}
        shape = (share.rows, 3, self._shape.frames, self._shape.height, self._shape.width)
        self._pixels = allocate(shape, self._format.storage)

    def fill(self, place: int) -> None:
        planned, faults, failures = self._samples[place], self._output.faults, list[str]()
        others = stand_ins(self._plan, self._share.epoch, self._share.bucket, planned, faults.most_in_a_row)
        for sample in chain([planned], islice(others, faults.most_in_a_row)):
            try:
                self._filled[place] = _Filled(sample, *self._load(sample, self._pixels[place]), failures)
                return
            except BadSample as error:
                failures.append(f'"{sample.row["id"]}", because {error}')
                if faults.most_in_a_row:
                    faults.log(sample.row["id"], str(error))
        raise faults.too_many(failures)

    def finish(self, streak: list[str]) -> Batch:
        """`streak` holds the failures in a row so far, and is brought up to date."""
        filled = [self._filled[place] for place in range(self._share.rows)]
        self._output.faults.extend(streak, [one.failures for one in filled])
        pixels = torch.from_numpy(self._pixels if self._plan.has_clips else self._pixels[:, :, 0])
        batch: Batch = {
            "pixels": pixels.view(self._format.dtype),
            "caption": [one.values["caption"] for one in filled],
            "id": [one.sample.row["id"] for one in filled],
            "geometry": geometry_of(
                [(one.sample.row["media"]["width"], one.sample.row["media"]["height"]) for one in filled],
                [one.sample.crop for one in filled],
                list(map(_timing, filled)) if self._plan.has_clips else None,
            ),
            "padding": torch.from_numpy(np.arange(len(filled)) >= self._share.fresh),
            "failed": torch.tensor([bool(one.failures) for one in filled]),
            "part": torch.tensor([one.sample.part for one in filled]),
            "position": describe_share(self._plan, self._share),
        }
        for name in dict.fromkeys(name for one in filled for name in one.values if name != "caption"):
            how = self._plan.columns[name].collate if name in self._plan.columns else None
            batch |= collate(name, [one.values.get(name) for one in filled], how)
        return batch if self._raw else _convert_columns(self._plan, self._output, batch)

    def _load(self, sample: Sample, out: NDArray[Any]) -> tuple[Window, dict[str, Any]]:
        """Fills `out`, which is (3, T, H, W)."""
        transform = self._output.transform
        levels, first_format = (np.empty(out.shape, np.uint8), RAW) if transform else (out, self._format)
        window = self._decoder.media(
            sample, self._shape.frames, lambda t, frame: first_format.write(frame, levels[:, t])
        )
        values = {name: self._decoder.column(sample, bound, window) for name, bound in self._plan.columns.items()}
        values["caption"] = sample.caption
        if transform:
            pixels = torch.from_numpy(levels if self._plan.has_clips else levels[:, 0])
            values = _transformed(transform, sample, values, pixels)
            changed = values.pop("pixels").numpy().reshape(out.shape)
            for t in range(self._shape.frames):
                self._format.write(changed[:, t], out[:, t])
        return window, values


def convert_pictures(plan: Plan, output: Output, batch: Batch) -> Batch:
    """Finish a raw batch, on whichever device it is."""
    pixels = output.pixel_format.convert(batch["pixels"], -4 if plan.has_clips else -3)
    return _convert_columns(plan, output, batch | {"pixels": pixels})


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_tensors(entry, change) for entry in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def first_row(batch: Batch) -> Batch:
    """A batch of one, without the batch axis."""

    def first(value: Any) -> Any:
        return {key: first(entry) for key, entry in value.items()} if isinstance(value, dict) else value[0]

    return {key: value if key == "position" else first(value) for key, value in batch.items()}


def _convert_columns(plan: Plan, output: Output, batch: Batch) -> Batch:
    axis = -4 if plan.has_clips else -3
    for name, bound in plan.columns.items():
        if bound.is_picture and name in batch:
            form = output.pixel_format if bound.column.mode == "RGB" else PixelFormat(output.pixel_format.dtype)

            def convert(levels: torch.Tensor, form: PixelFormat = form) -> torch.Tensor:
                return form.convert(levels, axis) if levels.dtype == torch.uint8 else levels

            batch[name] = map_tensors(batch[name], convert)
    return batch


def _transformed(transform: Transform, sample: Sample, values: dict[str, Any], pixels: torch.Tensor) -> dict[str, Any]:
    sample_id, shape = sample.row["id"], pixels.shape
    given = {"pixels": pixels, "id": sample_id, **values}
    try:
        returned = transform(given, sample.draws.generator("transform"))
    except Exception as error:
        error.add_note(f'The transform raised this for the sample "{sample_id}".')
        raise
    result = given if returned is None else returned
    if not isinstance(result, dict) or not isinstance(result.get("caption"), str):
        raise PacklakeError('The transform must return the sample: a dict with "pixels" and the text "caption".')
    changed = result.get("pixels")
    if not isinstance(changed, torch.Tensor) or changed.dtype != torch.uint8 or changed.shape != shape:
        raise PacklakeError(
            f'The transform must leave "pixels" a uint8 tensor of shape {tuple(shape)}. '
            "Use size=, dtype= and normalize= for those changes, or add a new key to the sample."
        )
    if clashes := [key for key in result if key in BATCH_KEYS and key not in ("pixels", "caption", "id")]:
        raise PacklakeError(f'The transform added "{clashes[0]}", which the batch already has. Choose another key.')
    return {key: value for key, value in result.items() if key != "id"}


def geometry_of(
    originals: list[tuple[int, int]], crops: list[Crop], timing: list[tuple[int, float]] | None
) -> dict[str, torch.Tensor]:
    """`timing` holds each clip's first frame and rate."""
    numbers = np.array([(*original, *crop[:4]) for original, crop in zip(originals, crops, strict=True)], np.int64)
    names = ("original_width", "original_height", "resized_width", "resized_height", "left", "top")
    geometry = {name: torch.from_numpy(column.copy()) for name, column in zip(names, numbers.T, strict=True)}
    geometry["flipped"] = torch.tensor([crop.flipped for crop in crops])
    if timing is not None:
        geometry["start_frame"] = torch.tensor([start for start, _ in timing])
        geometry["fps"] = torch.tensor([rate for _, rate in timing], dtype=torch.float32)
    return geometry


def _timing(filled: _Filled) -> tuple[int, float]:
    clips, fps = filled.sample.clips, filled.sample.row["fps"]
    return int(filled.window.numbers[0]), clip_rate(clips, fps) if clips and fps else 0.0
