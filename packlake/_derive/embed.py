"""`Lake.embed`: storing a model's vector for each sample, and how well each caption fits it, by way of `derive`."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from packlake._derive.derive import DeriveReport, derive
from packlake._derive.function.rank_barrier import leave_together
from packlake._errors import PacklakeError, PacklakeWarning, check_whole, did_you_mean, listed
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_text
from packlake._lake.edit.computations.columns import checked_column, columns_of, receipt_column
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import CAPTION_COLUMNS, visible
from packlake._lake.selections.mix import Mix
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.sql.views.caption_fits import digest_column, digest_sql, fitted_columns
from packlake._lake.store.storage import Storage
from packlake._load.column import Column
from packlake._load.dataset import Dataset
from packlake._load.device.choice import checked_device
from packlake._load.plan.ranks import launcher_coordinates
from packlake._load.stages.finish import Batch
from packlake._plan.buckets import Buckets
from packlake._plan.clips import Clips
from packlake._search.labels import ModelLabel, model_column, recorded_model
from packlake._search.models import EmbeddingModel, pinned_label

DEFAULT_MODEL = "facebook/dinov2-small"

_REMEDY = "Choose another --name."
_MOST_FRAMES = 8
# A frame is taken every 2^n seconds, with the least n that needs no more than _MOST_FRAMES. Copies of a video are then
# seen at the same moments, whatever their frame rates.
_SPACING = f"least(9, greatest(-6, ceil(log2(greatest(duration, 0.001) / {_MOST_FRAMES}))))::INT"


@dataclass
class EmbedReport:
    """What `Lake.embed` did on this rank."""

    model: str
    """The model's name as it is recorded, with its revision."""
    computed: int = 0
    """Samples that got a vector in this run."""
    done_before: int = 0
    """Samples that had one already."""
    fits_computed: int = 0
    """How many values of the columns of fits were computed."""
    failed: dict[str, str] = field(default_factory=dict)
    """The samples that could not be read, and why."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were filled."""


def embed(
    storage: Storage,
    model: str | None,
    *,
    name: str,
    where: str | None,
    captions: str | Sequence[str] | None,
    media: str,
    batch_size: int,
    device: str | int | torch.device | None,
    ray: str | None,
    gpus: float,
    progress: bool | None,
) -> EmbedReport:
    """Fill the columns `NAME`, `NAME_model` and `NAME_CAPTION_fit`. See `Lake.embed`."""
    snapshot, batch_size = read_snapshot(storage), check_whole("batch_size", batch_size)
    name = checked_column(snapshot.schema, name, str(name), _REMEDY)
    checked_column(snapshot.schema, model_column(name), name, _REMEDY)
    if device is None and (gpus if ray else torch.cuda.is_available()):
        device = "cuda"
    chosen = _chosen_rows(snapshot, where)
    embedder = EmbeddingModel(_label(snapshot, name, model))
    fits = _fit_columns(snapshot, name, captions, embedder)
    run = _EmbedRun(
        storage, embedder, name, chosen, batch_size, {"device": device, "ray": ray, "gpus": gpus, "progress": progress}
    )
    report = EmbedReport(str(embedder.label))
    for derived in (run.embed_images(media), run.embed_videos(media)):
        report.computed, report.done_before = (
            report.computed + derived.computed,
            report.done_before + derived.done_before,
        )
        report.failed |= derived.failed
    report.fits_computed = sum(run.fit_captions(column, fit).computed for column, fit in fits.items())
    schema = read_snapshot(storage).schema
    report.columns = [column for owner in (name, *fits.values()) for column in columns_of(schema, owner)]
    return report


def _chosen_rows(snapshot: Snapshot, where: str | None) -> dict[str, Any]:
    """Return the table `_chosen`, of the ids that `where` selects. Without `where` there is none."""
    if where is None:
        return {}
    if not len(selection := Selection(snapshot, where, {})):
        raise PacklakeError(f"There is nothing to embed. {selection._why_empty()}")
    return {"_chosen": selection._rows.read(["id"])}


def _label(snapshot: Snapshot, name: str, model: str | None) -> ModelLabel:
    """Return the model to run. A column stays with the revision that it was begun with."""
    recorded = recorded_model(snapshot, name) if name in snapshot.schema.names else None
    if model is None:
        return pinned_label(recorded or ModelLabel(DEFAULT_MODEL, None))
    asked = ModelLabel(model, None) if os.path.isdir(model) else ModelLabel.parse(model)
    label = pinned_label(recorded if recorded and asked == (recorded.place, None) else asked)
    if recorded and not label.is_same(recorded):
        raise PacklakeError(
            f'"{name}" holds vectors of {recorded}, which cannot be compared with those of {label}. '
            f"Choose another --name, or first drop them: packlake annotate LAKE --drop {name}"
        )
    return label


def _fit_columns(
    snapshot: Snapshot, name: str, captions: str | Sequence[str] | None, model: EmbeddingModel
) -> dict[str, str]:
    """Return each column of captions that is to be compared with the pictures, and the column of its fits."""
    schema = snapshot.schema
    texts = [column for column in visible(schema) if is_text(schema.field(column).type)]
    if captions is None:
        before = [column for fit, column, _ in fitted_columns(schema) if fit == f"{name}_{column}_fit"]
        captions = [column for column in (*CAPTION_COLUMNS, *before) if column in texts] if model.has_text_side else []
    elif captions and not model.has_text_side:
        raise PacklakeError(f"{model.label.place} takes no text, so it cannot tell how well captions fit.")
    fits = {}
    for given in [captions] if isinstance(captions, str) else captions:
        if not (column := find_column(str(given), texts)):
            raise PacklakeError(
                f'"{given}" is no column of text.{did_you_mean(str(given), texts)} Those are: {listed(texts)}.'
            )
        fits[column] = checked_column(schema, fit := f"{name}_{column}_fit", fit, _REMEDY)
    return fits


@dataclass
class _EmbedRun:
    """The calls of `derive` that make up one `embed`. Each sees what the earlier ones have committed."""

    storage: Storage
    model: EmbeddingModel
    name: str
    chosen: dict[str, Any]
    batch_size: int
    options: dict[str, Any]

    def embed_images(self, media: str) -> DeriveReport:
        """Embed the images, in a call of their own: in a dataset with clips they would count as changed."""
        images = self._select(read_snapshot(self.storage), "kind = 'image'")
        return self._embed([images] if len(images) else [], media, self.batch_size)

    def embed_videos(self, media: str) -> DeriveReport:
        """Embed the videos, as a mix with one part for each spacing of frames."""
        snapshot, parts = read_snapshot(self.storage), []
        with connect(snapshot) as db:
            spacings = db.sql(f"SELECT DISTINCT {_SPACING} FROM samples WHERE kind = 'video' ORDER BY 1").fetchall()
        for (spacing,) in spacings:
            videos = self._select(snapshot, f"kind = 'video' AND {_SPACING} = {spacing}")
            parts.append(videos.options(clips=Clips(_MOST_FRAMES, window="full", fps=2.0**-spacing, multiple=1)))
        return self._embed(list(filter(len, parts)), media, max(1, self.batch_size // _MOST_FRAMES))

    def fit_captions(self, column: str, fit: str) -> DeriveReport:
        """Compare captions with the stored vectors, so that a new caption needs no picture to be decoded."""
        snapshot = read_snapshot(self.storage)
        schema, parts = snapshot.schema, []
        if self.name in schema.names:
            has_list = is_list(schema.field(column).type)
            text = f"array_to_string({quote(column)}, '')" if has_list else quote(column)
            is_ours = f"ends_with({quote(model_column(self.name))}, {literal(f'@{self.model.label.revision}')})"
            wanted = f"{is_ours} AND regexp_matches({text}, '\\S')"
            wanted += f" AND {quote(fit)} IS NULL" if self._is_of_this_model(snapshot, fit) else ""
            listing = (
                f"to_json({quote(column)})::VARCHAR AS fit_texts, {digest_sql(schema.field(column))} AS fit_digest"
            )
            parts = [self._select(snapshot, f"{wanted} AND {quote(self.name)} IS NOT NULL", f"id, {listing}")]
        columns = {"vector": Column(self.name), "texts": Column("fit_texts"), "digest": Column("fit_digest")}
        settings = {"media": None, "columns": columns, "batch_size": self.batch_size}
        function = _CaptionFitter.bound(self, fit=fit, digest=digest_column(fit, column))
        return self._derive(list(filter(len, parts)), settings, function, fit, list(columns))

    def _embed(self, parts: list[Selection], media: str, batch_size: int) -> DeriveReport:
        """Embed some selections. The model's preprocessing gets whole pictures, a little larger than it needs."""
        size = Buckets(-(-self.model.side * 3 // 2 // 32) * 32, step=32)
        settings = {"media": media, "size": size, "dtype": torch.uint8, "batch_size": batch_size}
        return self._derive(parts, settings, _PictureEmbedder.bound(self), self.name, ["pixels"])

    def _derive(
        self, parts: list[Selection], settings: dict[str, Any], function: type[Any], name: str, inputs: list[str]
    ) -> DeriveReport:
        revision = str(self.model.label.revision)
        if not parts:
            with leave_together(launcher_coordinates(), f"{name}/{revision}"):  # another rank may have seen work
                return DeriveReport()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is no caption|Each epoch leaves out", PacklakeWarning)
            dataset = Dataset(Mix(tuple(parts)), **settings)
            return derive(dataset, function, name=name, revision=revision, inputs=inputs, **self.options)

    def _select(self, snapshot: Snapshot, condition: str, columns: str = "*") -> Selection:
        among = " AND id IN (FROM _chosen)" if self.chosen else ""
        return Selection(snapshot, f"SELECT {columns} FROM samples WHERE {condition}{among}", self.chosen)

    def _is_of_this_model(self, snapshot: Snapshot, fit: str) -> bool:
        """Tell whether the lake has this column of fits, and all were computed by this model."""
        if not {fit, receipt := receipt_column(fit)} <= set(snapshot.schema.names):
            return False
        with connect(snapshot, reveal=[receipt]) as db:
            receipts = db.sql(
                f"SELECT DISTINCT {quote(receipt)} FROM samples WHERE {quote(fit)} IS NOT NULL"
            ).fetchall()
        return all(text and json.loads(text)[0] == self.model.label.revision for (text,) in receipts)


class _ModelFunction:
    """A function for `derive`, which makes one in each worker and passes it no arguments. `bound` supplies those."""

    label: ClassVar[ModelLabel]
    name: ClassVar[str]
    device: ClassVar[str | int | torch.device]

    def __init__(self) -> None:
        self.model = EmbeddingModel(self.label)

    @classmethod
    def bound(cls, run: _EmbedRun, **more: str) -> type[Any]:
        """Return a subclass that knows a run's model, name and device, and these further attributes."""
        known = {"label": run.model.label, "name": run.name, "device": run.options["device"] or "cpu"}
        return type(cls.__name__, (cls,), known | more)


class _PictureEmbedder(_ModelFunction):
    """Gives an image its vector, and a video the mean of its frames' vectors."""

    def __call__(self, batch: Batch) -> dict[str, Any]:
        pixels = batch["pixels"]
        frames = pixels.transpose(1, 2) if pixels.ndim == 5 else pixels[:, None]
        vectors = self.model.embed_pictures(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).mean(1)
        labels = [str(self.label)] * len(pixels)
        return {self.name: torch.nn.functional.normalize(vectors), model_column(self.name): labels}


class _CaptionFitter(_ModelFunction):
    """Gives a text its cosine with the sample's vector, and a list of texts a list of those."""

    fit: ClassVar[str]
    digest: ClassVar[str]

    def __call__(self, batch: Batch) -> dict[str, Any]:
        values = list(map(json.loads, batch["texts"]))
        lists = [value if isinstance(value, list) else [value] for value in values]
        texts = list(dict.fromkeys(text for sample_texts in lists for text in sample_texts if text and text.strip()))
        embedded: Any = self.model.embed_texts(texts, checked_device(self.device)).cpu() if texts else []
        by_text, fits = dict(zip(texts, embedded, strict=True)), list[Any]()
        for value, sample_texts, vector in zip(values, lists, batch["vector"], strict=True):
            picture = torch.as_tensor(vector).float().cpu()
            cosines = [float(by_text[text] @ picture) if text in by_text else None for text in sample_texts]
            fits.append(cosines if isinstance(value, list) else cosines[0])
        return {self.fit: fits, self.digest: batch["digest"]}
