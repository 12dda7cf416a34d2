"""`packlake.export`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from packlake._errors import PacklakeError, check_choice, check_flag
from packlake._export.destination import staged
from packlake._export.folder import write_folder
from packlake._export.lake import write_lake
from packlake._export.parquet import write_parquet
from packlake._export.samples import Samples
from packlake._export.webdataset import write_webdataset
from packlake._lake.lake import BaseLake
from packlake._lake.selection import Selection
from packlake._lake.store.storage import PathLike
from packlake._progress import progress_bar

_WRITERS = {"lake": write_lake, "parquet": write_parquet, "webdataset": write_webdataset, "folder": write_folder}


class ExportReport(NamedTuple):
    samples: int
    bytes: int
    """Of their media and further blobs."""


def export(
    selection: Selection | BaseLake,
    destination: PathLike,
    *,
    to: str,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> ExportReport:
    """Write samples out: their original bytes, with the captions and columns that the selection has.

    Args:
        selection: what `Lake.select` gives, or a whole lake.
        destination: a new or empty folder.
        to: "lake", "parquet", "webdataset" or "folder". The last three make one subfolder per source.
        overwrite: replace an earlier export in `destination`. No other file is ever deleted.
        storage_options: for a destination in object storage.
        progress: show a progress bar; by default only on a terminal.
    """
    check_choice("to", to, list(_WRITERS))
    check_flag("overwrite", overwrite)
    chosen = selection.select() if isinstance(selection, BaseLake) else selection
    if not isinstance(chosen, Selection):
        raise PacklakeError(f"export takes a selection or an opened lake, not {selection!r}. Use packlake.open(…).")
    if not len(chosen):
        raise PacklakeError(f"There is nothing to export. {chosen._why_empty()}")
    with progress_bar("Exporting", lambda: len(chosen), progress) as advance:
        samples = Samples(chosen, advance)
        keep = chain([samples.snapshot.storage.root], samples.linked_files() if overwrite else ())
        with staged(destination, storage_options, overwrite=overwrite, keep=keep) as folder:
            _WRITERS[to](samples, folder)
    return ExportReport(len(chosen), samples.bytes_read)
