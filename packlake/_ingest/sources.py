"""Telling what each source is, and choosing its reader."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from packlake._errors import PacklakeError
from packlake._ingest.attach import Attachments
from packlake._ingest.coco import Coco
from packlake._ingest.folder import Folder
from packlake._ingest.items import (
    CAPTION_EXTENSIONS,
    MEDIA_EXTENSIONS,
    File,
    Settings,
    Source,
    nfc,
    origin_of,
    split_name,
)
from packlake._ingest.report import IngestReport, printable
from packlake._lake.snapshot import is_lake
from packlake._lake.storage import PathLike, Storage, is_local, locate


class Input(NamedTuple):
    source: Source
    reader: Folder | Coco
    attachments: Attachments


def open_inputs(
    paths: Sequence[PathLike],
    *,
    lake: Storage,
    name: str | None,
    root: PathLike | None,
    attach: Mapping[str, PathLike],
    settings: Settings,
    report: IngestReport,
) -> list[Input]:
    """Everything that can be wrong with the arguments is found here, before anything is written."""
    inputs = []
    for (filesystem, path), only in _gather(paths).items():
        is_manifest = only is None and filesystem.isfile(path)
        default = split_name(posixpath.basename(path))[0] if is_manifest else posixpath.basename(path)
        source = Source(_checked_name(name, default), origin_of(filesystem, path), name is None, whole=only is None)
        attachments = Attachments(attach, filesystem, posixpath.dirname(path) if is_manifest else path)
        reader: Folder | Coco
        if is_manifest:
            images = None if root is None else locate(root)
            manifest = File.at(filesystem, path)
            reader = Coco(
                manifest, source, root=images, encoding=settings.encoding, attachments=attachments, report=report
            )
        else:
            skip = [origin_of(lake.filesystem, lake.root)]
            reader = Folder(
                filesystem,
                path,
                source,
                only=only,
                skip=skip,
                frame_folders=settings.frame_folders_fps is not None,
                attachments=attachments,
                report=report,
            )
        inputs.append(Input(source, reader, attachments))
    origins: dict[str, str] = {}
    for source, _, _ in inputs:
        if name is None and origins.setdefault(source.name, source.origin) != source.origin:
            raise PacklakeError(
                f'{origins[source.name]} and {source.origin} would both be the source "{source.name}". '
                "Ingest them one at a time, each with a --source of its own."
            )
    return inputs


def _gather(paths: Sequence[PathLike]) -> dict[tuple[Any, str], set[str] | None]:
    """Folder or manifest → None; the folder of media files that were named one by one → their names."""
    gathered: dict[tuple[Any, str], set[str] | None] = {}
    located = [locate(path) for path in paths]
    stems = {split_name(path)[0] for _, path in located if split_name(path)[1] in MEDIA_EXTENSIONS}
    for filesystem, path in located:
        folder, name = posixpath.split(path.rstrip("/"))
        stem, extension = split_name(path)
        if not filesystem.exists(path):
            raise PacklakeError(f"The source {path} does not exist. Give a folder, media files or a COCO caption file.")
        if filesystem.isdir(path):
            if is_local(filesystem) and is_lake(Storage(path)):
                raise PacklakeError(f"The source {path} is a lake. The lake comes first: packlake ingest LAKE SOURCE")
            gathered[filesystem, path.rstrip("/")] = None
        elif extension in MEDIA_EXTENSIONS:
            if (only := gathered.setdefault((filesystem, folder), set())) is not None:
                only.add(name)
        elif extension in (*CAPTION_EXTENSIONS, "json") and stems & {stem, split_name(stem)[0]}:
            continue  # a sidecar that a shell's * brought along; its sample reads it
        elif extension == "json":
            gathered[filesystem, path] = None
        else:
            raise PacklakeError(
                f"{path} is not a folder, a media file or a COCO caption file. Give its folder instead."
            )
    return gathered


def _checked_name(given: str | None, default: str) -> str:
    name = default if given is None else given
    if not isinstance(name, str) or not name.strip() or "/" in name or printable(name) != name:
        raise PacklakeError(f'{name!r} cannot name a source. Give --source a name without "/".')
    return nfc(name)
