"""Handing on the samples of archives in the order in which their bytes lie, so that each archive is read once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from packlake._errors import BadSample
from packlake._ingest.find.archives import StreamedMember
from packlake._ingest.find.embedded import HeldFile, PlainTarMember
from packlake._ingest.find.field_names import CAPTION_NAMES
from packlake._ingest.find.files import File, Link
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import split_name
from packlake._ingest.find.sidecars import MAX_SIDECAR_BYTES
from packlake._lake.store.pack_file import MAX_BLOB_BYTES

_SCATTERED_BYTES = 512 << 20
_SCATTERED = "its archive keeps the files of a sample too far apart; unpack it, or make it with tar --sort=name"


def with_members_read(items: Iterable[Item], link: bool) -> Iterator[Item]:
    """Yield the items so that their members can be read: by `File.hold`, before the next item is asked for.

    Items that lie in an archive come last, in the order of their last member: those need not lie side by side.
    With `link`, the members of zips also learn where they lie.
    """
    by_archive: dict[str, list[tuple[int, Item]]] = {}
    for item in items:
        if packed := [file for file in item.files if isinstance(file, StreamedMember | PlainTarMember)]:
            holder = _holder(packed[0])
            last = max(file.offset for file in packed if _holder(file) == holder)
            by_archive.setdefault(holder, []).append((last, item))
        else:
            yield item
    for holder, waiting in by_archive.items():
        waiting.sort(key=lambda pair: pair[0], reverse=True)
        members = [file for _, item in waiting for file in item.files if isinstance(file, StreamedMember)]
        stream = _TarPass([member for member in members if _holder(member) == holder and not member.archive.is_zip])
        files = (file for _, item in waiting for file in item.files)
        containers = {id(file.container): file.container for file in files if isinstance(file, PlainTarMember)}
        while waiting:
            _, item = waiting.pop()
            used = [file for file in item.files if isinstance(file, StreamedMember)]
            item.replace_files(partial(stream.as_held, link=link))
            yield item
            stream.let_go(used)
        for archive in {member.archive for member in members}:
            archive.close()
        for container in containers.values():
            container.release()


class _TarPass:
    """One pass through a compressed tar, which keeps each member until the last sample that needs it has come."""

    def __init__(self, members: list[StreamedMember]) -> None:
        self._uses = Counter(member.path for member in members)
        self._coming = sorted({member.path: member for member in members}.values(), key=lambda member: -member.offset)
        self._kept: dict[str, bytes | BadSample] = {}
        self._kept_bytes = 0

    def as_held(self, file: File, link: bool) -> File:
        """Return a member as a file that this pass unpacks when it is needed. Other files come unchanged."""
        if not isinstance(file, StreamedMember):
            return file
        return HeldFile(None, file.path, file.size, file.stamp, None, unpack=partial(self._unpack, file, link))

    def let_go(self, members: list[StreamedMember]) -> None:
        """Note that a sample with these members has had its turn, whether or not it was read."""
        for member in members:
            self._uses[member.path] -= 1
            if not self._uses[member.path] and isinstance(data := self._kept.pop(member.path, None), bytes):
                self._kept_bytes -= len(data)

    def _unpack(self, member: StreamedMember, link: bool) -> tuple[bytes | BadSample, Link | None]:
        data = self._bytes_of(member)
        return data, member.archive.link_to(member, data) if link and isinstance(data, bytes) else None

    def _bytes_of(self, wanted: StreamedMember) -> bytes | BadSample:
        while self._uses[wanted.path] > 0 and wanted.path not in self._kept:
            if self._uses[(member := self._coming.pop()).path]:
                data = _unpacked(member) if self._kept_bytes < _SCATTERED_BYTES else BadSample(_SCATTERED)
                self._kept[member.path] = data
                self._kept_bytes += len(data) if isinstance(data, bytes) else 0
        return self._kept[wanted.path] if wanted.path in self._kept else _unpacked(wanted)


def _holder(member: StreamedMember | PlainTarMember) -> str:
    return (member.archive.file if isinstance(member, StreamedMember) else member.container).path


def _unpacked(member: StreamedMember) -> bytes | BadSample:
    """Return a member's bytes, or why there are none. One that is too large is refused by its size when it is read."""
    is_text = split_name(member.name)[1] in (*CAPTION_NAMES, "json")
    try:
        fits = 0 <= member.size <= (MAX_SIDECAR_BYTES if is_text else MAX_BLOB_BYTES)
        return member.archive.unpack(member) if fits else BadSample("it is too large")
    except BadSample as error:
        return error
