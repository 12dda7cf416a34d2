"""Carrying an error out of another process whole: with its class, its causes and its traceback."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from packlake._errors import PacklakeError

_MOST_CAUSES = 8

Dumps = Callable[[Any], bytes]


class PortableError:
    """Wraps an error for pickling. It is unpickled as the error itself, with its causes, which pickle would drop.

    An error that cannot be pickled arrives as a `PacklakeError` with its words.

    Args:
        where: the heading of the note that holds each traceback, such as "On a Ray worker".
        dumps: pickles one error.
    """

    def __init__(self, error: BaseException, where: str, dumps: Dumps = pickle.dumps) -> None:
        self._error, self._where, self._dumps = error, where, dumps

    def __reduce__(self) -> tuple[Any, ...]:
        chain = [self._error]
        while chain[-1].__cause__ and len(chain) < _MOST_CAUSES:
            chain.append(chain[-1].__cause__)
        links = [(_pickle(error, self._dumps), "".join(traceback.format_tb(error.__traceback__))) for error in chain]
        return _unpickle_chain, (links, self._where)


def _pickle(error: BaseException, dumps: Dumps) -> bytes:
    """Return the first pickle of an error that gives the same message again."""
    for form in (error, _ErrorWithoutInit(error)):
        with suppress(Exception):
            data = dumps(form)
            if str(pickle.loads(data)) == str(error):
                return data
    return pickle.dumps(PacklakeError(f"{type(error).__name__}: {error}"))


def _unpickle_chain(links: list[tuple[bytes, str]], where: str) -> BaseException:
    """Return the first of some pickled errors, each with its traceback as a note and the next as its cause."""
    errors = [pickle.loads(data) for data, _ in links]
    for error, (_, frames) in zip(errors, links, strict=True):
        if frames and not isinstance(error, PacklakeError):  # ours say all in their message
            error.add_note(f"{where}:\n{frames.rstrip()}")
    for error, cause in pairwise(errors):
        error.__cause__ = cause
    return errors[0]


class _ErrorWithoutInit:
    """Pickles an error so that its `__init__` is not called again.

    Pickle calls an error's class with its `args`, which goes wrong for most that have an `__init__` of their own.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args), vars(self._error)


def _new_error(error_class: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return error_class.__new__(error_class, *args)
