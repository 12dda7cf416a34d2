"""What `derive` and `embed` need to run a model: its GPU, the user's function, and the traceback of its faults."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from functools import reduce
from pathlib import Path
from typing import Any

import click

from packlake._cli.output import escape_controls
from packlake._errors import PacklakeError, listed


def take_own_gpu(device: str | None) -> None:
    """Under torchrun, make "cuda" mean this rank's GPU."""
    import torch

    if device == "cuda" and os.environ.get("LOCAL_RANK", "").isdecimal() and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def import_function(module: str, attribute: str) -> Any:
    """Return an attribute of a module, which is a name (the working folder comes first) or the path of a file."""
    folder, name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    file = folder / f"{name}.py"
    if module.endswith(".py") and not file.is_file():
        raise PacklakeError(f"There is no file {module}.")
    sys.path.insert(0, str(folder.absolute()))
    try:
        found = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise PacklakeError(f'There is no module "{module}" here or on the PYTHONPATH.') from None
        raise PacklakeError(f'Importing "{module}" raised {error!r}.') from error
    origin = getattr(found, "__file__", None) or "built in"
    if file.is_file() and file.resolve() != Path(origin).resolve():
        raise PacklakeError(f'Python already has another module "{name}" ({origin}). Give {file} another name.')
    try:
        return reduce(getattr, attribute.split("."), found)
    except AttributeError:
        defined = [key for key, value in vars(found).items() if getattr(value, "__module__", None) == name]
        raise PacklakeError(
            f'The module {name} ({origin}) has no "{attribute}". It defines: {listed(defined)}.'
        ) from None


def print_users_traceback(error: PacklakeError) -> None:
    """Print the frames of the user's own code, without which a fault in it cannot be found."""
    package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    users_frames = [
        frame
        for frame in frames
        if not frame.filename.startswith((package, "<frozen")) and "importlib" not in frame.filename
    ]
    # A traceback from one of Ray's workers comes as a note.
    notes = [note for raised in (error.__cause__, error) for note in getattr(raised, "__notes__", ())]
    if text := "".join([*traceback.format_list(users_frames), *notes]):
        click.echo(escape_controls(text.rstrip()), err=True)
