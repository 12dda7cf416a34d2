"""WebDataset shards: the media, its caption as .txt, its columns as .json, and a member per further blob."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator

from packlake._export.files import Folder
from packlake._export.names import Names, extension_of, safe_name, safe_path
from packlake._export.samples import Sample, Samples, as_list, shards, to_json

_COMMENT = {"comment": "packlake export"}  # tells ingest to take the keys from the .json members


def write_webdataset(samples: Samples, folder: Folder) -> None:
    for source in samples.sources():
        names = Names()
        for number, shard in enumerate(shards(samples.read(source))):
            with (
                folder.create(f"{safe_name(source)}/{number:05}.tar") as file,
                tarfile.open(fileobj=file, mode="w", encoding="utf-8", pax_headers=_COMMENT) as tar,
            ):
                for sample in shard:
                    key = sample.row["key"]
                    stem = names.unique(safe_path(key, sample.media.locator["format"], dots=False)[0], "", key)
                    for suffix, data in _members(samples, sample):
                        member = tarfile.TarInfo(f"{stem}.{suffix}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))


def _members(samples: Samples, sample: Sample) -> Iterator[tuple[str, bytes]]:
    yield extension_of(sample.media.locator["format"]), sample.media.data
    yield "txt", (sample.row["caption"] or "").encode()  # readers expect the same members in every sample
    yield "json", to_json(samples.fields(sample))
    for column, blobs in sample.blobs.items():
        for place, (locator, data) in enumerate(as_list(blobs)):
            label = safe_name(column, dots=False) + (f".{place}" if isinstance(blobs, list) else "")
            yield f"{label}.{extension_of(locator['format'])}", data
