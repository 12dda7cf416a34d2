"""Joining a running cluster. Left to itself, Ray tries a wrong address for many minutes."""

from __future__ import annotations

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import services, worker

from packlake._errors import PacklakeError

_ADDRESS = re.compile(r"(?P<client>ray://)?\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_PATIENCE_SECONDS = 5.0
# What an HTTP/2 client says first. Ray's servers answer it with a frame of settings.
_GREETING, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_REMEDY = "Give the address that `ray start --head` printed, or auto on one of the cluster's machines."


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the user's program has made is used, and left open."""
    if address != "auto":
        _parts(address)
    if ray.is_initialized():
        yield
        return
    address = _find() if address == "auto" else address
    _check_answers(address)
    with _printing_to_stderr(), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise PacklakeError(f"The Ray cluster at {address} cannot be joined: {reason}") from None
        yield


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Ray tells of a dead worker on standard output, in the middle of a command's JSON, and has no option for that."""
    own = worker.print_to_stdstream

    def to_stderr(data: dict[str, Any], ignore_prefix: bool) -> None:
        own(data | {"is_err": True}, ignore_prefix)

    worker.print_to_stdstream = to_stderr
    try:
        yield
    finally:
        worker.print_to_stdstream = own


def _find() -> str:
    try:
        return services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise PacklakeError("No Ray cluster runs on this machine. Start one with `ray start --head`.") from None


def _parts(address: str) -> re.Match[str]:
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not parts or int(parts["port"]) > 65535:
        raise PacklakeError(f"{address!r} is not the address of a Ray cluster, such as 10.0.0.1:6379. {_REMEDY}")
    return parts


def _check_answers(address: str) -> None:
    parts = _parts(address)
    try:
        with socket.create_connection((parts["host"], int(parts["port"])), _PATIENCE_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_GREETING)
                if connection.recv(9)[3:4] != _SETTINGS_FRAME:
                    raise OSError("something else listens there")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise PacklakeError(f"No Ray cluster answers at {address} ({reason}). {_REMEDY}") from None
    if not parts["client"] and not services.find_gcs_addresses():
        raise PacklakeError(
            f"This machine is not part of the Ray cluster at {address}. Run this on one that is, or join with "
            f"`ray start --address {address} --num-cpus 0 --num-gpus 0`."
        )
