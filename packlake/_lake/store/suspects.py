"""Telling, without reading them, which packs may be damaged, so that every ingest can look and still be quick.

A pack is suspect if it is missing or too short, if `verify` has left a note about it, or if it has been written to.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packlake._errors import PacklakeError
from packlake._lake.store.byte_ranges import is_in_lake, is_linked
from packlake._lake.store.compressed import files_of
from packlake._lake.store.storage import Storage

DAMAGE_NOTES = "damaged"
"""The lake's folder of empty files, each of which marks one pack or linked file as damaged."""

_MILLISECOND_NS = 1_000_000


def ends_of_packs(locator_arrays: Iterable[pa.StructArray]) -> dict[str, int]:
    """Return, for each pack or linked file that these locators point into, where the last of their blobs ends."""
    ends: dict[str, int] = {}
    for locators in locator_arrays:
        packs, offsets, sizes = (pc.struct_field(locators, name) for name in ("pack", "offset", "size"))
        blobs = pa.table({"pack": files_of(packs), "end": pc.add(offsets, sizes)}).drop_null()
        for last in blobs.group_by("pack").aggregate([("end", "max")]).to_pylist():
            ends[last["pack"]] = max(last["end_max"], ends.get(last["pack"], 0))
    return ends


def suspect_packs(storage: Storage, ends: Mapping[str, int]) -> set[str]:
    """Return those packs and linked files, of the ones in `ends_of_packs`, whose blobs should be checked."""
    if not ends:
        return set()
    notes = {f"{DAMAGE_NOTES}/{name}" for name in storage.names(DAMAGE_NOTES)}
    noted = {pack for pack in ends if notes and damage_note_of(pack) in notes}
    stat = storage.files("packs").get if storage.is_remote else storage.stat
    return noted | {
        pack
        for pack in filter(is_in_lake, ends)
        if not (found := stat(pack)) or found.size < ends[pack] or found.modified_ns % _MILLISECOND_NS
    }


def mark_sound(storage: Storage, pack: str) -> None:
    """Round a local pack's time to a whole millisecond, which any later write to it undoes."""
    if not storage.is_remote and not is_linked(pack):
        with suppress(OSError):  # it is merely checked again
            found = os.stat(storage.path(pack))
            rounded_ns = found.st_mtime_ns - found.st_mtime_ns % _MILLISECOND_NS
            os.utime(storage.path(pack), ns=(found.st_atime_ns, rounded_ns))


def clear_suspicion(storage: Storage, pack: str) -> None:
    """Record that a suspect pack has been checked, and that no row points to damaged bytes in it."""
    mark_sound(storage, pack)
    storage.remove(damage_note_of(pack))


def damage_note_of(pack: str) -> str:
    """Return the file, relative to the lake, that marks a pack or linked file as damaged."""
    return f"{DAMAGE_NOTES}/{xxhash.xxh3_128_hexdigest(pack.encode())}"


def leave_damage_note(storage: Storage, pack: str) -> bool:
    """Mark a pack or linked file as damaged. Return False if the lake cannot be written to."""
    try:
        storage.write(damage_note_of(pack), b"")
    except PacklakeError:
        return False
    return True
