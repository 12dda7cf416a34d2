"""What an ingest did with each of its inputs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packlake._errors import without_url_secrets

_MOST_NOTES = 100


class Finding(NamedTuple):
    """An input, and what the report says about it."""

    name: str
    """The file, member or row."""
    reason: str
    """What is wrong or odd about it."""


@dataclass
class IngestReport:
    """What `ingest` did. Every file, member and row becomes a part of a sample, or is named here."""

    layouts: dict[str, list[str]] = field(default_factory=dict)
    """Source → the layouts that were found in it."""
    added: int = 0
    """Samples that are new in the lake."""
    updated: int = 0
    """Samples whose media or fields have changed."""
    unchanged: int = 0
    """Samples that the lake had already, as they are."""
    missing: int = 0
    """Samples of the lake whose file is no longer in its source. They stay in the lake unless pruned."""
    pruned: int = 0
    """The missing samples that were removed."""
    deleted: int = 0
    """Inputs that were passed over because their sample had been deleted from the lake."""
    rejected: list[Finding] = field(default_factory=list)
    """The `name` and `reason` of each input that could not be taken in."""
    without_caption: int = 0
    """Of the added, updated and unchanged samples, those with an empty caption or none."""
    captions_without_media: list[str] = field(default_factory=list)
    """The caption files that belong to no picture."""
    remarks: list[Finding] = field(default_factory=list)
    """What is odd about samples that were taken in. It is said by the run that adds or updates them."""
    skipped: list[Finding] = field(default_factory=list)
    """The files and folders that are no part of any sample, other than the captions without media."""
    hidden: int = 0
    """How many of the skipped are hidden."""
    ignored: dict[str, int] = field(default_factory=dict)
    """Files that are neither media nor a sidecar, counted by extension."""
    link_costs: dict[str, Counter[str]] = field(default_factory=dict)
    """By codec, for what this run linked in compressed data: its `blobs`, `videos`, `bytes` and the bytes to `read`."""
    notes: list[str] = field(default_factory=list)
    """Renamed and retyped fields, and other choices that hold for many samples."""
    version: int | None = None
    """The lake's version afterwards; None if there is no lake, because nothing could be read."""
    columns: dict[str, str] = field(default_factory=dict)
    """After a dry run, the columns that the samples would fill, with their types."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """After a dry run, the first rows."""

    def _reject(self, name: str, reason: object) -> None:
        self.rejected.append(Finding(shown(name), shown(str(reason))))

    def _remark(self, name: str, remark: str) -> None:
        self.remarks.append(Finding(shown(name), shown(remark)))

    def _skip(self, name: str, reason: str) -> None:
        self.skipped.append(Finding(shown(name), shown(reason)))

    def _skip_hidden(self, name: str) -> None:
        self.hidden += 1
        self._skip(name, "it is hidden; rename it if it is to be read")

    def _note(self, note: str) -> None:
        if (note := shown(note)) not in self.notes and len(self.notes) <= _MOST_NOTES:
            self.notes.append(note if len(self.notes) < _MOST_NOTES else "Further notes are left out.")

    def _ignore(self, extension: str, count: int = 1) -> None:
        extension = shown(extension)
        self.ignored[extension] = self.ignored.get(extension, 0) + count

    def _absorb(self, part: IngestReport) -> None:
        """What a worker found."""
        for source, layouts in part.layouts.items():
            self.layouts[source] = list(dict.fromkeys([*self.layouts.get(source, ()), *layouts]))
        self.unchanged += part.unchanged
        self.rejected += part.rejected
        self.captions_without_media += part.captions_without_media
        self.remarks += part.remarks
        self.skipped += part.skipped
        self.hidden += part.hidden
        for extension, count in part.ignored.items():
            self._ignore(extension, count)
        for codec, cost in part.link_costs.items():
            self.link_costs.setdefault(codec, Counter()).update(cost)
        for note in part.notes:
            self._note(note)


def shown(text: str) -> str:
    """Return a text as the report may hold it: printable, and without the passwords and queries of URLs."""
    return without_url_secrets(printable(text))


def printable(text: str) -> str:
    """File names can hold bytes that are no text."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
