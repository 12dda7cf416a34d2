"""The manifests that a folder has under well-known names, and that describe the files around them."""

from __future__ import annotations

from collections.abc import Iterator

from packlake._errors import BadSample
from packlake._ingest.find.items import Item
from packlake._ingest.find.members import with_members_read
from packlake._ingest.find.names import shard_stem, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.folders.pairing import is_picture
from packlake._ingest.layouts.folders.walk import Listing
from packlake._ingest.layouts.rows.manifests import ManifestReader, NoManifest, lists_paired_with
from packlake._ingest.layouts.rows.waiting import WaitingRows

OWN_MANIFESTS = (
    *("metadata.jsonl", "metadata.jsonl.gz", "metadata.csv", "metadata.csv.gz", "metadata.parquet"),
    "captions.json",
)
"""The names of the manifests that describe the folder that they lie in."""


class OwnManifests:
    """Reads the manifests that a walk meets into `waiting`, where their rows wait for their files.

    With `takes_all` False only some files were given, and the rows that name no file of the walk are left out.
    """

    def __init__(self, scan: SourceScan, waiting: WaitingRows, *, takes_all: bool) -> None:
        self._scan, self._waiting, self._takes_all = scan, waiting, takes_all
        self._taken: dict[str, set[str] | None] = {}
        """Folder → the manifests and lists that were read there; None if one is faulty."""

    def read(self, listing: Listing) -> Iterator[Item]:
        """Read a folder's manifests, unless that has been done. Yield the rows that need no file of the walk."""
        contents, scan, waiting = listing.contents, self._scan, self._waiting
        taken: set[str] = set()
        for name in () if contents.folder in self._taken else contents.files:
            if name.lower() not in OWN_MANIFESTS and not lists_paired_with(name, contents.files):
                continue
            if any(
                split_name(other)[0] == split_name(name)[0] and is_picture(split_name(other)[1])
                for other in contents.files
            ):
                continue  # it is that picture's sidecar
            file = contents.file(name)
            try:
                manifest = ManifestReader(
                    file, (contents.filesystem, contents.folder), scan, listing.prefix, listing.implied
                )
                for item in manifest.row_items():
                    if not waiting.add(item) and self._takes_all:
                        yield from with_members_read([scan.attachments.add_to(item)], scan.settings.link)
                waiting.doubts[contents.folder] = manifest.first_unread or waiting.doubts.get(contents.folder)
                taken |= {name, *manifest.lists_read}
            except NoManifest as error:
                if shard_stem(name) is None:
                    scan.pass_over(file.path, str(error))
                    taken.add(name)
            except BadSample as error:
                scan.fail(file.path, f"{error}; its folder was left out")
                waiting.forget(contents.folder)
                self._taken[contents.folder] = None
                contents.folders.clear()
                return
        if taken:
            self._taken[contents.folder] = taken

    def other_files(self, listing: Listing) -> list[str] | None:
        """Return a folder's files without its manifests, once it has been `read`. None if a faulty one keeps it out."""
        taken = self._taken.pop(listing.contents.folder, set())
        return None if taken is None else [name for name in listing.contents.files if name not in taken]
