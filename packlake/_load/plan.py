"""All that is decided before a pixel is read: which rows an epoch holds, and each one's window, crop and caption."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import cache
from packlake._lake.blobs import Locator
from packlake._lake.schema import COMPUTED, LOCATOR, find_column, has_mark, is_text, visible
from packlake._lake.selection import Mix
from packlake._lake.storage import Storage
from packlake._load.catalog import Catalog
from packlake._load.column import BoundColumn, Column, bind_column
from packlake._plan.buckets import Bucket, Ints
from packlake._plan.captions import Captions, draw_caption
from packlake._plan.clips import RANDOM_START, Clips, available
from packlake._plan.crop import Crop, cover
from packlake._plan.draws import Draws
from packlake._plan.mixing import bucket_slots, quotas
from packlake._plan.options import Options


@dataclass(frozen=True)
class Recipe:
    """What a plan is made from."""

    mix: Mix
    options: Options
    columns: Mapping[str, Column]
    media: str
    seed: int
    shuffle: bool


class Part(NamedTuple):
    catalog: Catalog
    captions: Captions
    caption_columns: dict[str, str]
    """The name in `captions` → the lake's spelling."""
    media: str
    fetched: list[str]


class Sample(NamedTuple):
    """One use of one row."""

    row: dict[str, Any]
    locator: Locator
    """Of the original, or of a copy that is large enough."""
    storage: Storage
    part: int
    crop: Crop
    caption: str
    clips: Clips | None
    start: int
    draws: Draws


class Plan:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        catalogs = [_catalog(recipe, number) for number in range(len(recipe.mix.parts))]
        self.has_clips = any(catalog.options.clips for catalog in catalogs)
        self.columns: dict[str, BoundColumn] = {
            name: bind_column(name, column, catalogs) for name, column in recipe.columns.items()
        }
        blobs = list(dict.fromkeys(name for catalog in catalogs for name in _media_columns(catalog)))
        if not isinstance(recipe.media, str) or not find_column(recipe.media, blobs):
            raise PacklakeError(
                f"media={recipe.media!r} names no copies of the media; this lake has {listed(blobs)}. "
                "To make smaller copies: packlake shrink LAKE --size 512 --name small. "
                "Attached pictures go in columns=."
            )
        self.parts = [self._part(catalog, catalogs) for catalog in catalogs]
        pools = [pool for number, catalog in enumerate(catalogs) for pool in catalog.pools(number)]
        shares = quotas(pools, recipe.mix.weights, recipe.mix.epoch_size)
        self.buckets = bucket_slots(pools, shares, seed=recipe.seed, shuffle=recipe.shuffle)
        layout = [(str(pool.bucket), pool.part, pool.size, quota) for pool, quota in zip(pools, shares, strict=True)]
        text = json.dumps([layout, [catalog.digest for catalog in catalogs]])
        self.buckets_digest = xxhash.xxh3_64_hexdigest(text.encode())

    def at_versions(self, versions: Sequence[int]) -> Plan:
        mix = self.recipe.mix
        parts = tuple(part._at_version(version) for part, version in zip(mix.parts, versions, strict=True))
        return Plan(replace(self.recipe, mix=replace(mix, parts=parts)))

    @property
    def versions(self) -> list[int]:
        return [part._snapshot.version for part in self.recipe.mix.parts]

    def keep_cached(self) -> None:
        for part in self.recipe.mix.parts:
            cache.touch(part._entry)

    def samples(self, epoch: int, bucket: int, slots: Ints, shape: Bucket | None = None) -> list[Sample]:
        """What sits in these slots of a bucket; cropped to `shape` instead, if that is given."""
        picks = self.buckets[bucket].picks(epoch, slots)
        shape = shape or self.buckets[bucket].bucket
        samples: dict[int, Sample] = {}
        for number in {pick.part for pick in picks}:
            part = self.parts[number]
            places = [place for place, pick in enumerate(picks) if pick.part == number]
            entries = part.catalog.entries[[picks[place].entry for place in places]]
            rows = part.catalog.selection._rows.take(entries["row"].tolist(), part.fetched)
            for place, row, start in zip(places, rows, entries["start"].tolist(), strict=True):
                window = f"{start}+{shape.frames}" if row["media"]["kind"] == "video" else ""
                draws = Draws(self.recipe.seed, epoch, row["id"], window, picks[place].repeat)
                samples[place] = _sample(part, number, row, shape, start, draws)
        return [samples[place] for place in range(len(picks))]

    def _part(self, catalog: Catalog, catalogs: list[Catalog]) -> Part:
        captions = catalog.options.captions or Captions()
        # The dataset's own weights may name columns that only some lakes of a mix have.
        sharing = [other for other in catalogs if other.options.captions is catalog.options.captions]
        everywhere = list(dict.fromkeys(name for other in sharing for name in _text_columns(other)))
        for name in captions.weights:
            if not find_column(name, everywhere):
                choices = [
                    other for other in everywhere if other not in ("id", "source", "key", "kind", "format", "hash")
                ]
                raise PacklakeError(
                    f'Caption column "{name}" is not in this lake, or holds no text.{did_you_mean(name, choices)} '
                    f"Text columns: {listed(choices)}."
                )
        spelled = {name: own for name in captions.weights if (own := find_column(name, _text_columns(catalog)))}
        names = catalog.selection._rows.schema.names
        further = [own for column in self.columns.values() if column.name and (own := find_column(column.name, names))]
        video = ["fps", "duration", "_frame_index"] if self.has_clips else []
        media = find_column(self.recipe.media, _media_columns(catalog)) or "media"
        fetched = list(dict.fromkeys(["id", "media", media, *spelled.values(), *further, *video]))
        return Part(catalog, captions, spelled, media, fetched)


def _catalog(recipe: Recipe, number: int) -> Catalog:
    selection = recipe.mix.parts[number]
    options = recipe.options._replace(**selection._options)
    what = "The selection" if len(recipe.mix.parts) == 1 else f"Part {number} of the mix"
    if options.size is None:
        raise PacklakeError(f'{what} has no size. Give one, such as size=512, "832x480" or packlake.Buckets(512).')
    if not len(selection):
        raise PacklakeError(f"{what} is empty. {selection._why_empty()}")
    catalog = Catalog(selection, options)
    if not len(catalog.entries):
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in catalog.left_out.items())
        raise PacklakeError(f"{what} gives no samples, because every row is left out ({reasons}).")
    return catalog


def _media_columns(catalog: Catalog) -> list[str]:
    """Only a copy shows the same picture, so that the original can stand in for it."""
    schema = catalog.selection._snapshot.schema
    return ["media", *(field.name for field in schema if field.type == LOCATOR and has_mark(field, COMPUTED))]


def _text_columns(catalog: Catalog) -> list[str]:
    schema = catalog.selection._rows.schema
    return [name for name in visible(schema) if is_text(schema.field(name).type)]


def _sample(part: Part, number: int, row: dict[str, Any], shape: Bucket, start: int, draws: Draws) -> Sample:
    options, media = part.catalog.options, row["media"]
    x, y = (draws.uniform("crop x"), draws.uniform("crop y")) if options.crop == "random" else (0.5, 0.5)
    flipped = options.flip and draws.chance(0.5, "flip")
    crop = cover((media["width"], media["height"]), shape.width, shape.height, x=x, y=y, flipped=flipped)
    caption = draw_caption(part.captions, {name: row[own] for name, own in part.caption_columns.items()}, draws)
    if start == RANDOM_START and options.clips:
        facts = (np.array(fact) for fact in (media["frames"], row["fps"], row["duration"]))
        start = draws.below(int(available(options.clips, *facts)) - shape.frames + 1, "window")
    storage = part.catalog.selection._snapshot.storage
    copy = row[part.media]
    usable = copy and copy["kind"] == media["kind"] == "image"
    usable = usable and copy["width"] >= crop.resized_width and copy["height"] >= crop.resized_height
    return Sample(row, copy if usable else media, storage, number, crop, caption, options.clips, start, draws)
