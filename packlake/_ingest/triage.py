"""Choosing the items that a run has to open. The others are rejected, deleted, or as the lake has them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from packlake._common.progress import Advance
from packlake._errors import BadSample
from packlake._ingest.check.checking import StoredInput, WantedItem
from packlake._ingest.check.samples import stamp_of
from packlake._ingest.commit.ledger import KnownRow, Ledger
from packlake._ingest.commit.matching import RowMatcher, digests_of, listed_id
from packlake._ingest.commit.missing import SourceCoverage
from packlake._ingest.commit.overlap import SourceOverlap
from packlake._ingest.commit.writer import LakeWriter
from packlake._ingest.find.items import Item, Settings, Source
from packlake._ingest.report import IngestReport, printable

_OTHER_KEYS = 'rename one, or choose other keys, as with --key "{shard}/{key}", or "{row}" within a Parquet file'


class Triage:
    """Compares each item with the lake, as a rule without reading its files, and counts those that need no more."""

    def __init__(
        self, settings: Settings, writer: LakeWriter, ledger: Ledger, report: IngestReport, advance: Advance
    ) -> None:
        self._settings, self._writer, self._ledger = settings, writer, ledger
        self._report, self._advance = report, advance
        self.matcher, self.coverage, self.overlap = (
            RowMatcher(ledger, settings),
            SourceCoverage(),
            SourceOverlap(ledger),
        )
        self.may_wait = True
        """Whether an item may be held back until the listing ends. That needs sources that can be read twice."""
        self.origins_met: dict[Source, set[str]] = defaultdict(set)
        """The other origins that the lake has for the ids of each source."""
        self.kept_despite_rejection: list[str] = []
        """The ids of the rejected items for which the lake keeps an earlier sample."""

    def wanted(self, items: Iterable[Item]) -> Iterator[WantedItem]:
        """Yield the items that have to be opened, each with what the lake has under its id."""
        for item in items:
            self.coverage.add(item)
            self._writer.saw(item)
            if printable(item.key) != item.key:
                self._report._reject(item.name, "its name is not valid text; rename the file")
            elif not self._claim(item):
                self._report._reject(item.name, f'an earlier input already has the id "{item.id}"; {_OTHER_KEYS}')
                self.coverage.add_rejected(item, listed_id(item))
            elif item.fault:
                self._report._reject(item.name, item.fault)
                self.note_rejected(item)
            elif (known := self._known(item)) and self._is_deleted(item, known):
                self._report.deleted += 1
            elif known and known.stamp and known.stamp == stamp_of(item, self._settings):
                self._report.unchanged += 1
            elif not known and (fault := self._writer.ask(partial(self.overlap.fault_of, item))):
                self._report._reject(item.name, fault)
                self.note_rejected(item)
            else:
                if known:
                    self.matcher.reopen(item.id)
                yield item, self._writer.ask(partial(self._stored, item.id)) if known else None
                continue
            self._advance()

    def note_rejected(self, item: Item) -> None:
        """Note a rejected item, so that a prune spares the sample that it may be."""
        if item.numbered or not (known := self._writer.ask(partial(self._ledger.known, item.id))):
            self.coverage.add_rejected(item, listed_id(item))
        elif not known.deleted:
            self.kept_despite_rejection.append(item.id)

    def _known(self, item: Item) -> KnownRow | None:
        known = self._writer.ask(partial(self._ledger.known, item.id))
        if known and known.origin and known.origin != item.source.origin:
            self.origins_met[item.source].add(known.origin)
        return known

    def _is_deleted(self, item: Item, known: KnownRow) -> bool:
        """Return True if the input stays out. Another picture under a deleted sample's id may be a renumbered file."""
        stamp = stamp_of(item, self._settings) if known.deleted else None
        if not (known.deleted and self.may_wait and self.matcher.may_have_replaced(item, known, stamp)):
            return known.deleted
        with suppress(BadSample):
            if digests_of(item, self._settings)[0] != known.hash:
                return False
        self._writer.touch(item, stamp)
        return True

    def _stored(self, sample_id: str) -> StoredInput | None:
        if known := self._ledger.known(sample_id):
            return StoredInput(known.input, self._ledger.probed(known) if self._ledger.is_unrecorded(known) else None)
        return None

    def _claim(self, item: Item) -> bool:
        """Give the item its id. Return False if an earlier input has it."""
        if not item.numbered:
            return self._ledger.first_sight(item.id)
        if not self._ledger.first_sight(f"/{item.id}"):  # its place in the table, which no id looks like
            return False
        if not item.fault:
            self._writer.ask(partial(self.matcher.give_key, item, stamp_of(item, self._settings)))
        return bool(item.fault) or self._ledger.first_sight(item.id)
