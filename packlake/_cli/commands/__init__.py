"""The commands, in one folder for each task. A command's file defines a function of the same name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module

import click

TASKS = {
    "transfer": ("Bring data in and out", "ingest sync convert export draw"),
    "look": ("Look at a lake", "info query queries view"),
    "curate": ("Edit and choose samples", "annotate retag undo delete subset"),
    "compute": ("Compute from the media", "measure dedupe shots shrink"),
    "search": ("Search by meaning", "embed similar nearest cluster"),
    "train": ("Prepare a training run", "explain preview derive drop"),
    "versions": ("Work with versions", "history diff tag restore"),
    "upkeep": ("Keep a lake small and sound", "compact vacuum verify reindex"),
}
"""Each folder with its heading in `--help`, and its commands in the order in which they are listed there."""

FOLDER_OF = {name: folder for folder, (_, names) in TASKS.items() for name in names.split()}


class Commands(Mapping[str, click.Command]):
    """All commands by their names. Each is imported when it is asked for."""

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = getattr(import_module(f"{__name__}.{FOLDER_OF[name]}.{name}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(FOLDER_OF)

    def __len__(self) -> int:
        return len(FOLDER_OF)
