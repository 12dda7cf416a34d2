"""What it costs to read blobs that are linked inside compressed data, counted for ingest's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from packlake._errors import counted
from packlake._lake.store.blobs import Blob
from packlake._lake.store.compressed import CompressedByteRange, is_compressed

# These expand little more than the blob, unless it is much smaller than one of Snappy's fragments.
_NARROW_CODECS = ("none", "snappy", "deflate")
_TOLERABLE_RATIO = 4
_REMEDY = "Ingest without --link, or run packlake compact --adopt."


def count_costs(costs: dict[str, Counter[str]], blobs: Iterable[Blob | list[Blob]]) -> None:
    """Add a sample's blobs to `IngestReport.link_costs`."""
    for blob in (listed_blob for entry in blobs for listed_blob in (entry if isinstance(entry, list) else [entry])):
        if blob.link and is_compressed(blob.link[0]):
            stored = CompressedByteRange.of(blob.link[0])
            cost = {"blobs": 1, "videos": int(blob.kind == "video"), "bytes": len(blob.data), "read": stored.length}
            costs.setdefault(stored.codec, Counter()).update(cost)


def notes_on_costs(costs: Mapping[str, Counter[str]]) -> Iterator[str]:
    """Yield a note for each codec whose links read much more than their blobs, and one for videos."""
    for codec, cost in costs.items():
        if (ratio := cost["read"] / cost["bytes"]) > _TOLERABLE_RATIO or codec not in _NARROW_CODECS:
            part = "the blocks around it" if codec in _NARROW_CODECS else "its whole page"
            yield (
                f"{counted(cost['blobs'], 'linked blob')} in {codec} pages: each is read with {part}, which is "
                f"{cost['read'] / cost['blobs'] / 1000:,.0f} KB on average, or {ratio:,.1f} times its own bytes. "
                f"A copy would read only its own. {_REMEDY}"
            )
    if videos := sum(cost["videos"] for cost in costs.values()):
        yield (
            f"{counted(videos, 'linked video')} in compressed data: each is read whole for every clip. "
            f"A copy would read only the clip's packets. {_REMEDY}"
        )
