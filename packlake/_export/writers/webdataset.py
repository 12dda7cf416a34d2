"""WebDataset shards: the media, its caption as .txt, its columns as .json, and a member per further blob."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator

import pyarrow as pa

from packlake._export.files import ExportFolder
from packlake._export.samples import ExportedSample, SampleReader, cut_into_shards
from packlake._export.values import as_list, to_json
from packlake._export.writers.card import Feature, blob_feature, json_feature, write_card
from packlake._export.writers.names import UniqueNames, extension_of, safe_name, safe_path
from packlake._media.file_bytes import Bytes, open_bytes

_COMMENT = {"comment": "packlake export"}  # tells ingest to take the keys from the .json members


def write_webdataset(samples: SampleReader, folder: ExportFolder) -> None:
    """Write a subfolder of tar files for each source."""
    kinds: dict[str, str] = {}
    for source in samples.sources():
        names = UniqueNames()
        for number, shard in enumerate(cut_into_shards(samples.read(source))):
            with (
                folder.create(f"{safe_name(source)}/{number:05}.tar") as file,
                tarfile.open(fileobj=file, mode="w", encoding="utf-8", pax_headers=_COMMENT) as tar,
            ):
                for sample in shard:
                    key = sample.row["key"]
                    stem = names.unique(safe_path(key, sample.media.locator["format"], dots=False)[0], "", key)
                    for suffix, kind, data in _members(samples, sample):
                        kinds[suffix] = kind
                        member = tarfile.TarInfo(f"{stem}.{suffix}")
                        member.size = len(data)
                        tar.addfile(member, open_bytes(data))
    write_card(folder, ["*/*.tar"], _features(samples, kinds))


def _members(samples: SampleReader, sample: ExportedSample) -> Iterator[tuple[str, str, Bytes]]:
    """Yield the suffix, the kind and the bytes of each member."""
    yield extension_of(sample.media.locator["format"]), sample.media.locator["kind"], sample.media.data
    yield "txt", "text", (sample.row.get("caption") or "").encode()  # readers expect the same members in every sample
    yield "json", "json", to_json(samples.fields(sample))
    for column, blobs in sample.blobs.items():
        for place, (locator, data) in enumerate(as_list(blobs)):
            label = safe_name(column, dots=False) + (f".{place}" if isinstance(blobs, list) else "")
            yield f"{label}.{extension_of(locator['format'])}", locator["kind"], data


def _features(samples: SampleReader, kinds: dict[str, str]) -> list[Feature]:
    """Return the columns that Hugging Face makes of members with these suffixes and kinds."""
    text = json_feature(pa.string())
    types = {suffix: blob_feature(kind) for suffix, kind in kinds.items()}
    types |= {"txt": text, "json": json_feature(pa.struct(samples.plain)), "__key__": text, "__url__": text}
    return [{"name": name} | feature for name, feature in types.items()]
