"""`packlake.Dataset`: batches on the calling thread. Its arguments are checked and planned in `base_dataset.py`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from packlake._errors import (
    NoLength,
    checked_index,
)
from packlake._lake.store.storage import PathLike
from packlake._load.base_dataset import BaseDataset
from packlake._load.plan import ranks, state
from packlake._load.plan.plan import Plan
from packlake._load.recipes.read import read_recipe
from packlake._load.recipes.toml import read_toml
from packlake._load.run.iterator import DatasetIterator
from packlake._load.run.passes import plan_and_make_batch
from packlake._load.run.trainers import let_lightning_set_epochs
from packlake._load.stages.collate_function import CollateFunction
from packlake._load.stages.finish import Batch, PixelFormat, first_row
from packlake._load.stages.pipeline import OutputSettings, Pipeline
from packlake._load.stages.transform import SeededTransform
from packlake._plan.order.schedule import RankShare


class Dataset(BaseDataset, IterableDataset[Any]):
    """A Dataset gives finished batches on the CPU, alone or in `DataLoader(dataset, batch_size=None, num_workers=n)`.

    `Loader` gives the same batches faster. A finished pass is followed by the next epoch, unless `set_epoch` chooses.

    Args:
        selection: the rows to load, from `Lake.select` or `mix`.
        batch_size: the samples of one rank's batch: a number, a function of the `Bucket`, or `Tokens` for batches of
            different shapes. None yields single rows for PyTorch to batch.
        size: 512, "832x480" or `Buckets`. A picture is scaled to cover it and then cropped. Samples that are tensors
            take no size, and are batched by their shapes.
        crop: "center" or "random"; `Zoom()` for a random scale and aspect; or "pad", which keeps the whole picture,
            fills the rest of the output with `background`, and adds `pixels_mask`.
        trim_borders: leave out the black borders that `measure` has found. Buckets and crops go by what is inside.
        flip: mirror half of the samples.
        captions: a `Captions`; by default an even choice between `caption` and `captions`, as they are.
        clips: a `Clips`, which says what frames of videos to use. Without it, videos are left out.
        columns: further columns: a list of names, or a dict of output name → `Column`.
        transform: `fn(sample, rng)`, called on each cropped uint8 sample, which it returns. `rng` and torch's random
            functions are seeded for that sample.
        collate: `fn(batch)`, called on each finished batch, to tokenise or to make a tuple. The loop gets what it
            returns. A `Loader` calls it on a thread of its own, in order, with the tensors already on the device.
        dtype: torch.float32, float16 or bfloat16; torch.uint8 gives raw levels. A name such as "uint8" will do too.
        normalize: (mean, std), each one number or three; None gives values from 0 to 1.
        background: the colour of bars and under transparent pixels: a name, "#rrggbb" or (r, g, b).
        media: the column of smaller copies to read (see `packlake shrink`), wherever the copy is large enough. None
            reads no media, and the batch has no `pixels`.
        derived: caches to read, each with its revision, as in {"vae": "v1"}; see `derive`.
        variants: limit each row's random crops, flips, windows and caption augmentations to this many fixed draws.
        shuffle: False keeps the selection's order within each bucket. "blocks" is for small samples on object storage:
            it deals runs of neighbours to the ranks, to be read by one request each, and mixes those in memory.
        seed: decides the order and every random draw. It must be the same on every rank.
        frozen: every epoch has the same order, crops and captions, as validation needs.
        endless: a pass goes on from epoch to epoch without end, and the dataset has no length.
        remainder: a bucket's last batch is "short", filled with marked repeats ("pad"), or dropped ("drop").
        same_bucket: all ranks get the same bucket at each step.
        rank: this process's data-parallel rank; by default torch.distributed's or torchrun's.
        world_size: the number of data-parallel ranks.
        max_failures: how many unreadable samples in a row are replaced before that is an error.
        max_failed_share: the share of the selected rows that may be unreadable before that is an error.

    Batch:
        pixels: `(B, 3, H, W)`, or `(B, 3, T, H, W)` with `clips`; by default float32 from -1 to 1. With `Tokens` it is
            a list, and with `media=None` it is absent.
        caption: a list with each sample's final text.
        id: a list of the samples' ids.
        geometry: a dict of `(B,)` tensors: `original_width`, `original_height`, `resized_width`, `resized_height`,
            `left`, `top` and `flipped`. `left` and `top` count in the resized picture, before the flip. With `clips` it
            also has `start_frame`, the first frame's number in the file, and the clip's `fps`, which is 0 for an image.
        padding: `(B,)` bool: the sample is a repeat that only fills a batch or a step.
        failed: `(B,)` bool: the sample stands in for an unreadable one.
        part: `(B,)`: the number of the sample's part of the mix.
        position: a JSON-able value, from which `batch_at` makes this batch again.
        pixels_mask: with `crop="pad"`: false on the bars; `(B, 1, H, W)`, or `(B, 1, 1, H, W)` with `clips`.
        audio: with `Clips(audio=)`: `(B, channels, samples)` float32, for exactly each clip's time.
        audio_length: with `audio`: `(B,)`, how many of those samples are each clip's own; the rest are zeros.
        silent: with `audio`: `(B,)` bool: the clip's sound is all zeros, as for a video without any.
        cu_seqlens: with `Tokens`: `(B + 1,)` int32: where each sample starts in the sequence, and where the last ends.
        max_seqlen: with `Tokens`: the tokens of the longest sample, as an int.
        tensor: in place of `pixels`, for samples that are tensors: stacked, or a dict if the files hold several.
        NAME: each of `columns`, and each cache of `derived`. One that is padded comes with `NAME_mask`.
    """

    @classmethod
    def from_config(cls, path: PathLike, **settings: Any) -> Dataset:
        """Build the dataset that a TOML recipe describes.

        Args:
            path: the recipe's file.
            settings: keys that add to the recipe's or replace them, in the parts of a mix too.
        """
        recipe = read_toml(path)
        selection, settings = read_recipe(recipe, settings)
        with recipe.at():
            return cls(selection, **settings)

    def __len__(self) -> int:
        """Return the steps of an epoch, which are the same on every rank and in every epoch."""
        let_lightning_set_epochs(self, sys._getframe().f_back)
        if self._endless:
            raise NoLength("An endless Dataset has no length. explain().steps gives the steps of one epoch.")
        schedule = self._schedule()
        return schedule.steps_left(schedule.start_of(0))

    def __getitem__(self, index: int) -> Any:
        """Return this rank's batch at one step of the next pass, or with `batch_size=None` its sample.

        `torch.utils.data.Subset(dataset, range(len(dataset)))` is a map-style dataset, which takes any sampler.

        Args:
            index: the step. A negative one counts from the end.
        """
        if not self._given_coordinates:
            ranks.refuse_indexing(self._coordinates)
        epoch, schedule = self._plan.settings.drawn_as(self._epoch.current), self._schedule()
        step = schedule.step_at(epoch, checked_index(index, schedule.steps_left(schedule.start_of(epoch))))
        return self._batch_of(self._plan, schedule.share(step, self._coordinates.rank))

    def __iter__(self) -> Iterator[Any]:
        workers_pass = self._epoch.begin_pass()
        self._check_before_reading(self._schedule().start_of(workers_pass.epoch))
        return DatasetIterator(self, workers_pass, self._output, self._delivered)

    def batch_at(self, position: Mapping[str, Any]) -> Any:
        """Make an earlier batch again, of whichever rank, with the captions that it had then.

        Args:
            position: its `batch["position"]`.
        """
        return self._batch_of(*state.find_share(self._plan, position))

    @cached_property
    def _output(self) -> OutputSettings:
        """The arguments that shape the batches, in the form that the pipeline takes."""
        return OutputSettings(
            PixelFormat.of(self._number_format),
            self._plan.settings.background,
            None if self._transform is None else SeededTransform(self._transform),
            self._fault_policy,
            self._tokens,
        )

    @cached_property
    def _collate(self) -> CollateFunction | None:
        """The user's `collate`, seeded for each batch, if there is one."""
        function = self._collate_function
        return None if function is None else CollateFunction(function, self._plan.settings.seed)

    def _batch_of(self, plan: Plan, share: RankShare) -> Any:
        return self._delivered(plan_and_make_batch(Pipeline(plan, self._output), share).batch)

    def _delivered(self, batch: Batch) -> Any:
        """Return what the user's loop gets of a batch."""
        if self._collate:
            return self._collate(batch)
        return first_row(batch) if self._single_rows else batch
