"""From a key to the blob of a cache's entry: sorted arrays, written once per machine and mapped by every rank."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._lake.derived.table import Revision
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.store.locators import Locators, blank_locators

# A key has 128 bits. Its high halves lie in a file of their own, so that a search touches few pages.
_HIGH = np.dtype("<u8")
_REST = np.dtype([("low", "<u8"), ("offset", "<i8"), ("checksum", "<i8"), ("size", "<u4"), ("pack", "<u4")])


def map_array(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Map a file as a read-only array. An empty file, which cannot be mapped, gives an empty array."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


class EntryLookup:
    """Finds the entries of one revision, in one version of its cache, by their keys. It can be pickled."""

    def __init__(self, snapshot: Snapshot, revision: str) -> None:
        self.snapshot, self.revision = snapshot, revision
        self.key = ("lookup", snapshot.table_id, sorted(snapshot.files), revision)
        self._result, facts = self._fill()
        self._packs = np.array(facts["packs"], object)
        self.largest_bytes: int = facts["largest"]
        self.revisions: dict[str, Revision] = {name: Revision(*about) for name, *about in facts["revisions"]}
        """Every revision that the cache has, by its name."""
        self.has_released_keys = revision in self.revisions and self.revisions[revision].has_released_keys
        self._arrays  # noqa: B018 (mapped now, so that emptying the cache folder cannot hurt this process)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def keep_cached(self) -> None:
        """Note that the arrays are in use, so that the cache folder keeps them."""
        cache_folder.touch(self._result)

    def has(self, high: NDArray[np.uint64], low: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Return a mask of the keys that have an entry. Each key is given as its high and low 64 bits."""
        order = np.argsort(high)  # so that the search walks through the file once
        found = np.empty(len(high), dtype=bool)
        found[order] = self._places(high[order], low[order]) >= 0
        return found

    def locators(self, keys: list[bytes]) -> Locators:
        """Return where each key's entry lies. One that is not there has the size 0."""
        places = self._places(*np.frombuffer(b"".join(keys), ">u8").astype(_HIGH).reshape(-1, 2).T)
        locators, found = blank_locators(self.snapshot.storage, len(keys)), places >= 0
        entries = self._arrays[1].take(places[found])
        locators["kind"], locators["format"] = "tensor", "safetensors"
        locators["pack"][found] = self._packs[entries["pack"]]
        for name in ("offset", "size", "checksum"):
            locators[name][found] = entries[name]
        return locators

    def _places(self, high: NDArray[np.uint64], low: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return where each key lies in the arrays, or -1 for one that is not there."""
        highs, rest = self._arrays
        at = highs.searchsorted(high)
        if len(highs) and (highs.take(at, mode="clip") == high).all() and (rest.take(at)["low"] == low).all():
            return at
        found = np.full(len(high), -1)
        asked = np.arange(len(high))
        while len(asked):  # once, unless two keys share their high half
            near = at < len(highs)
            near[near] = highs[at[near]] == high[asked[near]]
            asked, at = asked[near], at[near]
            equal = rest["low"][at] == low[asked]
            found[asked[equal]] = at[equal]
            asked, at = asked[~equal], at[~equal] + 1
        return found

    @cached_property
    def _arrays(self) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        self._result = self._fill()[0]  # after unpickling, this may be another machine
        return map_array(self._result / "high", _HIGH), map_array(self._result / "rest", _REST)

    def _fill(self) -> tuple[Path, dict[str, Any]]:
        result = cache_folder.result_path(*self.key)
        return result, cache_folder.fill(result, self._write)

    def _write(self, folder: Path) -> dict[str, Any]:
        """Write the sorted arrays into a folder of the cache folder, and return the facts that go with them."""
        from packlake._lake.sql.quoting import literal  # a rank that finds the files needs no DuckDB
        from packlake._lake.sql.references import connect_table

        of_revision = f"FROM samples WHERE revision = {literal(self.revision)}"
        with (
            connect_table(self.snapshot) as db,
            (folder / "high").open("wb") as highs,
            (folder / "rest").open("wb") as rests,
        ):
            revisions = db.sql("SELECT revision, min(inputs), min(fields) FROM samples GROUP BY ALL").fetchall()
            packs = db.sql(f"SELECT tensors.pack, max(tensors.size) {of_revision} GROUP BY ALL ORDER BY ALL").fetchall()
            names = pa.array([name for name, _ in packs], pa.string())
            # Two writers may have made the same entry. Its checksum decides, which a compaction does not change.
            entries = db.sql(
                "SELECT ('0x' || key[1:16])::UBIGINT AS high, ('0x' || key[17:32])::UBIGINT AS low, "
                f"tensors.* {of_revision} ORDER BY high, low, tensors.checksum"
            )
            for batch in entries.to_arrow_reader(BATCH_ROWS):
                rest = np.empty(len(batch), _REST)
                for name in ("low", "offset", "checksum", "size"):
                    rest[name] = batch[name].to_numpy()
                rest["pack"] = pc.index_in(batch["pack"], names).to_numpy()
                highs.write(batch["high"].to_numpy().astype(_HIGH).tobytes())
                rests.write(rest.tobytes())
        largest = max((size for _, size in packs), default=0)
        return {"packs": names.to_pylist(), "largest": largest, "revisions": sorted(revisions)}
