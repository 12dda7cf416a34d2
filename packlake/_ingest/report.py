"""What an ingest did with each of its inputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Rejection(NamedTuple):
    name: str
    reason: str


@dataclass
class IngestReport:
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    missing: int = 0
    """Samples of the lake whose file is no longer in its source. They stay in the lake."""
    deleted: int = 0
    """Inputs that were passed over because their sample had been deleted from the lake."""
    rejected: list[Rejection] = field(default_factory=list)
    without_caption: int = 0
    """Of the added, updated and unchanged samples, those with an empty caption or none."""
    captions_without_media: list[str] = field(default_factory=list)
    guessed_encodings: dict[str, str] = field(default_factory=dict)
    """Text file → the encoding it was read in, where that had to be guessed."""
    ignored: dict[str, int] = field(default_factory=dict)
    """Files that are neither media nor a sidecar, counted by extension."""
    notes: list[str] = field(default_factory=list)
    version: int | None = None
    """The lake's version afterwards; None if there is no lake, because nothing could be read."""

    def _reject(self, name: str, reason: object) -> None:
        self.rejected.append(Rejection(printable(name), printable(str(reason))))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def printable(text: str) -> str:
    """File names can hold bytes that are no text."""
    return text.encode(errors="backslashreplace").decode()
