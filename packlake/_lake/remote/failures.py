"""Sorting the errors of storage clients into three kinds: a missing file, a passing failure, and a refusal."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator

from packlake._errors import StorageFailure, without_url_secrets
from packlake._lake.local.retry import TryAgain
from packlake._lake.remote.options import WEB_PROTOCOLS, Options, protocol_of
from packlake._lake.remote.secrets import redact

# Beside these and the 5xx, every status means that the same request would fail again. S3 gives 400 for a slow upload.
_PASSING_STATUSES = (400, 408, 409, 425, 429)
_LASTING_ERRORS = (PermissionError, TypeError, ValueError, NotImplementedError, IsADirectoryError)
# botocore's errors go by name, since it need not be installed.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError"}
_WRONG_SETTINGS = {"ProfileNotFound", "InvalidConfigError", "ParamValidationError", "ConfigParseError"}


def classify_failure(error: Exception, url: str, options: Options) -> Exception:
    """Return the error to raise in place of a client's own, for a request about `url`. It quotes no secret.

    It is a `FileNotFoundError` or `FileExistsError` if the store has said so, and a `StorageFailure` if the failure is
    known to last. Each client has errors of its own, so all others become `TryAgain`.
    """
    is_web = protocol_of(url) in WEB_PROTOCOLS
    if is_web and isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # fsspec calls a web address missing, whatever went wrong
    status, class_names = http_status(error), {kind.__name__ for kind in type(error).__mro__}
    url, messages = without_url_secrets(url), " ".join(map(str, _with_causes(error)))
    reason = redact(str(error) or type(error).__name__, options).rstrip(".")
    if "NoSuchUpload" in messages:  # a vacuum took a running upload for a leftover
        return TryAgain(reason)
    is_missing = isinstance(error, FileNotFoundError) or status in (404, 410) or "InvalidURL" in class_names
    if is_missing and "NoSuchBucket" not in messages:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if isinstance(error, FileExistsError) or status == 412:
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if class_names & _NO_CREDENTIALS:
        return no_credentials(url)
    if status is not None:
        lasts = isinstance(error, PermissionError) or (300 <= status < 500 and status not in _PASSING_STATUSES)
    else:
        lasts = isinstance(error, _LASTING_ERRORS) or bool(class_names & _WRONG_SETTINGS)
    return refusal(url, reason) if lasts else TryAgain(reason)


def refusal(url: str, reason: str) -> StorageFailure:
    """Return the error for a request that would fail again however often it were repeated."""
    return StorageFailure(
        f"A request for {url} was refused: {reason}. Nothing is lost: check the address, the region and the "
        "credentials, which may have expired, and run this again."
    )


def no_credentials(url: str) -> StorageFailure:
    """Return the error for a request to S3 that cannot be signed."""
    return StorageFailure(
        f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give storage_options "
        '"key" and "secret", "profile", or "anon" for a public bucket. A lake loaded from a pickle has no keys.'
    )


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of boto, aiohttp, gcsfs, Azure or requests, if a reply came at all."""
    for cause in _with_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for holder, name in ((cause, "status"), (response, "status_code"), (cause, "code")):
            if isinstance(status := getattr(holder, name, None), int) and status >= 100:
                return status
    return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
