"""Turning a user's `storage_options` into an fsspec client, whichever way they are spelled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from packlake._errors import PacklakeError, did_you_mean, listed, without_url_secrets
from packlake._lake.remote.secrets import redact

Options = Mapping[str, Any]
"""A user's `storage_options`."""

CONNECTIONS = 64
"""How many requests one process has open to a store at most."""
WEB_PROTOCOLS = ("http", "https")
HUB = "hf"
"""Hugging Face's protocol. Left to itself, it makes a client for each thread, and each asks for listings anew."""
# The protocols at which a lake can be kept, each with the package that it needs.
STORES = {"s3": '"packlake[s3]"', "s3a": '"packlake[s3]"', "gs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
# The entries of `s3_additional_kwargs` that Delta can send too, each with Delta's name for it.
ENCRYPTION_HEADERS = {
    "ServerSideEncryption": "aws_server_side_encryption",
    "SSEKMSKeyId": "aws_sse_kms_key_id",
    "BucketKeyEnabled": "aws_sse_bucket_key_enabled",
}

_S3_NAMES = (
    *("key", "secret", "token", "endpoint_url", "region", "profile", "anon", "requester_pays"),
    *("s3_additional_kwargs", "client_kwargs", "config_kwargs"),
)
# The spellings of boto3 and Delta, without their "aws_".
_S3_SYNONYMS = {
    "access_key_id": "key",
    "secret_access_key": "secret",
    "session_token": "token",
    "endpoint": "endpoint_url",
    "region_name": "region",
    "default_region": "region",
    "skip_signature": "anon",
    "request_payer": "requester_pays",
}
_CONNECT_SECONDS, _SILENCE_SECONDS = 5, 15

# The key holds the process's id, because an asynchronous client does not survive a fork.
_store_clients: dict[tuple[int, str, str], Any] = {}


def protocol_of(url: str) -> str:
    """Return a URL's protocol in lower case, or "file" for a plain path."""
    return url.partition("://")[0].lower() if "://" in url else "file"


def store_of(url: str) -> str:
    """Return the protocol and the bucket or host of a URL. Requests to one such store share their deadline."""
    return "/".join(without_url_secrets(url).split("/")[:3])


def client_for(url: str, options: Options) -> tuple[Any, str]:
    """Return this process's fsspec client for a URL, and the URL's path in it. The options are for `STORES` only."""
    import fsspec

    protocol = protocol_of(url)
    try:
        if protocol in STORES or protocol == HUB:
            client = _store_client(protocol, {} if protocol == HUB else options)
            return client, client._strip_protocol(url)
        if protocol in WEB_PROTOCOLS:
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
            return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout})
        return fsspec.url_to_fs(url)
    except PacklakeError:
        raise
    except ImportError as error:
        package = "'packlake[web]'" if protocol in (HUB, *WEB_PROTOCOLS) else STORES.get(protocol)
        remedy = f"pip install {package}" if package else error
        raise PacklakeError(f"{protocol}:// needs another package: {remedy}") from None
    except Exception as error:
        remedy = " Check storage_options." if protocol in STORES else ""
        raise PacklakeError(redact(f"{url} cannot be opened: {error}.{remedy}", options)) from None


def _store_client(protocol: str, options: Options) -> Any:
    """Return the client for these options and the present AWS variables, which is made at the first call."""
    import fsspec

    settings = _s3fs_settings(options) if protocol.startswith("s3") else dict(options)
    variables = sorted((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    key = (os.getpid(), protocol, repr((settings, variables)))
    if key not in _store_clients:
        # It keeps no listings, because other writers change them.
        client = fsspec.filesystem(protocol, **settings, use_listings_cache=False, skip_instance_cache=True)
        if protocol.startswith("s3"):
            client.retries = 1  # s3fs counts attempts, and takes this as an attribute only
        _store_clients.setdefault(key, client)
    return _store_clients[key]


def _s3fs_settings(options: Options) -> dict[str, Any]:
    """Return the arguments of `S3FileSystem` for a user's options."""
    settings = {_s3_name(name): value for name, value in options.items() if value is not None}
    settings.pop("allow_http", None)  # only Delta needs it, and the endpoint tells
    client = dict(settings.get("client_kwargs", {}))
    settings |= {_s3_name(name): client.pop(name) for name in list(client) if _s3_name(name) in _S3_NAMES}
    _check_s3_settings(settings)
    # boto reads neither AWS_REGION nor AWS_ENDPOINT, which other tools do.
    if region := settings.pop("region", None) or os.environ.get("AWS_REGION"):
        client["region_name"] = region
    if not any(map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))):
        settings.setdefault("endpoint_url", os.environ.get("AWS_ENDPOINT") or None)
    config = {
        "max_pool_connections": CONNECTIONS,  # the default of ten halves the rate
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _SILENCE_SECONDS,
        # One repeat inside boto spares a long listing or an upload in parts from starting over. The rest are ours.
        "retries": {"mode": "standard", "total_max_attempts": 2},
    }
    flags = {name: str(settings.get(name)).lower() in ("true", "1") for name in ("anon", "requester_pays")}
    return settings | flags | {"client_kwargs": client, "config_kwargs": config | settings.get("config_kwargs", {})}


def _s3_name(spelling: object) -> str:
    """Return our name for an option of S3, however boto3 or Delta spell it."""
    plain = str(spelling).lower().removeprefix("aws_")
    return _S3_SYNONYMS.get(plain, plain)


def _check_s3_settings(settings: Options) -> None:
    if unknown := [name for name in settings if name not in _S3_NAMES]:
        raise PacklakeError(
            f'"{unknown[0]}" is no storage option for S3.{did_you_mean(unknown[0], _S3_NAMES)} '
            f"Those are: {listed(_S3_NAMES)}."
        )
    if bool(settings.get("key")) != bool(settings.get("secret")):
        raise PacklakeError('storage_options needs both "key" and "secret", or neither.')
    if unknown := [name for name in settings.get("s3_additional_kwargs", {}) if name not in ENCRYPTION_HEADERS]:
        raise PacklakeError(
            f'"{unknown[0]}" in s3_additional_kwargs would not reach the files that Delta Lake writes. '
            f"Set it as the bucket's default. These can be given: {listed(ENCRYPTION_HEADERS)}."
        )
