"""Reading a folder or an archive, with whatever it holds: media with sidecars, manifests and shards."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

from packlake._errors import BadSample
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.archives_beside import archives_to_read
from packlake._ingest.find.field_names import plain_name
from packlake._ingest.find.items import Item
from packlake._ingest.find.members import with_members_read
from packlake._ingest.find.names import MEDIA_EXTENSIONS, archive_stem, nfc, shard_stem, split_name
from packlake._ingest.find.scan import Shard, SourceScan
from packlake._ingest.find.sidecars import read_sidecar_fields
from packlake._ingest.layouts import unused
from packlake._ingest.layouts.folders.columns import add_sidecars, named_blobs
from packlake._ingest.layouts.folders.own_manifests import OwnManifests
from packlake._ingest.layouts.folders.pairing import FileGroup, PairingRules, is_picture, pair_files
from packlake._ingest.layouts.folders.registry import layout_of
from packlake._ingest.layouts.folders.walk import FolderWalk, Listing, frames_in_order
from packlake._ingest.layouts.keys import fill_pattern, is_exported
from packlake._ingest.layouts.roles import BlobRoles
from packlake._ingest.layouts.rows.waiting import WaitingRows
from packlake._ingest.layouts.unused import NOT_LINKED
from packlake._ingest.report import printable
from packlake._lake.store.storage import is_local

MAX_FILES_PER_SAMPLE = 1000
_EXPORT_COMMENT = "packlake export"


class FolderReader:
    """Reads a folder of a filesystem, or all of an `Archive`.

    `only` names the files to take, if not all. `skip` has the origins of folders that are not to be entered.
    """

    def __init__(
        self,
        filesystem: Any,
        root: str,
        scan: SourceScan,
        *,
        only: Collection[str] | None = None,
        skip: Collection[str] = (),
    ) -> None:
        self._root, self._scan, self._only = root.rstrip("/"), scan, only
        self._walk = FolderWalk(filesystem, self._root, scan, only, skip)
        self._archive = filesystem if isinstance(filesystem, Archive) else None
        self._local_root = self._root if not self._archive and is_local(filesystem) else None
        self._exported = bool(self._archive and self._archive.comment == _EXPORT_COMMENT)
        self._named = {plain_name(name) for name in (scan.settings.media, *scan.settings.blobs) if name}

    def count(self) -> int | None:
        """Return the number of media files, or None if the samples are in shards or in a layout of their own."""
        total = 0
        for listing in self._walk.listings("", {}, quiet=True):
            names = listing.contents.files if self._only is None else self._only
            media = sum(split_name(name)[1] in MEDIA_EXTENSIONS for name in names) + len(listing.frame_folders)
            if layout_of(listing) or (not media and any(shard_stem(name) is not None for name in names)):
                return None
            total += media
        return total

    def items(self) -> Iterator[Item | Shard]:
        """Yield what the walk meets, and then the manifests' rows whose files lie elsewhere."""
        with closing(WaitingRows(self._scan.settings, self._local_root)) as waiting, closing(self._scan.archives):
            yield from self.items_below("", {}, waiting)
            if self._only is None:
                yield from map(
                    self._scan.attachments.add_to, with_members_read(waiting.rest(), self._scan.settings.link)
                )

    def items_below(self, prefix: str, implied: dict[str, Any], waiting: WaitingRows) -> Iterator[Item | Shard]:
        """Yield what the walk meets. `waiting` gets manifests' rows, and keeps those whose files it misses."""
        manifests = OwnManifests(self._scan, waiting, takes_all=self._only is None)
        for listing in self._walk.listings(prefix, implied, quiet=False):
            if listing.contents.folder == self._root and listing.contents.folders:
                yield from self._read_ahead(manifests, prefix, implied)
            if layout := layout_of(listing):
                yield from map(self._scan.attachments.add_to, layout.items(listing, self._scan))
                continue
            yield from manifests.read(listing)
            if (names := manifests.other_files(listing)) is None:
                listing.contents.folders.clear()
            else:
                yield from self._items_in(listing, names, waiting)

    def _read_ahead(self, manifests: OwnManifests, prefix: str, implied: dict[str, Any]) -> Iterator[Item]:
        """Read the manifests of all folders first, since one may name ../a.jpg, which the walk meets before it."""
        for listing in self._walk.listings(prefix, implied, quiet=True):
            # Rows keep the archives beside them open, so those manifests wait for their turn.
            if not (layout_of(listing) or any(map(archive_stem, listing.contents.files))):
                yield from manifests.read(listing)

    @cached_property
    def _has_only_tensors(self) -> bool:
        """Whether the whole source has no picture, video or shard."""
        names = (
            name for at in self._walk.listings("", {}, quiet=True) for name in (*at.contents.files, *at.frame_folders)
        )
        return not any(is_picture(split_name(name)[1]) or shard_stem(name) is not None for name in names)

    def _items_in(self, listing: Listing, names: list[str], waiting: WaitingRows) -> Iterator[Item | Shard]:
        """Pair these files of one folder into samples, yield those and its shards, and report the rest."""
        contents, scan = listing.contents, self._scan
        with_rows, claimed = waiting.names_in(contents.folder)
        media = [*(name for name in names if split_name(name)[1] in MEDIA_EXTENSIONS), *listing.frame_folders]
        attached, strays = scan.attachments.claimed(contents.folder, media)
        names = [*names, *listing.frame_folders]
        standalone = {*listing.frame_folders, *(name for name in names if nfc(name) in with_rows)}
        for name in strays:
            if name not in standalone and nfc(name) not in claimed and (self._only is None or name in self._only):
                attached.add(name)
                scan.report._skip(f"{contents.folder}/{name}", unused.STRAY_ATTACHMENT)
        names = [name for name in names if name in standalone or not (nfc(name) in claimed or name in attached)]
        rules = PairingRules(self._named, bool(self._archive), self._exported, lambda: self._has_only_tensors)
        groups, left_over = pair_files(names, standalone, rules)
        roles = BlobRoles(scan, wanted=self._wanted_in(groups, waiting))
        for group in groups:
            if self._only is None or any(name in self._only for _, name in group.blobs):
                yield from self._items_of(group, listing, roles, waiting, with_rows)
        readable = archives_to_read(contents, self._only)
        for name in left_over if self._only is None else [name for name in left_over if name in self._only]:
            path = f"{contents.folder}/{name}"
            if shard_stem(name) is None or self._archive:
                unused.report_unused(path, scan, in_archive=bool(self._archive))
            elif path in scan.archives.opened:  # rows are waiting for its members
                items = archive_items(scan.archives.opened[path], listing.prefix, scan, listing.implied, waiting)
                yield from map(scan.attachments.add_to, items)
            elif archive_stem(name) is None or name in readable:
                yield Shard(contents.file(name), listing.prefix, scan, listing.implied)
            else:
                scan.pass_over(path, unused.PACKED_COPY)
        unused.report_hidden(contents, scan)

    def _wanted_in(self, groups: list[FileGroup], waiting: WaitingRows) -> str | None:
        """Return --media if it names one of each sample's files here, and None if it is meant for a manifest."""
        wanted = plain_name(self._scan.settings.media or "")
        suffixes = (
            suffix.lower() for group in groups for suffix, _ in group.blobs if len(group.blobs) > 1 or "." in suffix
        )
        is_meant = self._archive or any(wanted in (suffix, suffix.rpartition(".")[0]) for suffix in suffixes)
        return self._scan.settings.media if wanted and is_meant and not waiting.doubts else None

    def _items_of(
        self, group: FileGroup, listing: Listing, roles: BlobRoles, waiting: WaitingRows, with_rows: set[str]
    ) -> Iterator[Item]:
        """Yield the group's sample; or several, if --key tells a manifest's rows for its picture apart."""
        contents, scan = listing.contents, self._scan
        files = [(suffix, contents.file(name)) for suffix, name in group.blobs]
        cut_after = self._archive and self._archive.cut_after
        if cut_after and cut_after in (f"{contents.folder}/{name}" for _, name in group.blobs + group.sidecars):
            return  # it may lack files, and the damage is reported
        blobs = named_blobs(files, self._exported)
        media = next(
            (file for _, file in files if nfc(file.name) in with_rows or file.name in listing.frame_folders), None
        )
        rows, fault = waiting.pop(media.path) if media else [], None
        try:
            if (count := len(files) + len(group.sidecars)) > MAX_FILES_PER_SAMPLE:
                raise BadSample(f"it has {count:,} files, and the limit is {MAX_FILES_PER_SAMPLE:,}")
            known = next(
                (blob for blob in blobs if blob.files is media or (self._exported and "." not in blob.name)), None
            )
            media = roles.take_media(blobs, known=known, keep_tensor=not (self._exported or rows))
        except BadSample as error:
            media, fault = files[0][1], str(error)
        key = listing.prefix + (group.stem if self._archive and not group.is_twin else nfc(media.name))
        if not rows:
            scan.found(
                "WebDataset" if self._archive else "kohya folders" if "repeats" in listing.implied else "media files"
            )
        for item in rows or [Item(scan.source, key, media, fault=fault)]:
            item.attached = roles.attached(blobs, item.attached)
            for note in add_sidecars(item, [(suffix, contents.file(name)) for suffix, name in group.sidecars]):
                scan.report._note(note)
            if media.name in listing.frame_folders:
                item.frames = frames_in_order(listing.frame_folders[media.name], scan)
            if not item.exported:
                item.implied = listing.implied
            if not (rows or item.texts or item.jsons):
                unused.note_if_named_like_a_mask(listing.prefix + group.stem, scan)
            if not (rows or item.texts) and (doubt := waiting.doubt_about(contents.folder)):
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
        record = read_sidecar_fields("", item.jsons[""], settings) if "" in item.jsons else {}
        if is_exported(record):
            key, item.fields, item.exported, item.jsons, item.implied = record["key"], record, True, {}, {}
        if settings.key:
            key = fill_pattern("--key", settings.key, record | {"key": key}, shard=self._archive.file.name)
        item.key = outer + key


def archive_items(
    archive: Archive, prefix: str, scan: SourceScan, implied: dict[str, Any], waiting: WaitingRows | None = None
) -> Iterator[Item]:
    """Yield the samples of an archive. `waiting` is given if manifests beside it have rows for its members."""
    path, is_refused = archive.file.path, scan.settings.link and not (archive.is_plain or archive.is_zip)
    if is_refused:
        archive.unread = [(path, NOT_LINKED)]
    for name, reason in archive.unread:
        scan.fail(name, reason)
    inner = replace(scan, attachments=scan.attachments.inside(archive))
    with closing(archive), closing(WaitingRows(scan.settings)) as own_rows:
        if is_refused:
            return
        implied = {"shard": printable(prefix + archive.file.name)} | implied
        found = FolderReader(archive, path, inner).items_below(prefix, implied, waiting or own_rows)
        # Shards inside an archive are not opened.
        yield from with_members_read(chain(cast(Iterator[Item], found), own_rows.rest()), scan.settings.link)
        inner.attachments.report_unmatched(scan.report)
    scan.complete &= inner.complete
