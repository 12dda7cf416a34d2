"""The walk through a folder or an archive, with whatever it holds: media with sidecars, manifests and shards."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, cast

from packlake._errors import BadSample
from packlake._ingest.check.fields import read_json
from packlake._ingest.find.archives import Archive, archives_to_read
from packlake._ingest.find.files import Contents, File, list_folder, origin_of, reason_of
from packlake._ingest.find.items import (
    IMAGE_EXTENSIONS,
    MEDIA_EXTENSIONS,
    Item,
    archive_stem,
    nfc,
    plain_name,
    shard_stem,
    split_name,
)
from packlake._ingest.find.members import with_members_read
from packlake._ingest.find.scan import Scan, Shard
from packlake._ingest.layouts import unused
from packlake._ingest.layouts.arrow import NOT_LINKED, saved_dataset_items
from packlake._ingest.layouts.folder_names import implied_by, names_in_keys
from packlake._ingest.layouts.listed import Listed
from packlake._ingest.layouts.manifests import Manifest, NoManifest, lists_paired_with
from packlake._ingest.layouts.pairing import Group, Rules, add_sidecars, is_picture, paired, parts_of
from packlake._ingest.layouts.roles import Roles, filled_in, is_exported
from packlake._ingest.report import printable

OWN_MANIFESTS = (
    *("metadata.jsonl", "metadata.jsonl.gz", "metadata.csv", "metadata.csv.gz", "metadata.parquet"),
    "captions.json",
)
"""These describe the folder that they lie in."""
MAX_FILES_PER_SAMPLE = 1000
_EXPORT_COMMENT = "packlake export"


class _Listing(NamedTuple):
    contents: Contents
    """The walk goes on into the folders that are left in it."""
    prefix: str
    """What the keys of its files begin with."""
    implied: dict[str, Any]
    clips: dict[str, Contents]
    """The folders of frames, which are not in `contents`."""
    in_dataset_dict: bool = False


class Folder:
    """Reads a folder of a filesystem, or all of an Archive. `only` names the files to take, if not all."""

    def __init__(
        self, filesystem: Any, root: str, scan: Scan, *, only: Collection[str] | None = None, skip: Collection[str] = ()
    ) -> None:
        self._filesystem, self._root, self._scan, self._only = filesystem, root.rstrip("/"), scan, only
        self._skip = {*skip, *scan.attachments.folders}
        self._archive = filesystem if isinstance(filesystem, Archive) else None
        self._exported = bool(self._archive and self._archive.comment == _EXPORT_COMMENT)
        self._named = {plain_name(name) for name in (scan.settings.media, *scan.settings.blobs) if name}
        self._taken: dict[str, set[str] | None] = {}
        """Folder → the manifests and lists that were read there; None if one is faulty."""

    def count(self) -> int | None:
        total = 0
        for listing in self._walk("", {}, quiet=True):
            names = listing.contents.files if self._only is None else self._only
            media = sum(split_name(name)[1] in MEDIA_EXTENSIONS for name in names) + len(listing.clips)
            if not media and any(name == "state.json" or shard_stem(name) is not None for name in names):
                return None
            total += media
        return total

    def items(self) -> Iterator[Item | Shard]:
        with closing(Listed(self._scan.settings)) as listed, closing(self._scan.archives):
            yield from self.items_below("", {}, listed)
            if self._only is None:
                yield from map(
                    self._scan.attachments.add_to, with_members_read(listed.rest(), self._scan.settings.link)
                )

    def items_below(self, prefix: str, implied: dict[str, Any], listed: Listed) -> Iterator[Item | Shard]:
        """`listed` holds the rows of the manifests met so far, and keeps those whose files the walk does not meet."""
        for listing in self._walk(prefix, implied, quiet=False):
            contents = listing.contents
            if contents.folder == self._root and contents.folders:
                yield from self._take_manifests_ahead(prefix, implied, listed)
            if (
                not self._archive
                and "state.json" in contents.files
                and any(n.endswith(".arrow") for n in contents.files)
            ):
                state = contents.file("state.json")
                yield from saved_dataset_items(state, listing.prefix, listing.in_dataset_dict, self._scan)
                unused.account_for_strays_in_saved_dataset(contents, self._scan)
                continue
            yield from self._take_manifests(listing, listed)
            if (taken := self._taken.pop(contents.folder, set())) is None:
                contents.folders.clear()
            else:
                yield from self._items_in(listing, [name for name in contents.files if name not in taken], listed)

    def _walk(self, prefix: str, implied: dict[str, Any], quiet: bool) -> Iterator[_Listing]:
        name = self._root.rpartition("/")[2]
        implied = implied_by(archive_stem(name) or name, {}, kohya=self._scan.settings.kohya) | implied
        return self._listings(_Listing(Contents(self._filesystem, self._root), prefix, implied, {}), (), quiet)

    def _listings(self, at: _Listing, parents: tuple[str, ...], quiet: bool) -> Iterator[_Listing]:
        """Links are followed, except back to a parent. The names of one folder are held at a time."""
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
        clips = {name: frames for name in contents.folders if (frames := self._frames_in(f"{folder}/{name}"))}
        in_keys = names_in_keys(contents.folders) if kohya and not self._archive else {}
        folders = contents.folders = [name for name in contents.folders if name not in clips]
        in_dataset_dict = "dataset_dict.json" in contents.files
        yield at._replace(contents=contents, clips=clips)
        del contents, clips
        for name in folders:
            prefix, implied = (
                f"{at.prefix}{nfc(in_keys.get(name, name))}/",
                implied_by(nfc(name), at.implied, kohya=kohya),
            )
            below = _Listing(Contents(self._filesystem, f"{folder}/{name}"), prefix, implied, {}, in_dataset_dict)
            yield from self._listings(below, (*parents, real), quiet)

    def _frames_in(self, folder: str) -> Contents | None:
        """Return the folder's contents if it is a clip: it has pictures, and neither videos nor further folders."""
        if self._scan.settings.frame_folders_fps is None or origin_of(self._filesystem, folder) in self._skip:
            return None
        try:
            contents = list_folder(self._filesystem, folder)
        except OSError:
            return None
        extensions = {split_name(name)[1] for name in contents.files} & MEDIA_EXTENSIONS
        return contents if extensions and extensions <= IMAGE_EXTENSIONS and not contents.folders else None

    @cached_property
    def _has_only_tensors(self) -> bool:
        names = (name for at in self._walk("", {}, quiet=True) for name in (*at.contents.files, *at.clips))
        return not any(is_picture(split_name(name)[1]) or shard_stem(name) is not None for name in names)

    def _take_manifests_ahead(self, prefix: str, implied: dict[str, Any], listed: Listed) -> Iterator[Item]:
        """Read the manifests of all folders first, since one may name ../a.jpg, which the walk meets before it."""
        for listing in self._walk(prefix, implied, quiet=True):
            # Rows keep the archives beside them open, so those manifests wait for their turn.
            if not any(name == "state.json" or archive_stem(name) for name in listing.contents.files):
                yield from self._take_manifests(listing, listed)

    def _take_manifests(self, listing: _Listing, listed: Listed) -> Iterator[Item]:
        """Read a folder's manifests, unless that has been done. Yield the rows that need no file of the walk."""
        contents, scan = listing.contents, self._scan
        taken: set[str] = set()
        for name in () if contents.folder in self._taken else contents.files:
            lists = lists_paired_with(name, contents.files)
            if name.lower() not in OWN_MANIFESTS and not lists:
                continue
            if any(
                split_name(other)[0] == split_name(name)[0] and is_picture(split_name(other)[1])
                for other in contents.files
            ):
                continue  # it is that picture's sidecar
            file = contents.file(name)
            try:
                manifest = Manifest(file, (self._filesystem, contents.folder), scan, listing.prefix, listing.implied)
                for item in manifest.listed():
                    if not listed.add(item) and self._only is None:
                        yield from with_members_read([scan.attachments.add_to(item)], scan.settings.link)
                listed.doubts[contents.folder] = manifest.first_unread or listed.doubts.get(contents.folder)
                taken |= {name, *lists.values()}
            except NoManifest as error:
                if shard_stem(name) is None:
                    scan.pass_over(file.path, str(error))
                    taken.add(name)
            except BadSample as error:
                scan.fail(file.path, f"{error}; its folder was left out")
                listed.forget(contents.folder)
                self._taken[contents.folder] = None
                contents.folders.clear()
                return
        if taken:
            self._taken[contents.folder] = taken

    def _items_in(self, listing: _Listing, names: list[str], listed: Listed) -> Iterator[Item | Shard]:
        contents, scan = listing.contents, self._scan
        with_rows, claimed = listed.names_in(contents.folder)
        media = [*(name for name in names if split_name(name)[1] in MEDIA_EXTENSIONS), *listing.clips]
        attached, strays = scan.attachments.claimed(contents.folder, media)
        names = [*names, *listing.clips]
        standalone = {*listing.clips, *(name for name in names if nfc(name) in with_rows)}
        for name in strays:
            if name not in standalone and nfc(name) not in claimed and (self._only is None or name in self._only):
                attached.add(name)
                scan.report._skip(f"{contents.folder}/{name}", unused.STRAY_ATTACHMENT)
        names = [name for name in names if name in standalone or not (nfc(name) in claimed or name in attached)]
        rules = Rules(self._named, bool(self._archive), self._exported, lambda: self._has_only_tensors)
        groups, left_over = paired(names, standalone, rules)
        roles = Roles(scan, wanted=self._wanted_in(groups, listed))
        for group in groups:
            if self._only is None or any(name in self._only for _, name in group.blobs):
                yield from self._items_of(group, listing, roles, listed, with_rows)
        readable = archives_to_read(contents, self._only)
        for name in left_over if self._only is None else [name for name in left_over if name in self._only]:
            path = f"{contents.folder}/{name}"
            if shard_stem(name) is None or self._archive:
                unused.account_for(path, scan, in_archive=bool(self._archive))
            elif path in scan.archives.opened:  # rows are waiting for its members
                items = archive_items(scan.archives.opened[path], listing.prefix, scan, listing.implied, listed)
                yield from map(scan.attachments.add_to, items)
            elif archive_stem(name) is None or name in readable:
                yield Shard(contents.file(name), listing.prefix, scan, listing.implied)
            else:
                scan.pass_over(path, unused.PACKED_COPY)
        unused.account_for_hidden(contents, scan)

    def _wanted_in(self, groups: list[Group], listed: Listed) -> str | None:
        """--media names a manifest's field, or else one of each sample's files, unless plain folders have none such."""
        wanted = plain_name(self._scan.settings.media or "")
        suffixes = (
            suffix.lower() for group in groups for suffix, _ in group.blobs if len(group.blobs) > 1 or "." in suffix
        )
        is_meant = self._archive or any(wanted in (suffix, suffix.rpartition(".")[0]) for suffix in suffixes)
        return self._scan.settings.media if wanted and is_meant and not listed.doubts else None

    def _items_of(
        self, group: Group, listing: _Listing, roles: Roles, listed: Listed, with_rows: set[str]
    ) -> Iterator[Item]:
        """Yield the group's sample; or several, if --key tells a manifest's rows for its picture apart."""
        contents, scan = listing.contents, self._scan
        blobs = [(suffix, contents.file(name)) for suffix, name in group.blobs]
        cut_after = self._archive and self._archive.cut_after
        if cut_after and cut_after in (f"{contents.folder}/{name}" for _, name in group.blobs + group.sidecars):
            return  # it may lack files, and the damage is reported
        parts = parts_of(blobs, self._exported)
        media = next((file for _, file in blobs if nfc(file.name) in with_rows or file.name in listing.clips), None)
        rows, fault = listed.pop(media.path) if media else [], None
        try:
            if (count := len(blobs) + len(group.sidecars)) > MAX_FILES_PER_SAMPLE:
                raise BadSample(f"it has {count:,} files, and the limit is {MAX_FILES_PER_SAMPLE:,}")
            known = next(
                (part for part in parts if part.files is media or (self._exported and "." not in part.name)), None
            )
            media = roles.take_media(parts, known=known, keep_tensor=not (self._exported or rows))
        except BadSample as error:
            media, fault = blobs[0][1], str(error)
        key = listing.prefix + (group.stem if self._archive and not group.is_twin else nfc(media.name))
        if not rows:
            scan.found(
                "WebDataset" if self._archive else "kohya folders" if "repeats" in listing.implied else "media files"
            )
        for item in rows or [Item(scan.source, key, media, fault=fault)]:
            item.attached = roles.attached(parts, item.attached)
            for note in add_sidecars(item, [(suffix, contents.file(name)) for suffix, name in group.sidecars]):
                scan.report._note(note)
            if media.name in listing.clips:
                item.frames = self._frames_of(listing.clips[media.name])
            if not item.exported:
                item.implied = listing.implied
            if not (rows or item.texts or item.jsons):
                unused.note_if_named_like_a_mask(listing.prefix + group.stem, scan)
            if not (rows or item.texts) and (doubt := listed.doubt_about(contents.folder)):
                item.fault = f"its caption may be in {doubt}, which cannot be read; mend that"
            try:
                if self._archive and not (rows and (item.exported or item.row or scan.settings.key)):
                    self._name_member(item, key, listing.prefix)
            except BadSample as error:
                scan.fail(media.path, error)
                continue
            yield scan.attachments.add_to(item)

    def _name_member(self, item: Item, key: str, prefix: str) -> None:
        """Set the key of an archive's sample, which --key or an export may take from its JSON."""
        assert self._archive
        settings, item.key = self._scan.settings, key
        if not (self._exported or settings.key):
            return
        inside = item.media.path.removeprefix(f"{self._root}/").rpartition("/")[0]
        outer = prefix.removesuffix(f"{inside}/") if inside else prefix
        key = key.removeprefix(outer)
        record = read_json("", item.jsons[""], settings) if "" in item.jsons else {}
        if is_exported(record):
            key, item.fields, item.exported, item.jsons, item.implied = record["key"], record, True, {}, {}
        if settings.key:
            key = filled_in("--key", settings.key, record | {"key": key}, shard=self._archive.file.name)
        item.key = outer + key

    def _frames_of(self, clip: Contents) -> list[File]:
        """Return the frames in natural order: 2.png before 10.png."""
        names = []
        for name in clip.files:
            if split_name(name)[1] in IMAGE_EXTENSIONS:
                names.append(name)
            else:
                unused.account_for(f"{clip.folder}/{name}", self._scan)
        unused.account_for_hidden(clip, self._scan)
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        return [clip.file(name) for name in names]


def archive_items(
    archive: Archive, prefix: str, scan: Scan, implied: dict[str, Any], listed: Listed | None = None
) -> Iterator[Item]:
    """Yield the samples of an archive. `listed` is given if manifests beside it have rows for its members."""
    path, is_refused = archive.file.path, scan.settings.link and not (archive.is_plain or archive.is_zip)
    if is_refused:
        archive.unread = [(path, NOT_LINKED)]
    for name, reason in archive.unread:
        scan.fail(name, reason)
    inner = replace(scan, attachments=scan.attachments.inside(archive))
    with closing(archive), closing(Listed(scan.settings)) as own_rows:
        if is_refused:
            return
        implied = {"shard": printable(prefix + archive.file.name)} | implied
        found = Folder(archive, path, inner).items_below(prefix, implied, listed or own_rows)
        # Shards inside an archive are not opened.
        yield from with_members_read(chain(cast(Iterator[Item], found), own_rows.rest()), scan.settings.link)
        inner.attachments.report_unmatched(scan.report)
    scan.complete &= inner.complete
