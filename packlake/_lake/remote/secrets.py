"""Keeping the secrets among `storage_options` out of messages, logs and pickles, while workers still get them."""

from __future__ import annotations

import io
import logging
import os
import pickle
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

from packlake._errors import without_url_secrets

_SECRET_NAME = re.compile(r"(?i)key|secret|token|password|credential|connection_string|authorization")
# These only name a key, and a copy without them would write files that are encrypted otherwise.
_ENCRYPTION_NAME = re.compile(r"(?i)kms_?key|bucket_?key")
_SECRET_IN_A_REPLY = re.compile(
    r"(?s)<(Token-\d+|AWSAccessKeyId|CanonicalRequest\w*|StringToSign\w*|SignatureProvided)>.*?</\1>"
)
# Cutting a shorter text out of a message would garble ordinary words.
_SHORTEST_SECRET = 8

# At the level DEBUG these show signed headers, replies that hold credentials, and URLs with their queries.
_LOGGERS_OF_SECRETS = ("botocore.auth", "botocore.endpoint", "botocore.parsers", "s3fs", "fsspec.http")

_known_by_ticket: dict[str, StorageOptions] = {}
_is_our_request = ContextVar("is_our_request", default=False)


class StorageOptions(Mapping[str, Any]):
    """A user's `storage_options`. A pickle of them holds no secret, unless it is made for a worker.

    In place of the secrets, an ordinary pickle holds a random ticket. With it, a copy that is loaded in this process,
    in a forked child or in a worker finds them again. Anywhere else the copy uses that machine's own credentials.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, ticket: str | None = None) -> None:
        self._values, self._ticket = dict(values or {}), ticket

    @staticmethod
    def of(options: Mapping[str, Any] | None) -> StorageOptions:
        """Wrap a user's options, and give them a ticket if they hold a secret."""
        if isinstance(options, StorageOptions):
            return options
        values = dict(options or {})
        known = (ticket for ticket, other in list(_known_by_ticket.items()) if other == values)
        return _with_secrets(values, next(known, uuid.uuid4().hex) if _without_secrets(values) != values else None)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"StorageOptions({_without_secrets(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_pickle, (_without_secrets(self), self._ticket)

    def reduce_for_worker(self) -> tuple[Any, ...]:
        """Return what `__reduce__` does, but with the secrets, for a pickle that is sent and never stored."""
        return _with_secrets, (self._values, self._ticket)


# multiprocessing pickles a child's arguments and messages with this class, and so does torch's DataLoader.
ForkingPickler.register(StorageOptions, StorageOptions.reduce_for_worker)


def dumps_for_worker(value: object) -> bytes:
    """Pickle `value` with the secrets of its storage options, for a child that multiprocessing did not start."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {StorageOptions: StorageOptions.reduce_for_worker}
    pickler.dump(value)
    return file.getvalue()


def redact(text: str, options: Mapping[str, Any]) -> str:
    """Cut out of `text` the credentials and signed URLs that servers and libraries quote in their errors."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_"))}
    for secret in sorted({*_secret_texts(options), *_secret_texts(variables)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return without_url_secrets(_SECRET_IN_A_REPLY.sub("", text))


@contextmanager
def without_debug_logs() -> Iterator[None]:
    """Drop the clients' DEBUG records that can show secrets, for the requests made in this block and for no others."""
    token = _is_our_request.set(True)  # a coroutine inherits this from the thread that starts it
    try:
        yield
    finally:
        _is_our_request.reset(token)


for _name in _LOGGERS_OF_SECRETS:
    logging.getLogger(_name).addFilter(lambda record: record.levelno > logging.DEBUG or not _is_our_request.get())


def _with_secrets(values: dict[str, Any], ticket: str | None) -> StorageOptions:
    """Return options that hold their secrets, and keep them for later pickles that show the same ticket."""
    options = StorageOptions(values, ticket)
    return _known_by_ticket.setdefault(ticket, options) if ticket else options


def _from_pickle(public_values: dict[str, Any], ticket: str | None) -> StorageOptions:
    return _known_by_ticket[ticket] if ticket in _known_by_ticket else StorageOptions(public_values)


def _is_secret(name: object, value: object) -> bool:
    is_named_so = _SECRET_NAME.search(str(name)) and not _ENCRYPTION_NAME.search(str(name))
    return bool(is_named_so) and value not in (None, "anon")  # token="anon" is how gcsfs is told to use none


def _without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    def public(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _without_secrets(value)
        return without_url_secrets(value) if isinstance(value, str) else value

    return {name: public(value) for name, value in options.items() if not _is_secret(name, value)}


def _secret_texts(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_texts(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _is_secret(name, value):
            yield value
