from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from packlake._cli.datasets import make_dataset
from packlake._cli.files import replacing
from packlake._cli.options import threads_option
from packlake._cli.output import say
from packlake._errors import PacklakeError, counted, listed

if TYPE_CHECKING:
    from packlake._convert.conversion import Conversion


@click.command(short_help="Turn a musubi-tuner or sd-scripts dataset into a lake and a recipe.")
@click.argument("lake")
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="recipe.toml", show_default=True, help="The recipe.")
@click.option("--root", type=click.Path(path_type=Path), metavar="FOLDER", help="Where CONFIG's paths start.")
@click.option("--fps", type=click.FloatRange(0.001, 1000), metavar="FPS", help="The model's rate, for source_fps.")
@click.option("--overwrite", is_flag=True, help="Replace its recipe, and the lake's sources of the same names.")
@click.option("--encoding", metavar="NAME", help="Of caption and metadata files. [default: UTF-8]")
@threads_option
def convert(
    lake: str,
    config: Path,
    out: Path,
    root: Path | None,
    fps: float | None,
    encoding: str | None,
    overwrite: bool,
    threads: int | None,
) -> None:
    """Ingest the files of a trainer's dataset CONFIG into LAKE, and write a recipe that gives the same samples.

    It lists the keys that it could not carry over, and where the result differs from the trainer's.
    Run it again with --overwrite to continue after an interruption, or to take in what has changed.

    \b
    Example:
      packlake convert lake dataset.toml --out recipe.toml
    """
    if lake.lower().endswith(".toml") and not os.path.isdir(lake):
        raise click.UsageError(f"The lake comes first: packlake convert {config} {lake}")
    import packlake
    from packlake._convert.conversion import Conversion
    from packlake._convert.sources import MEDIA_FIELD
    from packlake._ingest.find.sources import RowsOfFolder

    conversion = Conversion(config, root, fps, encoding)
    _check_free(lake, out, conversion, overwrite)
    rejected = []
    for source in conversion.sources:
        rows = RowsOfFolder(source.origin, source.records())
        report = packlake.ingest(
            lake, rows, source=source.name, media=MEDIA_FIELD, key="key", prune=True, threads=threads
        )
        counts = (f"{getattr(report, what):,} {what}" for what in ("added", "updated", "unchanged", "pruned"))
        say(f"{source.name}, from {source.origin}: {', '.join(counts)}.")
        rejected += [f"{name}: {reason}" for name, reason in report.rejected]
    _say_all("Rejected", rejected)
    _say_all("Not taken in", conversion.skipped)
    text = conversion.recipe(packlake.open(lake), _seen_from(out, lake))
    with replacing(out, lambda path: _check_recipe(path, overwrite)) as draft:
        draft.write_text(text, encoding="utf-8")
    _say_all("Not carried over", conversion.not_carried)
    _say_all(f"Differs from {conversion.trainer}", conversion.differences)
    if conversion.trainer == "sd-scripts":
        say(f"If sd-scripts gets options such as --enable_bucket on its command line, write them into {config} first.")
    epoch = make_dataset(str(out), {}, rank=0, world_size=1).explain()
    say(
        f"Wrote {out}: {counted(epoch.samples, 'sample')} in {counted(len(epoch.buckets), 'bucket')}, "
        f"{counted(epoch.steps, 'step')} an epoch. To look at it: packlake preview {out}"
    )


def _check_free(lake: str, out: Path, conversion: Conversion, overwrite: bool) -> None:
    import packlake
    from packlake._lake.index.log import log_name
    from packlake._lake.store.storage import Storage

    if out.is_dir() or not out.parent.is_dir():
        raise PacklakeError(f"{out} cannot be written. Give --out the name of a file, in a folder that exists.")
    if out.exists() and out.samefile(conversion.config):
        raise PacklakeError(f"{out} is the trainer's own file. Give --out another name.")
    _check_recipe(out, overwrite)
    if not overwrite and Storage.at(lake).stat(log_name(0)):
        present = set(packlake.open(lake).sql("SELECT DISTINCT source FROM samples")["source"])
        if taken := [source.name for source in conversion.sources if source.name in present]:
            raise PacklakeError(
                f"The lake already has samples from {listed(taken)}. If those are the same files, --overwrite brings "
                "them up to date; if not, use another lake."
            )


def _check_recipe(out: Path, overwrite: bool) -> None:
    from packlake._convert.conversion import MADE_BY

    if not out.exists():
        return
    with out.open(encoding="utf-8-sig", errors="replace") as file:
        if not file.readline(100).startswith(f"# {MADE_BY}"):
            raise PacklakeError(f"{out} exists and is no recipe that convert wrote. Give --out another name.")
    if not overwrite:
        raise PacklakeError(f"{out} exists. Give --out another name, or --overwrite to replace it.")


def _seen_from(recipe: Path, lake: str) -> str:
    if "://" in lake or os.path.isabs(lake) or lake.startswith("~"):
        return lake
    return Path(os.path.relpath(os.path.realpath(lake), os.path.realpath(recipe.parent))).as_posix()


def _say_all(title: str, lines: list[str]) -> None:
    if lines:
        say("\n  ".join([f"{title} ({len(lines):,}):", *lines]))
