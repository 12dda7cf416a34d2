"""Making one batch. Its samples can be filled in any order, on any threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from packlake._errors import BadSample, PacklakeError
from packlake._load.caches.entries import Allocate, collate_entries
from packlake._load.column import BATCH_KEYS
from packlake._load.decoders.decoding import Decoder, Window, announce
from packlake._load.plan.plan import Plan, Sample
from packlake._load.plan.state import describe_share
from packlake._load.run.stats import Work
from packlake._load.stages.collate import collate
from packlake._load.stages.device import UnresizedBatch
from packlake._load.stages.faults import Faults, stand_ins
from packlake._load.stages.pixels import RAW, Batch, Conversion, PixelFormat
from packlake._media.colour import Colour
from packlake._plan.clips import clip_rate
from packlake._plan.crop import Crop
from packlake._plan.order import Share

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any] | None]
_NO_WORK = Work()
_LIGHT_BYTES = 64 << 10


@dataclass(frozen=True)
class Output:
    """The settings that shape a batch without changing which rows it holds."""

    pixel_format: PixelFormat
    background: Colour
    transform: Transform | None
    faults: Faults
    single_rows: bool

    def conversion(self, plan: Plan) -> Conversion:
        formats = {"RGB": self.pixel_format, "L": PixelFormat(self.pixel_format.dtype)}
        columns = {name: formats[bound.column.mode] for name, bound in plan.columns.items() if bound.is_picture}
        return Conversion(self.pixel_format, columns, plan.has_clips)


class Filled(NamedTuple):
    sample: Sample
    window: Window
    values: dict[str, Any]
    """The caption, the columns, whatever the transform added, and the bytes of each cache's entry."""
    failures: list[str]
    work: Work


class Draft:
    """`split` says how far the CPU takes the pixels.

    "converted" is all the way. "resized" leaves them uint8, "decoded" leaves the resize too, and "read" also the
    decoding of plain JPEGs: a `DeviceStage` does the rest.
    """

    def __init__(self, plan: Plan, output: Output, share: Share, allocate: Allocate, split: str = "converted") -> None:
        self._plan, self._output, self._share, self._split, self._allocate = plan, output, share, split, allocate
        self._format = output.pixel_format if split == "converted" else RAW
        self._filled: dict[int, Filled] = {}
        self._stacked: Batch | None = None
        self._by_sample = plan.reads_pixels or any(bound.is_picture for bound in plan.columns.values())
        self._scatters = bool(plan.caches) and not self._by_sample and plan.can_scatter
        self.work = Work()
        with self.work.timing("plan"):
            bucket = plan.buckets[share.bucket].bucket
            self._samples = self._plan_samples()
            announce(self._samples, plan.columns.values(), media=plan.reads_pixels, cached=not self._scatters)
            self._shape = (share.rows, 3, bucket.frames, bucket.height, bucket.width)
            on_cpu = plan.reads_pixels and split in ("converted", "resized")
            self._pixels = allocate(self._shape, self._format.storage) if on_cpu else None

    @property
    def is_light(self) -> bool:
        """Whether its reads are so short that a further thread would only fight over the GIL."""
        return self._scatters and not self._plan.columns and self._plan.tensor_bytes < _LIGHT_BYTES

    def pieces(self) -> list[Callable[[], None]]:
        """The work before `finish`. With nothing to decode, handing single samples to threads would be most of it."""
        if self._by_sample:
            return [partial(self.fill, place) for place in range(self._share.rows)]
        return [self._fill_all]

    def fill(self, place: int) -> None:
        planned, faults, failures = self._samples[place], self._output.faults, list[str]()
        others = stand_ins(self._plan, self._share.epoch, self._share.bucket, planned, faults.most_in_a_row)
        work = Work()
        for sample in chain([planned], islice(others, faults.most_in_a_row)):
            try:
                with work.timing("decode"):
                    self._filled[place] = Filled(sample, *self._load(sample, place, work), failures, work)
                work["decode"] -= work["read"] + work["transform"]
                return
            except BadSample as error:
                failures.append(f'"{sample.row["id"]}", because {error}')
                if faults.most_in_a_row:
                    faults.log(sample.row["id"], str(error))
        raise faults.too_many(failures)

    def finish(self, streak: list[str]) -> Batch:
        """`streak` holds the failures in a row so far, and is brought up to date."""
        filled = self._in_order()
        self._output.faults.extend(streak, [one.failures for one in filled])
        for one in filled:
            if one.work:
                self.work.add(one.work)
        self.work.add({"batches": 1, "samples": len(filled), "failed": sum(bool(one.failures) for one in filled)})
        with self.work.timing("collate"):
            batch = self._collate(filled)
            return self._output.conversion(self._plan).apply(batch) if self._split == "converted" else batch

    def _plan_samples(self) -> list[Sample]:
        share = self._share
        return self._plan.samples(share.epoch, share.bucket, share.slots(self._plan.buckets[share.bucket].size))

    def _in_order(self) -> list[Filled]:
        return [self._filled[place] for place in sorted(self._filled)]

    def _fill_all(self) -> None:
        if self._plan.columns or self._output.transform or not self._scatters:
            for place in range(self._share.rows):
                self.fill(place)
        else:  # nothing but the entries can fail
            decoder, frames = Decoder(self._output.background, self._plan.has_clips, _NO_WORK), self._shape[2]
            for place, sample in enumerate(self._samples):
                window = decoder.window(sample, frames, followed=False)
                self._filled[place] = Filled(sample, window, {"caption": sample.caption}, [], _NO_WORK)
        if filled := self._in_order():
            with self.work.timing("read" if self._scatters else "decode"):
                self._stacked = self._scatter_entries(filled) if self._scatters else self._stack_entries(filled)
            if self._stacked is None:
                self._scatters, self._filled = False, {}
                self._fill_all()

    def _scatter_entries(self, filled: list[Filled]) -> Batch | None:
        stacked: Batch = {}
        for number, bound in enumerate(self._plan.caches):
            entries = [(one.sample.storage, one.sample.cached[number]) for one in filled]
            if (read := bound.scatter.read(entries, self._share.bucket, self._allocate)) is None:
                return None
            stacked |= read
            self.work["bytes_read"] += sum(locator["size"] for _, locator in entries)
        return stacked

    def _stack_entries(self, filled: list[Filled]) -> Batch:
        stacked: Batch = {}
        for bound in self._plan.caches:
            entries = [one.values.pop(bound.name) for one in filled]
            stacked |= collate_entries(bound.name, entries, self._allocate, of_text=bound.on == "caption")
        return stacked

    def _collate(self, filled: list[Filled]) -> Batch:
        batch: Batch = {}
        if self._pixels is not None:
            pixels = torch.from_numpy(self._pixels if self._plan.has_clips else self._pixels[:, :, 0])
            batch["pixels"] = pixels.view(self._format.dtype)
        elif self._plan.reads_pixels:
            batch["pixels"] = UnresizedBatch([one.values.pop("pixels") for one in filled], self._shape)
        batch |= {"caption": [one.values["caption"] for one in filled], "id": [one.sample.row["id"] for one in filled]}
        if not self._plan.by_shape:
            batch["geometry"] = geometry_of(
                [(one.sample.row["media"]["width"], one.sample.row["media"]["height"]) for one in filled],
                [one.sample.crop for one in filled],
                list(map(_timing, filled)) if self._plan.has_clips else None,
            )
        batch |= {
            "padding": torch.from_numpy(np.arange(len(filled)) >= self._share.fresh),
            "failed": torch.from_numpy(np.array([bool(one.failures) for one in filled])),
            "part": torch.from_numpy(np.array([one.sample.part for one in filled], np.int64)),
            "position": describe_share(self._plan, self._share),
        }
        batch |= self._stack_entries(filled) if self._stacked is None else self._stacked
        for name in dict.fromkeys(name for one in filled for name in one.values if name != "caption"):
            how = self._plan.columns[name].collate if name in self._plan.columns else None
            batch |= collate(name, [one.values.get(name) for one in filled], how)
        return batch

    def _load(self, sample: Sample, place: int, work: Work) -> tuple[Window, dict[str, Any]]:
        decoder = Decoder(self._output.background, self._plan.has_clips, work)
        window, values = self._decode(decoder, sample, place)
        if sample.cached:
            for bound, locator in zip(self._plan.caches, sample.cached, strict=True):
                if bound.name in values:
                    raise PacklakeError(f'The transform added "{bound.name}", which names a cache. Choose another key.')
                if bound.on == "caption" and values["caption"] != sample.caption:
                    raise PacklakeError(
                        f'The transform changed the caption of "{sample.row["id"]}", so its entry in the cache '
                        f'"{bound.name}" would not belong to it. Change captions with Captions, or in SQL.'
                    )
                if not self._scatters:
                    values[bound.name] = decoder.entry(sample, locator)
        return window, values

    def _decode(self, decoder: Decoder, sample: Sample, place: int) -> tuple[Window, dict[str, Any]]:
        frames, transform, work = self._shape[2], self._output.transform, decoder.work

        def values_for(window: Window) -> dict[str, Any]:
            columns = {name: decoder.column(sample, bound, window) for name, bound in self._plan.columns.items()}
            return columns | {"caption": sample.caption}

        if not self._plan.reads_pixels:
            followed = any(bound.holds == "video" for bound in self._plan.columns.values())
            values = values_for(window := decoder.window(sample, frames, followed=followed))
            if transform:
                with work.timing("transform"):
                    values = _transformed(transform, sample, values, None)
            return window, values
        if self._pixels is None:
            window, picture = decoder.unresized(sample, frames, keep_jpegs=self._split == "read")
            return window, values_for(window) | {"pixels": picture}
        out = self._pixels[place]  # (3, T, H, W)
        levels, first_format = (np.empty(out.shape, np.uint8), RAW) if transform else (out, self._format)
        window = decoder.media(sample, frames, lambda t, frame: first_format.write(frame, levels[:, t]))
        values = values_for(window)
        if transform:
            with work.timing("transform"):
                pixels = torch.from_numpy(levels if self._plan.has_clips else levels[:, 0])
                values = _transformed(transform, sample, values, pixels)
            changed = values.pop("pixels").numpy().reshape(out.shape)
            for t in range(frames):
                self._format.write(changed[:, t], out[:, t])
        return window, values


def first_row(batch: Batch) -> Batch:
    """A batch of one, without the batch axis."""

    def first(value: Any) -> Any:
        return {key: first(entry) for key, entry in value.items()} if isinstance(value, dict) else value[0]

    return {key: value if key == "position" else first(value) for key, value in batch.items()}


def _transformed(
    transform: Transform, sample: Sample, values: dict[str, Any], pixels: torch.Tensor | None
) -> dict[str, Any]:
    sample_id, shape = sample.row["id"], None if pixels is None else pixels.shape
    given = ({} if pixels is None else {"pixels": pixels}) | {"id": sample_id, **values}
    try:
        returned = transform(given, sample.draws.generator("transform"))
    except Exception as error:
        error.add_note(f'The transform raised this for the sample "{sample_id}".')
        raise
    result = given if returned is None else returned
    if not isinstance(result, dict) or not isinstance(result.get("caption"), str):
        raise PacklakeError('The transform must return the sample: a dict with "pixels" and the text "caption".')
    changed = result.get("pixels")
    if shape and (not isinstance(changed, torch.Tensor) or changed.dtype != torch.uint8 or changed.shape != shape):
        raise PacklakeError(
            f'The transform must leave "pixels" a uint8 tensor of shape {tuple(shape)}. '
            "Use size=, dtype= and normalize= for those changes, or add a new key to the sample."
        )
    own = ("caption", "id", "pixels") if shape else ("caption", "id")
    if clashes := [key for key in result if key in BATCH_KEYS and key not in own]:
        raise PacklakeError(f'The transform added "{clashes[0]}", which the batch already has. Choose another key.')
    return {key: value for key, value in result.items() if key != "id"}


def geometry_of(
    originals: list[tuple[int, int]], crops: list[Crop], timing: list[tuple[int, float]] | None
) -> dict[str, torch.Tensor]:
    """`timing` holds each clip's first frame and rate."""
    rows = chain.from_iterable((*original, *crop[:4]) for original, crop in zip(originals, crops, strict=True))
    numbers = np.fromiter(rows, np.int64).reshape(-1, 6)
    names = ("original_width", "original_height", "resized_width", "resized_height", "left", "top")
    geometry = {name: torch.from_numpy(column.copy()) for name, column in zip(names, numbers.T, strict=True)}
    geometry["flipped"] = torch.from_numpy(np.array([crop.flipped for crop in crops], bool))
    if timing is not None:
        geometry["start_frame"] = torch.tensor([start for start, _ in timing])
        geometry["fps"] = torch.tensor([rate for _, rate in timing], dtype=torch.float32)
    return geometry


def _timing(filled: Filled) -> tuple[int, float]:
    clips, fps = filled.sample.clips, filled.sample.row["fps"]
    return int(filled.window.numbers[0]), clip_rate(clips, fps) if clips and fps else 0.0
