"""`packlake.convert`: ingesting a trainer's dataset, and writing the recipe that gives the same samples."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packlake._common.replacing import replacing
from packlake._convert.conversion import MADE_BY, Conversion
from packlake._convert.sources import MEDIA_FIELD
from packlake._errors import PacklakeError, check_flag, check_number, listed
from packlake._ingest.ingest import ingest
from packlake._ingest.report import IngestReport
from packlake._ingest.sources import RowsOfFolder
from packlake._lake.index.log import log_name
from packlake._lake.lake import open_for_reading
from packlake._lake.store.storage import PathLike, Storage


@dataclass
class ConvertReport:
    """What `convert` did."""

    recipe: Path
    """The recipe that was written."""
    trainer: str
    """Whose file it was: "musubi-tuner" or "sd-scripts"."""
    ingested: dict[str, IngestReport]
    """The report of the ingest of each source that the lake got, by its name."""
    origins: dict[str, Path]
    """The folder or file that each of those sources came from."""
    skipped: list[str]
    """The files that the trainer would not use either, and why."""
    not_carried: list[str]
    """The keys that the recipe has no place for."""
    differences: list[str]
    """Where the recipe's samples differ from the trainer's."""


def convert(
    lake: PathLike,
    config: PathLike,
    *,
    out: PathLike = "recipe.toml",
    root: PathLike | None = None,
    fps: float | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
) -> ConvertReport:
    """Ingest the files of a musubi-tuner or sd-scripts dataset, and write a recipe that gives the same samples.

    Args:
        lake: a folder or a URL. It is made if it does not exist.
        config: the file that the trainer takes as --dataset_config.
        out: the recipe to write, for `Dataset.from_config`.
        root: where the paths in `config` start; by default the working folder, and then that of `config`.
        fps: the model's frame rate, which musubi-tuner's `source_fps` needs.
        encoding: how to read caption and metadata files; by default UTF-8.
        overwrite: replace a recipe that `convert` wrote, and bring the lake's sources of the same names up to date.
        storage_options: endpoint and credentials for a lake in object storage. They are not written into the recipe.
        threads: how many files are read at once; by default one per core.
    """
    lake, recipe, overwrite = os.fspath(lake), Path(out), check_flag("overwrite", overwrite)
    rate = None if fps is None else check_number("fps", fps, 0.001, 1000)
    conversion = Conversion(Path(config), None if root is None else Path(root), rate, encoding)
    _check_free(lake, recipe, conversion, overwrite, storage_options)
    options: dict[str, Any] = {"prune": True, "storage_options": storage_options, "threads": threads}
    ingested = {
        source.name: ingest(
            lake,
            RowsOfFolder(source.origin, source.records()),
            source=source.name,
            media=MEDIA_FIELD,
            key="key",
            **options,
        )
        for source in conversion.sources
    }
    try:
        if not Storage.at(lake, storage_options).stat(log_name(0)):
            raise PacklakeError(f"{config} gives no samples.")
        text = conversion.recipe(open_for_reading(lake, storage_options=storage_options), _seen_from(recipe, lake))
    except PacklakeError as error:  # no report will tell why there are no samples
        rejected = [f"{name}: {reason}" for report in ingested.values() for name, reason in report.rejected]
        reasons = [f"Rejected: {listed(rejected, 5)}."] if rejected else []
        raise type(error)(" ".join([str(error), *reasons, *conversion.skipped])) from None
    with replacing(recipe, lambda path: _check_recipe(path, overwrite)) as draft:
        draft.write_text(text, encoding="utf-8")
    origins = {source.name: source.origin for source in conversion.sources}
    remarks = conversion.skipped, conversion.not_carried, conversion.differences
    return ConvertReport(recipe, conversion.trainer, ingested, origins, *remarks)


def _check_free(
    lake: str, out: Path, conversion: Conversion, overwrite: bool, storage_options: Mapping[str, Any] | None
) -> None:
    """Refuse a recipe that cannot be written, and sources that the lake has unless `overwrite` is given."""
    if out.is_dir() or not out.parent.is_dir():
        raise PacklakeError(f"{out} cannot be written. Give --out the name of a file, in a folder that exists.")
    if out.exists() and out.samefile(conversion.config):
        raise PacklakeError(f"{out} is the trainer's own file. Give --out another name.")
    _check_recipe(out, overwrite)
    if not overwrite and Storage.at(lake, storage_options).stat(log_name(0)):
        present = set(
            open_for_reading(lake, storage_options=storage_options).sql("SELECT DISTINCT source FROM samples")["source"]
        )
        if taken := [source.name for source in conversion.sources if source.name in present]:
            raise PacklakeError(
                f"The lake already has samples from {listed(taken)}. If those are the same files, --overwrite brings "
                "them up to date; if not, use another lake."
            )


def _check_recipe(out: Path, overwrite: bool) -> None:
    """Refuse to replace a file, unless convert wrote it and `overwrite` is given."""
    if not out.exists():
        return
    with out.open(encoding="utf-8-sig", errors="replace") as file:
        if not file.readline(100).startswith(f"# {MADE_BY}"):
            raise PacklakeError(f"{out} exists and is no recipe that convert wrote. Give --out another name.")
    if not overwrite:
        raise PacklakeError(f"{out} exists. Give --out another name, or --overwrite to replace it.")


def _seen_from(recipe: Path, lake: str) -> str:
    """Return the lake's address as the recipe names it. A relative path starts at the recipe's folder."""
    if "://" in lake or os.path.isabs(lake) or lake.startswith("~"):
        return lake
    return Path(os.path.relpath(os.path.realpath(lake), os.path.realpath(recipe.parent))).as_posix()
