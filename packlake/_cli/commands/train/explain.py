"""The command `packlake explain`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import click

from packlake._cli.datasets import FIRST_LOOK, dataset_options, epoch_option, plan_dataset
from packlake._cli.files import CsvListing
from packlake._cli.options import json_option
from packlake._cli.output import print_json, say
from packlake._errors import counted

_SHOWN = 3


@click.command(short_help="Show what an epoch does with every row.")
@dataset_options
@click.option("--world-size", type=click.IntRange(1), metavar="N", help="The number of ranks. [default: 1]")
@epoch_option
@click.option("--by", metavar="COLUMN", help="Count the rows and samples of each value of this column.")
@click.option(
    "--left-out", "listing", type=click.Path(dir_okay=False), help="Write every row left out to this CSV file."
)
@json_option
def explain(
    source: str, world_size: int | None, epoch: int, by: str | None, listing: str | None, as_json: bool, **flags: Any
) -> None:
    """Print a dataset's steps, buckets, crop loss and caption shares, and the rows that it leaves out. Reads no media.

    Flags replace the keys of a RECIPE. A bare LAKE starts from --buckets 512 --frames 1,33 --batch-size 4.

    \b
    Example:
      packlake explain recipe.toml --world-size 8
      packlake explain lake --where "aesthetic >= 5" --buckets 1024
    """
    file = CsvListing("--left-out", listing, ("id", "reason", "part"))
    ranks = {"rank": 0, "world_size": world_size} if world_size else {}
    dataset = plan_dataset(source, flags, defaults=FIRST_LOOK, quiet=True, **ranks)
    from packlake._load.explain.left_out import UNSELECTED, left_out

    explanation = dataset.explain(epoch=epoch, by=by)
    counts, examples = Counter[str](), dict[str, list[str]]()
    with file.writer() as write:
        for reason, part, ids in left_out(dataset._plan, dataset._schedule(), epoch):
            counts[reason] += len(ids)
            examples[reason] = [*examples.get(reason, ()), *ids[:_SHOWN].to_pylist()][:_SHOWN]
            write((name.as_py(), reason, "" if part is None else str(part)) for name in ids)
    if as_json:
        fields = {name: value for name, value in vars(explanation).items() if not name.startswith("_")}
        fields["by"] = [{"value": value} | counts for value, counts in explanation.by.items()]
        print_json(fields | {"not_selected": counts[UNSELECTED]})
        return
    say(explanation._text(examples))
    if counts[UNSELECTED]:
        say("\n    ".join([f"{counted(counts[UNSELECTED], 'other row')}: {UNSELECTED}", *examples[UNSELECTED]]))
    if listing:
        say(f"{counted(counts.total(), 'row')} listed in {listing}.")
    elif any(count > _SHOWN for count in counts.values()):
        say("--left-out FILE.csv lists them all.")
