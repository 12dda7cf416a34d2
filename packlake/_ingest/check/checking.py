"""Reading and checking items on threads, in order, with a bounded number of items and bytes in flight."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from packlake._errors import BadSample
from packlake._ingest.check.contents import Contents
from packlake._ingest.check.samples import PROBED, Sample, Unchecked, check_sample, read_sample
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.link.costs import count_costs
from packlake._ingest.report import IngestReport
from packlake._lake.local.threads import RequestThreads

T = TypeVar("T")


class Stored(NamedTuple):
    """What the lake has under an item's id."""

    input: str | None
    probed: dict[str, Any] | None = None
    """The row's values of PROBED, if they come from a laxer check than today's. Then an equal input is checked too."""


Wanted = tuple[Item, Stored | None]
"""An item that has to be opened."""
Outcome = Sample | BadSample | None

_AHEAD_BYTES_PER_THREAD = 64 << 20
_AHEAD_ITEMS_PER_THREAD = 128  # enough to keep a thread busy during a commit
# Handing a small file to a thread by itself costs a good part of checking it.
_HANDFUL_BYTES, _HANDFUL_ITEMS = 2 << 20, 16


def checked(wanted: Iterable[Wanted], settings: Settings, threads: int) -> Generator[tuple[Item, Outcome]]:
    waiting: deque[tuple[Future[list[tuple[Item, Outcome]]], int, int]] = deque()
    held_bytes = held_items = 0
    pool = RequestThreads(threads, thread_name_prefix="packlake-ingest")
    try:
        for handful, size in _handfuls(wanted):
            while waiting and (
                held_bytes + size > _AHEAD_BYTES_PER_THREAD * threads or held_items >= _AHEAD_ITEMS_PER_THREAD * threads
            ):
                held_bytes, held_items = held_bytes - waiting[0][1], held_items - waiting[0][2]
                yield from waiting.popleft()[0].result()
            waiting.append((pool.submit(_check, handful, settings), size, len(handful)))
            held_bytes, held_items = held_bytes + size, held_items + len(handful)
        while waiting:
            yield from waiting.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def accept(item: Item, outcome: Outcome, report: IngestReport, add: Callable[[Item, Sample], None]) -> None:
    if isinstance(outcome, Sample):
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


def _handfuls(wanted: Iterable[Wanted]) -> Iterator[tuple[list[Wanted], int]]:
    handful: list[Wanted] = []
    size = 0
    for item, stored in wanted:
        continues = bool(handful) and item.continues(handful[-1][0])
        if handful and not continues and _is_full(handful, size):
            yield handful, size
            handful, size = [], 0
        for file in item.files[continues:]:
            file.hold()
        handful.append((item, stored))
        size += sum(file.held_size for file in item.files[continues:])
        if not item.times and _is_full(handful, size):  # the next range may be of the same file
            yield handful, size
            handful, size = [], 0
    if handful:
        yield handful, size


def _is_full(handful: list[Wanted], size: int) -> bool:
    return size >= _HANDFUL_BYTES or len(handful) >= _HANDFUL_ITEMS


def _check(handful: list[Wanted], settings: Settings) -> list[tuple[Item, Outcome]]:
    """All are read before any is decoded: a decoder sweeps the interpreter's code out of the processor's caches."""
    contents = Contents(settings)
    read = [
        _tried(read_sample, item, settings, contents, stored.input if stored and not stored.probed else None)
        for item, stored in handful
    ]
    return [
        (item, _tried(_check_read, item, settings, contents, found, stored) if isinstance(found, Unchecked) else found)
        for (item, stored), found in zip(handful, read, strict=True)
    ]


def _check_read(
    item: Item, settings: Settings, contents: Contents, found: Unchecked, stored: Stored | None
) -> Sample | None:
    sample = check_sample(item, settings, contents, found)
    is_same = stored and stored == Stored(found.digest, {name: sample.built_in[name] for name in PROBED})
    return None if is_same else sample


def _tried(step: Callable[..., T], *arguments: object) -> T | BadSample:
    try:
        return step(*arguments)
    except BadSample as error:
        return BadSample(str(error))  # its traceback would keep the file's bytes
