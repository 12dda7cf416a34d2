"""The one retry policy, for stores and disks alike: growing pauses until a deadline, and then a `StorageFailure`."""

from __future__ import annotations

import errno
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from packlake._errors import StorageFailure
from packlake._lake.local.threads import (
    raise_if_abandoned,
    sleep,
)

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
"""How long requests to one store may keep failing before they are given up."""
WARN_AFTER_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# A request that failed slowly, as on a silent server, counts as failing from its start. But a long upload may have
# gone well for most of its time, so no more than this counts.
_MOST_COUNTED_SECONDS = 35.0
# These errors tell of a disk, a mount or this machine's limits. Others, such as ENOENT and EACCES, tell of one file.
_DISK_FAULTS = {
    getattr(errno, name, None)
    for name in (
        *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "ETIMEDOUT", "ENOMEM", "EMFILE", "ENFILE"),
        *("ENOTCONN", "ECONNABORTED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
} - {None}

_log = logging.getLogger("packlake")


class TryAgain(Exception):
    """A request failed in a way that may pass. The message says how, and holds no secret."""


@dataclass
class _Outage:
    """An unbroken run of failed requests to one store. Times are those of `time.monotonic`."""

    first_failure: float
    last_failure: float
    warned: bool = False


_outages: dict[str, _Outage] = {}


def retrying(store: str, request: Callable[[], T], patience_seconds: float | None = None) -> T:
    """Run `request`, and run it again for as long as it raises `TryAgain` and the deadline allows.

    All requests to one `store` share the deadline while none of them succeeds. So an outage costs the patience once,
    however many requests stand in line.
    """
    began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    if (outage := _outages.get(store)) and began - outage.last_failure > 2 * _LONGEST_PAUSE_SECONDS:
        _outages.pop(store, None)  # nobody has tried for a while, so this is a new start
    failing_since = float("inf")
    while True:
        raise_if_abandoned()
        sent = time.monotonic()
        try:
            answer = request()
        except TryAgain as error:
            reason = str(error).rstrip(".")
        except FileNotFoundError:  # that is an answer too
            _outages.pop(store, None)
            raise
        else:
            _outages.pop(store, None)
            return answer
        now, patience = time.monotonic(), PATIENCE_SECONDS if patience_seconds is None else patience_seconds
        outage = _outages.setdefault(store, _Outage(max(sent, now - _MOST_COUNTED_SECONDS), now))
        outage.last_failure, failing_since = now, min(failing_since, outage.first_failure)
        if (left := failing_since + patience - now) <= 0:
            raise StorageFailure(
                f"Requests to {store} have failed for {now - failing_since:.0f} seconds: {reason}. "
                "Nothing is lost: check that it can be reached, and run this again."
            )
        if now - began >= WARN_AFTER_SECONDS and not outage.warned:
            outage.warned = True
            _log.warning(
                "Requests to %s are failing: %s. They are repeated for %.0f seconds more.", store, reason, left
            )
        # The pauses are random, so that ranks which failed together do not come back together.
        sleep(min(left, random.SystemRandom().uniform(pause / 2, pause)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def from_disk(path: str, request: Callable[[], T]) -> T:
    """Run `request`, which reads the local `path`, under the retry policy.

    A fault of the disk or mount ends in a `StorageFailure`. An `OSError` that comes out is about this file alone.
    """

    def attempt() -> T:
        try:
            return request()
        except OSError as error:
            if not is_disk_fault(error):
                raise
            raise TryAgain(f"{path}: {error.strerror}") from None

    return retrying("a disk or mount", attempt)


def is_disk_fault(error: BaseException) -> bool:
    """Tell whether an error of a local file operation is about the disk, mount or machine, and not the file."""
    return isinstance(error, OSError) and error.errno in _DISK_FAULTS
