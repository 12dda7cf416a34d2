"""One row of a manifest or a table, and what the names of its fields say about it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from packlake._ingest.find.field_names import plain_name
from packlake._ingest.find.files import Link
from packlake._ingest.find.items import Settings
from packlake._ingest.find.names import VIDEO_EXTENSIONS, split_name, without_query
from packlake._ingest.layouts.keys import fields_in, is_exported, key_text
from packlake._ingest.layouts.rows.time_ranges import ranges_of

# What manifests call the path of the media, best first.
GENERAL_PATH_NAMES = ("path", "file_path", "filepath", "file", "filename")
PATH_NAMES = (
    *("file_name", "video_path", "video_file", "video", "image_path", "image_file", "img_path", "image", "img"),
    *("media_path", "media", "image_base64", "image_b64", *GENERAL_PATH_NAMES),
)
PATH_LIST_NAMES = tuple(f"{name}s" for name in PATH_NAMES)
VIDEO_ID_NAMES = ("videoid", "video_id")
KEY_NAMES = ("key", "__key__", "id")


class TableRow(NamedTuple):
    """One row of a manifest or a table, or a dict from Python, with what its reader knows about it."""

    name: str
    """The name that messages give it."""
    values: Mapping[str, Any]
    key: str | None = None
    """Its key, if it names no file and has no key of its own. Without any, the media's digest serves."""
    stamp: str = ""
    """A text that changes when the row may have; empty if that cannot be told."""
    folder: str | None = None
    """A second place that its paths may start from."""
    fault: str | None = None
    """Why its sample has to be rejected, if the table's reader can already tell."""
    digested: Callable[[bytes], bytes] = bytes
    """Turns the media's bytes into those whose digest is the key of a row that has no other."""
    link_to: Callable[[str, bytes], Link | None] = lambda field, data: None
    """Finds where the bytes that a field holds lie, in an ingest that links."""


def names_media(names: Collection[str], wanted: str | None) -> bool:
    """Return whether rows with these fields can say where their media is. `wanted` is the value of --media."""
    present = set(map(plain_name, names))
    if wanted:
        return present.issuperset(map(plain_name, fields_in(wanted)))
    return not present.isdisjoint((*PATH_NAMES, *PATH_LIST_NAMES))


def lists_ranges_of_videos(values: Mapping[str, Any], settings: Settings) -> bool:
    """Tell whether a row without a path names ranges of a video by its id or URL, as Panda-70M's rows do."""
    return bool(not settings.media and videos_named(values) and ranges_of(values, settings))


def is_cut_already(values: Mapping[str, Any]) -> bool:
    """Tell whether a row is one that video2dataset or an export wrote, which has the range beside the cut clip."""
    holds_files = any(isinstance(value, bytes) or is_file_struct(value) for value in values.values())
    return holds_files or is_exported(values) or {"status", "error_message"} <= values.keys()


def videos_named(values: Mapping[str, Any]) -> list[str]:
    """Return a row's video id, which is the stem of a downloaded file, and its URL if that is a file's."""
    named = {plain_name(str(name)): key_text(value) or "" for name, value in values.items()}
    found = [named[name] for name in VIDEO_ID_NAMES if named.get(name)]
    return found + [url for url in [named.get("url", "")] if split_name(without_query(url))[1] in VIDEO_EXTENSIONS]


def download_failure(values: Mapping[str, Any]) -> str | None:
    """Return why img2dataset or video2dataset did not get a row's media, or None."""
    if "error_message" in values and str(values.get("status")).startswith("failed"):
        return f"it was not downloaded ({values['error_message'] or values['status']})"
    return None


def is_file_struct(value: Any) -> bool:
    """Tell whether a value is Hugging Face's image or video: its `bytes` and its `path`."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None)
