"""The command `packlake info`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import version_option
from packlake._cli.output import print_json, print_table, say
from packlake._errors import counted


@click.command(short_help="Show a lake's size, sources, columns and caches.")
@click.argument("lake")
@version_option
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def info(lake: str, version: str | None, as_json: bool) -> None:
    """Show what LAKE holds: its samples by source, its columns, and its caches of tensors.

    \b
    Example:
      packlake info lake
    """
    from rich.filesize import decimal

    from packlake._export.origin import read_origin
    from packlake._lake.derived.table import list_caches
    from packlake._lake.show.summary import summarise

    snapshot = packlake.open(lake, version=version)._snapshot
    summary = summarise(snapshot)
    summary["caches"] = list_caches(snapshot.storage)
    summary["exported_from"] = read_origin(snapshot.storage)
    if as_json:
        print_json(summary)
        return
    files = {"pack": summary["packs"] - summary["linked_files"], "linked file": summary["linked_files"]}
    holders = " and ".join(counted(count, noun) for noun, count in files.items() if count) or "0 packs"
    say(
        f"{summary['lake']}, version {summary['version']}: {counted(summary['samples'], 'sample')}, "
        f"{decimal(summary['bytes'])} of media in {holders}"
    )
    if summary["without_media"]:
        say(f"It was exported without the media of {counted(summary['without_media'], 'sample')}.")
    for origin in summary["exported_from"]:
        sql = f": {origin['sql']}" if origin.get("sql") else ""
        say(f"Exported from {origin.get('lake')}, version {origin.get('version')}{sql}")
    say("")
    print_table(
        ["source", "kind", "samples", "size", "formats"],
        (
            (row["source"], row["kind"], row["samples"], decimal(row["bytes"]), ", ".join(row["formats"]))
            for row in summary["sources"]
        ),
    )
    say("")
    users_columns = [column for column in summary["columns"] if not column["built_in"]]
    print_table(
        ["column", "type", "filled"], ((column["name"], column["type"], column["filled"]) for column in users_columns)
    )
    say("\nBuilt in: " + ", ".join(column["name"] for column in summary["columns"] if column["built_in"]))
    if summary["caches"]:
        say("")
        print_table(
            ["cache", "revision", "on", "entries", "size", "fields"],
            (
                (row["name"], row["revision"], row["on"], row["entries"], decimal(row["bytes"]), _fields(row["fields"]))
                for row in summary["caches"]
            ),
        )


def _fields(dtypes: dict[str, str]) -> str:
    """Describe a cache's fields. The one field of a function that returned no dict has no name of the user's."""
    return ", ".join(dtype if name.startswith("_") else f"{name} ({dtype})" for name, dtype in dtypes.items())
