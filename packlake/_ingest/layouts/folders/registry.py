"""The layouts that read a folder in a way of their own. To add one, write its module and list it here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.folders import saved_dataset
from packlake._ingest.layouts.folders.walk import Listing


class FolderLayout(Protocol):
    """The two functions that a layout's module has."""

    def recognises(self, listing: Listing) -> bool:
        """Tell by the names in a folder whether it has this layout. Every folder is offered, several times."""

    def items(self, listing: Listing, scan: SourceScan) -> Iterator[Item]:
        """Yield the folder's samples, without decoding any. Their keys begin with `listing.prefix`.

        No other reader sees the folder's files, so name those that go into no sample with `scan.pass_over`, and what
        cannot be read with `scan.fail`. The walk goes on into the folders that are left in `listing.contents.folders`.
        """


FOLDER_LAYOUTS: list[FolderLayout] = [saved_dataset]


def layout_of(listing: Listing) -> FolderLayout | None:
    """Return the first layout that recognises a folder. With None, it is read as media, sidecars and shards."""
    return next((layout for layout in FOLDER_LAYOUTS if layout.recognises(listing)), None)
