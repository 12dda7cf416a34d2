"""Checking, before any batch is made, that a dataset's parts can give the sound that their clips ask for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, counted
from packlake._load.catalog.catalog import Catalog
from packlake._load.catalog.counts import count_kind, count_rows
from packlake._plan.clips import AudioFormat

AUDIO_KEYS = ("audio", "audio_length", "silent")
REINDEX = "Run packlake reindex LAKE once, which finds the sound of the videos that an earlier release has ingested."


def checked_audio(catalogs: Sequence[Catalog], taken: Collection[str]) -> AudioFormat | None:
    """Return the format of a dataset's sound, if it has any. `taken` names its columns and caches."""
    with_clips = [catalog for catalog in catalogs if catalog.options.clips]
    formats = {catalog.options.clips._audio_format for catalog in with_clips if catalog.options.clips}
    if len(formats) > 1:
        raise PacklakeError("The parts of a mix share batches, so give all their Clips the same audio and channels.")
    if not any(formats):
        return None
    if clashes := [key for key in AUDIO_KEYS if key in taken]:
        raise PacklakeError(f'With audio=, "{clashes[0]}" is a key of the batch. Give the column or cache another.')
    if unknown := sum(map(_count_unindexed, with_clips)):
        raise PacklakeError(f"The sound of {counted(unknown, 'selected video')} is not indexed. {REINDEX}")
    return formats.pop()


def _count_unindexed(catalog: Catalog) -> int:
    def count(batch: pa.RecordBatch) -> int:
        return pc.sum(pc.and_(pc.equal(batch["kind"], "video"), batch["has_audio"].is_null())).as_py() or 0

    if "has_audio" not in catalog.selection._rows.schema.names:
        return count_kind(catalog.selection, "media", "video")
    return count_rows(catalog.selection, "unindexed sound", ["kind", "has_audio"], count)
