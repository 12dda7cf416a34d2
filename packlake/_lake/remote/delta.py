"""Giving deltalake's own storage client the same settings and the same retry policy as ours."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fsspec.asyn import sync

from packlake._errors import PacklakeError
from packlake._lake.local.retry import TryAgain, retrying
from packlake._lake.remote.failures import no_credentials, refusal
from packlake._lake.remote.filesystem import filesystem_at
from packlake._lake.remote.options import ENCRYPTION_HEADERS, protocol_of, store_of
from packlake._lake.remote.secrets import StorageOptions, redact

T = TypeVar("T")

# One repeat inside Delta spares the reading of a long log from starting over. The rest are ours.
_RETRIES = {"max_retries": "1", "retry_timeout": "15s", "backoff_config.init_backoff": "50ms"}
_TOKEN_VARIABLES = ("AWS_SESSION_TOKEN", "AWS_TOKEN")
# Delta's errors have few types, so only their words tell a failed request from a damaged table.
_REFUSED = re.compile(r"status code: (401|403)|ExpiredToken|lacked the necessary privileges|Received redirect")
_FAILED = re.compile(r"Generic (S3|GCS|MicrosoftAzure|HTTP) error|HTTP error|status code: (5\d\d|408|409|429)")


def delta_options(url: str, options: StorageOptions) -> dict[str, str]:
    """Return the `storage_options` that deltalake needs for the lake at `url`, with the credentials of this moment."""
    if protocol_of(url).startswith("s3"):
        filesystem, path = filesystem_at(url, options)
        return _RETRIES | filesystem.run_with_retries(path, lambda: _s3_options(filesystem.client, url))
    given = {name: value for name, value in options.items() if isinstance(value, str)}
    if protocol_of(url) == "gs" and os.path.isfile(given.get("token", "")):
        given["google_application_credentials"] = given.pop("token")
    return _RETRIES | given


def ask_delta(url: str, options: StorageOptions, call: Callable[[], T]) -> T:
    """Run `call`, which uses deltalake on the lake at `url`, and repeat it while its requests fail.

    An error that is not the store's, such as a damaged log or a lost race, comes out as it is.
    """

    def attempt() -> T:
        try:
            return call()
        except (PacklakeError, TryAgain):
            raise
        except Exception as error:
            reason = " ".join(re.sub(r"\x1b\[[\d;]*m|↳", "", redact(str(error), options)).split()).rstrip(".")
            if not (_REFUSED.search(reason) or _FAILED.search(reason)):
                raise
        raise refusal(url, reason) if _REFUSED.search(reason) else TryAgain(reason)

    return retrying(store_of(url), attempt)


def _s3_options(s3fs: Any, url: str) -> dict[str, str]:
    """Return deltalake's options for S3, as boto's client has settled them from options, variables and files.

    The endpoint and the credentials are always spelled out. Left to itself, Delta would address Amazon and ask the
    machine's metadata service.
    """
    boto = s3fs.s3.meta
    endpoint, bucket = urlsplit(boto.endpoint_url), urlsplit(url).netloc
    is_ip_address = re.fullmatch(r"[\d.]+|.*:.*", endpoint.hostname)
    is_virtual = (boto.config.s3 or {}).get("addressing_style") == "virtual" and not is_ip_address
    if is_virtual:  # Delta expects the bucket in the endpoint then
        endpoint = endpoint._replace(netloc=f"{bucket}.{endpoint.netloc}")
    verify = s3fs.client_kwargs.get("verify", s3fs.session.get_config_variable("ca_bundle"))
    found = {
        "aws_region": "us-east-1" if boto.region_name in (None, "aws-global") else boto.region_name,
        "aws_endpoint_url": endpoint.geturl(),
        "aws_endpoint_url_s3": endpoint.geturl(),  # else the variable of this name would win
        "aws_virtual_hosted_style_request": is_virtual,
        "aws_allow_http": endpoint.scheme == "http",
        "aws_conditional_put": "etag",
        "aws_request_payer": s3fs.requester_pays,
        "aws_skip_signature": s3fs.anon,
        "allow_invalid_certificates": verify is False,
        "certificate_path": verify if isinstance(verify, str) else None,
        **{ENCRYPTION_HEADERS[name]: value for name, value in s3fs.s3_additional_kwargs.items()},
    }
    if not s3fs.anon:
        keys = (s3fs.key, s3fs.secret, s3fs.token) if s3fs.key else sync(s3fs.loop, _current_keys, s3fs.session)
        if not keys:
            raise no_credentials(url)
        found |= zip(("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), keys, strict=True)
        if not keys[2] and any(map(os.environ.get, _TOKEN_VARIABLES)):
            found["aws_session_token"] = ""  # else Delta would send the token of other credentials to this server
    return {name: _as_option_text(value) for name, value in found.items() if value is not None}


def _as_option_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


async def _current_keys(session: Any) -> tuple[str, str, str | None] | None:
    """Return the key, secret and token that boto has found. It renews those that are about to expire."""
    credentials = await session.get_credentials()
    return (await credentials.get_frozen_credentials())[:3] if credentials else None
