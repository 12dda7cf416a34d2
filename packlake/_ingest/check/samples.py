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
from packlake._ingest.check.fields import Fields, read_fields
from packlake._ingest.check.remarks import Checked, remarks_on
from packlake._ingest.find.files import File, Link
from packlake._ingest.find.items import TENSOR_EXTENSIONS, VIDEO_EXTENSIONS, Item, Settings, split_name
from packlake._ingest.find.stored import StoredFile
from packlake._ingest.report import printable
from packlake._lake.store.packs import MAX_BLOB_BYTES, Blob
from packlake._media.image import image_format, is_turned_outside_exif, probe_image
from packlake._media.plugins import MissingExtra
from packlake._media.tensors import is_tensor, to_safetensors

_to_json = json.JSONEncoder(sort_keys=True, default=str).encode
PROBED = ("kind", "format", "width", "height", "frames", "fps", "duration")
"""The columns that a check reads from the media's bytes."""
_VIDEO_COLUMNS = ("codec", "hdr")
_COPIED = (
    "Some files were copied in spite of --link: converted tensors, folders of frames, URLs with a secret, "
    "or data in an encoding that cannot be read in place."
)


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
    link: Link | None = None

    @property
    def identity(self) -> list[Any]:
        """What a rerun compares with the lake.

        A linked file that has moved is a change, since its locator must follow it. A picture that is turned by tags
        outside EXIF is marked, so that a row which holds its unturned size is written again.
        """
        turned = ["turned"] if self.kind == "image" and is_turned_outside_exif(self.data) else []
        return [self.kind, self.digest.hex(), *(self.link or ()), *turned]


class Unchecked(NamedTuple):
    """An item's files as they were read."""

    content: _Content
    attached: dict[str, list[_Content]]
    fields: Fields
    digest: str
    stamp: str | None


def stamp_of(item: Item, settings: Settings) -> str | None:
    """A digest of the files' names, sizes and times. While it is equal, a rerun need not open them."""
    seen = [(file.path if settings.link else file.name, file.stamp) for file in item.files]
    if not all(stamp for _, stamp in seen):
        return None
    roles = [*item.texts, *item.jsons, *item.attached]
    return xxhash.xxh3_128_hexdigest((ascii((seen, item.fields, item.implied, roles)) + settings.text).encode())


def read_sample(item: Item, settings: Settings, known_input: str | None) -> Unchecked | None:
    """None if the lake already has exactly this input."""
    animations = item.fields["kind"] == "video" if item.exported else settings.animations
    content = _read_frames(item, settings) if item.frames else _read(item.media, settings.link, animations)
    fields = read_fields(item, settings, reserved=_VIDEO_COLUMNS if content.kind == "video" else ())
    attached: dict[str, list[_Content]] = {}
    for column, files in item.attached.items():
        for file in files if isinstance(files, list) else [files]:
            with _blame(column, file.name):
                attached.setdefault(column, []).append(_read(file, settings.link, settings.animations))
    contents = {column: [one.identity for one in found] for column, found in attached.items()}
    supplied = _to_json([*content.identity, fields.values, contents])
    digest = hashlib.sha256(supplied.encode()).hexdigest()[:32]
    return None if digest == known_input else Unchecked(content, attached, fields, digest, stamp_of(item, settings))


def check_sample(item: Item, settings: Settings, unchecked: Unchecked) -> Sample:
    content, attached, fields, digest, stamp = unchecked
    sample = Sample({}, fields, {}, {})
    media, facts = _check(content, settings, sample)
    sample.blobs["media"] = media
    fields.values |= {name: facts.pop(name) for name in _VIDEO_COLUMNS if name in facts}
    further: list[Checked] = []
    for column, found in attached.items():
        blobs = []
        for file in found:
            with _blame(column, file.name):
                blobs.append(_check(file, settings, sample)[0])
            further.append(Checked(f"its {column} file {file.name}", blobs[-1]))
        sample.blobs[column] = blobs if isinstance(item.attached[column], list) else blobs[0]
    fields.remarks += remarks_on(media, further, sample.frame_indexes)
    if settings.link and not (media.link and all(file.blob.link for file in further)):
        fields.notes.append(_COPIED)
    sample.built_in = {
        "id": item.id,
        "source": item.source.name,
        "key": item.key,
        "kind": media.kind,
        "format": media.format,
        "width": media.width,
        "height": media.height,
        "aspect": media.width / media.height if media.width and media.height else None,
        "frames": media.frames,
        "fps": facts.get("fps"),
        "duration": facts.get("duration"),
        "bytes": len(media.data),
        "hash": media.digest.hex(),
        "_origin": item.source.origin,
        "_input": digest,
        "_stamp": stamp,
        "_deleted": False,
    }
    return sample


def _read(file: File, link: bool, animations: bool) -> _Content:
    data = file.read(MAX_BLOB_BYTES)
    kind = file.locator["kind"] if isinstance(file, StoredFile) else kind_of(data, animations=animations)
    if kind is None:  # the name decides which complaint the file gets
        extension = split_name(file.name)[1]
        kind = "video" if extension in VIDEO_EXTENSIONS else "tensor" if extension in TENSOR_EXTENSIONS else "image"
    return _Content(file.name, data, hashlib.sha256(data).digest(), kind, file.link if link else None)


def kind_of(data: bytes, *, animations: bool = False) -> str | None:
    """By the bytes."""
    if is_tensor(data):
        return "tensor"
    is_image = image_format(data) is not None
    if is_image and not animations:
        return "image"
    from packlake._media import video  # a run over images need not load FFmpeg
    from packlake._media.video.folder import is_packed_frames

    if is_image:
        return "video" if video.is_animated(data) else "image"
    return "video" if video.is_video(data[:1024]) or is_packed_frames(data[:1024]) else None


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
    _, data, digest, kind, link = content
    if kind == "tensor":
        converted = to_safetensors(data)
        if converted is not data:
            return Blob.of(converted, kind, "safetensors"), {}
        return Blob.of(data, kind, "safetensors", digest=digest, link=link), {}
    if kind == "image":
        try:
            return Blob.of(data, kind, *probe_image(data), 1, digest=digest, link=link), {}
        except MissingExtra as error:
            raise BadSample(str(error)) from None
    from packlake._media.video import probe_video

    info = probe_video(data, decode_all=settings.decode_all)
    blob = Blob.of(data, kind, info.format, info.width, info.height, info.frames, digest=digest, link=link)
    sample.frame_indexes[blob.checksum] = Blob.of(info.frame_index, "frame_index", "packlake")
    return blob, {"fps": info.fps, "duration": info.duration, "codec": info.codec, "hdr": info.hdr}


@contextmanager
def _blame(role: str, name: str) -> Iterator[None]:
    try:
        yield
    except BadSample as error:
        raise BadSample(f"its {role} file {name} cannot be used: {error}") from None
