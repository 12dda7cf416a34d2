"""Reading and probing the files of samples. The ranges of one video read and probe it once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from packlake._errors import BadSample
from packlake._ingest.find.embedded import HeldFile
from packlake._ingest.find.files import File, Link
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.find.kinds import kind_of
from packlake._ingest.find.lake_files import StoredFile
from packlake._ingest.find.names import TENSOR_EXTENSIONS, VIDEO_EXTENSIONS, split_name
from packlake._ingest.report import printable
from packlake._lake.schema import VIDEO_COLUMNS
from packlake._lake.store.blobs import Blob, digest_and_checksum
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._media.file_bytes import Bytes
from packlake._media.image import is_turned_outside_exif, probe_image
from packlake._media.image.plugins import MissingExtra
from packlake._media.tensors import to_safetensors

T = TypeVar("T")


class FileContent(NamedTuple):
    """A file that has been read but not yet checked. Of a long video only the digests are kept."""

    name: str
    data: Bytes
    digest: bytes
    checksum: int
    kind: str
    link: Link | None = None

    @property
    def identity(self) -> list[Any]:
        """What a rerun compares with the lake.

        A linked file that has moved is a change, since its locator must follow it. A picture that is turned by tags
        outside EXIF is marked, so that a row which holds its unturned size is written again.
        """
        turned = ["turned"] if self.kind == "image" and is_turned_outside_exif(self.data[:]) else []
        return [self.kind, self.digest.hex(), *(self.link or ()), *turned]


class ProbedFile(NamedTuple):
    """A file that has passed its check, as the blob to store."""

    blob: Blob
    facts: dict[str, Any]
    """A video's `fps`, `duration` and `VIDEO_COLUMNS`."""
    frame_index: Blob | None = None


class ContentReader:
    """Reads and probes files for one thread. What it finds for a range, the following ranges of that video get too."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._found: dict[Hashable, Any] = {}

    def read(self, item: Item, file: File, animations: bool) -> FileContent:
        """Return the content of one of an item's files."""
        read = partial(_read, file, self._settings.link, animations)
        # The blobs of one cell share their path and stamp, so only the object tells them apart.
        key = id(file) if isinstance(file, HeldFile) else (file.path, file.stamp, file.size)
        return self._once(key, read) if item.times else read()

    def read_frames(self, item: Item) -> FileContent:
        """Return the video that an item's folder of frames makes."""
        from packlake._media.video import pack_frames

        assert self._settings.frame_folders_fps
        if (size := sum(file.size + 1536 for file in item.frames)) > MAX_BLOB_BYTES:  # each gets a header in the tar
            raise BadSample(
                f"its frames have {size >> 20:,} MiB together, and the limit is {MAX_BLOB_BYTES >> 20:,} MiB"
            )
        frames = []
        for file in item.frames:
            with blaming("frame", file.name):
                frames.append((printable(file.name), file.read(MAX_BLOB_BYTES)))
        data = pack_frames(frames, self._settings.frame_folders_fps)
        return FileContent(item.media.name, data, *digest_and_checksum(data), "video")

    def probe(self, item: Item, content: FileContent) -> ProbedFile:
        """Check one of an item's files, or raise `BadSample`."""
        probe = partial(_probe, content, self._settings)
        return self._once((content.digest, content.kind, content.link), probe) if item.times else probe()

    def _once(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return what `find` gives, or raise what it raises, calling it only once for each key."""
        if key not in self._found:
            try:
                self._found[key] = find()
            except BadSample as error:
                self._found[key] = BadSample(str(error))
        if isinstance(found := self._found[key], BadSample):
            raise BadSample(str(found))
        return found


@contextmanager
def blaming(role: str, name: str) -> Iterator[None]:
    """Name the file in the reason for which its sample is rejected."""
    try:
        yield
    except BadSample as error:
        raise BadSample(f"its {role} file {name} cannot be used: {error}") from None


def _read(file: File, link: bool, animations: bool) -> FileContent:
    if parts := file.in_parts():
        from packlake._media.video import is_video

        if is_video(parts[:1024]):
            return FileContent(file.name, parts, *digest_and_checksum(parts), "video", file.link if link else None)
    data = file.read(MAX_BLOB_BYTES)
    kind = file.locator["kind"] if isinstance(file, StoredFile) else kind_of(data, animations=animations)
    if kind is None:  # the name decides which complaint the file gets
        extension = split_name(file.name)[1]
        kind = "video" if extension in VIDEO_EXTENSIONS else "tensor" if extension in TENSOR_EXTENSIONS else "image"
    return FileContent(file.name, data, *digest_and_checksum(data), kind, file.link if link else None)


def _probe(content: FileContent, settings: Settings) -> ProbedFile:
    _, data, digest, checksum, kind, link = content
    if kind == "tensor":
        converted = to_safetensors(data[:])
        if converted is not data:
            return ProbedFile(Blob.of(converted, kind, "safetensors"), {})
        return ProbedFile(Blob(data, checksum, digest, kind, "safetensors", link=link), {})
    if kind == "image":
        try:
            return ProbedFile(Blob(data, checksum, digest, kind, *probe_image(data[:]), 1, link), {})
        except MissingExtra as error:
            raise BadSample(str(error)) from None
    from packlake._media.video import probe_video

    info = probe_video(data, decode_all=settings.decode_all)
    blob = Blob(data, checksum, digest, kind, info.format, info.width, info.height, info.frames, link)
    facts = {name: getattr(info, name) for name in ("fps", "duration", *VIDEO_COLUMNS)}
    return ProbedFile(blob, facts, Blob.of(info.frame_index, "frame_index", "packlake"))
