"""Datasets over tests/data/format1/reference that use every random draw, and a record of what they give."""

import hashlib

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

import packlake
from packlake import Buckets, Captions, Clips, Column, Dataset

DAMAGED = "in/007.jpg"
CAPTIONS = Captions(
    {"caption": 0.5, "caption_long": 0.2, "captions": 0.3},
    prefix_rate=0.5,
    dropout=0.1,
    shuffle_tags=True,
    keep_tags=1,
    tag_dropout=0.2,
    wildcards=True,
    trigger="sks",
)
AUGMENTED = {"crop": "random", "flip": True, "captions": CAPTIONS, "dtype": torch.uint8, "seed": 11}
FIXED = {"batch_size": 3, "size": Buckets(24), "clips": Clips([1, 5], window="random"), "variants": 3} | AUGMENTED
CACHES = {"vae": "1", "text": "1"}


def note_draw(sample, rng):
    return sample | {"drawn": int(rng.integers(1 << 30))}


def datasets(lake):
    """By name, a function that builds each."""
    stills, videos = lake.select("kind = 'image'"), lake.select("kind = 'video'")
    parts = [
        (lake.select("kind = 'image' AND n % 2 = 0").repeat(2), 0.5),
        (stills.options(size=16, crop="center"), 0.2),
        (videos.options(clips=Clips([3, 9], window="random", lengths="all", fps=10)), 0.3),
    ]
    mixed = {"size": Buckets(32), "clips": Clips([1, 5]), "rank": 1, "world_size": 2} | AUGMENTED
    columns = {"n": "n", "mask": Column("mask", mode="L", default=1), "small": Column("mask", size=8, default=0)}
    windows = Clips(5, window="uniform", count=3, frame_step=2)
    return {
        "mix": lambda: Dataset(packlake.mix(parts, epoch_size=50), batch_size=3, **mixed),
        "same bucket": lambda: Dataset(packlake.mix(parts), batch_size=2, same_bucket=True, remainder="pad", **mixed),
        "many slots": lambda: Dataset(
            packlake.mix([(stills, 1)], epoch_size=1500), batch_size=4, size=8, rank=3, world_size=125, **AUGMENTED
        ),
        "columns": lambda: Dataset(
            stills, batch_size=5, size="24x16", columns=columns, transform=note_draw, **AUGMENTED
        ),
        "windows": lambda: Dataset(videos, batch_size=2, size=16, clips=windows, **AUGMENTED),
        "variants": lambda: Dataset(lake.select(), **FIXED),
        "caches": lambda: Dataset(lake.select(), media=None, derived=CACHES, **FIXED),
    }


def record(batch):
    """All but the pictures as JSON, and the pictures at 4 by 4 pixels."""
    pictures = [
        adaptive_avg_pool2d(batch[key].flatten(0, -3).float(), 4).round().byte().numpy().ravel()
        for key in ("pixels", "mask", "small")
        if key in batch
    ]
    return _as_json(batch), np.concatenate([np.empty(0, np.uint8), *pictures])


def _as_json(value, key=""):
    if isinstance(value, dict):
        return {name: _as_json(entry, name) for name, entry in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    about = f"{value.dtype} {list(value.shape)}"
    if key in ("pixels", "mask", "small"):
        return about
    return [about, value.tolist() if value.ndim == 1 else hashlib.md5(value.numpy().tobytes()).hexdigest()]
