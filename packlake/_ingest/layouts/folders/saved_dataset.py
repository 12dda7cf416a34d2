"""A folder that Hugging Face's `save_to_disk` wrote."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import pyarrow as pa

from packlake._errors import BadSample
from packlake._ingest.find.files import ArchiveTree, File
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.find.sidecars import MAX_SIDECAR_BYTES
from packlake._ingest.layouts.folders.walk import Listing
from packlake._ingest.layouts.rows.arrow import LinkableBatch, table_items
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row_reader import RowReader
from packlake._ingest.layouts.unused import report_hidden
from packlake._media.json_text import parse_json
from packlake._media.text import decode_text


def recognises(listing: Listing) -> bool:
    """Tell whether a folder is a saved dataset. One inside an archive does not count."""
    contents = listing.contents
    has_files = "state.json" in contents.files and any(name.endswith(".arrow") for name in contents.files)
    return has_files and not isinstance(contents.filesystem, ArchiveTree)


def items(listing: Listing, scan: SourceScan) -> Iterator[Item]:
    """Yield the dataset's samples, and report the files in its folder that are no part of it."""
    contents = listing.contents
    yield from _samples(listing, scan)
    for name in contents.files:
        if name not in ("state.json", "dataset_info.json") and not name.endswith(".arrow"):
            scan.pass_over(f"{contents.folder}/{name}", "it lies in the folder of a saved dataset; move it out")
    report_hidden(contents, scan)


def _samples(listing: Listing, scan: SourceScan) -> Iterator[Item]:
    folder, state = listing.contents.folder, listing.contents.file("state.json")
    try:
        described = parse_json(decode_text(state.read(MAX_SIDECAR_BYTES)))
        names = [posixpath.basename(entry["filename"]) for entry in described["_data_files"]]
    except (BadSample, KeyError, TypeError) as error:
        scan.fail(state.path, f"it does not list the dataset's files ({error}); save the dataset again")
        return
    scan.found("Hugging Face saved dataset")
    implied = {"split": posixpath.basename(folder) if listing.in_dataset_dict else described.get("_split")}
    reader = RowReader(scan, PathFinder((state.filesystem, folder), scan), prefix=listing.prefix, implied=implied)
    keys = (f"{number:06}" for number in count())
    for name in names:
        file = File.at(state.filesystem, f"{folder}/{name}")
        reading = replace(scan, complete=True)
        yield from table_items(file, _stream_batches(file), reader, keys, reading)
        if not reading.complete:  # the rows after it would get other rows' numbers
            scan.complete = False
            scan.report._note(f"The files of {folder} after {name} were left out.")
            return


def _stream_batches(file: File) -> Iterator[LinkableBatch]:
    with file.open() as stream:
        yield from ((batch, None) for batch in pa.ipc.open_stream(stream))
