"""Variants: a few fixed draws for each row, so that all which training can ask for can be computed beforehand.

They depend on the id alone. So one cache serves every seed, and more variants only add to fewer. A *view* is a sample's
crop, flip and window together.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packlake._errors import PacklakeError, check_whole
from packlake._plan.arrays import Ints
from packlake._plan.captions import Captions, augment_caption, caption_offers
from packlake._plan.clips import RANDOM_START
from packlake._plan.crop import Crops, covering_crops, fitting_crops
from packlake._plan.draws import Draws, uniforms
from packlake._plan.options import Options
from packlake._plan.zoom import Zoom, zoomed_crops

MAX_VARIANTS = 1000


def checked_variants(variants: object) -> int | None:
    """Return the option `variants` as a number or None, and refuse anything else."""
    count = None if variants is None else check_whole("variants", variants)
    if count and count > MAX_VARIANTS:
        raise PacklakeError(f"variants can be at most {MAX_VARIANTS:,}. For a fresh draw each time, leave it out.")
    return count


def variant_draws(sample_id: str, number: int) -> Draws:
    """Return the draws of a row's variant with this number."""
    return Draws(0, 0, sample_id, "variant", number)


def draw_views(
    options: Options, originals: Ints, outputs: Ints, starts: Ints, spare_frames: Ints, draws: Sequence[Draws]
) -> tuple[Crops, Ints]:
    """Return each sample's crop and the first frame of its window.

    `originals` and `outputs` are (N, 2) sizes. A start that is `RANDOM_START` is drawn from 0 to its `spare_frames`.
    """
    flipped = uniforms(draws, "flip") < 0.5 if options.flip else False
    if isinstance(options.crop, Zoom):
        crops = zoomed_crops(options.crop, originals, outputs, draws, flipped)
    elif options.crop == "pad":
        crops = fitting_crops(originals, outputs, flipped)
    else:
        where = [uniforms(draws, "crop x"), uniforms(draws, "crop y")] if options.crop == "random" else 0.5
        crops = covering_crops(originals, outputs, np.transpose(where), flipped)
    if (drawn := starts == RANDOM_START).any():
        starts = np.where(drawn, (uniforms(draws, "window") * (spare_frames + 1)).astype(np.int64), starts)
    return crops, starts


def count_views(options: Options, variants: int | None) -> int:
    """Return the number of a row's fixed views. Without variants those are the picture and its mirror image."""
    if not (options.flip or endless_views(options)):
        return 1
    return variants or 1 + options.flip


def fixed_captions(captions: Captions, variants: int | None, sample_id: str, texts: Mapping[str, Any]) -> list[str]:
    """Return every caption that a row can get, but for dropout. Those of the heaviest column come first."""
    offers = sorted(caption_offers(captions, texts), key=lambda offer: -offer[1]) or [("", 0, [""])]
    draws = [
        variant_draws(sample_id, number) for number in range(variants if variants and endless_captions(captions) else 1)
    ]
    return [
        augment_caption(captions, column, text, draw)
        for column, _, choices in offers
        for text in choices
        for draw in draws
    ]


def endless_views(options: Options) -> str | None:
    """Return the setting that gives a fresh view in every epoch unless there are variants, or None."""
    if isinstance(options.crop, Zoom):
        return "crop=Zoom()"
    if options.crop == "random":
        return 'crop="random"'
    return 'window="random"' if options.clips and options.clips.window == "random" else None


def endless_captions(captions: Captions) -> str | None:
    """Return the setting that gives a fresh caption in every epoch unless there are variants, or None."""
    if any(captions.prefix_rate.values()):
        return "prefix_rate"
    return next((name for name in ("shuffle_tags", "tag_dropout", "wildcards") if getattr(captions, name)), None)
