"""Trying again, with growing pauses, when a request fails in a way that may pass."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

from packlake._errors import PacklakeError

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
_LASTING = (PacklakeError, FileNotFoundError, FileExistsError, PermissionError, TypeError, ValueError)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")


def retrying(request: Callable[[], T], patience_seconds: float | None = None) -> T:
    """Each HTTP library has errors of its own, so all are retried but those known to last."""
    give_up = time.monotonic() + (PATIENCE_SECONDS if patience_seconds is None else patience_seconds)
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if isinstance(error, _LASTING) or type(error).__name__ in _NO_CREDENTIALS or time.monotonic() > give_up:
                raise
        time.sleep(random.SystemRandom().uniform(pause / 2, pause))  # ranks that failed together do not return so
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
