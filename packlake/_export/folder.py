"""Loose files with caption sidecars, and a metadata.jsonl as Hugging Face's imagefolder and videofolder have it."""

from __future__ import annotations

from packlake._export.card import write_card
from packlake._export.files import Folder
from packlake._export.names import Names, extension_of, safe_name, safe_path
from packlake._export.samples import Samples, as_list, to_json


def write_folder(samples: Samples, folder: Folder) -> None:
    patterns = {"*/metadata.jsonl"}
    for source in samples.sources():
        base, names = safe_name(source), Names()
        with folder.create(f"{base}/metadata.jsonl") as metadata:
            for sample in samples.read(source):
                key, caption = sample.row["key"], sample.row.get("caption")
                stem, extension = safe_path(key, sample.media.locator["format"], dots=True)
                stem = names.unique(stem, extension, key)
                paths: dict[str, str | list[str] | None] = {"file_name": f"{stem}.{extension}"}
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
                    is_list = isinstance(blobs, list)
                    paths[f"{column}_file_name{'s' * is_list}"] = written if is_list else written[0]
                metadata.write(to_json(paths | {_own(name): v for name, v in samples.fields(sample).items()}) + b"\n")
    write_card(folder, patterns)


def _own(name: str) -> str:
    """Readers take every field that ends so for the path of a file."""
    return f"{name}_text" if name.endswith(("file_name", "file_names")) else name
