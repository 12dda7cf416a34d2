"""A few fixed draws for each row, so that all which training can ask for can be computed beforehand.

They depend on the id alone. So one cache serves every seed, and more variants only add to fewer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from packlake._errors import PacklakeError, check_whole
from packlake._plan.buckets import Bucket
from packlake._plan.captions import Captions, augment, offered
from packlake._plan.clips import RANDOM_START, available
from packlake._plan.crop import Crop, cover
from packlake._plan.draws import Draws
from packlake._plan.options import Options

MAX_VARIANTS = 1000


def checked_variants(variants: object) -> int | None:
    count = None if variants is None else check_whole("variants", variants)
    if count and count > MAX_VARIANTS:
        raise PacklakeError(f"variants can be at most {MAX_VARIANTS:,}. For a fresh draw each time, leave it out.")
    return count


def variant(sample_id: str, number: int) -> Draws:
    return Draws(0, 0, sample_id, "variant", number)


def draw_view(options: Options, row: Mapping[str, Any], shape: Bucket, start: int, draws: Draws) -> tuple[Crop, int]:
    """The crop, and the first frame of the window."""
    media = row["media"]
    x, y = (draws.uniform("crop x"), draws.uniform("crop y")) if options.crop == "random" else (0.5, 0.5)
    flipped = options.flip and draws.chance(0.5, "flip")
    crop = cover((media["width"], media["height"]), shape.width, shape.height, x=x, y=y, flipped=flipped)
    if start == RANDOM_START and options.clips:
        facts = (np.array(fact) for fact in (media["frames"], row["fps"], row["duration"]))
        start = draws.below(int(available(options.clips, *facts)) - shape.frames + 1, "window")
    return crop, start


def count_views(options: Options, variants: int | None) -> int:
    if not (options.flip or endless_views(options)):
        return 1
    return variants or 1 + options.flip


def fixed_view(
    options: Options, variants: int | None, row: Mapping[str, Any], shape: Bucket, start: int, number: int
) -> tuple[Crop, int]:
    """One of `count_views`. Without variants those are the picture and its mirror image."""
    crop, start = draw_view(options, row, shape, start, variant(row["id"], number))
    return crop._replace(flipped=bool(number)) if options.flip and not variants else crop, start


def fixed_captions(captions: Captions, variants: int | None, sample_id: str, texts: Mapping[str, Any]) -> list[str]:
    """All that a row can get, but for dropout. Those of the heaviest column come first."""
    offers = sorted(offered(captions, texts), key=lambda offer: -offer[1]) or [("", 0, [""])]
    draws = [variant(sample_id, number) for number in range(variants if variants and endless_captions(captions) else 1)]
    return [augment(captions, column, text, own) for column, _, listed in offers for text in listed for own in draws]


def endless_views(options: Options) -> str | None:
    """The setting that draws afresh in every epoch, unless there are variants."""
    if options.crop == "random":
        return 'crop="random"'
    return 'window="random"' if options.clips and options.clips.window == "random" else None


def endless_captions(captions: Captions) -> str | None:
    if any(captions.prefix_rate.values()):
        return "prefix_rate"
    return next((name for name in ("shuffle_tags", "tag_dropout", "wildcards") if getattr(captions, name)), None)
