"""The parts of a dataset's mix, each with its catalog and the columns of its captions and its media."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_text
from packlake._lake.schema import COMPUTED, COMPUTED_WITH, LOCATOR, has_mark, is_locator, seen_schema, visible
from packlake._lake.selections.selection import Selection
from packlake._load.catalog.catalog import Catalog
from packlake._load.catalog.counts import count_kind
from packlake._load.catalog.folds import with_rare_buckets_folded
from packlake._load.catalog.shapes import ShapeCatalog
from packlake._load.column import Column
from packlake._load.plan.settings import PlanSettings
from packlake._plan.captions import Captions
from packlake._plan.variants import fixed_captions


class PlannedPart(NamedTuple):
    """One selection of a mix, with all that is needed to plan its samples."""

    catalog: Catalog
    captions: Captions
    caption_columns: dict[str, str]
    """The name in `captions` → the lake's spelling."""
    media: str
    """The column of smaller copies to read, or "media"."""

    def rows(self, candidates: ArrayLike, columns: Iterable[str] = ()) -> pa.RecordBatch:
        """Return the id, the caption columns and these further columns of the rows of some candidates."""
        wanted = list(dict.fromkeys(["id", *self.caption_columns.values(), *columns]))
        return self.catalog.selection._rows.take_batch(self.catalog.candidates["row"][np.asarray(candidates)], wanted)

    def hashes(self, candidates: ArrayLike) -> list[str]:
        """Return the `hash` of the rows of some candidates. Training on pixels alone never needs it."""
        rows = self.catalog.selection._rows.take_batch(self.catalog.candidates["row"][np.asarray(candidates)], ["hash"])
        hashes: list[str] = rows["hash"].to_pylist()
        return hashes

    def planned_from(self, columns: Iterable[str]) -> list[str]:
        """Return all that planning a sample with these further columns reads. This part's lake may lack some."""
        known = self.catalog.selection._rows.schema.names
        spelled = filter(None, (find_column(name, known) for name in columns))
        video = ["fps", "duration", "_frame_index"] if self.catalog.options.clips else []
        return ["id", *self.caption_columns.values(), "media", self.media, *spelled, *video, *self.catalog.borders]

    def fixed_captions(self, candidates: ArrayLike, variants: int | None) -> list[list[str]]:
        """Return all the captions that each of some candidates can get, but for dropout."""
        rows = self.rows(candidates)
        pairs = zip(rows["id"].to_pylist(), self.texts(rows), strict=True)
        return [fixed_captions(self.captions, variants, name, texts) for name, texts in pairs]

    def texts(self, rows: pa.RecordBatch) -> list[dict[str, Any]]:
        """Return each row's caption columns, by their names in `captions`."""
        if not self.caption_columns:
            return [{}] * len(rows)
        columns = [rows[column].to_pylist() for column in self.caption_columns.values()]
        return [dict(zip(self.caption_columns, texts, strict=True)) for texts in zip(*columns, strict=True)]


def make_parts(settings: PlanSettings, by_shapes_of: Mapping[str, Column] | None) -> list[PlannedPart]:
    """Return the parts of a dataset, with their caption and media columns checked.

    Args:
        by_shapes_of: the columns whose tensors decide the buckets, where there are no pictures to do so.
    """
    catalogs = [_catalog_of_part(settings, number, by_shapes_of) for number in range(len(settings.mix.parts))]
    catalogs = catalogs if by_shapes_of is not None else with_rare_buckets_folded(catalogs)
    copies = list(dict.fromkeys(name for catalog in catalogs for name in _media_columns(catalog)))
    if settings.media is not None and not (isinstance(settings.media, str) and find_column(settings.media, copies)):
        raise PacklakeError(
            f"media={settings.media!r} names no copies of the media; this lake has {listed(copies)}. "
            "To make smaller copies: packlake shrink LAKE --size 512 --name small. "
            "Attached pictures go in columns=."
        )
    return [_planned_part(settings, catalog, catalogs) for catalog in catalogs]


def _planned_part(settings: PlanSettings, catalog: Catalog, catalogs: list[Catalog]) -> PlannedPart:
    captions = catalog.options.captions or Captions()
    # The dataset's own weights may name columns that only some lakes of a mix have.
    sharing = [other for other in catalogs if other.options.captions is catalog.options.captions]
    everywhere = list(dict.fromkeys(name for other in sharing for name in _text_columns(other)))
    for name in captions.weights:
        if not find_column(name, everywhere):
            choices = [other for other in everywhere if other not in ("id", "source", "key", "kind", "format", "hash")]
            raise PacklakeError(
                f'Caption column "{name}" is not in this lake, or holds no text.{did_you_mean(name, choices)} '
                f"Text columns: {listed(choices)}."
            )
    spelled = {name: column for name in captions.weights if (column := find_column(name, _text_columns(catalog)))}
    return PlannedPart(
        catalog, captions, spelled, find_column(settings.media or "media", _media_columns(catalog)) or "media"
    )


def _shaping_columns(selection: Selection, columns: Mapping[str, Column]) -> list[tuple[str, str, bool]]:
    """Return the columns whose tensors decide a row's bucket, in the form that `ShapeCatalog` takes."""
    schema = selection._rows.schema
    blobs = [field.name for field in schema if field.type == LOCATOR]
    return [
        (key, name, column.collate == "pad")
        for key, column in columns.items()
        if column.collate != "list" and (name := find_column(column.name or "", blobs))
    ]


def _video_columns(selection: Selection, columns: Mapping[str, Column]) -> list[str]:
    """Return the lake's names of those further columns that hold a video in some selected row."""
    blobs = [field.name for field in selection._rows.schema if is_locator(field.type) and field.name != "media"]
    named = {spelled for column in columns.values() if (spelled := find_column(column.name or "", blobs))}
    return [name for name in named if count_kind(selection, name, "video")]


def _catalog_of_part(settings: PlanSettings, number: int, by_shapes_of: Mapping[str, Column] | None) -> Catalog:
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
        catalog = Catalog(selection, options, _video_columns(selection, settings.columns) if options.clips else ())
    else:
        catalog = ShapeCatalog(selection, options, _shaping_columns(selection, by_shapes_of))
    if not len(catalog.candidates):
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in catalog.left_out.items())
        raise PacklakeError(f"{what} gives no samples, because every row is left out ({reasons}).")
    return catalog


def _media_columns(catalog: Catalog) -> list[str]:
    """Return the columns that `media=` may name: the media, and copies that show the same picture."""
    schema = seen_schema(catalog.selection._snapshot.schema)
    computed = [field for field in schema if field.type == LOCATOR and has_mark(field, COMPUTED)]
    return ["media", *(field.name for field in computed if field.metadata.get(COMPUTED_WITH) != b"derive")]


def _text_columns(catalog: Catalog) -> list[str]:
    schema = catalog.selection._rows.schema
    return [name for name in visible(schema) if is_text(schema.field(name).type)]
