"""Pickling as Ray does it, except that storage options keep their secrets, and an error its causes and traceback."""

from __future__ import annotations

import io
import pickle
import traceback
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ray import cloudpickle

from packlake._errors import PacklakeError
from packlake._lake.remote.secrets import StorageOptions

_MOST_CAUSES = 8


def pickled(value: object, what: str) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise PacklakeError(
            f"{what} cannot be sent over Ray: {error}. Open files, locks and models belong in the __init__ of a class, "
            "which each worker calls for itself."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, StorageOptions):
            return value.reduce_for_worker()
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        chain = [value]
        while chain[-1].__cause__ and len(chain) < _MOST_CAUSES:
            chain.append(chain[-1].__cause__)
        return _revived, ([(_one(error), "".join(traceback.format_tb(error.__traceback__))) for error in chain],)


def _one(error: BaseException) -> bytes:
    for form in (error, _WithoutInit(error)):
        with suppress(Exception):
            data = cloudpickle.dumps(form)
            if str(pickle.loads(data)) == str(error):
                return data
    return pickle.dumps(PacklakeError(f"{type(error).__name__}: {error}"))


def _revived(chain: list[tuple[bytes, str]]) -> BaseException:
    errors = [pickle.loads(data) for data, _ in chain]
    for error, (_, frames) in zip(errors, chain, strict=True):
        if frames and not isinstance(error, PacklakeError):  # ours say all in their sentence
            error.add_note(f"On a Ray worker:\n{frames.rstrip()}")
    for error, cause in pairwise(errors):
        error.__cause__ = cause
    return errors[0]


class _WithoutInit:
    """Pickle calls an error's class with its `args`, which goes wrong for most that have an __init__ of their own."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare, (type(self._error), self._error.args), vars(self._error)


def _bare(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)
