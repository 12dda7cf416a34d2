"""Reading and checking items on threads, in order, with a bounded number of items and bytes in flight."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

from packlake._common.tasks import cut_into_tasks
from packlake._errors import BadSample
from packlake._ingest.check.contents import ContentReader
from packlake._ingest.check.samples import PROBED_COLUMNS, CheckedSample, UncheckedSample, check_sample, read_sample
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.link.costs import count_costs
from packlake._ingest.report import IngestReport
from packlake._lake.local.threads import RequestThreads, SizedCall

T = TypeVar("T")


class StoredInput(NamedTuple):
    """What the lake has under an item's id."""

    input: str | None
    probed: dict[str, Any] | None = None
    """The row's `PROBED_COLUMNS`, if a laxer check than today's found them. Then an equal input is checked too."""


WantedItem = tuple[Item, StoredInput | None]
"""An item that has to be opened."""
CheckOutcome = CheckedSample | BadSample | None
"""A sample to store, the reason for rejecting it, or None if the lake has it as it is."""

_AHEAD_BYTES_PER_THREAD = 64 << 20
_AHEAD_ITEMS_PER_THREAD = 128  # enough to keep a thread busy during a commit
# Handing a small file to a thread by itself costs a good part of checking it.
_HANDFUL_BYTES, _HANDFUL_ITEMS = 2 << 20, 16


def check_items(wanted: Iterable[WantedItem], settings: Settings, threads: int) -> Generator[tuple[Item, CheckOutcome]]:
    """Read and check the items on threads, and yield each with its outcome, in their order."""
    calls = (SizedCall(partial(_check, handful, settings), size, len(handful)) for handful, size in _handfuls(wanted))
    most_items, most_bytes = _AHEAD_ITEMS_PER_THREAD * threads, _AHEAD_BYTES_PER_THREAD * threads
    with RequestThreads(threads, "packlake-ingest") as pool:
        yield from chain.from_iterable(pool.run_in_order(calls, most_items=most_items, most_bytes=most_bytes))


def record_outcome(
    item: Item, outcome: CheckOutcome, report: IngestReport, add: Callable[[Item, CheckedSample], None]
) -> None:
    """Hand a checked sample to `add`, put the outcome into the report, and let go of the item's bytes."""
    if isinstance(outcome, CheckedSample):
        outcome = _tried(add, item, outcome) or outcome  # a long video is read again, and may have changed
    if isinstance(outcome, BadSample):
        report._reject(item.name, outcome)
    elif outcome is None:
        report.unchanged += 1
    else:
        for remark in (*item.remarks, *outcome.fields.remarks):
            report._remark(item.name, remark)
        for note in outcome.fields.notes:
            report._note(note)
        count_costs(report.link_costs, outcome.blobs.values())
    for file in item.files:
        file.release()


def group_by_file(wanted: Iterable[WantedItem], hold: Callable[[File], object]) -> Iterator[list[WantedItem]]:
    """Yield each item in a list of its own, but neighbouring ranges of one video together: they share its bytes.

    `hold` gets each file once, before the next item is asked for. An archive may have moved on by then.
    """
    group: list[WantedItem] = []
    for item, stored in wanted:
        if group and not item.continues(group[-1][0]):
            yield group
            group = []
        for file in item.files[bool(group) :]:
            hold(file)
        group.append((item, stored))
        if not item.times:
            yield group
            group = []
    if group:
        yield group


def _handfuls(wanted: Iterable[WantedItem]) -> Iterator[tuple[list[WantedItem], int]]:
    """Yield the items that go to a thread together, with the bytes that they take while they are checked."""
    for handful in cut_into_tasks(
        ((group, _held_bytes(group)) for group in group_by_file(wanted, methodcaller("hold"))),
        lambda sized: (len(sized[0]), sized[1]),
        lambda _, items, size: items >= _HANDFUL_ITEMS or size >= _HANDFUL_BYTES,
    ):
        groups, sizes = zip(*handful, strict=True)
        yield list(chain.from_iterable(groups)), sum(sizes)


def _held_bytes(group: list[WantedItem]) -> int:
    """Count the bytes of a group's files, and those of its shared video once."""
    return sum(file.held_size for place, (item, _) in enumerate(group) for file in item.files[bool(place) :])


def _check(handful: list[WantedItem], settings: Settings) -> list[tuple[Item, CheckOutcome]]:
    """Check a handful of items.

    All are read before any is decoded: a decoder sweeps the interpreter's code out of the processor's caches.
    """
    contents = ContentReader(settings)
    read = [
        _tried(read_sample, item, settings, contents, stored.input if stored and not stored.probed else None)
        for item, stored in handful
    ]
    return [
        (
            item,
            _tried(_check_read, item, settings, contents, found, stored)
            if isinstance(found, UncheckedSample)
            else found,
        )
        for (item, stored), found in zip(handful, read, strict=True)
    ]


def _check_read(
    item: Item, settings: Settings, contents: ContentReader, found: UncheckedSample, stored: StoredInput | None
) -> CheckedSample | None:
    sample = check_sample(item, settings, contents, found)
    is_same = stored and stored == StoredInput(found.digest, {name: sample.built_in[name] for name in PROBED_COLUMNS})
    return None if is_same else sample


def _tried(step: Callable[..., T], *arguments: object) -> T | BadSample:
    """Return what a step gives, or the `BadSample` that it raises."""
    try:
        return step(*arguments)
    except BadSample as error:
        return BadSample(str(error))  # its traceback would keep the file's bytes
