"""Expanding the globs, braces and WebDataset lists by which a source may be given."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from packlake._errors import PacklakeError
from packlake._ingest.find.files import Location
from packlake._ingest.find.names import is_hidden
from packlake._lake.store.storage import PathLike

_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")
# WebDataset joins shards with "::", which fsspec also puts after a protocol (simplecache::s3://).
_JOINT = re.compile(r"(?i)(?<=\.tar|\.tgz|\.zip|r\.gz|\.bz2|r\.xz|quet|...\})::")
KINDS_OF_SOURCE = (
    "a folder, a lake, media files, shards (tar, zip, Parquet) or a manifest (CSV, TSV, JSON, JSON Lines, Parquet)"
)


def expand_pattern(given: PathLike, locate: Callable[[Any], Location]) -> Iterator[Location]:
    """Yield what a shell would make of *, ?, [ab], {a,b} and {000..099}, unless a file has this very name."""
    if len(joined := _JOINT.split(os.fspath(given) if isinstance(given, str | os.PathLike) else "")) > 1:
        yield from (place for part in joined for place in expand_pattern(part, locate))
        return
    filesystem, path = locate(given)
    filesystem.invalidate_cache()  # an earlier ingest of this process may have listed it
    path = path.rstrip("/") or "/"
    braces = _BRACES.search(path)
    is_glob = re.search(r"[*[]" if "://" in path else r"[*?[]", path)
    if not (braces or is_glob) or filesystem.exists(path):
        yield filesystem, path
    elif braces:
        first, last, choices = braces.groups()
        numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)) if first else None
        for choice in numbers or choices.split(","):
            written = os.fspath(given) if braces[0] in os.fspath(given) else path
            yield from expand_pattern(written.replace(braces[0], choice, 1), locate)
    else:
        fixed = path.rfind("/", 0, is_glob.start()) + 1 if is_glob else 0
        found = [match for match in sorted(filesystem.glob(path)) if not any(map(is_hidden, match[fixed:].split("/")))]
        if not found:
            raise PacklakeError(f"The source {given} matches nothing. Give {KINDS_OF_SOURCE}.")
        yield from ((filesystem, match.rstrip("/")) for match in found)
