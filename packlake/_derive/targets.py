"""Where the results for one lake go, and which of them it still lacks."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from packlake._derive.feed import Origin, Wanted
from packlake._derive.worker import Done, failure
from packlake._errors import PacklakeError
from packlake._lake.derived.lookup import Lookup
from packlake._lake.derived.writer import CacheWriter, Packed
from packlake._lake.edit.computed import unfinished_rows
from packlake._lake.edit.results import Results
from packlake._lake.index.commits import Index
from packlake._load.caches.derived import inputs_of, key_columns
from packlake._load.caches.needs import Needs

_WORK_PER_COMMIT = 10


class Target(Protocol):
    """It commits what is left when the stack that it was given unwinds."""

    needs: Needs
    lost: int
    """Results that a vacuum took before they were committed."""

    @property
    def stored(self) -> int: ...

    @property
    def passed_over(self) -> int:
        """Results of samples that the lake no longer has with that media."""

    @property
    def columns(self) -> Sequence[str]: ...

    def lacking(self) -> Iterator[Wanted]:
        """As of the start, in blocks."""

    def add(self, done: Done) -> None: ...


class CacheTarget:
    columns, passed_over = (), 0

    def __init__(self, origin: Origin, parts: list[int], name: str, revision: str, stack: ExitStack) -> None:
        inputs = inputs_of(origin.plan, origin.output.pixel_format, origin.on)
        self.needs = Needs(origin.plan, parts, origin.on, key_columns(inputs))
        self.stored = self.lost = 0
        self._writer = CacheWriter(origin.plan.storage(parts[0]), name, revision, json.dumps(inputs, sort_keys=True))
        self._lookup = Lookup(self._writer.snapshot, revision) if self._writer.snapshot.files else None
        self._waiting: list[Packed] = []
        self._due = 0.0
        stack.callback(self._commit)

    def lacking(self) -> Iterator[Wanted]:
        return self.needs.blocks(self._lookup)

    def add(self, done: Done) -> None:
        self._waiting += done.packs
        if time.monotonic() >= self._due:
            self._commit()

    def _commit(self) -> None:
        packs, self._waiting, started = self._waiting, [], time.monotonic()
        if packs:
            stored = self._writer.commit(packs)
            self.stored, self.lost = self.stored + stored, self.lost + sum(len(one.rows) for one in packs) - stored
            self._due = time.monotonic() + _WORK_PER_COMMIT * (time.monotonic() - started)


class ColumnTarget:
    lost = 0

    def __init__(self, origin: Origin, parts: list[int], name: str, revision: str, stack: ExitStack) -> None:
        plan, index = origin.plan, Index(origin.plan.storage(parts[0]))
        self._results = stack.enter_context(Results(index, "derive", name, revision))
        self.needs = Needs(plan, parts, "sample")
        self._catalogs = {number: plan.parts[number].catalog for number in parts}
        self._unfinished = {
            number: unfinished_rows(catalog.selection._rows, index.snapshot, name, revision)
            for number, catalog in self._catalogs.items()
        }

    @property
    def stored(self) -> int:
        return self._results.stored

    @property
    def passed_over(self) -> int:
        return self._results.passed_over

    @property
    def columns(self) -> list[str]:
        return self._results.columns

    def lacking(self) -> Iterator[Wanted]:
        for block in self.needs.blocks():
            wanted = np.zeros(len(block), dtype=bool)
            for number, catalog in self._catalogs.items():
                own = block["part"] == number
                wanted[own] = self._unfinished[number][catalog.entries["row"][block["entry"][own]]]
            yield block[wanted]

    def add(self, done: Done) -> None:
        for samples, columns in done.columns:
            try:
                self._results.add(samples, columns)
            except PacklakeError as error:
                raise failure(
                    samples["id"].to_pylist(), "sample", f"gave values that were not stored: {error}"
                ) from None
