"""Folders of media with sidecar files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from packlake._ingest.attach import Attachments
from packlake._ingest.items import (
    CAPTION_EXTENSIONS,
    IMAGE_EXTENSIONS,
    MEDIA_EXTENSIONS,
    File,
    Item,
    Source,
    list_names,
    nfc,
    origin_of,
    split_name,
)
from packlake._ingest.report import IngestReport, printable

_SIDECAR_EXTENSIONS = (*CAPTION_EXTENSIONS, "json")


class Folder:
    """Holds the names of one folder at a time."""

    def __init__(
        self,
        filesystem: Any,
        root: str,
        source: Source,
        *,
        only: Collection[str] | None,
        skip: Collection[str],
        frame_folders: bool,
        attachments: Attachments,
        report: IngestReport,
    ) -> None:
        self._filesystem, self._root, self._source = filesystem, root.rstrip("/"), source
        self._only, self._attachments, self._report = only, attachments, report
        self._frame_folders = frame_folders
        self._skip = {*skip, *attachments.folders}

    def count(self) -> int:
        if self._only is not None:
            return len(self._only)
        folders = self._walk(self._root, (), IngestReport())
        return sum(split_name(n)[1] in MEDIA_EXTENSIONS or n in clips for _, names, clips in folders for n in names)

    def items(self) -> Iterator[Item]:
        for listing in self._walk(self._root, (), self._report):
            yield from self._items_in(*listing)

    def _walk(
        self, folder: str, parents: tuple[str, ...], report: IngestReport
    ) -> Iterator[tuple[str, list[str], set[str]]]:
        """Each folder with its files and its folders of frames. Links are followed, except back to a parent."""
        real = origin_of(self._filesystem, folder)
        if real in parents or (parents and real in self._skip):
            return
        try:
            names = list_names(self._filesystem, folder)
        except OSError as error:
            report._reject(folder, f"the folder cannot be listed ({error.strerror or error})")
            return
        subfolders = dict.fromkeys(name for name in names if self._filesystem.isdir(f"{folder}/{name}"))
        clips = {name for name in subfolders if self._frame_folders and self._frames_in(f"{folder}/{name}")}
        yield folder, [name for name in names if name not in subfolders or name in clips], clips
        del names
        if self._only is None:
            for name in subfolders:
                if name not in clips:
                    yield from self._walk(f"{folder}/{name}", (*parents, real), report)

    def _frames_in(self, folder: str) -> list[str]:
        """In natural order (2.png before 10.png); none if the folder holds further folders or videos."""
        try:
            names = list_names(self._filesystem, folder)
        except OSError:
            return []
        frames = [name for name in names if split_name(name)[1] in IMAGE_EXTENSIONS]
        others = set(names).difference(frames)
        if origin_of(self._filesystem, folder) in self._skip or any(
            split_name(name)[1] in MEDIA_EXTENSIONS or self._filesystem.isdir(f"{folder}/{name}") for name in others
        ):
            return []
        return sorted(frames, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))

    def _items_in(self, folder: str, names: list[str], clips: set[str]) -> Iterator[Item]:
        media = [name for name in names if split_name(name)[1] in MEDIA_EXTENSIONS or name in clips]
        claimed = self._attachments.claimed(folder, media)
        media = [name for name in media if name not in claimed]
        sidecars, unused = _match_sidecars(media, [name for name in names if name not in claimed])
        if self._only is None:
            self._account_for(folder, [name for name in unused if name not in claimed])
        prefix = nfc(folder[len(self._root) + 1 :] + "/").lstrip("/")
        for name in media:
            if self._only is None or name in self._only:
                item = Item(self._source, prefix + nfc(name), File.at(self._filesystem, f"{folder}/{name}"))
                if name in clips:
                    path = item.media.path
                    frames = self._frames_in(path)
                    item.frames = [File.at(self._filesystem, f"{path}/{frame}") for frame in frames]
                    self._account_for(path, sorted(set(list_names(self._filesystem, path)).difference(frames)))
                # Where both exist, "a.jpg.txt" is more surely meant for a.jpg than "a.txt" is.
                owners = dict.fromkeys([nfc(name), split_name(name)[0]])
                for sidecar, suffix in (found for owner in owners for found in sidecars.get(owner, [])):
                    self._add_sidecar(item, File.at(self._filesystem, f"{folder}/{sidecar}"), suffix)
                self._attachments.add_to(item)
                yield item

    def _add_sidecar(self, item: Item, file: File, suffix: str) -> None:
        if suffix == "json":
            if item.json is None:
                item.json = file
            else:
                self._account_for(file.path.rsplit("/", 1)[0], [file.name])
            return
        column = "caption" + (f"_{suffix}" if suffix else "")
        if column in item.texts:
            self._report._note(f'Some samples have two files for "{column}". The second is stored as "{column}_2".')
            column = next(name for n in range(2, 99) if (name := f"{column}_{n}") not in item.texts)
        item.texts[column] = file

    def _account_for(self, folder: str, names: list[str]) -> None:
        for name in names:
            extension = printable(split_name(name)[1])
            if extension in CAPTION_EXTENSIONS:
                self._report.captions_without_media.append(printable(f"{folder}/{name}"))
                continue
            self._report.ignored[extension] = self._report.ignored.get(extension, 0) + 1
            if re.fullmatch(r"captions_.*\.json", name):
                self._report._note(f"{folder}/{name} was not read. If it holds COCO captions, give it as the source.")


def _match_sidecars(media: list[str], names: list[str]) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Owner's stem or whole name → (sidecar, its suffix), and the files that are neither media nor a sidecar.

    The suffix is "json", "" for the main caption, or the `long` of name.long.txt.
    """
    owners = {owner for name in media for owner in (split_name(name)[0], nfc(name))}
    taken = set(media)
    sidecars: dict[str, list[tuple[str, str]]] = {}
    unused = []
    for name in reversed(names):  # so that .txt comes before .caption
        if name in taken:
            continue
        stem, extension = split_name(name)
        base, label = split_name(stem)
        if extension in _SIDECAR_EXTENSIONS and stem in owners:
            sidecars.setdefault(stem, []).append((name, "json" if extension == "json" else ""))
        elif extension in CAPTION_EXTENSIONS and base in owners and _is_label(label):
            sidecars.setdefault(base, []).append((name, label.replace("-", "_")))
        else:
            unused.append(name)
    return sidecars, unused[::-1]


def _is_label(word: str) -> bool:
    """Not the "png" of a.png.txt or the "0001" of a.0001.txt, whose own picture is missing."""
    return bool(re.fullmatch(r"[^\W\d][\w-]{0,31}", word)) and word not in MEDIA_EXTENSIONS and word != "json"
