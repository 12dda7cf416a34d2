"""One set of `storage_options`, spelled as fsspec and as Delta want them, and kept out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import fsspec

from packlake._errors import PacklakeError, did_you_mean, listed

Options = Mapping[str, Any]

CONNECTIONS = 64
# Protocol → what to install.
STORES = {"s3": '"packlake[s3]"', "s3a": '"packlake[s3]"', "gs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}

_S3_NAMES = ("key", "secret", "token", "endpoint_url", "region", "profile", "anon", "client_kwargs", "config_kwargs")
# The spellings of boto3 and Delta, without their "aws_".
_S3_SYNONYMS = {
    "access_key_id": "key",
    "secret_access_key": "secret",
    "session_token": "token",
    "endpoint": "endpoint_url",
    "region_name": "region",
    "default_region": "region",
    "skip_signature": "anon",
}
_SECRET_NAME = re.compile(r"(?i)key|secret|token|password|credential|connection_string|authorization")
_IN_A_URL = re.compile(r"(?<=://)[^/@\s]*@|(?<=[^\s?])\?[^\s=]*=\S*")
_IN_A_REPLY = re.compile(
    r"(?s)<(Token-\d+|AWSAccessKeyId|CanonicalRequest\w*|StringToSign\w*|SignatureProvided)>.*?</\1>"
)

# By process, because an asynchronous filesystem does not survive a fork.
_filesystems: dict[tuple[int, str, str], Any] = {}


def protocol_of(url: str) -> str:
    return url.partition("://")[0].lower() if "://" in url else "file"


def filesystem_for(url: str, options: Options) -> Any:
    """Of one of the `STORES`. It keeps no listings, because other writers change them."""
    protocol = protocol_of(url)
    settings = _for_s3fs(options) if protocol.startswith("s3") else dict(options)
    surroundings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = (os.getpid(), protocol, repr((settings, surroundings)))
    if key not in _filesystems:
        try:
            made = fsspec.filesystem(protocol, **settings, use_listings_cache=False, skip_instance_cache=True)
        except ImportError:
            raise PacklakeError(f"{protocol}:// needs another package: pip install {STORES[protocol]}") from None
        except Exception as error:
            raise PacklakeError(redact(f"{url} cannot be opened: {error}. Check storage_options.", options)) from None
        _filesystems.setdefault(key, made)
    return _filesystems[key]


def for_delta(url: str, options: Options) -> dict[str, str]:
    """For S3, with the credentials that boto finds now, so that Delta and fsspec cannot act as different users."""
    if not protocol_of(url).startswith("s3"):
        given = {name: value for name, value in options.items() if isinstance(value, str)}
        if protocol_of(url) == "gs" and os.path.isfile(given.get("token", "")):
            given["google_application_credentials"] = given.pop("token")
        return given
    own = _s3_options(options)
    session = _boto_session(os.getpid(), own.get("profile"), os.environ.get("AWS_ACCESS_KEY_ID"))
    endpoint = own.get("endpoint_url") or session.get_scoped_config().get("endpoint_url")
    found = {
        "aws_region": own.get("region") or session.get_config_variable("region") or "us-east-1",
        "aws_endpoint_url": endpoint,
        "aws_allow_http": "true" if str(endpoint).startswith("http://") else None,
        "aws_conditional_put": "etag",
    }
    if own.get("anon"):
        found["aws_skip_signature"] = "true"
    else:
        keys = own.get("key"), own.get("secret"), own.get("token")
        if not keys[0] and (credentials := session.get_credentials()):
            keys = credentials.get_frozen_credentials()[:3]
        found |= zip(("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), keys, strict=True)
    return {name: value for name, value in found.items() if value}


def redact(text: str, options: Options) -> str:
    """Servers and libraries quote credentials and signed URLs in their errors."""
    surroundings = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_"))}
    for secret in sorted({*_secrets(options), *_secrets(surroundings)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_A_URL.sub("", _IN_A_REPLY.sub("", text))


def _secrets(options: Options) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= 8 and _SECRET_NAME.search(str(name)):
            yield value


def _s3_options(options: Options) -> dict[str, Any]:
    def ours(name: object) -> str:
        plain = str(name).lower().removeprefix("aws_")
        return _S3_SYNONYMS.get(plain, plain)

    own = {ours(name): value for name, value in options.items() if value is not None and ours(name) != "allow_http"}
    if unknown := [name for name in own if name not in _S3_NAMES]:
        raise PacklakeError(
            f'"{unknown[0]}" is no storage option for S3.{did_you_mean(unknown[0], _S3_NAMES)} '
            f"Those are: {listed(_S3_NAMES)}."
        )
    client = dict(own.get("client_kwargs", {}))
    own |= {ours(name): client.pop(name) for name in list(client) if ours(name) in _S3_NAMES}
    if bool(own.get("key")) != bool(own.get("secret")):
        raise PacklakeError('storage_options needs both "key" and "secret", or neither.')
    endpoints = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    usual = {"endpoint_url": next(filter(None, endpoints), None), "region": os.environ.get("AWS_REGION")}
    return usual | own | {"client_kwargs": client, "anon": str(own.get("anon")).lower() in ("true", "1")}


def _for_s3fs(options: Options) -> dict[str, Any]:
    own = _s3_options(options)
    if region := own.pop("region"):
        own["client_kwargs"]["region_name"] = region
    # The default pool of ten halves the rate, and boto's own retries would multiply with those of s3fs and ours.
    tuned = {"max_pool_connections": CONNECTIONS, "retries": {"mode": "standard", "total_max_attempts": 2}}
    return own | {"config_kwargs": tuned | dict(own.get("config_kwargs", {}))}


@cache
def _boto_session(process: int, profile: str | None, key_in_environment: str | None) -> Any:
    """Kept, because finding credentials can take a request. It renews those that expire."""
    from botocore.session import Session  # type: ignore[import-untyped]

    return Session(profile=profile)
