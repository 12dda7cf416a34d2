"""The file that tells Hugging Face's `load_dataset(DEST)` which files hold the rows, and the columns' types.

Without it, that library guesses splits from words such as "val" in names, and drops the files that have no such word.
It also guesses types from the first rows, where a column may have no value yet.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from packlake._export.files import ExportFolder
from packlake._lake.column_types import is_list

Feature = dict[str, Any]


def write_card(folder: ExportFolder, patterns: Iterable[str], features: list[Feature] | None = None) -> None:
    """Declare the files that match `patterns` as one split, "train"."""
    files = [{"split": "train", "path": sorted(patterns)}]
    card: dict[str, Any] = {"configs": [{"config_name": "default", "data_files": files}]}
    if features:
        card["configs"][0]["features"] = features  # the reader of folders heeds only this one
        card["dataset_info"] = {"features": features}
    folder.write(".huggingface.yaml", json.dumps(card, ensure_ascii=False, indent=1).encode())  # JSON is YAML too


def blob_feature(kind: str) -> Feature:
    """Return Hugging Face's type for blobs of this kind."""
    return {"dtype": kind if kind in ("image", "video") else "binary"}


def json_feature(kind: pa.DataType) -> Feature:
    """Return the type that values of this type have after `to_json`."""
    if pa.types.is_struct(kind):
        return {"struct": [{"name": field.name} | json_feature(field.type) for field in kind]}
    if is_list(kind):
        inner = json_feature(kind.value_type)
        return {"list": inner.get("dtype") or inner.get("struct") or inner}
    for matches, name in (
        (pa.types.is_boolean, "bool"),
        (pa.types.is_uint64, "uint64"),
        (pa.types.is_integer, "int64"),
        (pa.types.is_floating, "float64"),
        (pa.types.is_decimal, "float64"),
    ):
        if matches(kind):
            return {"dtype": name}
    return {"dtype": "string"}
