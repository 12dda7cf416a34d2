"""Starting to fetch a batch's blobs from object storage, before the read stage asks for them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from packlake._lake.store.locators import Locators, announce_blobs, any_remote
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.blobs import blobs_of, is_video, media_of
from packlake._load.plan.plan import Plan
from packlake._load.stages.clips_ahead import ClipsAhead
from packlake._load.stages.read import whole_reads


def may_wait_for_a_store(plan: Plan, samples: BatchPlan) -> bool:
    """Return whether any blob of these samples is remote. Frame indexes may be read for a clip's times alone."""
    return any(map(any_remote, _blobs(plan, samples))) or (plan.has_clips and any_remote(samples.read_from))


def fetch_ahead(plan: Plan, samples: BatchPlan, room_bytes: int) -> ClipsAhead | None:
    """Start the requests for some samples, and return those of clips. Each row's packets get `room_bytes`."""
    clips, fetching = None, []
    if plan.has_clips:
        attached = [blobs_of(samples, bound) for bound in plan.columns.values() if bound.holds == "video"]
        decodes_audio = bool(plan.audio)
        clips = ClipsAhead(
            samples, attached, decodes_pixels=plan.reads_pixels, decodes_audio=decodes_audio, room_bytes=room_bytes
        )
        fetching = [row for row in range(len(samples)) if row in clips]
    for locators in _blobs(plan, samples, but_videos_of=fetching):
        announce_blobs(locators)
    return clips


def _blobs(plan: Plan, samples: BatchPlan, but_videos_of: Sequence[int] = ()) -> list[Locators]:
    """Return the locators of all that the batch reads whole, without the frame indexes of some rows."""
    wanted = list(samples.cached.values())
    for rows, locators in media_of(plan, samples):
        whole = whole_reads(locators, samples.frame_indexes[rows])[0]
        if whole is not locators:
            whole = whole[(whole["size"] > 0) & ~(is_video(locators) & np.isin(rows, but_videos_of))]
        wanted.append(whole)
    return wanted
