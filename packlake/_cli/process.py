"""Settings for the whole process, which a program may make and a library may not.

A short command spends most of its time importing and shutting down. benchmarks/commands.py measures that.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from typing import Any

from packlake._cli.commands import FOLDER_OF
from packlake._common.without_pandas import go_without_pandas

_ONLY_READ_THE_INDEX = {"info", "query", "history", "diff", "tag", "subset"}
# These run no model and none of the user's code, either of which might want pandas or multiply matrices.
_WITHOUT_MODELS = {
    *(name for name, folder in FOLDER_OF.items() if folder in ("curate", "versions", "upkeep")),
    *("info", "query", "explain", "export", "drop"),
}
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def prepare_process(command: str) -> None:
    """Set this process up for the command of this name."""
    atexit.register(gc.freeze)  # or else Python would end by searching all that it has imported for garbage
    if command in _ONLY_READ_THE_INDEX:  # they hold no media, so garbage can wait
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if command in _WITHOUT_MODELS:
        go_without_pandas()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # importing NumPy would start a busy thread on each core
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe gets UTF-8 and unchanged line ends whatever the locale, as annotate and ingest expect.
        for_files: dict[str, Any] = {} if sys.stdout.isatty() else {"encoding": "utf-8", "newline": "\n"}
        sys.stdout.reconfigure(errors="backslashreplace", **for_files)
