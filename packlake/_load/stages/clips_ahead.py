"""Fetching a batch's remote clips before their decoders ask: first each frame index, and then the window's packets."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import numpy as np

from packlake._errors import BadSample
from packlake._lake.remote.ahead import read_ahead, result_or_none
from packlake._lake.store.blobs import Locator, read_byte_range
from packlake._lake.store.locators import Locators, locator_at, where_remote
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import frame_index_of, open_index, read_index_part
from packlake._load.decoders.audio import clip_span
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.blobs import is_video
from packlake._load.stages.read import STILL, PrefetchedBytes
from packlake._plan.clips import follow_frames, source_frames


class ClipsAhead:
    """The requests for the videos of each row that has a remote one, which run on the threads of `read_ahead`.

    Whatever is left out here, or turns out damaged, the read stage fetches and reports by itself.

    Args:
        attached: for each column of videos, what `blobs_of` returned.
        decodes_pixels: whether the samples' own videos are decoded. If not, they only give the others' frames.
        decodes_audio: whether the sound of the original videos is decoded.
        room_bytes: for the packets of each row.
    """

    def __init__(
        self,
        samples: BatchPlan,
        attached: Sequence[tuple[list[int], Locators]],
        *,
        decodes_pixels: bool,
        decodes_audio: bool,
        room_bytes: int,
    ) -> None:
        self._futures: dict[int, Future[PrefetchedBytes]] = {}
        owners = np.concatenate([np.arange(len(samples)), *(np.array(rows, np.int64) for rows, _ in attached)])
        blobs = np.concatenate([samples.read_from, *(locators for _, locators in attached)])
        is_read = is_video(blobs)
        if not (decodes_pixels or attached):  # only a choice by time needs the frame index
            is_read[: len(samples)] &= [bool(clips and clips.fps) for clips in samples.clips]
        rows = owners[is_read][where_remote(blobs[is_read])]
        for row in sorted(set(rows.tolist())):
            arguments = samples[row : row + 1], blobs[owners == row], decodes_pixels, room_bytes
            self._futures[row] = read_ahead().submit(_fetch_row, *arguments)
        heard = np.flatnonzero(is_video(samples.originals) & decodes_audio)
        self._sounds = {
            row: read_ahead().submit(_fetch_sound, samples[row : row + 1], room_bytes)
            for row in heard[where_remote(samples.originals[heard])].tolist()
        }

    def __contains__(self, row: int) -> bool:
        return row in self._futures

    def take(self, rows: range) -> PrefetchedBytes:
        """Wait for what is being fetched for some rows, and hand it over."""
        futures = [kind.pop(row) for kind in (self._futures, self._sounds) for row in rows if row in kind]
        return {key: data for future in futures for key, data in (result_or_none(future) or {}).items()}


def _fetch_row(sample: BatchPlan, blobs: Locators, decodes_pixels: bool, room_bytes: int) -> PrefetchedBytes:
    """Fetch the videos among one sample's blobs, of which the first is its own."""
    from packlake._media.video import planned_reads  # image runs need not load FFmpeg

    fetched: PrefetchedBytes = {}
    followed, times = STILL
    with suppress(BadSample):
        for number in np.flatnonzero(is_video(blobs)).tolist():
            storage, video = locator_at(blobs, number)
            stored = frame_index_of({"_frame_index": sample.frame_indexes[0]}, video)
            index = open_index(storage, stored, video, partial(_fetch_index_part, storage, stored, fetched))
            if not number:
                window = sample.clips[0], sample.starts[0], sample.frames[0], sample.fps[0]
                followed, times = source_frames(*window, index.times), index.times
            frames = follow_frames(followed, times, index.times) if number else followed if decodes_pixels else None
            for offset, size in () if frames is None else planned_reads(index, frames.tolist()):
                if (room_bytes := room_bytes - size) >= 0:
                    fetched[video["checksum"], offset, size] = read_byte_range(storage, video, offset, size)
    return fetched


def _fetch_sound(sample: BatchPlan, room_bytes: int) -> PrefetchedBytes:
    """Fetch the packets of one sample's sound."""
    from packlake._media.video.decode.audio import planned_audio_reads  # image runs need not load FFmpeg

    fetched: PrefetchedBytes = {}
    with suppress(BadSample):
        storage, video = locator_at(sample.originals, 0)
        stored = frame_index_of({"_frame_index": sample.frame_indexes[0]}, video)
        index = open_index(storage, stored, video, partial(_fetch_index_part, storage, stored, fetched))
        for offset, size in planned_audio_reads(index, *clip_span(sample, 0).in_file(index)[:2]):
            if (room_bytes := room_bytes - size) >= 0:
                fetched[video["checksum"], offset, size] = read_byte_range(storage, video, offset, size)
    return fetched


def _fetch_index_part(storage: Storage, stored: Locator, fetched: PrefetchedBytes, offset: int, size: int) -> bytes:
    """Read a byte range of a frame index, and keep it in `fetched`."""
    data = fetched[stored["checksum"], offset, size] = read_index_part(storage, stored, offset, size)
    return data
