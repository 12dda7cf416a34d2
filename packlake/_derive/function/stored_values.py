"""Telling which values of computed columns were made from what their function would be given now."""

from __future__ import annotations

import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._derive.function.feed import KeyRecords
from packlake._derive.function.inputs import FunctionInputs
from packlake._lake.derived.history import changed_since, versions_computed_in
from packlake._lake.edit.computations.columns import finished_rows, private_column, receipt_column
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.commits import IndexWriter
from packlake._lake.local import cache_folder
from packlake._load.caches.keys import as_bytes, changed_facets
from packlake._load.caches.released import is_among, is_decoded_otherwise
from packlake._load.caches.required import plan_required
from packlake._load.plan.batch_plan import BatchPlan

# What a row holds: no value, one with a fingerprint, one of the first release, or one made from other kinds of input.
_NOTHING, _FINGERPRINTED, _RELEASED, _OTHER_INPUTS = range(4)


class StoredValues(ExitStack):
    """Compares the fingerprint that is stored with each value of one computation with today's.

    The first release stored none. Such a value counts as right unless the lake's history or a changed decoder speaks
    against it, and it gets today's fingerprint, at the latest when the `with` block ends.
    """

    def __init__(self, inputs: FunctionInputs, index: IndexWriter, name: str, revision: str) -> None:
        super().__init__()
        self.changed = Counter[str]()
        """Each input that has changed since a value was stored, and for how many of them."""
        self._inputs, self._lake, self._name, self._revision = inputs, index.snapshot, name, revision
        self._adopted = self.enter_context(ComputedWriter(index, "derive", name, None, is_partial=True))
        self._stored_by_part: dict[int, NDArray[np.uint8]] = {}
        self._edited: dict[int, pa.Array] = {}

    def are_right(self, records: KeyRecords) -> NDArray[np.bool_]:
        """Say which of these samples need not be computed."""
        right, (plan, keys) = np.zeros(len(records), bool), (self._inputs.plan, self._inputs.keys)
        if receipt_column(self._name) not in self._lake.schema.names:
            return right
        for part_number in set(records["part"].tolist()):
            rows = np.flatnonzero(records["part"] == part_number)
            first = plan_required(plan, records[rows[:1]])
            if part_number not in self._stored_by_part:
                self._stored_by_part[part_number] = self._read(part_number, keys.fingerprints(first).shape[1])
            selected_rows = plan.parts[part_number].catalog.candidates["row"][records["candidate"][rows]]
            stored = self._stored_by_part[part_number][selected_rows]
            self.changed += Counter(inputs=int((stored[:, 0] == _OTHER_INPUTS).sum()))
            if (has_fingerprint := stored[:, 0] == _FINGERPRINTED).any():
                now = keys.fingerprints(plan_required(plan, records[rows[has_fingerprint]]))
                before = stored[has_fingerprint, 1:]
                right[rows[has_fingerprint]] = (now == before).all(axis=1)
                changed = changed_facets(now, before, list(keys.facets(first)))
                self.changed += Counter({name: int(differs.sum()) for name, differs in changed.items()})
            if len(released := rows[stored[:, 0] == _RELEASED]):
                right[released] = self._adopt(plan_required(plan, records[released]))
        return right

    def _read(self, part_number: int, width: int) -> NDArray[np.uint8]:
        """Return, for each row of a part's selection, what it holds and then its fingerprint. They lie on disk."""
        rows = self._inputs.plan.parts[part_number].catalog.selection._rows
        with tempfile.TemporaryFile(dir=cache_folder.scratch_folder()) as file:
            stored = np.memmap(file, np.uint8, "w+", shape=(len(rows), 1 + width))
        for places, fingerprints in finished_rows(rows, self._lake, self._name, self._revision):
            lengths = pc.binary_length(fingerprints).fill_null(0).to_numpy()
            stored[places, 0] = np.select([lengths == width, lengths == 0], [_FINGERPRINTED, _RELEASED], _OTHER_INPUTS)
            fitting = b"".join(fingerprints.filter(lengths == width).to_pylist())
            stored[places[lengths == width], 1:] = np.frombuffer(fitting, np.uint8).reshape(-1, width)
        return stored

    def _adopt(self, planned: BatchPlan) -> NDArray[np.bool_]:
        """Say which of these values of the first release are right, and give those their fingerprints."""
        keys, part_number = self._inputs.keys, int(planned.parts[0])
        if part_number not in self._edited:
            part = self._inputs.plan.parts[part_number]
            columns = [column["name"] for column in keys.columns.values() if column["name"]]
            columns += part.caption_columns.values() if "caption" in keys.given else ()
            columns += [part.media] * ("pixels" in keys.given and part.media != "media")
            lake, receipt = part.catalog.selection._snapshot, receipt_column(self._name)
            self._edited[part_number] = changed_since(lake, self._versions, columns, receipt)
        is_edited, is_decoded_anew = is_among(planned, self._edited[part_number]), is_decoded_otherwise(keys, planned)
        self.changed += Counter(
            {"caption, column or copy": int(is_edited.sum()), "decoder": int(is_decoded_anew.sum())}
        )
        right: NDArray[np.bool_] = ~is_edited & ~is_decoded_anew
        if len(kept := planned[right]):
            samples = pa.table({"id": kept.ids.tolist(), "hash": self._inputs.plan.hashes(kept)})
            self._adopted.add(samples, {private_column(self._name): pa.array(as_bytes(keys.fingerprints(kept)))})
        return right

    @cached_property
    def _versions(self) -> list[int]:
        """The versions of the lake in which this computation stored values."""
        return versions_computed_in(self._lake, self._name)
