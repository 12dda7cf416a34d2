"""Pickling as Ray does it, except that storage options keep their secrets, and an error its causes and traceback."""

from __future__ import annotations

import io
from typing import Any

from ray import cloudpickle

from packlake._common.pickled_errors import PortableError
from packlake._errors import PacklakeError
from packlake._lake.remote.secrets import StorageOptions


def pickled(value: object, what: str) -> bytes:
    """Pickle a value to send it to or from a worker. `what` names it in the error if it cannot be pickled."""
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
    """Ray's pickler, with our own ways for storage options and errors."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, StorageOptions):
            return value.reduce_for_worker()
        if isinstance(value, BaseException):
            return PortableError(value, "On a Ray worker", cloudpickle.dumps).__reduce__()
        return super().reducer_override(value)
