"""Telling, without reading them, which packs may be damaged, so that every ingest can look and still be quick.

A pack is suspect if it is missing or too short, if `verify` has left a note about it, or if it has been written to.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

import xxhash

from packlake._errors import PacklakeError
from packlake._lake.store.byte_ranges import is_in_lake, is_linked
from packlake._lake.store.storage import Storage

DAMAGE_NOTES = "damaged"
_MILLISECOND_NS = 1_000_000


def mark_sound(storage: Storage, pack: str) -> None:
    """Round a local pack's time to a whole millisecond, which any later write to it undoes."""
    if not storage.is_remote and not is_linked(pack):
        with suppress(OSError):  # it is merely checked again
            found = os.stat(storage.path(pack))
            os.utime(
                storage.path(pack), ns=(found.st_atime_ns, found.st_mtime_ns - found.st_mtime_ns % _MILLISECOND_NS)
            )


def damage_note_of(pack: str) -> str:
    return f"{DAMAGE_NOTES}/{xxhash.xxh3_128_hexdigest(pack.encode())}"


def leave_damage_note(storage: Storage, pack: str) -> bool:
    """False where the lake cannot be written to."""
    try:
        storage.create(damage_note_of(pack)).close()
        storage.sync(damage_note_of(pack))
    except PacklakeError:
        return False
    return True


def suspect_packs(storage: Storage, ends: Mapping[str, int]) -> set[str]:
    """`ends` says for each pack where its last blob ends."""
    if not ends:
        return set()
    notes = {f"{DAMAGE_NOTES}/{name}" for name in storage.names(DAMAGE_NOTES)}
    own = list(filter(is_in_lake, ends))
    stat = storage.files("packs").get if storage.is_remote else storage.stat
    return {pack for pack in ends if notes and damage_note_of(pack) in notes} | {
        pack
        for pack in own
        if not (found := stat(pack)) or found.size < ends[pack] or found.modified_ns % _MILLISECOND_NS
    }
