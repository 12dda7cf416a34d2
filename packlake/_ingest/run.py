"""One run of ingest: passing items from the readers to the writer, committing along the way, and what comes after."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from packlake._common.progress import Advance
from packlake._errors import BadSample, PacklakeError, counted, listed
from packlake._ingest.check.checking import WantedItem, check_items, record_outcome
from packlake._ingest.check.samples import CheckedSample, stamp_of
from packlake._ingest.commit.dry_run import CHECKED_INPUTS, DryRunWriter
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.matching import listed_id
from packlake._ingest.commit.writer import LakeWriter
from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.shards import with_shards_opened
from packlake._ingest.link.costs import notes_on_costs
from packlake._ingest.on_ray import IngestDriver
from packlake._ingest.report import IngestReport
from packlake._ingest.sources import GivenSources, OpenedSource
from packlake._ingest.triage import Triage

# A slow run commits after 2, 4, … and then every 128 seconds: a kill loses little, and a long run makes few packs.
_FIRST_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 2.0, 128.0
_REPACKS = 5
# Inputs that wait for the end of the listing are kept up to these limits. The others are listed again.
_KEPT_ITEMS, _KEPT_BYTES = 10_000, 64 << 20


class IngestRun:
    """Drives one call of `ingest`, on this machine's threads or through a `driver` on Ray."""

    def __init__(
        self,
        given: GivenSources,
        writer: LakeWriter,
        ledger: Ledger,
        threads: int,
        driver: IngestDriver | None,
        report: IngestReport,
        advance: Advance,
        remember: Callable[[OpenedSource, set[str]], None],
    ) -> None:
        """`remember` gets each input that has given the lake a sample, with the origins that its ids had there."""
        self._given, self._settings, self._writer, self._ledger = given, given.settings, writer, ledger
        self._threads, self._driver, self._report, self._advance = threads, driver, report, advance
        self._triage = Triage(given.settings, writer, ledger, report, advance)
        self._matcher, self._coverage = self._triage.matcher, self._triage.coverage
        self._interval = _FIRST_COMMIT_SECONDS
        self._triage.may_wait = not isinstance(given.given, Iterator)
        self._kept: dict[str, Item] = {}
        self._kept_bytes = 0
        self._remember = remember
        self._unremembered: list[OpenedSource] = []

    def take(self, inputs: list[OpenedSource]) -> None:
        """Ingest these sources, prune if that was asked for, and complete the report."""
        for scan, *_ in inputs:
            self._writer.check_name(scan.source)
            self._triage.overlap.sources.append(scan.source)
        self._ledger.begin()
        self._unremembered = list(inputs)
        try:
            self._pack_for_good(self._all_wanted(inputs))
            self._triage.may_wait = False
            self._pack_for_good((item, None) for item in self._settle_waiting())
        finally:
            self._writer.abandon()
        for scan, *_ in inputs:
            scan.attachments.report_lacking(self._report)
            if scan.source.whole:
                scan.attachments.report_unmatched(self._report)
                self._account_for_missing(scan)
            if self._settings.link and not isinstance(self._writer, DryRunWriter):
                self._name_unlinked(scan)
        if kept := self._triage.kept_despite_rejection:
            self._report._note(
                f"The lake keeps what it had for {counted(len(kept), 'rejected input')}: {listed(kept, 5)}. "
                "If that is faulty too, mend the input or remove the sample with packlake delete."
            )
        for note in notes_on_costs(self._report.link_costs):
            self._report._note(note)
        self._writer.finish()
        self._remember_sources(inputs)

    def _remember_sources(self, inputs: list[OpenedSource]) -> None:
        """Note how the sources were given, once the lake has a sample from them: a slip in a flag may reject all."""
        report = self._report
        if report.added or report.updated or report.unchanged or report.deleted:
            self._unremembered = []
            for given in inputs:
                self._remember(given, self._triage.origins_met[given.scan.source])

    def _items(self, inputs: list[OpenedSource], driver: IngestDriver | None) -> Iterator[Item]:
        found = (entry for given in inputs for entry in given.reader.items())
        return driver.items(found) if driver else with_shards_opened(found)

    def _all_wanted(self, inputs: list[OpenedSource]) -> Iterator[WantedItem]:
        if isinstance(self._writer, DryRunWriter):
            for source in inputs:
                yield from self._first_few(self._triage.wanted(self._items([source], None)), self._writer)
        else:
            yield from self._triage.wanted(self._items(inputs, self._driver))

    def _first_few(self, wanted: Iterator[WantedItem], dry_run: DryRunWriter) -> Iterator[WantedItem]:
        """Yield the first items of a source, which a dry run opens, and only count the others."""
        for number, (item, stored) in enumerate(wanted):
            if number < CHECKED_INPUTS:
                yield item, stored
                continue
            dry_run.count(item.id)
            self._advance()
            if number == CHECKED_INPUTS:
                self._report._note(f"Only the first {CHECKED_INPUTS:,} new or touched inputs of a source were opened.")

    def _pack_for_good(self, wanted: Iterable[WantedItem]) -> None:
        """Pack and commit the items, again if a vacuum has got in between."""
        again = self._pack(wanted)
        for _ in range(_REPACKS):
            keys = {listed_id(item): item.key for item in again}
            again = again and self._pack((item, None) for item in self._found_again(keys, again))
        if again:
            raise PacklakeError("A vacuum keeps outrunning this ingest. Check this machine's clock and run it again.")

    def _pack(self, wanted: Iterable[WantedItem]) -> list[Item]:
        """Return the items that must be packed again, because a vacuum may have removed their bytes."""
        again: list[Item] = []
        due = time.monotonic() + self._interval
        with closing(self._steps(wanted)) as steps:
            for _ in steps:
                if self._writer.is_full or time.monotonic() > due:
                    again += self._writer.commit()
                    self._remember_sources(self._unremembered)  # so that a sync can go on after a kill
                    self._interval = min(2 * self._interval, _LONGEST_COMMIT_SECONDS)
                    due = time.monotonic() + self._interval
        return again + self._writer.commit()

    def _steps(self, wanted: Iterable[WantedItem]) -> Generator[None]:
        """Hand samples to the writer, and yield wherever it may commit."""
        if self._driver:
            for done in self._driver.packed(wanted, self._writer.open):
                for item in done.rejected:
                    self._triage.note_rejected(item)
                for item in done.unchanged:
                    self._writer.touch(item, stamp_of(item, self._settings))
                for packed in done.packed:
                    packed.rows = [row for row in packed.rows if not self._holds_back(row.item, row.built_in)]
                    self._writer.adopt(packed)
                self._advance(done.count)
                yield
            return
        with closing(check_items(wanted, self._settings, self._threads)) as outcomes:
            for item, outcome in outcomes:
                if isinstance(outcome, BadSample):
                    self._triage.note_rejected(item)
                elif outcome is None:
                    self._writer.touch(item, stamp_of(item, self._settings))
                if not (isinstance(outcome, CheckedSample) and self._holds_back(item, outcome.built_in)):
                    record_outcome(item, outcome, self._report, self._writer.add)
                self._advance()
                if not item.is_continued:
                    yield

    def _holds_back(self, item: Item, built_in: Mapping[str, Any]) -> bool:
        """Tell whether a checked item waits for the end of the listing, and keep it at hand if there is room."""
        if not (self._triage.may_wait and self._writer.ask(partial(self._matcher.holds_back, item, built_in))):
            return False
        self._kept_bytes += sum(file.size for file in item.files if isinstance(file, HeldFile))
        if len(self._kept) < _KEPT_ITEMS and self._kept_bytes < _KEPT_BYTES:
            self._kept[item.id] = item
        return True

    def _settle_waiting(self) -> Iterator[Item]:
        """Let the inputs that were held back take over their rows. Yield those that have something to write."""
        if not next(self._matcher.waiting(), None):
            return
        self._writer.ask(partial(self._matcher.pair, self._coverage.has_shard))
        matched = sum(bool(new.taken_over) for new in self._matcher.waiting())
        keys = {new.listed_id: new.id.partition("/")[2] for new in self._writer.take_over(self._matcher.waiting)}
        if matched:
            self._report._note(f"{counted(matched, 'sample')} got a new id, and kept annotations and deletions.")
        if by_name := self._matcher.matched_by_name:
            self._report._note(
                f"Left out, as deleted samples had almost these ids: {listed(by_name, 5)}. --undelete takes them in."
            )
        if matched and (unclaimed := self._matcher.unclaimed_deletions()):
            self._report._note(
                f"The lake has not recorded the pictures of these deleted samples: {listed(unclaimed, 5)}. "
                "If they have come back under new ids, delete them again."
            )
        yield from self._found_again(keys, self._kept.values())

    def _found_again(self, keys: dict[str, str], at_hand: Iterable[Item]) -> Iterator[Item]:
        """Yield the items with these listed ids, under these keys. Bytes that were let go are read once more."""
        for item in at_hand:
            is_whole = not any(isinstance(file, HeldFile) and file.data is None for file in item.files)
            if is_whole and listed_id(item) in keys:
                del keys[listed_id(item)]
                yield item
        if keys and not isinstance(self._given.given, Iterator):
            said_before = IngestReport()
            driver = self._driver and self._driver._replace(report=said_before)
            for item in self._items(self._given.open(said_before), driver):
                if key := keys.pop(item.id, None):
                    item.listed_key, item.key = item.key, key
                    yield item
        if keys:
            raise PacklakeError(f"{listed(sorted(keys), 3)} had to be read once more, and could not. Run this again.")

    def _name_unlinked(self, scan: SourceScan) -> None:
        """Report the missing samples that were linked, and so have lost their bytes. A copied one stays usable."""
        if lost := self._writer.ask(partial(self._coverage.unlinked, self._ledger, scan.source)):
            self._report._note(
                f"No longer in their linked shards, so training may stop at them: {listed(lost, 5)}. Remove them "
                "with --prune on the shards' folder, or with packlake delete; packlake verify names them all."
            )

    def _account_for_missing(self, scan: SourceScan) -> None:
        source = scan.source
        missing = self._writer.ask(lambda: sum(len(rows) for _, rows in self._ledger.missing(source)))
        self._report.missing += missing
        if missing and self._given.prune and not scan.complete:
            self._report._note(f'Nothing was pruned from "{source.name}": a part of it could not be read.')
        elif missing and self._given.prune:
            skipped = {name.rpartition("/")[2] for name, _ in self._report.skipped}
            pruned = self._writer.prune(partial(self._coverage.prunable, self._ledger, source, skipped))
            self._report.pruned += pruned.total
            for note in pruned.notes:
                self._report._note(note)
