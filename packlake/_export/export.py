"""`packlake.export`: writing a selection out as a lake, Parquet, WebDataset or a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError, check_choice, check_flag
from packlake._export.caches import CacheEntries, copy_entries, entries_of_samples, warn_of_released_keys
from packlake._export.destination import draft_folder
from packlake._export.files import ExportFolder
from packlake._export.origin import write_origin
from packlake._export.parts import assign_samples, save_subsets, warn_of_other_rows
from packlake._export.samples import SampleReader
from packlake._export.writers.folder import write_folder
from packlake._export.writers.lake import forget_locations, write_lake
from packlake._export.writers.parquet import write_parquet
from packlake._export.writers.webdataset import write_webdataset
from packlake._lake.lake import BaseLake
from packlake._lake.selections.mix import Mix
from packlake._lake.selections.selection import Selection
from packlake._lake.store.storage import PathLike, Storage

if TYPE_CHECKING:
    from packlake._export.dataset import ExportedDataset
    from packlake._load.dataset import Dataset

_WRITERS = {"parquet": write_parquet, "webdataset": write_webdataset, "folder": write_folder}


@dataclass
class ExportReport:
    """What `export` wrote."""

    samples: int = 0
    """How many samples were written."""
    bytes: int = 0
    """The size of their media, further blobs and cached tensors."""
    cache_entries: int = 0
    """How many entries of caches were copied."""
    subsets: list[str] = field(default_factory=list)
    """The subsets of the exported lake that give the selections back, in their order."""


def export(
    selection: Selection | BaseLake | Mix | Dataset | PathLike,
    destination: PathLike,
    *,
    to: str,
    caches: bool | None = None,
    media: bool = True,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> ExportReport:
    """Write samples out: their original bytes, with the captions and columns that the selection has.

    The file `.packlake-origin.json` in the export says which lake, version, SQL and subset they came from.

    Args:
        selection: what `Lake.select` or `mix` gives, a whole lake, a `Dataset`, or the path of a recipe. A lake that
            is made from one of the last two gives the same batches, and gets a copy of the recipe.
        destination: a new or empty folder, or its URL.
        to: "lake", "parquet", "webdataset" or "folder". The last three make one subfolder per source.
        caches: copy cached tensors into the new lake: those that a dataset's `derived` can draw, or else all that were
            made from these samples. By default it does so for such a dataset, and with `media=False`.
        media: False leaves pictures and videos out of the new lake, but for the further columns that a dataset reads.
            It then trains from its caches, with `Dataset(media=None, derived=…)`.
        overwrite: replace an earlier export in `destination`. No other file is ever deleted.
        storage_options: endpoint and credentials for a destination in object storage.
        progress: show a progress bar; by default only on a terminal.
    """
    check_choice("to", to, ["lake", *_WRITERS])
    check_flag("overwrite", overwrite)
    if to != "lake" and (caches or media is not True):
        raise PacklakeError('Only a lake holds caches, or samples without their media. Use to="lake" (--to lake).')
    selections, training = _selections_of(selection)
    if to != "lake" and len(selections) > 1:
        raise PacklakeError('A mix can be exported only with to="lake" (--to lake). Export its parts one at a time.')
    for empty in (chosen for chosen in selections if not len(chosen)):
        raise PacklakeError(f"There is nothing to export. {empty._why_empty()}")
    has_use_for_caches = not check_flag("media", media) or bool(training and training.has_caches)
    caches = to == "lake" and has_use_for_caches if caches is None else check_flag("caches", caches)
    used = {*(training.columns_used if training else ()), *chain.from_iterable(map(_repeated_by, selections))}
    is_for_training = to == "lake" and bool(training or caches or not media or isinstance(selection, Mix))
    parts = assign_samples(selections, used)
    report = ExportReport(sum(int((~part.is_shared).sum()) for part in parts))
    kept = None if media else training.picture_columns() if training else set()
    keep = [chosen._snapshot.storage.root for chosen in selections]
    linked = chain.from_iterable(SampleReader(chosen).linked_files() for chosen in selections if overwrite)
    with draft_folder(destination, storage_options, overwrite=overwrite, keep=chain(keep, linked)) as folder:
        with progress_bar("Exporting", lambda: report.samples, progress) as advance:
            written = [
                SampleReader(part.selection, advance, used if is_for_training else (), part.is_shared, kept)
                for part in parts
            ]
            write_lake(written, folder) if to == "lake" else _WRITERS[to](written[0], folder)
        report.bytes = sum(samples.bytes_read for samples in written)
        if caches:
            is_exact = training and training.has_caches
            entries = list(training.entries() if training and is_exact else entries_of_samples(selections))
            if not (media or is_exact):
                warn_of_released_keys(entries)
            _copy_caches(entries, folder, report, progress)
        if is_for_training:
            storage = Storage.at(folder.url, storage_options)
            subsets = save_subsets(storage, parts)
            report.subsets = [f"part-{number}" for number in range(len(parts))]
            if training:
                training.check(subsets, media=media, caches=caches)
            if training and (recipe := training.recipe_text(media=media, caches=caches)):
                folder.write("recipe.toml", recipe.encode())
            else:
                warn_of_other_rows(storage, parts)
        if to == "lake":
            forget_locations(folder)
        write_origin(folder, selections, to)
    return report


def _selections_of(given: object) -> tuple[Sequence[Selection], ExportedDataset | None]:
    """Return the selections in what `export` was given, and its dataset if it is one or a recipe."""
    if isinstance(given, BaseLake | Selection):
        return [given.select() if isinstance(given, BaseLake) else given], None
    if isinstance(given, Mix):
        return given.parts, None
    from packlake._export.dataset import ExportedDataset  # which loads torch

    training = ExportedDataset.of(given)
    return training.selections, training


def _repeated_by(selection: Selection) -> list[str]:
    """Return the columns that say how often a selection's rows are used."""
    return [name for name in (selection._repeat_column, selection._balance and selection._balance.column) if name]


def _copy_caches(found: Sequence[CacheEntries], folder: ExportFolder, report: ExportReport, shown: bool | None) -> None:
    report.cache_entries = sum(entries.total for entries in found)
    with progress_bar("Copying caches", partial(int, report.cache_entries), shown) as advance:
        for entries in found:
            report.bytes += copy_entries(entries, Storage.at(folder.url, folder.storage_options), advance)
