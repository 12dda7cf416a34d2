"""What the readers of one source share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from packlake._ingest.find.archives_beside import ArchivesBeside
from packlake._ingest.find.attach import Attachments
from packlake._ingest.find.files import File, Location, address_of
from packlake._ingest.find.items import Item, Settings, Source
from packlake._ingest.find.names import split_name
from packlake._ingest.report import IngestReport


class Shard(NamedTuple):
    """A file of many samples that has not been opened, so that a worker can."""

    file: File
    prefix: str
    scan: SourceScan
    implied: dict[str, Any]
    """The fields that the names of its folders give to its samples."""


class SourceReader(Protocol):
    """Finds the samples of one source."""

    def count(self) -> int | None:
        """Return how many items there will be, if that is cheap to tell."""

    def items(self) -> Iterator[Item | Shard]:
        """Yield the items of the source, and its shards unopened."""


@dataclass
class SourceScan:
    """What every reader of one source needs: the options, the report, and whether all of it could be listed."""

    source: Source
    settings: Settings
    attachments: Attachments
    report: IngestReport
    root: Location | None
    """The folder that --root names."""
    locate: Callable[[Any], Location]
    """Gives the filesystem and the path for a path or URL, with the storage options of this ingest."""
    archives: ArchivesBeside
    complete: bool = True
    """False once a part could not be listed: what the lake has from there is then not known to be gone."""

    @property
    def root_address(self) -> str | None:
        """The absolute path or URL of --root."""
        return address_of(*self.root) if self.root else None

    def found(self, layout: str) -> None:
        """Name a layout of this source in the report."""
        layouts = self.report.layouts.setdefault(self.source.name, [])
        if layout not in layouts:
            layouts.append(layout)

    def pass_over(self, path: str, reason: str) -> None:
        """Account for a file that is no part of any sample."""
        self.report._ignore(split_name(path.rpartition("/")[2])[1])
        self.report._skip(path, reason)

    def fail(self, name: str, reason: object) -> None:
        """Reject something that holds samples whose ids are unknown."""
        self.report._reject(name, reason)
        self.complete = False
