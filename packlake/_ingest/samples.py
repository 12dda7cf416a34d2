"""Reading and checking one item. This is the part of ingest that runs on threads."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import xxhash

from packlake._errors import BadSample
from packlake._ingest.fields import Fields, read_fields
from packlake._ingest.items import File, Item, Settings
from packlake._lake.blobs import checksum
from packlake._lake.packs import MAX_BLOB_BYTES, Blob
from packlake._media.image import probe_image
from packlake._media.tensors import is_tensor, to_safetensors


@dataclass
class Sample:
    built_in: dict[str, Any]
    fields: Fields
    blobs: dict[str, Blob | list[Blob]]


def stamp_of(item: Item, settings: Settings) -> str | None:
    """A digest of the files' names, sizes and times. While it is equal, a rerun need not open them."""
    files = item.files
    if not all(file.stamp for file in files):
        return None
    seen = [(file.name, file.stamp) for file in files], item.fields, list(item.texts), list(item.attached), settings
    return xxhash.xxh3_128_hexdigest(ascii(seen).encode())


def read_sample(item: Item, settings: Settings, known_input: str | None) -> Sample | None:
    """None if the lake already has exactly this input."""
    fields = read_fields(item, settings)
    data = item.media.read(MAX_BLOB_BYTES)
    sha256 = hashlib.sha256(data).digest()
    attached = {column: _attached(column, files) for column, files in item.attached.items()}
    hashes = {
        column: [blob.digest.hex() for blob in blobs] if isinstance(blobs, list) else blobs.digest.hex()
        for column, blobs in attached.items()
    }
    digest = hashlib.sha256(json.dumps([sha256.hex(), fields.values, hashes], sort_keys=True).encode()).hexdigest()[:32]
    if digest == known_input:
        return None
    info = probe_image(data)
    media = Blob(data, checksum(data), sha256, "image", info.format, info.width, info.height, 1)
    built_in = {
        "id": item.id,
        "source": item.source.name,
        "key": item.key,
        "kind": media.kind,
        "format": media.format,
        "width": info.width,
        "height": info.height,
        "aspect": info.width / info.height,
        "frames": media.frames,
        "fps": None,
        "duration": None,
        "bytes": len(data),
        "hash": sha256.hex(),
        "_origin": item.source.origin,
        "_input": digest,
        "_stamp": stamp_of(item, settings),
        "_deleted": False,
    }
    return Sample(built_in, fields, {"media": media, **attached})


def _attached(column: str, files: File | list[File]) -> Blob | list[Blob]:
    return [_blob(column, file) for file in files] if isinstance(files, list) else _blob(column, files)


def _blob(column: str, file: File) -> Blob:
    try:
        data = file.read(MAX_BLOB_BYTES)
        if is_tensor(data):
            data = to_safetensors(data)
            return Blob(data, checksum(data), hashlib.sha256(data).digest(), "tensor", "safetensors")
        return Blob(data, checksum(data), hashlib.sha256(data).digest(), "image", *probe_image(data), 1)
    except BadSample as error:
        raise BadSample(f'its "{column}" file {file.name} cannot be used: {error}') from None
