"""Loose files with caption sidecars, and a metadata.jsonl as Hugging Face's imagefolder and videofolder have it."""

from __future__ import annotations

import pyarrow as pa

from packlake._export.files import ExportFolder
from packlake._export.samples import SampleReader
from packlake._export.values import as_list, to_json
from packlake._export.writers.card import Feature, blob_feature, json_feature, write_card
from packlake._export.writers.names import UniqueNames, extension_of, safe_name, safe_path
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list


def write_folder(samples: SampleReader, folder: ExportFolder) -> None:
    """Write a subfolder for each source, with its files and its metadata.jsonl."""
    patterns = {"*/metadata.jsonl"}
    lists = [column for column in samples.blob_columns if is_list(samples.schema.field(column).type)]
    for source in samples.sources():
        base, names = safe_name(source), UniqueNames()
        with folder.create(f"{base}/metadata.jsonl") as metadata:
            for sample in samples.read(source):
                key, caption = sample.row["key"], sample.row.get("caption")
                stem, extension = safe_path(key, sample.media.locator["format"], dots=True)
                stem = names.unique(stem, extension, key)
                paths: dict[str, str | list[str] | None] = {"file_name": f"{stem}.{extension}"}
                paths |= {_path_field(column, lists): [] for column in lists}  # Hugging Face fails on a missing list
                folder.write(f"{base}/{stem}.{extension}", sample.media.data)
                patterns.add(f"**/*.{extension}")
                if caption is not None:
                    folder.write(f"{base}/{stem}.txt", caption.encode())
                for column, blobs in sample.blobs.items():
                    written = []
                    for place, (locator, data) in enumerate(as_list(blobs)):
                        # No key's folder has a dot, so these cannot meet a sample.
                        name = stem + (f".{place}" if isinstance(blobs, list) else "")
                        written.append(f"{safe_name(column)}.files/{name}.{extension_of(locator['format'])}")
                        folder.write(f"{base}/{written[-1]}", data)
                    paths[_path_field(column, lists)] = written if column in lists else written[0]
                metadata.write(
                    to_json(paths | {_not_a_path_field(name): v for name, v in samples.fields(sample).items()}) + b"\n"
                )
    write_card(folder, patterns, _features(samples, lists))


def _features(samples: SampleReader, lists: list[str]) -> list[Feature]:
    """Return the columns that Hugging Face makes of the metadata. It opens one kind of file, and others stay paths."""
    kinds, features = samples.distinct("media", "kind"), []
    opened = next((kind for kind in ("image", "video") if kinds == {kind}), None)
    for column in ("media", *samples.blob_columns):
        name, feature = _path_field(column, lists), json_feature(pa.string())
        if opened and samples.distinct(column, "kind") == kinds:
            is_named_by_kind = column == "media" and not find_column(opened, samples.schema.names)
            name, feature = opened if is_named_by_kind else column, blob_feature(opened)
        features.append({"name": name} | ({"list": feature["dtype"]} if column in lists else feature))
    return features + [{"name": _not_a_path_field(field.name)} | json_feature(field.type) for field in samples.plain]


def _path_field(column: str, lists: list[str]) -> str:
    """Return the field of metadata.jsonl that holds the paths of a blob column."""
    return "file_name" if column == "media" else f"{column}_file_name{'s' * (column in lists)}"


def _not_a_path_field(name: str) -> str:
    """Return the field for a plain column. Readers take every one that ends in "file_name" for a path."""
    return f"{name}_text" if name.endswith(("file_name", "file_names")) else name
