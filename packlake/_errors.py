"""The errors and warnings that packlake raises, and the helpers that word them."""

from __future__ import annotations

import difflib
import math
import numbers
import operator
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_USER_IN_URL = re.compile(r"(?<=://)[^/?\s]*@")
# The query ends before a quote, a space, or the punctuation of the sentence around it.
_QUERY_IN_URL = re.compile(r"""(://[^\s?"<>]{0,2000})\?[^\s"<>]*[^\s"'<>.,:;)]""")


class PacklakeError(Exception):
    """Every error that packlake raises. URLs in its message lose their passwords and tokens."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_url_secrets(text) if isinstance(text, str) else text for text in arguments))


class BadSample(PacklakeError):
    """One sample's bytes or fields cannot be used; the others are not affected.

    The message is the reason alone ("the file is empty"): whoever catches it knows the sample's name.
    """


class StorageFailure(PacklakeError):
    """A store, the network or a disk failed, or refused our credentials, and trying again did not help.

    This says nothing about any one file, so it ends the work: no sample is rejected, replaced, pruned or called damaged
    because of it. It is no `OSError`, so that code which handles a missing or damaged file lets it pass.
    """


class NoLength(PacklakeError, TypeError):
    """Something endless was asked for its length. A TypeError is how list(), tqdm and trainers learn that."""


class NoSuchStep(PacklakeError, IndexError):
    """An index lies outside an epoch."""


class PacklakeWarning(UserWarning):
    """Something that changes which data a run sees."""


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    package = str(Path(__file__).parent)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(without_url_secrets(message), PacklakeWarning, stacklevel=level)


def without_url_secrets(text: str) -> str:
    """Cut the user, the password and the query out of every URL in `text`."""
    return _QUERY_IN_URL.sub(r"\1", _USER_IN_URL.sub("", text)) if "://" in text else text


def listed(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more if texts else "none"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, as in "1 row" and "2,000 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, with a space in front, or "" if none is close."""
    by_lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    return f' Did you mean "{by_lower[close[0]]}"?' if close else ""


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    """Refuse an option's value unless it is one of `choices`."""
    if value not in choices:
        raise PacklakeError(f"{option}={value!r} is not known. Use one of: {listed(map(repr, choices))}.")


def check_flag(option: str, value: object) -> bool:
    """Return an option's value if it is True or False, and refuse any other."""
    if not isinstance(value, bool):
        raise PacklakeError(f"{option} must be True or False, not {value!r}.")
    return value


def check_whole(option: str, value: object, least: int = 1) -> int:
    """Return an option's value as an int, and refuse any but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise PacklakeError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def checked_index(index: Any, steps: int) -> int:
    """Return the step of an epoch that an index means. A negative one counts from the end."""
    try:
        number = operator.index(index)
    except TypeError:
        raise PacklakeError(f"An index is the whole number of a step, not {index!r}.") from None
    if not -steps <= number < steps:
        raise NoSuchStep(f"There is no step {number:,}: an epoch has {counted(steps, 'step')}.")
    return number % steps


def check_number(option: str, value: object, least: float = 0, most: float = math.inf) -> float:
    """Return an option's value as a float, and refuse any but a finite number from `least` to `most`."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and least <= number <= most):
        span = f"from {least:g} to {most:g}" if math.isfinite(most) else f"of at least {least:g}"
        raise PacklakeError(f"{option} must be a number {span}, not {value!r}.")
    return number
