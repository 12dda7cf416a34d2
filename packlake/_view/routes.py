"""Routing the page's GET requests to their replies. The addresses are no API, and may change with the page."""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import quote

from packlake._common.cores import usable_cores
from packlake._errors import PacklakeError
from packlake._lake.show.thumbnails import as_jpeg, poster_frame
from packlake._lake.store.cuts import CUT_FORMAT, cut_range
from packlake._media.image.plugins import FORMATS
from packlake._view.media.blobs import VIDEO_TYPES, SampleBlob
from packlake._view.media.converted import converted_segment
from packlake._view.media.drawables import AlignedMedia, Drawable, StoredMedia, fitted, frames_of
from packlake._view.media.masks import read_mask
from packlake._view.messages import KEPT_BY_BROWSER, Reply, Request
from packlake._view.queries import query_of
from packlake._view.viewer import Viewer

_BOXES = {"small": (640, 256), "sharp": (1280, 512), "large": (2048, 2048), "full": (8192, 8192)}
_ENDINGS = {*FORMATS, *VIDEO_TYPES, "avi", "ts", "safetensors"}

# A large picture takes hundreds of megabytes to decode, so not every connection may do that at once.
_decoders = threading.Semaphore(usable_cores() + 1)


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
            return Reply.of_json(viewer.newest())
        case "/lake":
            return Reply.of_json(viewer.lake(fields.get("version")))
        case "/page":
            page, epoch = number("page", 1), number("epoch", 0)
            return Reply.of_json(viewer.page(number("version"), query_of(fields), page, epoch, request.unwanted))
        case "/histograms":
            return Reply.of_json(viewer.histograms(number("version"), query_of(fields), request.unwanted))
        case "/sample":
            return Reply.of_json(viewer.sample(number("version"), fields.get("id", ""), number("epoch", 0)))
        case "/picture" | "/blob" | "/attached":
            blob = viewer.blob(number("version"), fields.get("id", ""), fields.get("column", "media"), number("at", 0))
            if request.path == "/blob" and "segment" not in fields:
                return _stored_bytes(blob)
            with _decoders:
                if request.unwanted():
                    raise ConnectionAbortedError
                return _draw(_drawable(viewer, blob, request), blob, request)
    return None


def _drawable(viewer: Viewer, blob: SampleBlob, request: Request) -> Drawable:
    """Return the blob as it is stored, as it lies on its sample (`aligned`), or as a batch has it (`use`)."""
    fields, number = request.fields, request.number
    if "use" in fields:
        if not (plan := viewer.recipe and viewer.recipe.plan):
            raise PacklakeError("This viewer has no recipe that it can use. Reload the page.")
        from packlake._view.recipe.uses import BatchMedia  # it needs torch, as the recipe does

        use = plan.use(blob.row, number("epoch", 0), number("use"))
        return BatchMedia(use, viewer.linked, fields.get("key"), number("nth", 0))
    if "aligned" in fields:
        media = viewer.blob(number("version"), blob.row["id"], "media", 0)
        return AlignedMedia(StoredMedia(blob), StoredMedia(media), is_overlay=fields["aligned"] == "over")
    return StoredMedia(blob)


def _draw(drawable: Drawable, blob: SampleBlob, request: Request) -> Reply:
    """Return a picture, a segment of a video, or the notes on an attached picture. None is stored bytes."""
    fields, size = request.fields, request.fields.get("size", "small")
    if request.path == "/attached":
        mask = read_mask(blob)
        return Reply.of_json(
            {"note": mask and mask.note, "turned": isinstance(drawable, AlignedMedia) and drawable.orientation != 1}
        )
    if request.path == "/blob":
        return Reply.of(*converted_segment(drawable, request.number("segment"), "h264" in fields))
    is_poster = isinstance(drawable, StoredMedia) and blob.locator["kind"] == "video" and "frame" not in fields
    frame = poster_frame(blob.frame_index()) if is_poster else request.number("frame", 0)
    (picture,) = frames_of(drawable, [frame], fitted(drawable.size, _BOXES.get(size, _BOXES["small"])))
    headers = {} if "use" in fields else KEPT_BY_BROWSER  # a use changes with the recipe
    if size == "full":  # for a close look, which must find no artefacts of ours
        picture.save(file := io.BytesIO(), "png", compress_level=1)
        return Reply.of("image/png", file.getvalue(), headers)
    return Reply.of("image/jpeg", as_jpeg(picture, 92 if size == "large" else 82), headers)


def _stored_bytes(blob: SampleBlob) -> Reply:
    """Return a blob as a video to play or a file to save, and never as anything that a browser would open."""
    read: Callable[[int, int], bytes]
    locator, size, read = blob.locator, blob.locator["size"], blob.read
    if locator["start_frame"] is not None:
        with _decoders:
            data = _range_as_file(blob)
        locator, size, read = {**locator, "format": CUT_FORMAT}, len(data), lambda at, count: data[at : at + count]
    kind = VIDEO_TYPES.get(locator["format"]) if locator["kind"] == "video" else None
    # The ending is the format that was read from the bytes, so the saved file cannot pose as a page either.
    stem = re.sub(r"\.(?=\d*[^\W\d])\w{1,5}$", "", blob.row["id"].rpartition("/")[2])
    ending = locator["format"] if locator["format"] in _ENDINGS else "bin"
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(f'{stem}.{ending}', safe='')}"}
    return Reply(kind or "application/octet-stream", size, read, headers)


@lru_cache(maxsize=2)  # a download may come in several requests
def _range_as_file(blob: SampleBlob) -> bytes:
    return cut_range(blob.storage, blob.row, blob.locator)[:]
