from __future__ import annotations

import click

from packlake._cli.options import json_option, tables_option, version_option
from packlake._cli.output import pairs, say, to_json
from packlake._errors import counted, listed


@click.command(short_help="Write samples out as a lake, Parquet, WebDataset or files.")
@click.argument("lake")
@click.argument("destination", metavar="DEST")
@click.option("--to", required=True, type=click.Choice(["lake", "parquet", "webdataset", "folder"]), help="The layout.")
@click.option("--where", metavar="SQL", help="A condition or a whole SELECT. [default: every sample]")
@tables_option
@version_option
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in DEST.")
@json_option
def export(
    lake: str,
    destination: str,
    to: str,
    where: str | None,
    tables: tuple[str, ...],
    version: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Write the original bytes of samples of LAKE, with their current captions and columns, to the folder DEST.

    \b
    Example:
      packlake export lake best --where "aesthetic >= 6" --to webdataset
    """
    import packlake
    from packlake._export.samples import columns_to_export
    from packlake._lake.schema import BUILT_IN, visible

    selection = packlake.open(lake, version=version).select(where, tables=pairs("--table", tables))
    report = packlake.export(selection, destination, to=to, overwrite=overwrite)
    if as_json:
        click.echo(to_json(report._asdict(), indent=2))
    else:
        say(f"{counted(report.samples, 'sample')} ({report.bytes / 1e6:,.1f} MB) written to {destination}.")
        written = {*BUILT_IN, *columns_to_export(selection)}
        if left_out := [name for name in visible(selection._snapshot.schema) if name not in written]:
            say(f"The SQL leaves out: {listed(left_out, 40)}.")
