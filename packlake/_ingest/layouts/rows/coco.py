"""COCO caption files."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from typing import Any

from packlake._errors import BadSample, PacklakeError, listed
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File, Location
from packlake._ingest.find.items import Item
from packlake._ingest.find.members import with_members_read
from packlake._ingest.find.names import nfc, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.rows.paths import find_file

_MEASURED = ("file_name", "width", "height")


def is_coco(document: Any) -> bool:
    """Tell whether a JSON document has COCO's shape."""
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "annotations" in document


class CocoReader:
    """Reads a COCO caption file. Making it checks the file and finds the images."""

    def __init__(self, manifest: File, document: Any, scan: SourceScan) -> None:
        self._manifest, self._scan = manifest, scan
        try:
            self._images, self._captions = _parse(document)
        except BadSample as error:
            raise PacklakeError(f"{manifest.path} cannot be read as a COCO caption file: {error}.") from None
        self._filesystem, self._folder = scan.root or self._find_images()

    def count(self) -> int:
        """Return the number of images."""
        return len(self._images)

    def items(self) -> Iterator[Item]:
        """Yield an item for each image, with all its captions."""
        return map(self._scan.attachments.add_to, with_members_read(self._listed(), self._scan.settings.link))

    def _listed(self) -> Iterator[Item]:
        scan = self._scan
        scan.found("COCO captions")
        for image in self._images:
            name = _file_name(image)
            if name.startswith("/") or name.split("/")[0] == "..":
                scan.report._reject(name, "the path leads out of the image folder; make it relative to --root")
                continue
            fields = {key: value for key, value in image.items() if key not in (*_MEASURED, "id")}
            fields |= {"image_id": image["id"], "captions": self._captions.get(_id(image["id"]))}
            path = f"{self._folder}/{name}"
            media = find_file(self._filesystem, path)
            fault = None if media else "the file is not there"
            yield Item(scan.source, nfc(name), media or File(self._filesystem, path, 0, ""), fields, fault=fault)
        strays = self._captions.keys() - {_id(image["id"]) for image in self._images}
        scan.report.captions_without_media += [
            f"{self._manifest.path}: image_id {image_id}" for image_id in sorted(strays)
        ]

    def _find_images(self) -> Location:
        """Find the images: captions_val2017.json has val2017/ or val2017.zip beside it, or else beside its folder.

        Another dataset may have files of the same names, so the file's own folder comes before the one above.
        """
        here = posixpath.dirname(self._manifest.path)
        split = split_name(self._manifest.name)[0].rsplit("_", 1)[-1]
        bases, names = (here, posixpath.dirname(here)), (split, f"images/{split}", "images", "data")
        named = [posixpath.normpath(f"{base}/{name}") for base in bases for name in names]
        folders = [posixpath.normpath(f"{base}/{name}") for base in bases for name in (*names, ".")]
        probes = [_file_name(image) for image in self._images[:: max(1, len(self._images) // 20)]]
        filesystem = self._manifest.filesystem
        found = [sum(filesystem.isfile(f"{folder}/{name}") for name in probes) for folder in folders]
        if any(found) or not probes:
            return filesystem, folders[found.index(max(found))]
        for folder, extension in product(named, ("zip", "tar", "tar.gz")):
            if file := File.find(filesystem, f"{folder}.{extension}"):
                try:
                    with closing(Archive(file, self._scan.settings.encoding)) as archive:
                        inner = f"{file.path}/{posixpath.basename(folder)}"
                        return archive, inner if archive.isdir(inner) else file.path
                except BadSample as error:
                    raise PacklakeError(f"{file.path} cannot be used: {error}. Download it again.") from None
        likeliest_first = dict.fromkeys([posixpath.join(bases[1], split), *folders])
        raise PacklakeError(
            f"The images of {self._manifest.path}, such as {probes[0]}, are not in {listed(likeliest_first, 4)} "
            "likely folders. Name their folder with --root."
        )


def _id(value: Any) -> str:
    """Return an image's id as text, so that 7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _file_name(image: dict[str, Any]) -> str:
    return posixpath.normpath(image["file_name"].strip().replace("\\", "/"))


def _parse(document: Any) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    if not isinstance(document, dict) or not all(isinstance(document.get(k), list) for k in ("images", "annotations")):
        raise BadSample('it lacks the lists "images" and "annotations"')
    ids = set()
    for place, image in enumerate(document["images"]):
        if not (isinstance(image, dict) and "id" in image and isinstance(image.get("file_name"), str)):
            raise BadSample(f'entry {place} of "images" lacks "id" or "file_name"')
        if _id(image["id"]) in ids:
            raise BadSample(f"two images have the id {image['id']}, so it is unclear whose captions are whose")
        ids.add(_id(image["id"]))
    captions: dict[str, list[str]] = {}
    for place, note in enumerate(document["annotations"]):
        if not (isinstance(note, dict) and "image_id" in note and isinstance(note.get("caption"), str)):
            raise BadSample(f'entry {place} of "annotations" lacks "image_id" or "caption"; use captions_*.json')
        captions.setdefault(_id(note["image_id"]), []).append(note["caption"].strip())
    return document["images"], captions
