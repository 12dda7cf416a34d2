"""Taking one planned batch through reading, decoding and finishing. Every batch that packlake makes goes this way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from packlake._errors import BadSample
from packlake._lake.store.byte_ranges import is_linked
from packlake._load.column import MASK_KEY
from packlake._load.decoders.audio import read_audio
from packlake._load.decoders.cpu import CPU_DECODERS
from packlake._load.decoders.tensor import read_entries
from packlake._load.device.parcel import Parcel, Parcels, SealedParcel
from packlake._load.plan.batch_plan import BatchPlan, concatenate
from packlake._load.plan.blobs import is_video, media_of
from packlake._load.plan.state import describe_share
from packlake._load.run.stats import WorkTally
from packlake._load.stages.announce import fetch_ahead, may_wait_for_a_store
from packlake._load.stages.bars import inside_bars, picture_masks
from packlake._load.stages.buffers import Allocate
from packlake._load.stages.clips_ahead import ClipsAhead
from packlake._load.stages.collate import collate_rows
from packlake._load.stages.columns import ColumnReader
from packlake._load.stages.decode import PictureField, decode
from packlake._load.stages.faults import FailedSample
from packlake._load.stages.finish import RAW, Batch, geometry_of
from packlake._load.stages.pipeline import BatchJob, BatchResult, Pipeline
from packlake._load.stages.pixels import PixelLayout
from packlake._load.stages.read import PrefetchedBytes, VideoWindow, read
from packlake._load.stages.transform import check_beside_caches
from packlake._media.resample import Pixels
from packlake._plan.arrays import Ints
from packlake._plan.clips import Times, clip_rate, first_frame, source_frames
from packlake._plan.crop import each_crop
from packlake._plan.order.tokens import tokens_of

# A piece of a batch is about eight web photos: enough to hide its fixed costs, and few enough to share a batch evenly.
_PIECE_PIXELS = 3_000_000
# Samples this small spend most of their time in Python, where a second thread only fights over the GIL.
_LIGHT_PIXELS, _LIGHT_TENSOR_BYTES = 20_000, 64 << 10
# For the packets of as many clips as a batch has, or as there are threads. About four times as many are under way.
_PACKETS_AHEAD_BYTES = 256 << 20


class BatchMaker:
    """A BatchMaker makes one batch. Run all of `pieces()`, in any order and on any threads, and then `finish()`."""

    def __init__(self, pipeline: Pipeline, job: BatchJob, allocate: Allocate) -> None:
        self._pipeline, self._job, self._allocate = pipeline, job, allocate
        self._plan, self._output, self._samples = pipeline.plan, pipeline.output, job.samples
        self._format = RAW if pipeline.finished_on_device else self._output.pixel_format
        count, self._is_packed = len(job.samples), bool(job.share.buckets)
        self._runs = [(self._plan.buckets[bucket].bucket, rows) for bucket, rows in job.share.runs()]
        self._layout = PixelLayout(self._runs, has_clips=self._plan.has_clips, is_list=self._is_packed)
        on_cpu = self._plan.reads_pixels and not pipeline.device_decoders
        self._pixels = allocate((self._layout.size,), self._format.storage) if on_cpu else None
        self._parcels: list[SealedParcel] = []
        self._captions, self._first_frames = job.samples.captions.copy(), np.zeros(count, np.int64)
        self._values = np.full(count, {})  # per row: the further columns, and what a transform adds
        self._cached: Batch = {}
        self._faults: dict[int, BadSample] = {}
        self._tallies: list[WorkTally] = []
        self._clips: ClipsAhead | None = None
        pictures = self._plan.reads_pixels + sum(bound.is_picture for bound in self._plan.columns.values())
        stored = job.samples.read_from["width"] @ job.samples.read_from["height"] // count if pictures else 0
        self._pixels_each = [
            pictures * shape.frames * (int(stored) + shape.width * shape.height) for shape, _ in self._runs
        ]
        is_small = max(self._pixels_each) < _LIGHT_PIXELS and self._plan.tensor_bytes < _LIGHT_TENSOR_BYTES
        is_plain = not (self._output.transform or self._plan.audio)
        self.is_light = is_small and is_plain and not may_wait_for_a_store(self._plan, job.samples)
        """Whether the batch is best made on one thread, since it waits for neither a decoder nor a network."""

    def pieces(self, threads: int) -> list[Callable[[], None]]:
        """Start fetching the batch's blobs, and return the work before `finish`."""
        plan, samples, count = self._plan, self._samples, len(self._samples)
        if not self.is_light:
            self._clips = fetch_ahead(plan, samples, _PACKETS_AHEAD_BYTES // max(count, threads))
        threads = 1 if self.is_light else threads
        piece_pixels = _PIECE_PIXELS * (4 if len(self._pipeline.device_decoders) > 1 else 1)  # those only read
        fills = []
        if plan.reads_pixels or plan.has_clips or plan.columns or plan.pads or self._output.transform:
            for (rows, _, _), pixels in zip(self._layout.runs, self._pixels_each, strict=True):
                step = max(1, min(-(-count // threads), piece_pixels // (pixels or 1)))
                pieces = (slice(first, min(first + step, rows.stop)) for first in rows[::step])
                fills += [
                    partial(self._fill, samples if piece == slice(0, count) else samples[piece], piece.start)
                    for piece in pieces
                ]
        return [self._read_caches, *fills] if plan.caches else list(fills)

    def finish(self) -> BatchResult:
        """Deal with the samples that could not be read, and put the batch together."""
        failures = self._replace_failed() if self._faults else {}
        work = WorkTally()
        for tally in self._tallies:
            work.add(tally)
        work.add({"batches": 1, "samples": len(self._samples), "failed": len(failures)})
        with work.timing("collate"):
            batch = self._collate(list(failures) if self._output.faults else []) if len(self._samples) else {}
        return BatchResult(batch, self._job.after, work, failures)

    def _fill(self, samples: BatchPlan, first: int) -> None:
        """Read, decode and finish the rows from `first` on, which hold these samples and are of one bucket."""
        self._tallies.append(work := WorkTally())
        rows, plan = slice(first, first + len(samples)), self._plan
        levels = None
        with work.timing("decode"):
            if self._pixels is not None:
                is_raw = self._format.dtype == torch.uint8
                target = self._layout.block(self._pixels, first, len(samples))
                levels = target if is_raw else np.empty(target.shape, np.uint8)
            with work.timing("read"):
                fetched = self._clips.take(range(first, first + len(samples))) if self._clips else {}
            windows, faults = self._decode_media(samples, first, levels, work, fetched)
            if plan.columns or plan.pads:
                faults = self._read_columns(samples, rows, windows, work, fetched) | faults
            if plan.audio:
                sounds, audio_faults = read_audio(samples, windows, plan.audio, work, fetched)
                self._values[rows] = [
                    row | {"audio": sound} for row, sound in zip(self._values[rows], sounds, strict=True)
                ]
                faults = audio_faults | faults
            if self._output.transform:
                with work.timing("transform"):
                    for row in sorted(set(range(len(samples))) - faults.keys()):
                        self._transform(samples, row, first + row, None if levels is None else levels[row])
            if levels is not None and not is_raw:
                self._format.write(levels, target)
        work["decode"] -= work["read"] + work["transform"]
        self._faults |= {first + row: error for row, error in faults.items()}

    def _read_columns(
        self,
        samples: BatchPlan,
        rows: slice,
        windows: dict[int, VideoWindow],
        work: WorkTally,
        fetched: PrefetchedBytes,
    ) -> dict[int, BadSample]:
        """Read the samples' further columns and make their masks. Return what failed."""
        plan, background, dtype = self._plan, self._output.background, self._output.pixel_format.dtype
        reader = ColumnReader(samples, windows, background, dtype, plan.has_clips, work, fetched)
        columns = {name: reader.values(bound) for name, bound in plan.columns.items()}
        if plan.pads:
            columns[MASK_KEY] = picture_masks(samples.crops, samples.bars, has_clips=plan.has_clips)
        self._values[rows] = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return reader.faults

    def _decode_media(
        self, samples: BatchPlan, first: int, levels: Pixels | None, work: WorkTally, fetched: PrefetchedBytes
    ) -> tuple[dict[int, VideoWindow], dict[int, BadSample]]:
        """Decode the samples' own pictures, if those are wanted. Return their videos' windows, and what failed."""
        plan, rows = self._plan, np.arange(len(samples))
        if not plan.reads_pixels:
            # Which frames a window has follows from metadata, unless they are chosen by time or followed by a video.
            followed = any(bound.holds == "video" for bound in plan.columns.values())
            videos = np.flatnonzero(is_video(samples.read_from) & plan.has_clips).tolist()
            for row in videos:
                self._first_frames[first + row] = first_frame(samples.clips[row], samples.starts[row], samples.fps[row])
            rows = np.array([row for row in videos if followed or samples.clips[row].fps], np.int64)
            if not len(rows):
                return {}, {}

        def choose(number: int, seconds: Times) -> Any:
            row = rows[number]
            return source_frames(
                samples.clips[row], samples.starts[row], samples.frames[row], samples.fps[row], seconds
            )

        locators = samples.read_from if plan.reads_pixels else samples.read_from[rows]
        blobs = read(locators, samples.frame_indexes[rows], choose, work, fetched)
        if plan.reads_pixels:
            background, crops = self._output.background, each_crop(samples.crops, samples.originals)
            parcel = Parcel(first, crops, int(samples.frames[0]))
            canvases: Pixels | list[Pixels] | None = levels
            if levels is not None and plan.pads:
                canvases = inside_bars(levels, samples.crops, samples.bars, background)
            canvas = parcel.canvas if canvases is None else canvases.__getitem__
            pictures = PictureField(locators, blobs, crops, background, canvas, parcel)
            decode(pictures, (*self._pipeline.device_decoders, *CPU_DECODERS))
            if levels is None:
                self._parcels.append(parcel.seal(blobs.buffer, self._allocate))
        for number, window in blobs.windows.items():
            self._first_frames[first + rows[number]] = window.numbers[0]
        windows = {int(rows[number]): window for number, window in blobs.windows.items()}
        return windows, {int(rows[number]): error for number, error in blobs.faults.items()}

    def _transform(self, samples: BatchPlan, row: int, place: int, levels: Pixels | None) -> None:
        """Apply the user's transform to one `row` of `samples`, which has this `place` in the batch."""
        assert self._output.transform is not None
        sample_id, caption = samples.ids[row], samples.captions[row]
        pixels = None if levels is None else levels if self._plan.has_clips else levels[:, 0]
        sample = {} if pixels is None else {"pixels": torch.from_numpy(pixels.copy())}
        sample |= {"id": sample_id, **self._values[place], "caption": caption}
        values = self._output.transform.apply(sample, samples.draws[row])
        if pixels is not None:
            pixels[:] = values.pop("pixels").numpy()
        check_beside_caches(values, sample_id, caption, self._plan.caches)
        self._captions[place], self._values[place] = values.pop("caption"), values

    def _read_caches(self) -> None:
        """Read the entries of all samples from each cache."""
        self._tallies.append(work := WorkTally())
        with work.timing("read"):
            for bound in self._plan.caches:
                locators = self._samples.cached[bound.name]
                buckets = self._job.share.row_buckets()[: len(locators)]  # only a batch of one bucket loses rows
                as_lists = self._is_packed and bound.is_ragged
                stacked, faults = read_entries(bound, locators, buckets, self._allocate, as_lists=as_lists)
                self._cached |= stacked
                self._faults |= faults
                work["bytes_read"] += sum(locators["size"].tolist())

    def _replace_failed(self) -> dict[int, list[FailedSample]]:
        """Send the rows that failed back to the plan, for stand-ins or to be left out, until none fails."""
        policy, failures = self._output.faults, dict[int, list[FailedSample]]()
        stand_ins: dict[int, Iterator[BatchPlan]] = {}
        planned_rows = np.arange(len(self._samples))
        while self._faults:
            faults, self._faults = dict(sorted(self._faults.items())), {}
            for row, error in faults.items():
                failures.setdefault(int(planned_rows[row]), []).append(FailedSample(self._samples.ids[row], str(error)))
            if policy:
                for row in faults:
                    linked = self._has_linked_files(self._samples[[row]])
                    policy.check_replaceable(self._plan, failures[row][-1], is_linked=linked)
                    share = self._job.share._replace(bucket=self._job.share.row_buckets()[row])
                    stand_ins_of_row = stand_ins.setdefault(
                        row, policy.stand_ins(self._plan, share, self._job.samples[[row]])
                    )
                    stand_in = policy.next_stand_in(stand_ins_of_row, failures[row])
                    self._samples = concatenate([self._samples[:row], stand_in, self._samples[row + 1 :]])
                    self._captions[row], self._values[row], self._first_frames[row] = stand_in.captions[0], {}, 0
                    self._fill(stand_in, row)
            else:
                kept = np.delete(np.arange(len(self._samples)), list(faults))
                self._keep_rows(kept)
                planned_rows = planned_rows[kept]
            if len(self._samples):
                self._read_caches()
        return failures

    def _keep_rows(self, rows: Ints) -> None:
        """Leave the other rows out of a batch of one shape."""
        if self._pixels is not None:
            self._pixels = self._layout.block(self._pixels, 0, len(self._samples))[rows].ravel()
        self._layout = PixelLayout([(self._runs[0][0], len(rows))], has_clips=self._plan.has_clips)
        self._samples, self._captions = self._samples[rows], self._captions[rows]
        self._values, self._first_frames = self._values[rows], self._first_frames[rows]

    def _has_linked_files(self, samples: BatchPlan) -> bool:
        return any(is_linked(pack) for _, locators in media_of(self._plan, samples) for pack in locators["pack"])

    def _collate(self, replaced: list[int]) -> Batch:
        """Return the batch, in which these rows are marked as stand-ins."""
        plan, samples, share, picture_formats = (
            self._plan,
            self._samples,
            self._job.share,
            self._pipeline.picture_formats,
        )
        batch: Batch = {}
        if self._pixels is not None:
            batch["pixels"] = self._layout.pixels(torch.from_numpy(self._pixels).view(self._format.dtype))
        elif plan.reads_pixels:
            batch["pixels"] = Parcels(self._layout, samples.crops, samples.bars, self._parcels)
        batch |= {"caption": self._captions.tolist(), "id": samples.ids.tolist()}
        if not plan.by_shape:
            pairs = zip(samples.clips.tolist(), samples.fps.tolist(), strict=True) if plan.has_clips else ()
            rates = [clip_rate(clips, fps) if clips and fps else 0.0 for clips, fps in pairs]
            batch["geometry"] = geometry_of(samples.originals, samples.crops, samples.bars, self._first_frames, rates)
        failed = np.zeros(len(samples), bool)
        failed[replaced] = True
        batch |= {
            "padding": torch.from_numpy(np.arange(len(samples)) >= share.fresh),
            "failed": torch.from_numpy(failed),
            "part": torch.from_numpy(samples.parts.copy()),
            "position": describe_share(plan, share),
            **self._cached,
        }
        if self._is_packed and (tokens := self._output.tokens):
            lengths = [tokens_of(tokens, bucket) for bucket, count in self._runs for _ in range(count)]
            batch["cu_seqlens"] = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
            batch["max_seqlen"] = max(lengths)
        batch |= collate_rows(self._values.tolist(), plan, picture_formats, is_packed=self._is_packed)
        return batch if self._pipeline.finished_on_device else picture_formats.apply(batch)
