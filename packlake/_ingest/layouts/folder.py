"""Folders, with whatever they hold: media with sidecars, manifests, shards and saved datasets."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from packlake._errors import BadSample
from packlake._ingest.find.files import File, list_folder, origin_of, reason_of
from packlake._ingest.find.items import CAPTION_EXTENSIONS, IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, Item, nfc, split_name
from packlake._ingest.find.scan import Scan, Shard
from packlake._ingest.layouts.arrow import saved_dataset_items
from packlake._ingest.layouts.kohya import kohya_fields, names_in_keys
from packlake._ingest.layouts.listed import Listed
from packlake._ingest.layouts.manifests import Manifest, NoManifest
from packlake._ingest.layouts.shards import pass_over, shard_stem
from packlake._ingest.layouts.sidecars import match_sidecars
from packlake._ingest.report import printable

OWN_MANIFESTS = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "captions.json")
"""These describe the folder that they lie in."""
_SPLITS = ("train", "validation", "valid", "val", "dev", "test")
_MAYBE_MANIFEST = re.compile(r"(?i)(captions?|meta).*\.json|.*\.(jsonl|csv|tsv)")


class _Listing(NamedTuple):
    folder: str
    prefix: str
    """What the keys of its files begin with."""
    implied: dict[str, Any]
    files: list[str]
    folders: list[str]
    """The walk goes on into those that are left in this list."""
    clips: dict[str, list[str]]
    """Folder of frames → the frames."""
    in_dataset_dict: bool


class Folder:
    """Holds the names of one folder at a time. `only` names the files to take, if not all."""

    def __init__(
        self, filesystem: Any, root: str, scan: Scan, *, only: Collection[str] | None, skip: Collection[str]
    ) -> None:
        self._filesystem, self._root, self._scan, self._only = filesystem, root.rstrip("/"), scan, only
        self._skip = {*skip, *scan.attachments.folders}

    def count(self) -> int | None:
        total = 0
        for listing in self._listings(quiet=True):
            names = listing.files if self._only is None else self._only
            media = sum(split_name(name)[1] in MEDIA_EXTENSIONS for name in names) + len(listing.clips)
            if not media and any(name == "state.json" or shard_stem(name) is not None for name in names):
                return None
            total += media
        return total

    def items(self) -> Iterator[Item | Shard]:
        with closing(Listed(self._filesystem, self._scan.source)) as listed:
            for listing in self._listings(quiet=False):
                yield from self._items_in(listing, listed)
            for item in listed.rest() if self._only is None else ():
                self._scan.attachments.add_to(item)
                yield item

    def _listings(self, *, quiet: bool) -> Iterator[_Listing]:
        implied = kohya_fields(self._root.rpartition("/")[2]) if self._scan.settings.kohya else {}
        return self._walk(_Listing(self._root, "", implied, [], [], {}, False), (), quiet)

    def _walk(self, at: _Listing, parents: tuple[str, ...], quiet: bool) -> Iterator[_Listing]:
        """Links are followed, except back to a parent."""
        real, settings = origin_of(self._filesystem, at.folder), self._scan.settings
        if real in parents or (parents and real in self._skip):
            return
        if self._only is not None and all(shard_stem(name) is not None for name in self._only):
            yield at._replace(files=sorted(self._only))  # a web server need not be able to list
            return
        try:
            files, folders = list_folder(self._filesystem, at.folder)
        except OSError as error:
            if self._only is None:
                if not quiet:
                    self._scan.fail(at.folder, f"the folder cannot be listed ({reason_of(error)})")
                return
            files, folders = sorted(self._only), []
        if "index" in folders and self._filesystem.isdir(f"{at.folder}/index/_delta_log"):
            self._scan.report._note(f"{at.folder} is a lake, and was not read.")
            return
        if self._only is not None:
            files, folders = sorted({*files, *self._only}), []
        clips = {name: frames for name in folders if (frames := self._frames_in(f"{at.folder}/{name}"))}
        in_keys = names_in_keys(folders) if settings.kohya else {}
        in_dict = "dataset_dict.json" in files
        folders = [name for name in folders if name not in clips]
        yield at._replace(files=files, folders=folders, clips=clips)
        del files, clips
        for name in folders:
            implied = at.implied | (kohya_fields(name) if settings.kohya else {})
            prefix = f"{at.prefix}{nfc(in_keys.get(name, name))}/"
            below = _Listing(f"{at.folder}/{name}", prefix, implied, [], [], {}, in_dict)
            yield from self._walk(below, (*parents, real), quiet)

    def _frames_in(self, folder: str) -> list[str]:
        """In natural order (2.png before 10.png); none if the folder holds further folders or videos."""
        if self._scan.settings.frame_folders_fps is None or origin_of(self._filesystem, folder) in self._skip:
            return []
        try:
            names, folders = list_folder(self._filesystem, folder)
        except OSError:
            return []
        frames = [name for name in names if split_name(name)[1] in MEDIA_EXTENSIONS]
        if folders or any(split_name(name)[1] not in IMAGE_EXTENSIONS for name in frames):
            return []
        return sorted(frames, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))

    def _items_in(self, listing: _Listing, listed: Listed) -> Iterator[Item | Shard]:
        folder, prefix, _, names, _, clips, in_dataset_dict = listing
        scan = self._scan
        if "state.json" in names and any(name.endswith(".arrow") for name in names):
            yield from saved_dataset_items(self._file(folder, "state.json"), prefix, in_dataset_dict, scan)
            return
        media = sorted([*(name for name in names if split_name(name)[1] in MEDIA_EXTENSIONS), *clips])
        if claimed := scan.attachments.claimed(folder, media):
            media, names = ([name for name in given if name not in claimed] for given in (media, names))
        sidecars, unused = match_sidecars(media, names)
        for name in [name for name in unused if name.lower() in OWN_MANIFESTS]:
            try:
                yield from self._take_manifest(listing, name, listed)
                unused.remove(name)
            except NoManifest as error:
                if shard_stem(name) is None:
                    scan.report._note(f"{folder}/{name} was not read: {error}.")
            except BadSample as error:
                scan.fail(f"{folder}/{name}", f"{error}; its folder was left out")
                listing.folders.clear()
                return
        if self._only is not None:
            media, unused = ([name for name in given if name in self._only] for given in (media, unused))
        for name in media:
            item = listed.pop(f"{folder}/{name}")
            if item is None and listed.is_claimed(f"{folder}/{name}"):
                continue
            yield self._completed(item, listing, name, sidecars)
        for name in unused:
            if (stem := shard_stem(name)) is None:
                if not listed.is_claimed(f"{folder}/{name}"):
                    self._account_for(folder, name)
            elif self._only is None and not name.endswith(".parquet") and (media or stem in listing.folders):
                pass_over(f"{folder}/{name}", scan)  # most likely these same files, packed
            else:
                yield Shard(self._file(folder, name), prefix, scan)

    def _take_manifest(self, listing: _Listing, name: str, listed: Listed) -> Iterator[Item]:
        """Yields the rows that need no file of the walk."""
        own_name = listing.folder.rpartition("/")[2]
        implied = listing.implied | ({"split": own_name} if own_name in _SPLITS else {})
        manifest = Manifest(self._file(listing.folder, name), self._scan, prefix=listing.prefix, implied=implied)
        for item in manifest.listed():
            listed.claim(item)
            if not (listed.can_wait(item) and listed.add(item)) and self._only is None:
                if listed.can_wait(item) and not self._scan.settings.key:
                    self._scan.report._reject(item.media.path, f"{name} lists it again; keep one row for each file")
                else:
                    yield item

    def _completed(
        self, item: Item | None, listing: _Listing, name: str, sidecars: dict[str, list[tuple[str, str]]]
    ) -> Item:
        scan, folder = self._scan, listing.folder
        if item is None:
            item = Item(scan.source, listing.prefix + nfc(name), self._file(folder, name), implied=listing.implied)
            scan.found("kohya folders" if listing.implied else "media files")
        if name in listing.clips:
            item.frames = [self._file(item.media.path, frame) for frame in listing.clips[name]]
            for other in sorted(set(list_folder(self._filesystem, item.media.path)[0]).difference(listing.clips[name])):
                self._account_for(item.media.path, other)
        # Where both exist, "a.jpg.txt" is more surely meant for a.jpg than "a.txt" is.
        for owner in dict.fromkeys([nfc(name), split_name(name)[0]]):
            for sidecar, suffix in sidecars.get(owner, ()):
                self._add_sidecar(item, self._file(folder, sidecar), suffix)
        scan.attachments.add_to(item)
        return item

    def _file(self, folder: str, name: str) -> File:
        return File.at(self._filesystem, f"{folder}/{name}")

    def _add_sidecar(self, item: Item, file: File, suffix: str) -> None:
        if suffix == "json":
            if item.jsons.setdefault("", file) is not file:
                self._scan.report._ignore("json")
            return
        column = "caption" + (f"_{suffix}" if suffix else "")
        if column in item.texts:
            self._scan.report._note(
                f'Some samples have two files for "{column}". The second is stored as "{column}_2".'
            )
            column = next(name for n in range(2, 99) if (name := f"{column}_{n}") not in item.texts)
        item.texts[column] = file

    def _account_for(self, folder: str, name: str) -> None:
        extension = split_name(name)[1]
        if extension in CAPTION_EXTENSIONS:
            self._scan.report.captions_without_media.append(printable(f"{folder}/{name}"))
        elif _MAYBE_MANIFEST.fullmatch(name) and name.lower() not in OWN_MANIFESTS:
            pass_over(f"{folder}/{name}", self._scan)
        elif name != "dataset_dict.json":
            self._scan.report._ignore(extension)
