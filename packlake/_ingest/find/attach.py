"""The files that --attach adds to a sample (masks, controls, tensors, captions), matched by its exact stem."""

from __future__ import annotations

import copy
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from packlake._errors import BadSample, PacklakeError, counted
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File, address_of, origin_of
from packlake._ingest.find.folders import FolderContents, list_folder
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import (
    CAPTION_EXTENSIONS,
    MEDIA_EXTENSIONS,
    TENSOR_EXTENSIONS,
    archive_stem,
    is_hidden,
    nfc,
    split_name,
)
from packlake._ingest.report import IngestReport, shown
from packlake._lake.column_names import clean_name, user_column
from packlake._lake.store.storage import PathLike

_EXTENSIONS = MEDIA_EXTENSIONS | TENSOR_EXTENSIONS | set(CAPTION_EXTENSIONS)
_Locate = Callable[[PathLike], tuple[Any, str]]
"""Gives the filesystem and the path for a path or URL, with the storage options of this ingest."""


class _AttachRule:
    """One rule of --attach: a folder, or a pattern with {stem} and perhaps {n}, which may have a folder in front."""

    def __init__(self, column: str, where: PathLike, filesystem: Any, root: str, locate: _Locate) -> None:
        if not isinstance(column, str) or user_column(clean_name(column)) != column:
            raise PacklakeError(f"{column!r} cannot name an attached column. Choose a name that is not packlake's own.")
        text = str(where)
        folder, pattern = posixpath.split(text) if "{stem}" in text else (text, "{stem}")
        if (
            "{" in folder
            or pattern.count("{stem}") != 1
            or re.search(r"[{}]", re.sub(r"\{(stem|n)\}", "", pattern, count=2))
        ):
            raise PacklakeError(f'attach takes a folder, or a file name with {{stem}} and perhaps {{n}}, not "{text}".')
        self.column, self.is_list = column, "{n}" in pattern
        stem, extension = split_name(pattern)
        self._extensions = {extension} if extension in _EXTENSIONS else _EXTENSIONS
        escaped = re.escape(stem if extension in _EXTENSIONS else nfc(pattern))
        self._pattern = re.compile(escaped.replace(r"\{stem\}", "(?P<stem>.+)").replace(r"\{n\}", r"(?P<n>\d+)"))
        self.has_word = any(map(str.isalpha, re.sub(r"\{\w+\}", "", stem if extension in _EXTENSIONS else pattern)))
        """True for {stem}_mask, which tells an attached file from a sample by its name alone."""
        self.filesystem = filesystem
        self.folder: str | None = None
        self.packed_folder: str | None = None
        """In place of `folder`, one that lies in each archive."""
        if folder:
            below_root = [] if "://" in folder else [(filesystem, posixpath.normpath(posixpath.join(root, folder)))]
            places = [*below_root, locate(folder)]
            if found := [place for place in places if place[0].isdir(place[1])]:
                self.filesystem, self.folder = found[0]
            elif _is_in_an_archive(filesystem, root, posixpath.normpath(folder)):
                self.packed_folder = posixpath.normpath(folder)
            else:
                raise PacklakeError(f'The folder "{folder}" to attach as "{column}" is neither in {root} nor here.')
        self.absolute = text
        """The same rule for any working folder."""
        if self.folder and "{" not in self.folder:
            self.absolute = address_of(self.filesystem, self.folder) + (f"/{pattern}" if "{stem}" in text else "")
        self._listed: tuple[str, dict[str, list[str]]] = ("", {})
        self.contents = FolderContents(None, "")
        """The folder that `names_for` has listed last."""

    def bound_to(self, archive: Archive) -> _AttachRule:
        """Return the rule as it applies inside an archive."""
        rule = copy.copy(self)
        rule.filesystem, rule.packed_folder = archive, None
        rule.folder = self.packed_folder and f"{archive.file.path}/{self.packed_folder}"
        return rule

    def names_for(self, folder: str, media_name: str) -> list[str]:
        """Return the files named after the whole name (a.jpg.png), else those named after the stem, by number."""
        if self._listed[0] != folder:
            found: dict[str, list[tuple[int, str]]] = {}
            is_there = self.filesystem.isdir(folder)
            self.contents = (
                list_folder(self.filesystem, folder) if is_there else FolderContents(self.filesystem, folder)
            )
            for name in self.contents.files:
                if match := self.match(name):
                    found.setdefault(match["stem"], []).append((int(match["n"]) if self.is_list else 0, name))
            self._listed = folder, {stem: [name for _, name in sorted(names)] for stem, names in found.items()}
        return self._listed[1].get(nfc(media_name)) or self._listed[1].get(split_name(media_name)[0], [])

    @property
    def found_nothing(self) -> bool:
        """Whether the folder that was last looked in has no file for any sample."""
        return not self._listed[1]

    def match(self, name: str) -> re.Match[str] | None:
        """Match a file's name, to give its `stem` and `n`."""
        stem, extension = split_name(name)
        return self._pattern.fullmatch(stem) if extension in self._extensions else None


class Attachments:
    """The rules of --attach for one source. `used` is shared by sources, as they may attach from the same folder."""

    def __init__(self, rules: list[_AttachRule], used: set[int], archive: Archive | None = None) -> None:
        self._rules, self._used, self._archive = rules, used, archive
        self._lacking: Counter[str] = Counter()

    @staticmethod
    def of(attach: Mapping[str, PathLike], filesystem: Any, root: str, used: set[int], locate: _Locate) -> Attachments:
        """Make the rules for the source in the folder `root`, and refuse those that cannot apply."""
        return Attachments(
            [_AttachRule(column, where, filesystem, root, locate) for column, where in attach.items()], used
        )

    def as_absolute(self) -> dict[str, str]:
        """Return the value of `attach` that gives these rules in any working folder."""
        return {rule.column: rule.absolute for rule in self._rules}

    def for_archives(self) -> Attachments:
        """Return the rules whose files lie beside a sample, and so in its archive. A worker can apply these."""
        return Attachments([rule for rule in self._rules if rule.folder is None], set())

    def inside(self, archive: Archive) -> Attachments:
        """Return the rules that apply among the members of an archive."""
        return Attachments([rule.bound_to(archive) for rule in self._rules if rule.folder is None], set(), archive)

    @property
    def folders(self) -> list[str]:
        """The folders whose files are attached, and so are no samples."""
        return [origin_of(rule.filesystem, rule.folder) for rule in self._rules if rule.folder]

    def claimed(self, folder: str, media: list[str]) -> tuple[set[str], list[str]]:
        """Return the files of this folder that belong to a sample beside them, and those whose sample is not there."""
        beside = [rule for rule in self._rules if not (rule.folder or rule.packed_folder)]
        pairs = [
            (name, further)
            for rule in beside
            for name in media
            for further in rule.names_for(folder, name)
            if further != name
        ]
        paired = {name for pair in pairs for name in pair}
        marked = [name for name in media if any(rule.has_word and rule.match(name) for rule in beside)]
        return {further for _, further in pairs}, [name for name in marked if name not in paired]

    def add_to(self, item: Item) -> Item:
        """Attach a sample's files, and return it. Seen from outside, a sample of a shard or a table goes by its key."""
        is_here = self._archive is not None or type(item.media) is File
        path = item.media.path if is_here else item.key
        below_root = path.removeprefix(f"{self._archive.file.path}/") if self._archive else item.key
        for rule in self._rules:
            folder, name = posixpath.split(path)
            if rule.folder is not None:
                depth = below_root.count("/")
                folder = "/".join([rule.folder, *(folder.split("/")[-depth:] if depth else [])])
            names = rule.names_for(folder, name) if rule.folder or (is_here and not rule.packed_folder) else []
            files = [rule.contents.file(name) for name in names if f"{folder}/{name}" != path]
            blobs = [file for file in files if split_name(file.name)[1] not in CAPTION_EXTENSIONS]
            if rule.folder:
                self._used.update(hash(file.path) for file in blobs or files)
            if len(blobs or files) > 1 and not (rule.is_list and blobs):
                item.fault = f'both {files[0].name} and {files[1].name} could be its "{rule.column}"; remove one'
            elif blobs:
                item.attached[rule.column] = blobs if rule.is_list else blobs[0]
            elif files:
                item.texts[rule.column] = files[0]
            elif rule.column not in item.attached and rule.column not in item.texts:
                self._lacking[rule.column] += 1
                if rule.folder and rule.found_nothing:
                    item.empty_attachments += (rule.column,)
        return item

    def report_lacking(self, report: IngestReport) -> None:
        """Say for each column how many samples had no file to attach."""
        for column, count in self._lacking.items():
            report._note(f'No file to attach as "{column}" for {counted(count, "sample")}.')

    def report_unmatched(self, report: IngestReport) -> None:
        """Name the files of the attached folders that no sample has taken."""
        for rule in self._rules:
            unmatched = (
                f'it matches no sample; to be attached as "{rule.column}" it must be named after one, and lie in the '
                "same subfolders as that one does in its source"
            )
            folders, seen = [rule.folder] if rule.folder else [], set()
            while folders:
                folder = folders.pop()
                if (real := origin_of(rule.filesystem, folder)) in seen:
                    continue
                seen.add(real)
                contents = list_folder(rule.filesystem, folder)
                folders += [f"{folder}/{name}" for name in contents.folders]
                for path in (f"{folder}/{name}" for name in (*contents.files, *contents.hidden)):
                    if hash(path) in self._used:
                        continue
                    self._used.add(hash(path))
                    if is_hidden(posixpath.basename(path)):
                        report._skip_hidden(path)
                    elif split_name(path)[1] in CAPTION_EXTENSIONS:
                        report.captions_without_media.append(shown(path))
                    else:
                        report._skip(path, unmatched)


def _is_in_an_archive(filesystem: Any, root: str, folder: str) -> bool:
    """Tell whether the first archive in `root` has this folder."""
    with suppress(OSError, BadSample):
        contents = list_folder(filesystem, root)
        for name in [name for name in contents.files if archive_stem(name) is not None][:1]:
            with closing(Archive(contents.file(name))) as archive:
                return archive.isdir(f"{archive.file.path}/{nfc(folder)}")
    return False
