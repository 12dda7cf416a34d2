"""The command `packlake convert`."""

from __future__ import annotations

import os
from pathlib import Path

import click

import packlake
from packlake._cli.datasets import plan_dataset
from packlake._cli.options import threads_option
from packlake._cli.output import say
from packlake._errors import counted


@click.command(short_help="Turn a musubi-tuner or sd-scripts dataset into a lake and a recipe.")
@click.argument("lake")
@click.argument("config", type=click.Path(path_type=Path))
@click.option(
    "--out", type=click.Path(path_type=Path), default="recipe.toml", show_default=True, help="The recipe to write."
)
@click.option("--root", type=click.Path(path_type=Path), metavar="FOLDER", help="Where CONFIG's paths start.")
@click.option("--fps", type=click.FloatRange(0.001, 1000), metavar="FPS", help="The model's rate, for source_fps.")
@click.option("--overwrite", is_flag=True, help="Replace its recipe, and the lake's sources of the same names.")
@click.option("--encoding", metavar="NAME", help="How to read caption and metadata files. [default: UTF-8]")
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
    report = packlake.convert(
        lake, config, out=out, root=root, fps=fps, encoding=encoding, overwrite=overwrite, threads=threads
    )
    for name, ingested in report.ingested.items():
        counts = (f"{getattr(ingested, what):,} {what}" for what in ("added", "updated", "unchanged", "pruned"))
        say(f"{name}, from {report.origins[name]}: {', '.join(counts)}.")
    _say_all("Rejected", [f"{name}: {why}" for ingested in report.ingested.values() for name, why in ingested.rejected])
    _say_all("Not taken in", report.skipped)
    _say_all("Not carried over", report.not_carried)
    _say_all(f"Differs from {report.trainer}", report.differences)
    if report.trainer == "sd-scripts":
        say(f"If sd-scripts gets options such as --enable_bucket on its command line, write them into {config} first.")
    epoch = plan_dataset(str(out), {}, rank=0, world_size=1).explain()
    say(
        f"Wrote {out}: {counted(epoch.samples, 'sample')} in {counted(len(epoch.buckets), 'bucket')}, "
        f"{counted(epoch.steps, 'step')} an epoch. To look at it: packlake preview {out}"
    )


def _say_all(title: str, lines: list[str]) -> None:
    if lines:
        say("\n  ".join([f"{title} ({len(lines):,}):", *lines]))
