"""COCO caption files."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any

from packlake._errors import BadSample, PacklakeError, listed
from packlake._ingest.attach import Attachments
from packlake._ingest.fields import parse_json
from packlake._ingest.items import File, Item, Source, nfc, split_name
from packlake._ingest.report import IngestReport
from packlake._media.text import decode_text

MAX_MANIFEST_BYTES = 1 << 30
_MEASURED = ("file_name", "width", "height")


class Coco:
    def __init__(
        self,
        manifest: File,
        source: Source,
        *,
        root: tuple[Any, str] | None,
        encoding: str | None,
        attachments: Attachments,
        report: IngestReport,
    ) -> None:
        self._manifest, self._source, self._attachments, self._report = manifest, source, attachments, report
        try:
            text, guessed = decode_text(manifest.read(MAX_MANIFEST_BYTES), encoding)
            self._images, self._captions = _parse(parse_json(text))
        except BadSample as error:
            raise PacklakeError(f"{manifest.path} cannot be read as a COCO caption file: {error}.") from None
        if guessed:
            report.guessed_encodings[manifest.path] = guessed
        self._filesystem, self._folder = root or (manifest.filesystem, self._find_folder())

    def count(self) -> int:
        return len(self._images)

    def items(self) -> Iterator[Item]:
        for image in self._images:
            name = _file_name(image)
            if name.startswith("/") or name.split("/")[0] == "..":
                self._report._reject(name, "the path leads out of the image folder; make it relative to --root")
                continue
            fields = {key: value for key, value in image.items() if key not in (*_MEASURED, "id")}
            fields |= {"image_id": image["id"], "captions": self._captions.get(str(image["id"]))}
            item = Item(self._source, nfc(name), File.at(self._filesystem, f"{self._folder}/{name}"), fields)
            self._attachments.add_to(item)
            yield item
        strays = self._captions.keys() - {str(image["id"]) for image in self._images}
        self._report.captions_without_media += [f"{self._manifest.path}: image_id {one}" for one in sorted(strays)]

    def _find_folder(self) -> str:
        """captions_val2017.json describes val2017/, which lies beside it or beside its folder."""
        here = posixpath.dirname(self._manifest.path)
        split = split_name(self._manifest.name)[0].rsplit("_", 1)[-1]
        folders = [
            posixpath.normpath(f"{base}/{below}")
            for below in (split, f"images/{split}", "images", "data", ".")
            for base in (posixpath.dirname(here), here)
        ]
        sample = [_file_name(image) for image in self._images[:: max(1, len(self._images) // 20)]]
        found = [sum(self._manifest.filesystem.isfile(f"{folder}/{name}") for name in sample) for folder in folders]
        if sample and not any(found):
            raise PacklakeError(
                f"The images of {self._manifest.path}, such as {sample[0]}, are not in {listed(folders, 4)} "
                "likely folders. Name their folder with --root."
            )
        return folders[found.index(max(found))]


def _file_name(image: dict[str, Any]) -> str:
    return posixpath.normpath(image["file_name"].replace("\\", "/"))


def _parse(document: Any) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    if not isinstance(document, dict) or not all(isinstance(document.get(k), list) for k in ("images", "annotations")):
        raise BadSample('it lacks the lists "images" and "annotations"')
    ids = set()
    for place, image in enumerate(document["images"]):
        if not (isinstance(image, dict) and "id" in image and isinstance(image.get("file_name"), str)):
            raise BadSample(f'entry {place} of "images" lacks "id" or "file_name"')
        if str(image["id"]) in ids:
            raise BadSample(f"two images have the id {image['id']}, so it is unclear whose captions are whose")
        ids.add(str(image["id"]))
    captions: dict[str, list[str]] = {}
    for place, note in enumerate(document["annotations"]):
        if not (isinstance(note, dict) and "image_id" in note and isinstance(note.get("caption"), str)):
            raise BadSample(f'entry {place} of "annotations" lacks "image_id" or "caption"; use captions_*.json')
        captions.setdefault(str(note["image_id"]), []).append(note["caption"].strip())
    return document["images"], captions
