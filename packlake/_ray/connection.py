"""Joining a running Ray cluster, after checking that it can be joined: Ray tries a wrong address for many minutes."""

from __future__ import annotations

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import psutil
import ray

from packlake._errors import PacklakeError

_ADDRESS = re.compile(r"(?P<client>ray://)?\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_ANSWER_SECONDS = 5.0
# What an HTTP/2 client says first. Ray's servers answer it with a frame of settings; its dashboard does not.
_GREETING, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_REMEDY = "Give the address that `ray start --head` printed, or auto on one of the cluster's machines."


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Stay connected to the cluster at `address`, which may be "auto", within the block.

    If the user's program has already connected to Ray, that connection is used and left open.
    """
    if address != "auto":
        _parse_address(address)
    if ray.is_initialized():
        yield
        return
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    _check_joinable(address)
    # Ray reports a dead worker on standard output, which would land in the middle of a command's JSON.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            reason = " ".join(str(error).split())
            raise PacklakeError(f"The Ray cluster at {address} cannot be joined: {reason}") from None
        yield


def _parse_address(address: str) -> re.Match[str]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match["port"]) > 65535:
        raise PacklakeError(f"{address!r} is not the address of a Ray cluster, such as 10.0.0.1:6379. {_REMEDY}")
    return match


def _check_joinable(address: str) -> None:
    """Raise unless a Ray server answers at the address and, but for Ray Client, this machine is a Ray node."""
    if address == "auto":
        if not _is_ray_node():
            raise PacklakeError("No Ray cluster runs on this machine. Start one with `ray start --head`.")
        return
    match = _parse_address(address)
    try:
        _greet_server(match["host"], int(match["port"]))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise PacklakeError(f"No Ray cluster answers at {address} ({reason}). {_REMEDY}") from None
    if not match["client"] and not _is_ray_node():
        raise PacklakeError(
            f"This machine is not part of the Ray cluster at {address}. Run this on one that is, or join with "
            f"`ray start --address {address} --num-cpus 0 --num-gpus 0`."
        )


def _greet_server(host: str, port: int) -> None:
    """Raise `OSError` unless a server answers as Ray's do. With TLS, it is enough that one listens."""
    with socket.create_connection((host, port), _ANSWER_SECONDS) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            connection.sendall(_GREETING)
            if connection.recv(9)[3:4] != _SETTINGS_FRAME:
                raise OSError("something else listens there")


def _is_ray_node() -> bool:
    """Tell whether a raylet runs here, as one does on each machine of a cluster. A dead one has no command line."""
    processes = (process.info for process in psutil.process_iter(["name", "cmdline"]))
    return any(process["name"] in ("raylet", "raylet.exe") and process["cmdline"] for process in processes)
