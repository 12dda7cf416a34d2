"""Reading and checking one item. This is the part of ingest that runs on threads."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from packlake._errors import BadSample, listed
from packlake._ingest.check.contents import ContentReader, FileContent, ProbedFile, blaming
from packlake._ingest.check.fields import SampleFields, read_fields
from packlake._ingest.check.ranges import matching_range, narrow_to_range
from packlake._ingest.check.remarks import CheckedFile, remarks_on
from packlake._ingest.find.items import Item, Settings
from packlake._lake.schema import VIDEO_COLUMNS
from packlake._lake.store.blobs import Blob

_to_json = json.JSONEncoder(sort_keys=True, default=str).encode
PROBED_COLUMNS = ("kind", "format", "width", "height", "frames", "fps", "duration")
"""The columns that a check reads from the media's bytes."""
_COPIED = (
    "Some files were copied in spite of --link: converted tensors, folders of frames, URLs with a secret, "
    "or data in an encoding that cannot be read in place."
)


@dataclass
class CheckedSample:
    """A sample that has passed its checks, and is ready to be packed."""

    built_in: dict[str, Any]
    """The values of the columns that only packlake sets."""
    fields: SampleFields
    blobs: dict[str, Blob | list[Blob]]
    frame_indexes: dict[int, Blob]
    """The frame index of each of its videos, by that video's checksum."""


class UncheckedSample(NamedTuple):
    """An item's files as they were read. `digest` is that of its whole input."""

    content: FileContent
    attached: dict[str, list[FileContent]]
    fields: SampleFields
    digest: str
    stamp: str | None


def stamp_of(item: Item, settings: Settings) -> str | None:
    """Return a digest of the files' names, sizes and times, or None. While it is equal, they stay unopened."""
    seen = [(file.path if settings.link else file.name, file.stamp) for file in item.files]
    if not all(stamp for _, stamp in seen):
        return None
    roles = [*item.texts, *item.jsons, *item.attached, *(item.times or ())]
    return xxhash.xxh3_128_hexdigest((ascii((seen, item.fields, item.implied, roles)) + settings.text).encode())


def read_sample(
    item: Item, settings: Settings, contents: ContentReader, known_input: str | None
) -> UncheckedSample | None:
    """Read an item's files and fields. Return None if their digest is `known_input`, which the lake has."""
    animations = item.fields["kind"] == "video" if item.exported else settings.animations
    content = contents.read_frames(item) if item.frames else contents.read(item, item.media, animations)
    if content.kind == "video" and settings.range_fields and item.row is None:
        raise BadSample(
            f"no row of a manifest or table gives it the range that {listed(settings.range_fields)} ask for"
        )
    fields = read_fields(item, settings, reserved=VIDEO_COLUMNS if content.kind == "video" else ())
    attached: dict[str, list[FileContent]] = {}
    for column, files in item.attached.items():
        for file in files if isinstance(files, list) else [files]:
            with blaming(column, file.name):
                attached.setdefault(column, []).append(contents.read(item, file, settings.animations))
    identities = {column: [file.identity for file in found] for column, found in attached.items()}
    supplied = _to_json([*content.identity, fields.values, identities, *(item.times or ())])
    digest = hashlib.sha256(supplied.encode()).hexdigest()[:32]
    return (
        None if digest == known_input else UncheckedSample(content, attached, fields, digest, stamp_of(item, settings))
    )


def check_sample(item: Item, settings: Settings, contents: ContentReader, unchecked: UncheckedSample) -> CheckedSample:
    """Probe the files that were read, and return the sample to store. Raises `BadSample`."""
    content, attached, fields, digest, stamp = unchecked
    sample = CheckedSample({}, fields, {}, {})
    whole = _checked(item, content, contents, sample)
    media, of_range = narrow_to_range(whole, item.times) if item.times else (whole.blob, {})
    facts = dict(whole.facts)
    sample.blobs["media"] = media
    fields.values |= {name: facts.pop(name) for name in VIDEO_COLUMNS if name in facts}
    further: list[CheckedFile] = []
    for column, found in attached.items():
        blobs = []
        for file in found:
            with blaming(column, file.name):
                probed = _checked(item, file, contents, sample)
                blobs.append(matching_range(probed, whole, media, of_range["duration"]) if of_range else probed.blob)
            further.append(CheckedFile(f"its {column} file {file.name}", blobs[-1]))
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
        **of_range,
    }
    return sample


def _checked(item: Item, content: FileContent, contents: ContentReader, sample: CheckedSample) -> ProbedFile:
    """Probe one of an item's files. The frame index of a video goes to `sample`."""
    probed = contents.probe(item, content)
    if probed.frame_index:
        sample.frame_indexes[probed.blob.checksum] = probed.frame_index
    return probed
