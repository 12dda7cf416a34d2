"""Reading and checking one item. This is the part of ingest that runs on threads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from packlake._errors import BadSample
from packlake._ingest.fields import Fields, read_fields
from packlake._ingest.items import VIDEO_EXTENSIONS, File, Item, Settings, split_name
from packlake._ingest.report import printable
from packlake._lake.blobs import checksum
from packlake._lake.packs import MAX_BLOB_BYTES, Blob
from packlake._media.image import image_format, probe_image
from packlake._media.tensors import is_tensor, to_safetensors

_VIDEO_COLUMNS = ("codec", "hdr")


@dataclass
class Sample:
    built_in: dict[str, Any]
    fields: Fields
    blobs: dict[str, Blob | list[Blob]]
    frame_indexes: dict[int, Blob]
    """By the checksum of their video."""


class _Content(NamedTuple):
    """A file that has been read but not yet checked."""

    name: str
    data: bytes
    digest: bytes
    kind: str


def stamp_of(item: Item, settings: Settings) -> str | None:
    """A digest of the files' names, sizes and times. While it is equal, a rerun need not open them."""
    files = item.files
    if not all(file.stamp for file in files):
        return None
    seen = [(file.name, file.stamp) for file in files], item.fields, list(item.texts), list(item.attached), settings
    return xxhash.xxh3_128_hexdigest(ascii(seen).encode())


def read_sample(item: Item, settings: Settings, known_input: str | None) -> Sample | None:
    """None if the lake already has exactly this input."""
    content = _read_frames(item, settings) if item.frames else _read(item.media, settings)
    fields = read_fields(item, settings, reserved=_VIDEO_COLUMNS if content.kind == "video" else ())
    attached: dict[str, list[_Content]] = {}
    for column, files in item.attached.items():
        for file in files if isinstance(files, list) else [files]:
            with _blame(column, file.name):
                attached.setdefault(column, []).append(_read(file, settings, tensors=True))
    contents = {column: [(one.kind, one.digest.hex()) for one in found] for column, found in attached.items()}
    supplied = json.dumps([content.kind, content.digest.hex(), fields.values, contents], sort_keys=True)
    digest = hashlib.sha256(supplied.encode()).hexdigest()[:32]
    if digest == known_input:
        return None
    sample = Sample({}, fields, {}, {})
    media, facts = _check(content, settings, sample)
    sample.blobs["media"] = media
    fields.values |= {name: facts.pop(name) for name in _VIDEO_COLUMNS if name in facts}
    for column, found in attached.items():
        blobs = []
        for one in found:
            with _blame(column, one.name):
                blobs.append(_check(one, settings, sample)[0])
        sample.blobs[column] = blobs if isinstance(item.attached[column], list) else blobs[0]
    assert media.width and media.height
    sample.built_in = {
        "id": item.id,
        "source": item.source.name,
        "key": item.key,
        "kind": media.kind,
        "format": media.format,
        "width": media.width,
        "height": media.height,
        "aspect": media.width / media.height,
        "frames": media.frames,
        "fps": facts.get("fps"),
        "duration": facts.get("duration"),
        "bytes": len(media.data),
        "hash": media.digest.hex(),
        "_origin": item.source.origin,
        "_input": digest,
        "_stamp": stamp_of(item, settings),
        "_deleted": False,
    }
    return sample


def _read(file: File, settings: Settings, *, tensors: bool = False) -> _Content:
    data = file.read(MAX_BLOB_BYTES)
    kind = "tensor" if tensors and is_tensor(data) else "video" if _is_video(file, data, settings) else "image"
    return _Content(file.name, data, hashlib.sha256(data).digest(), kind)


def _is_video(file: File, data: bytes, settings: Settings) -> bool:
    """By the bytes. Where they are neither, the name decides which complaint the file gets."""
    is_image = image_format(data) is not None
    if is_image and not settings.animations:
        return False
    from packlake._media import video  # a run over images need not load FFmpeg

    if is_image:
        return video.is_animated(data)
    return video.is_video(data[:1024]) or split_name(file.name)[1] in VIDEO_EXTENSIONS


def _read_frames(item: Item, settings: Settings) -> _Content:
    from packlake._media.video import pack_frames

    assert settings.frame_folders_fps
    if (size := sum(file.size + 1536 for file in item.frames)) > MAX_BLOB_BYTES:  # each gets a header in the tar
        raise BadSample(f"its frames have {size >> 20:,} MiB together, and the limit is {MAX_BLOB_BYTES >> 20:,} MiB")
    frames = []
    for file in item.frames:
        with _blame("frame", file.name):
            frames.append((printable(file.name), file.read(MAX_BLOB_BYTES)))
    data = pack_frames(frames, settings.frame_folders_fps)
    return _Content(item.media.name, data, hashlib.sha256(data).digest(), "video")


def _check(content: _Content, settings: Settings, sample: Sample) -> tuple[Blob, dict[str, Any]]:
    """The blob, and what else is known of a video, whose frame index goes to `sample`."""
    _, data, digest, kind = content
    if kind == "tensor":
        return _made(to_safetensors(data), kind, "safetensors"), {}
    if kind == "image":
        return Blob(data, checksum(data), digest, kind, *probe_image(data), 1), {}
    from packlake._media.video import probe_video

    info = probe_video(data, decode_all=settings.decode_all)
    blob = Blob(data, checksum(data), digest, kind, info.format, info.width, info.height, info.frames)
    sample.frame_indexes[blob.checksum] = _made(info.frame_index, "frame_index", "packlake")
    return blob, {"fps": info.fps, "duration": info.duration, "codec": info.codec, "hdr": info.hdr}


def _made(data: bytes, kind: str, form: str) -> Blob:
    return Blob(data, checksum(data), hashlib.sha256(data).digest(), kind, form)


@contextmanager
def _blame(role: str, name: str) -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise BadSample(f"its {role} file {name} cannot be used: {error}") from None
