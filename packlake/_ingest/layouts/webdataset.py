"""WebDataset shards, and any tar or zip of media with sidecars: the members that share a name are one sample."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator

from packlake._errors import BadSample
from packlake._ingest.check.fields import CAPTION_NAMES, LABEL_EXTENSIONS, MAX_SIDECAR_BYTES, read_json
from packlake._ingest.find.files import File
from packlake._ingest.find.items import MEDIA_EXTENSIONS, TENSOR_EXTENSIONS, Item
from packlake._ingest.find.scan import Scan
from packlake._ingest.layouts.archives import Archive, Member, open_archive
from packlake._ingest.layouts.arrow import NOT_LINKED
from packlake._ingest.layouts.roles import MEDIA_NAMES, Part, Roles, is_exported, key_from
from packlake._ingest.report import printable
from packlake._lake.store.packs import MAX_BLOB_BYTES

EXPORT_COMMENT = "packlake export"
MAX_MEMBERS = 1000
_SCATTERED_BYTES = 512 << 20
_PICTURES = MEDIA_EXTENSIONS | set(MEDIA_NAMES)
_BLOBS = _PICTURES | TENSOR_EXTENSIONS
_READ = _BLOBS | {*CAPTION_NAMES, *LABEL_EXTENSIONS, "json"}
_PICKLES = ("pkl", "pickle", "pyd")

Group = list[tuple[str, Member]]
"""A sample's members, each with what follows the key in its name: "jpg", "mask.png"."""


def archive_items(file: File, prefix: str, scan: Scan) -> Iterator[Item]:
    try:
        with open_archive(file) as archive:
            if scan.settings.link and not archive.is_plain:
                raise BadSample(NOT_LINKED)
            scan.found("WebDataset")
            yield from _Shard(archive, prefix, scan).items()
    except BadSample as error:
        scan.fail(file.path, error)


class _Shard:
    def __init__(self, archive: Archive, prefix: str, scan: Scan) -> None:
        self._archive, self._prefix, self._scan = archive, prefix, scan
        self._roles = Roles(scan)
        self._exported = archive.comment == EXPORT_COMMENT

    def items(self) -> Iterator[Item]:
        archive, report = self._archive, self._scan.report
        for member in archive.members:
            if (extension := _extension(member.name)) not in _READ:
                report._ignore(extension)
                if extension in _PICKLES:
                    report._note(f"Members that end in .{extension} are pickles, which are never opened.")
                elif posixpath.basename(member.name).startswith("metadata."):
                    report._note(f"{member.name} in {archive.file.path} was not read. Unpack the archive to use it.")
        groups = _grouped([member for member in archive.members if _extension(member.name) in _READ])
        if archive.damage:
            self._scan.fail(archive.file.path, archive.damage)
            for key in [key for key, group in groups.items() if group[-1][1] == archive.members[-1]]:
                del groups[key]  # it may lack members
        for key, files in self._fetched(groups):
            try:
                if item := self._item(key, files):
                    self._scan.attachments.add_to(item)
                    yield item
            except BadSample as error:
                self._scan.fail(f"{archive.file.path}/{key}", error)

    def _fetched(self, groups: dict[str, Group]) -> Iterator[tuple[str, list[tuple[str, File]]]]:
        """Each sample once its last member has gone by; they need not lie side by side."""
        order = sorted(
            (member.offset, key, suffix, member) for key, group in groups.items() for suffix, member in group
        )
        waiting: dict[str, list[tuple[str, File]]] = {}
        held = 0
        for _, key, suffix, member in order:
            if held > _SCATTERED_BYTES and len(waiting) > 1 and not self._archive.is_plain:
                raise BadSample("its samples' members lie too far apart; unpack it, or make it with tar --sort=name")
            file = self._archive.get(member, MAX_BLOB_BYTES if _extension(suffix) in _BLOBS else MAX_SIDECAR_BYTES)
            waiting.setdefault(key, []).append((suffix, file))
            held += file.size
            if len(waiting[key]) == len(groups[key]):
                held -= sum(file.size for _, file in waiting[key])
                yield key, waiting.pop(key)

    def _item(self, key: str, files: list[tuple[str, File]]) -> Item | None:
        scan = self._scan
        if len(files) > MAX_MEMBERS:
            raise BadSample(f"it has {len(files):,} members, and the limit is {MAX_MEMBERS:,}")
        for suffix, count in Counter(suffix.lower() for suffix, _ in files).items():
            if count > 1:
                raise BadSample(f"the archive has {count} members named {key}.{suffix}; give each sample its own name")
        parts = _parts([(suffix, file) for suffix, file in files if _extension(suffix) in _BLOBS], self._exported)
        if not parts:
            for suffix, file in files:
                if _extension(suffix) in CAPTION_NAMES:
                    scan.report.captions_without_media.append(printable(file.path))
                else:
                    scan.report._ignore(_extension(suffix))
            return None
        media = next((p for p in parts if self._exported and "." not in p.name), None) or self._roles.media_among(parts)
        assert isinstance(media.files, File)
        if not media.is_tensor or self._exported:  # a tensor keeps its name, by which a loader will ask for it
            parts.remove(media)
        shard = self._archive.file.name
        item = Item(scan.source, key, media.files, attached=self._roles.attached(parts))
        item.implied = {"shard": printable(self._prefix + shard)}
        _add_sidecars(item, files)
        if self._exported or scan.settings.key:
            record = read_json("", item.jsons[""], scan.settings) if "" in item.jsons else {}
            if is_exported(record):
                item.key, item.fields, item.exported = record["key"], record, True
                item.jsons, item.implied = {}, {}
            if scan.settings.key:
                item.key = key_from(scan.settings.key, record | {"key": item.key}, shard=shard)
        item.key = self._prefix + item.key
        return item


def _add_sidecars(item: Item, files: list[tuple[str, File]]) -> None:
    order = {name: place for place, name in enumerate(("txt", *CAPTION_NAMES))}
    for suffix, file in sorted(files, key=lambda pair: (order.get(pair[0].lower(), len(order)), pair[0])):
        label, extension = suffix.rpartition(".")[0].replace(".", "_"), _extension(suffix)
        label = "" if label.lower() in MEDIA_EXTENSIONS else label  # a.jpg.txt
        if extension in CAPTION_NAMES:
            column = "caption" if label in ("", *CAPTION_NAMES) else "caption_" + label.removeprefix("caption_")
            item.texts[f"caption_{suffix.replace('.', '_')}" if column in item.texts else column] = file
        elif extension not in _BLOBS:
            name = label or ("" if extension == "json" else extension)
            item.jsons[suffix.replace(".", "_") if name in item.jsons else name] = file


def _parts(blobs: list[tuple[str, File]], exported: bool) -> list[Part]:
    """refs.0.png and refs.1.png are the list `refs`."""
    parts = []
    lists: dict[str, list[tuple[int, File]]] = {}
    for suffix, file in blobs:
        label, extension = suffix.rpartition(".")[0], _extension(suffix)
        if numbered := re.fullmatch(r"(.+)\.(\d{1,9})", label):
            lists.setdefault(numbered[1], []).append((int(numbered[2]), file))
        else:
            column = _unescaped(label) if exported else label.replace(".", "_")
            parts.append(Part(suffix if label else extension, column or extension, extension not in _PICTURES, file))
    for label, entries in lists.items():
        files = [file for _, file in sorted(entries, key=lambda entry: entry[0])]
        parts.append(Part(label, _unescaped(label) if exported else label.replace(".", "_"), False, files))
    return parts


def _unescaped(label: str) -> str:
    return re.sub("%([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), label)


def _grouped(members: list[Member]) -> dict[str, Group]:
    """A key ends at the first dot, as WebDataset has it, unless the dots are plainly part of the files' names."""
    groups: dict[str, Group] = {}
    for member in members:
        folder, slash, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        groups.setdefault(folder + slash + stem, []).append((suffix, member))
    labels = {key: _picture_labels(group) for key, group in groups.items()}
    seen = Counter(label for found in labels.values() for label in found)
    pictured = sum(map(bool, labels.values()))
    result: dict[str, Group] = {}
    for key, group in groups.items():
        has_bare = any(suffix.lower() in _BLOBS for suffix, _ in group)
        is_usual = len(labels[key]) <= 32 and any(2 * seen[label] > pictured for label in labels[key])
        if has_bare or is_usual or not labels[key]:
            result.setdefault(key, []).extend(group)
            continue
        for suffix, member in group:  # shot.v1.jpg and shot.v2.jpg, each with its own sidecars
            starts = (suffix[: dot.start()] for dot in reversed(list(re.finditer(r"\.", suffix))))
            own = next((label for label in starts if label in labels[key]), None)
            result.setdefault(f"{key}.{own}" if own else key, []).append((suffix.removeprefix(f"{own}."), member))
    return result


def _picture_labels(group: Group) -> set[str]:
    return {suffix.rpartition(".")[0] for suffix, _ in group if _extension(suffix) in _PICTURES}


def _extension(name: str) -> str:
    """Of a member's name or of its suffix."""
    return name.rpartition("/")[2].rpartition(".")[2].lower()
