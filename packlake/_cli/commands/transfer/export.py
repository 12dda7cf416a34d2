"""The command `packlake export`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.options import (
    NamedValues,
    json_option,
    params_option,
    tables_option,
    version_option,
)
from packlake._cli.output import print_json, say
from packlake._errors import counted, listed

if TYPE_CHECKING:
    from packlake._lake.selections.selection import Selection


@click.command(short_help="Write samples out as a lake, Parquet, WebDataset or files.")
@click.argument("source", metavar="LAKE|RECIPE")
@click.argument("destination", metavar="DEST")
@click.option(
    "--to", required=True, type=click.Choice(["lake", "parquet", "webdataset", "folder"]), help="The layout to write."
)
@click.option("--where", metavar="SQL", help="A condition or a whole SELECT. [default: every sample]")
@click.option("--subset", metavar="NAME", help="A named subset, which --where then narrows.")
@tables_option
@params_option
@version_option
@click.option(
    "--caches/--no-caches", default=None, help="Copy cached tensors. [default: with --no-media, or a recipe's derived]"
)
@click.option("--media/--no-media", default=True, help="--no-media makes a small lake that trains from its caches.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in DEST.")
@json_option
def export(
    source: str,
    destination: str,
    to: str,
    caches: bool | None,
    media: bool,
    overwrite: bool,
    as_json: bool,
    **rows: Any,
) -> None:
    """Write the original bytes of samples of LAKE, with their current captions and columns, to the folder DEST.

    A lake that is exported from a RECIPE gets a recipe.toml that gives the same batches there.

    \b
    Example:
      packlake export lake best --where "aesthetic >= 6" --to webdataset
      packlake export train.toml latents --to lake --no-media
    """
    from packlake._export.samples import columns_to_export
    from packlake._lake.schema import BUILT_IN, visible

    is_recipe = source.lower().endswith(".toml")
    if is_recipe and any(rows.values()):
        raise click.UsageError("A recipe chooses its own rows: it takes no --where, --subset, --table or --version.")
    selection = None if is_recipe else _selected(source, **rows)
    report = packlake.export(
        source if selection is None else selection, destination, to=to, caches=caches, media=media, overwrite=overwrite
    )
    if as_json:
        print_json(vars(report))
        return
    entries = f" and {counted(report.cache_entries, 'cache entry', 'cache entries')}" * bool(caches or report.subsets)
    say(f"{counted(report.samples, 'sample')}{entries} ({report.bytes / 1e6:,.1f} MB) written to {destination}.")
    if selection is not None:
        written = {*BUILT_IN, *columns_to_export(selection)}
        if left_out := [name for name in visible(selection._snapshot.schema) if name not in written]:
            say(f"The SQL leaves out: {listed(left_out, 40)}.")
    elif to == "lake":
        say(f"The same batches come from {destination.rstrip('/')}/recipe.toml.")


def _selected(
    path: str,
    where: str | None,
    subset: str | None,
    tables: NamedValues,
    params: NamedValues,
    version: str | None,
) -> Selection:

    lake = packlake.open(path, version=version)
    given: dict[str, Any] = {"tables": tables, "params": params}
    if subset is None:
        return lake.select(where and sql_text(where), **given)
    return lake.subset(subset) if where is None else lake.subset(subset).select(sql_text(where), **given)
