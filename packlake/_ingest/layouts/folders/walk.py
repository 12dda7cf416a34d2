"""The walk through a folder or an archive, which lists each of the folders in it once."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File, origin_of, reason_of
from packlake._ingest.find.folders import FolderContents, list_folder
from packlake._ingest.find.names import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, archive_stem, nfc, shard_stem, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts import unused
from packlake._ingest.layouts.folder_names import implied_by, names_in_keys


class Listing(NamedTuple):
    """One folder that the walk has reached."""

    contents: FolderContents
    """The walk goes on into the folders that are left in it."""
    prefix: str
    """What the keys of its samples begin with."""
    implied: dict[str, Any]
    """The fields that its samples get from the names of its folders."""
    frame_folders: dict[str, FolderContents]
    """The folders in it that are a video each, by name. They are not in `contents`."""
    in_dataset_dict: bool = False
    """Whether the folder above is a Hugging Face DatasetDict, so that this one is a split."""


class FolderWalk:
    """Lists the folders below `root`. `only` and `skip` are as in `FolderReader`."""

    def __init__(
        self, filesystem: Any, root: str, scan: SourceScan, only: Collection[str] | None, skip: Collection[str]
    ) -> None:
        self._filesystem, self._root, self._scan, self._only = filesystem, root, scan, only
        self._skip = {*skip, *scan.attachments.folders}

    def listings(self, prefix: str, implied: dict[str, Any], *, quiet: bool) -> Iterator[Listing]:
        """Yield the root and then each folder below it. Unless `quiet`, one that cannot be listed is reported."""
        name = self._root.rpartition("/")[2]
        implied = implied_by(archive_stem(name) or name, {}, kohya=self._scan.settings.kohya) | implied
        return self._listings_from(
            Listing(FolderContents(self._filesystem, self._root), prefix, implied, {}), (), quiet
        )

    def _listings_from(self, at: Listing, parents: tuple[str, ...], quiet: bool) -> Iterator[Listing]:
        """Yield a folder and those below it. Links are followed, except back to one of the `parents`.

        The names of only one folder are held at a time.
        """
        folder, kohya = at.contents.folder, self._scan.settings.kohya
        real = origin_of(self._filesystem, folder)
        if real in parents or (parents and real in self._skip):
            return
        try:
            # A web server need not be able to list, and a bucket's shards need not be listed to read a few.
            is_needless = self._only and "://" in real and all(shard_stem(name) is not None for name in self._only)
            contents = at.contents if is_needless else list_folder(self._filesystem, folder)
        except OSError as error:
            if self._only is None and not quiet:
                self._scan.fail(folder, f"the folder cannot be listed ({reason_of(error)})")
            contents = at.contents
        if "index" in contents.folders and self._filesystem.isdir(f"{folder}/index/_delta_log"):
            self._scan.report._note(f"{folder} is a lake, and was not read.")
            return
        if self._only is not None:
            contents = replace(contents, files=sorted({*contents.files, *self._only}), folders=[], hidden=[])
        frame_folders = {name: frames for name in contents.folders if (frames := self._frames_in(f"{folder}/{name}"))}
        in_keys = names_in_keys(contents.folders) if kohya and not isinstance(self._filesystem, Archive) else {}
        folders = contents.folders = [name for name in contents.folders if name not in frame_folders]
        in_dataset_dict = "dataset_dict.json" in contents.files
        yield at._replace(contents=contents, frame_folders=frame_folders)
        del contents, frame_folders
        for name in folders:
            prefix, implied = (
                f"{at.prefix}{nfc(in_keys.get(name, name))}/",
                implied_by(nfc(name), at.implied, kohya=kohya),
            )
            below = Listing(FolderContents(self._filesystem, f"{folder}/{name}"), prefix, implied, {}, in_dataset_dict)
            yield from self._listings_from(below, (*parents, real), quiet)

    def _frames_in(self, folder: str) -> FolderContents | None:
        """Return a folder's contents if it is one video: it has pictures, and neither videos nor further folders."""
        if self._scan.settings.frame_folders_fps is None or origin_of(self._filesystem, folder) in self._skip:
            return None
        try:
            contents = list_folder(self._filesystem, folder)
        except OSError:
            return None
        extensions = {split_name(name)[1] for name in contents.files} & MEDIA_EXTENSIONS
        return contents if extensions and extensions <= IMAGE_EXTENSIONS and not contents.folders else None


def frames_in_order(frames: FolderContents, scan: SourceScan) -> list[File]:
    """Return a folder's frames in natural order, 2.png before 10.png, and report its other files."""
    names = []
    for name in frames.files:
        if split_name(name)[1] in IMAGE_EXTENSIONS:
            names.append(name)
        else:
            unused.report_unused(f"{frames.folder}/{name}", scan)
    unused.report_hidden(frames, scan)
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [frames.file(name) for name in names]
