"""The addresses that the page uses. They are its own, and may change with it."""

from __future__ import annotations

import io
import json
import math
import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import resources
from typing import Any, NamedTuple
from urllib.parse import quote

from packlake._common.cores import usable_cores
from packlake._errors import PacklakeError
from packlake._lake.browse.query import Filter, Query
from packlake._lake.show.thumbnails import as_jpeg, poster_frame
from packlake._lake.sql.ready_made import spelled_out
from packlake._lake.store.cuts import CUT_FORMAT, cut_range
from packlake._media.image.plugins import FORMATS
from packlake._view.converted import converted
from packlake._view.masks import read_mask
from packlake._view.media import VIDEO_TYPES, Blob
from packlake._view.viewer import Viewer
from packlake._view.views import AlignedView, StoredView, View, fitted, frames_of

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_BOXES = {"small": (640, 256), "sharp": (1280, 512), "large": (2048, 2048), "full": (8192, 8192)}
_FOR_GOOD = {"Cache-Control": "private, max-age=86400, immutable"}
_ENDINGS = {*FORMATS, *VIDEO_TYPES, "avi", "ts", "safetensors"}
_MOST_FILTERS = 32
_ICON = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><rect width="16" height="16" rx="4" fill="#0b7a8a"/>'
    b'<path d="M3 6.5q2.5-3 5 0t5 0M3 10.5q2.5-3 5 0t5 0" fill="none" stroke="#fff" stroke-width="1.5"/></svg>'
)

# A large picture takes hundreds of megabytes to decode, so not every connection may do that at once.
_decoders = threading.Semaphore(usable_cores() + 1)


class Request(NamedTuple):
    path: str
    fields: Mapping[str, str]
    unwanted: Callable[[], bool]

    def number(self, name: str, default: int | None = None) -> int:
        text = self.fields.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,12}", text):
            raise PacklakeError(f'"{name}" in the address must be a whole number.')
        return int(text)


class Reply(NamedTuple):
    type: str
    size: int
    read: Callable[[int, int], bytes]
    """From an offset and a size."""
    headers: Mapping[str, str]

    @classmethod
    def of(cls, kind: str, data: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        return cls(kind, len(data), lambda offset, size: data[offset : offset + size], headers or {})


def answer(viewer: Viewer, request: Request) -> Reply | None:
    """Return the reply to a request for data, or None if there is no such address."""
    try:
        return _route(viewer, request)
    except PacklakeError:
        if "version" in request.fields:  # if a vacuum has removed it, that is the error to tell
            viewer.versions.newest().resolve(request.fields["version"])
        raise


def _route(viewer: Viewer, request: Request) -> Reply | None:
    fields, number = request.fields, request.number
    match request.path:
        case "/newest":
            return _json(viewer.newest())
        case "/lake":
            return _json(viewer.lake(fields.get("version")))
        case "/page":
            page, epoch = number("page", 1), number("epoch", 0)
            return _json(viewer.page(number("version"), query_of(fields), page, epoch, request.unwanted))
        case "/histograms":
            return _json(viewer.histograms(number("version"), query_of(fields), request.unwanted))
        case "/sample":
            return _json(viewer.sample(number("version"), fields.get("id", ""), number("epoch", 0)))
        case "/picture" | "/blob" | "/attached":
            blob = viewer.blob(number("version"), fields.get("id", ""), fields.get("column", "media"), number("at", 0))
            if request.path == "/blob" and "part" not in fields:
                return _stored(blob)
            with _decoders:
                if request.unwanted():
                    raise ConnectionAbortedError
                return _drawn(_view(viewer, blob, request), blob, request)
    return None


def page_file(path: str) -> Reply | None:
    """Return one of the files that the page is made of, which are the same for every lake."""
    if path == "/icon.svg":
        return Reply.of("image/svg+xml", _ICON, _FOR_GOOD)
    found = re.fullmatch(r"/((?:edit/)?[a-z]{1,20}\.(html|css|js))", "/index.html" if path == "/" else path)
    if not found or not (file := resources.files(__package__) / "page" / found[1]).is_file():
        return None
    return Reply.of(f"{_PAGE_TYPES[found[2]]}; charset=utf-8", file.read_bytes())


def _json(value: object) -> Reply:
    return Reply.of("application/json", json.dumps(value, allow_nan=False).encode())


def _view(viewer: Viewer, blob: Blob, request: Request) -> View:
    """Return the blob as it is stored, as it lies on its sample (`aligned`), or as a batch has it (`use`)."""
    fields, number = request.fields, request.number
    if "use" in fields:
        if not (crops := viewer.recipe and viewer.recipe.crops):
            raise PacklakeError("This viewer has no recipe that it can use. Reload the page.")
        from packlake._view.uses import UseView  # it needs torch, as the recipe does

        use = crops.use(blob.row, number("epoch", 0), number("use"))
        return UseView(use, viewer.linked, fields.get("key"), number("nth", 0))
    if "aligned" in fields:
        media = viewer.blob(number("version"), blob.row["id"], "media", 0)
        return AlignedView(StoredView(blob), StoredView(media), is_overlay=fields["aligned"] == "over")
    return StoredView(blob)


def _drawn(view: View, blob: Blob, request: Request) -> Reply:
    """Return a picture, a part of a video, or the notes on an attached picture. None of it is stored bytes."""
    fields, size = request.fields, request.fields.get("size", "small")
    if request.path == "/attached":
        mask = read_mask(blob)
        return _json({"note": mask and mask.note, "turned": isinstance(view, AlignedView) and view.orientation != 1})
    if request.path == "/blob":
        return Reply.of(*converted(view, request.number("part"), "h264" in fields))
    is_poster = isinstance(view, StoredView) and blob.locator["kind"] == "video" and "frame" not in fields
    frame = poster_frame(blob.frame_index()) if is_poster else request.number("frame", 0)
    (picture,) = frames_of(view, [frame], fitted(view.size, _BOXES.get(size, _BOXES["small"])))
    kept = {} if "use" in fields else _FOR_GOOD  # a use changes with the recipe
    if size == "full":  # for a close look, which must find no artefacts of ours
        picture.save(file := io.BytesIO(), "png", compress_level=1)
        return Reply.of("image/png", file.getvalue(), kept)
    return Reply.of("image/jpeg", as_jpeg(picture, 92 if size == "large" else 82), kept)


def _stored(blob: Blob) -> Reply:
    """Stored bytes are a video to play or a file to save, and never anything that a browser would open."""
    read: Callable[[int, int], bytes]
    locator, size, read = blob.locator, blob.locator["size"], blob.read
    if locator["start_frame"] is not None:
        with _decoders:
            data = _cut(blob)
        locator, size, read = {**locator, "format": CUT_FORMAT}, len(data), lambda at, count: data[at : at + count]
    kind = VIDEO_TYPES.get(locator["format"]) if locator["kind"] == "video" else None
    # The ending is the format that was read from the bytes, so the saved file cannot pose as a page either.
    stem = re.sub(r"\.(?=\d*[^\W\d])\w{1,5}$", "", blob.row["id"].rpartition("/")[2])
    ending = locator["format"] if locator["format"] in _ENDINGS else "bin"
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(f'{stem}.{ending}', safe='')}"}
    return Reply(kind or "application/octet-stream", size, read, headers)


@lru_cache(maxsize=2)  # a download may come in several requests
def _cut(blob: Blob) -> bytes:
    return cut_range(blob.storage, blob.row, blob.locator)[:]


def query_of(fields: Mapping[str, str]) -> Query:
    """Return the query that the fields of the page's address describe."""
    try:
        given = [Filter(**one) for one in json.loads(fields.get("filters", "[]"))]
        filters = tuple(one._replace(values=tuple(one.values)) for one in given)
        sound = len(filters) <= _MOST_FILTERS and all(map(_is_sound, filters))
    except (ValueError, TypeError, RecursionError, OverflowError):
        sound = False
    if not sound:
        raise PacklakeError("The filters in the address are damaged. Start over.")
    texts = {
        name: fields.get(name, "").strip() for name in ("sql", "search", "search_by", "like_by", "subset", "clusters")
    }
    texts["sql"] = spelled_out(texts["sql"])
    return Query(
        filters=filters,
        sort=fields.get("sort"),
        descending="descending" in fields,
        like=fields.get("like", ""),
        **texts,
    )


def _is_sound(one: Filter) -> bool:
    ends: list[Any] = [one.low, one.high]
    ranged = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
    listed = bool(one.values) and all(isinstance(value, str | bool | None) for value in one.values)
    return isinstance(one.column, str) and (ranged or ends == [None, None]) and listed
