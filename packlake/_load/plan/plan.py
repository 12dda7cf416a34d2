"""All that is decided before a pixel is read: which rows an epoch holds, and each one's window, crop and caption."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash
from numpy.typing import NDArray

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.schema import COMPUTED, LOCATOR, find_column, has_mark, is_text, visible
from packlake._lake.selection import Mix, Selection
from packlake._lake.store import cache
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import Storage
from packlake._load.caches.derived import BoundCache
from packlake._load.column import BoundColumn, Column, bind_column
from packlake._load.plan.catalog import Catalog, count_kind
from packlake._load.plan.shapes import ShapeCatalog
from packlake._load.stages.scatter import can_scatter
from packlake._media.colour import Colour
from packlake._plan.buckets import Bucket, Ints
from packlake._plan.captions import Captions, draw_caption
from packlake._plan.clips import Clips
from packlake._plan.crop import Crop
from packlake._plan.draws import Draws
from packlake._plan.mixing import bucket_slots, quotas
from packlake._plan.options import Options
from packlake._plan.variants import draw_view, fixed_captions, fixed_view, variant

_NO_CROP = Crop(0, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Settings:
    """What a plan is made from."""

    mix: Mix
    options: Options
    columns: Mapping[str, Column]
    media: str | None
    seed: int
    shuffle: bool
    background: Colour
    variants: int | None = None
    derived: Mapping[str, str] = field(default_factory=dict)
    """Cache → revision."""


class Part(NamedTuple):
    catalog: Catalog
    captions: Captions
    caption_columns: dict[str, str]
    """The name in `captions` → the lake's spelling."""
    media: str
    fetched: list[str]

    def texts(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: row[own] for name, own in self.caption_columns.items()}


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
    cached: list[Locator]
    """Its entry in each of the plan's caches."""


class Plan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.by_shape = _lacks_pictures(settings)
        self.reads_pixels = settings.media is not None and not self.by_shape
        columns = dict(settings.columns)
        if (
            self.by_shape
            and settings.media
            and not any((one.name or "").lower() == "media" for one in columns.values())
        ):
            columns.setdefault("tensor", Column("media"))
        catalogs = [_catalog(settings, n, columns if self.by_shape else None) for n in range(len(settings.mix.parts))]
        self.has_clips = any(catalog.options.clips for catalog in catalogs)
        self.columns: dict[str, BoundColumn] = {
            name: bind_column(name, column, catalogs) for name, column in columns.items()
        }
        if self.by_shape and (
            aligned := [key for key, one in self.columns.items() if one.is_picture and one.column.align]
        ):
            raise PacklakeError(
                f'Column "{aligned[0]}" holds pictures, and without size= there is no crop for it to share. '
                "Give the dataset or the Column a size."
            )
        blobs = list(dict.fromkeys(name for catalog in catalogs for name in _media_columns(catalog)))
        if settings.media is not None and not (isinstance(settings.media, str) and find_column(settings.media, blobs)):
            raise PacklakeError(
                f"media={settings.media!r} names no copies of the media; this lake has {listed(blobs)}. "
                "To make smaller copies: packlake shrink LAKE --size 512 --name small. "
                "Attached pictures go in columns=."
            )
        self.parts = [self._part(catalog, catalogs) for catalog in catalogs]
        pools = [pool for number, catalog in enumerate(catalogs) for pool in catalog.pools(number)]
        shares = quotas(pools, settings.mix.weights, settings.mix.epoch_size)
        self.buckets = bucket_slots(pools, shares, seed=settings.seed, shuffle=settings.shuffle)
        layout = [(str(pool.bucket), pool.part, pool.size, quota) for pool, quota in zip(pools, shares, strict=True)]
        text = json.dumps([layout, [catalog.digest for catalog in catalogs]])
        self.buckets_digest = xxhash.xxh3_64_hexdigest(text.encode())
        self.caches = [BoundCache(self, name, revision) for name, revision in settings.derived.items()]
        self.can_scatter = all(can_scatter(self.storage(number)) for number in range(len(self.parts)))
        for bound in (bound for bound in self.caches if bound.on == "pixels"):
            for number, part in enumerate(self.parts):
                part.fetched[:] = dict.fromkeys([*part.fetched, *bound.keys[number].fetched])

    def at_versions(self, versions: Sequence[int]) -> Plan:
        mix = self.settings.mix
        parts = tuple(part._at_version(version) for part, version in zip(mix.parts, versions, strict=True))
        return Plan(replace(self.settings, mix=replace(mix, parts=parts)))

    @property
    def versions(self) -> list[int]:
        return [part._snapshot.version for part in self.settings.mix.parts]

    def keep_cached(self) -> None:
        for part in self.settings.mix.parts:
            cache.touch(part._entry)
        for bound in self.caches:
            for lookup in bound.lookups.values():
                lookup.keep_cached()

    @property
    def tensor_bytes(self) -> int:
        """The most that a sample's cached or ready-made tensors take."""
        cached = sum(max(lookup.largest_bytes for lookup in bound.lookups.values()) for bound in self.caches)
        return cached + max(part.catalog.largest_bytes for part in self.parts)

    def storage(self, part: int) -> Storage:
        return self.settings.mix.parts[part]._snapshot.storage

    def parts_by_lake(self) -> list[list[int]]:
        lakes: dict[Storage, list[int]] = {}
        for number in range(len(self.parts)):
            lakes.setdefault(self.storage(number), []).append(number)
        return list(lakes.values())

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
                draws = Draws(self.settings.seed, epoch, row["id"], window, picks[place].repeat)
                samples[place] = self._drawn(number, row, shape, start, draws)
            self._look_up([samples[place] for place in places], shape)
        return [samples[place] for place in range(len(picks))]

    def fixed_samples(self, needs: NDArray[Any]) -> list[Sample]:
        """The views that these needs of one bucket name, each with the row's first caption."""
        samples, variants, shape = [], self.settings.variants, self.buckets[needs["bucket"][0]].bucket
        for (number, choice), (row, start) in zip(needs[["part", "choice"]].tolist(), self.rows_of(needs), strict=True):
            part, options = self.parts[number], self.parts[number].catalog.options
            crop, start = (_NO_CROP, 0) if self.by_shape else fixed_view(options, variants, row, shape, start, choice)
            caption = fixed_captions(part.captions, 1, row["id"], part.texts(row))[0]
            samples.append(self._sample(number, row, crop, caption, start, variant(row["id"], choice)))
            self._look_up(samples[-1:], shape)
        return samples

    def rows_of(self, needs: NDArray[Any]) -> list[tuple[dict[str, Any], int]]:
        """The row of each, with its hash, and the start of its entry's window."""
        found: dict[int, tuple[dict[str, Any], int]] = {}
        for number in set(needs["part"].tolist()):
            part, places = self.parts[number], (needs["part"] == number).nonzero()[0]
            entries = part.catalog.entries[needs["entry"][places]]
            rows = part.catalog.selection._rows.take(entries["row"].tolist(), list({*part.fetched, "hash"}))
            found |= zip(places.tolist(), zip(rows, entries["start"].tolist(), strict=True), strict=True)
        return [found[place] for place in range(len(needs))]

    def _look_up(self, samples: list[Sample], shape: Bucket) -> None:
        """They are of one part."""
        for bound in self.caches:
            for sample, locator in zip(samples, bound.locators(samples, shape.frames), strict=True):
                sample.cached.append(locator)

    def _drawn(self, number: int, row: dict[str, Any], shape: Bucket, start: int, draws: Draws) -> Sample:
        part, of_view, of_caption = self.parts[number], draws, None
        if variants := self.settings.variants:
            of_view = variant(row["id"], draws.below(variants, "variant"))
            of_caption = variant(row["id"], draws.below(variants, "caption variant"))
        crop, start = (_NO_CROP, 0) if self.by_shape else draw_view(part.catalog.options, row, shape, start, of_view)
        return self._sample(
            number, row, crop, draw_caption(part.captions, part.texts(row), draws, of_caption), start, draws
        )

    def _sample(self, number: int, row: dict[str, Any], crop: Crop, caption: str, start: int, draws: Draws) -> Sample:
        catalog, media, copy = self.parts[number].catalog, row["media"], row[self.parts[number].media]
        usable = copy and copy["kind"] == media["kind"] == "image"
        usable = usable and copy["width"] >= crop.resized_width and copy["height"] >= crop.resized_height
        storage = catalog.selection._snapshot.storage
        return Sample(
            row, copy if usable else media, storage, number, crop, caption, catalog.options.clips, start, draws, []
        )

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
        media = find_column(self.settings.media or "media", _media_columns(catalog)) or "media"
        fetched = list(dict.fromkeys(["id", "media", media, *spelled.values(), *further, *video]))
        return Part(catalog, captions, spelled, media, fetched)


def _lacks_pictures(settings: Settings) -> bool:
    """Without a size, rows are batched by the shapes of their tensors: if they are tensors, or no media is read."""
    parts = settings.mix.parts
    if any(options.size or options.clips for options in (settings.options._replace(**part._options) for part in parts)):
        return False
    return settings.media is None or all(count_kind(part, "media", "tensor") == len(part) for part in parts)


def _shaped(selection: Selection, columns: Mapping[str, Column]) -> list[tuple[str, str, bool]]:
    schema = selection._rows.schema
    blobs = [field.name for field in schema if field.type == LOCATOR]
    return [
        (key, own, column.collate == "pad")
        for key, column in columns.items()
        if column.collate != "list" and (own := find_column(column.name or "", blobs))
    ]


def _catalog(settings: Settings, number: int, by_shapes_of: Mapping[str, Column] | None) -> Catalog:
    selection = settings.mix.parts[number]
    options = settings.options._replace(**selection._options)
    what = "The selection" if len(settings.mix.parts) == 1 else f"Part {number} of the mix"
    if options.size is None and by_shapes_of is None:
        tensors = " Tensors need none, and a Dataset of their own." if count_kind(selection, "media", "tensor") else ""
        raise PacklakeError(
            f'{what} has no size. Give one, such as size=512, "832x480" or packlake.Buckets(512).{tensors}'
        )
    if not len(selection):
        raise PacklakeError(f"{what} is empty. {selection._why_empty()}")
    if by_shapes_of is None:
        catalog = Catalog(selection, options)
    else:
        catalog = ShapeCatalog(selection, options, _shaped(selection, by_shapes_of))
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
