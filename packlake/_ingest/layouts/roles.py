"""Which of a sample's blobs is its media, and which columns the others go to."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from packlake._errors import BadSample, listed
from packlake._ingest.find.field_names import plain_name, renamed, whole_characters
from packlake._ingest.find.files import File
from packlake._ingest.find.names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._lake.column_names import clean_name, user_column

# What layouts call the media, best first. A picture beside a video is its thumbnail or first frame.
_PICTURE_NAMES = ("image", "img", "output_image", "jpg", "jpeg", "png", *sorted(IMAGE_EXTENSIONS))
MEDIA_NAMES = tuple(dict.fromkeys(("media", "video", *sorted(VIDEO_EXTENSIONS), *_PICTURE_NAMES)))
_REST = "more_media"
_NEVER_MEDIA = re.compile(r"mask|control|condition|depth|thumbnail")


class NamedBlob(NamedTuple):
    """A picture, video or tensor of a sample, or a list of them, before it is known which is the media."""

    name: str
    """Its field or suffix as the layout has it, such as "mask.png"."""
    column: str
    is_tensor: bool
    files: File | list[File]


class BlobRoles:
    """Chooses the media and the columns for the samples of one folder or table.

    It remembers what has been a further blob, so that a sample that lacks its picture does not get its mask instead.
    """

    def __init__(self, scan: SourceScan, *, wanted: str | None) -> None:
        """`wanted` names the media, if the user has."""
        self._scan, self._wanted = scan, wanted
        self._further: set[str] = set()

    def take_media(
        self,
        blobs: list[NamedBlob],
        *,
        known: NamedBlob | None = None,
        empty: Collection[str] = (),
        keep_tensor: bool = True,
    ) -> File:
        """Remove the media from `blobs` and return it. `empty` names the blob fields that are null in this sample.

        Of a list, the first entry is the media. A tensor stays in `blobs` too, as a loader asks for it by its name.
        """
        media = known or self._media_among(blobs, empty)
        if not (media.is_tensor and keep_tensor):
            blobs.remove(media)
        if not isinstance(media.files, list):
            return media.files
        if not media.is_tensor:
            blobs += self.rest_of(media.name, media.files[1:])
        return media.files[0]

    def rest_of(self, name: str, files: list[File]) -> list[NamedBlob]:
        """Return the list for the further entries of the list whose first is the media."""
        if files:
            self._scan.report._note(f'The first of "{name}" is the media. The others are in the list column "{_REST}".')
        return [NamedBlob(_REST, _REST, False, files)] if files else []

    def _media_among(self, blobs: Sequence[NamedBlob], empty: Collection[str]) -> NamedBlob:
        if wanted := self._wanted:
            named = [blob for blob in blobs if plain_name(wanted) in (plain_name(blob.name), plain_name(blob.column))]
            if not named:
                raise BadSample(f'it has no "{wanted}" (--media); it has {listed(blob.name for blob in blobs)}')
            return named[0]
        likely = [
            blob for blob in blobs if not isinstance(blob.files, list) or media_rank(blob.name) < len(MEDIA_NAMES)
        ]
        if not blobs:
            raise BadSample("it has no image, video or tensor, nor a path to one; --media names the field for it")
        best, *others = sorted(likely or blobs, key=_preference)
        is_named = media_rank(best.name) < len(MEDIA_NAMES)
        lacking = [
            name for name in empty if media_rank(name) < len(MEDIA_NAMES) or (not best.is_tensor and name < best.name)
        ]
        if not is_named and lacking:
            raise BadSample(f'its "{lacking[0]}" is empty')
        if best.name in self._further or _NEVER_MEDIA.search(best.name.lower()):
            raise BadSample(
                f'it lacks its media, and has only "{best.name}"; add the media, or if that is it, give --media'
            )
        self._further.update(blob.name for blob in blobs if blob is not best)
        if others and others[0].is_tensor == best.is_tensor and not _preference(others[0])[0]:
            apart = " If they are two samples, give each a caption file." if "." in others[0].name else ""
            self._scan.report._note(
                f'"{best.name}" is the media, and "{others[0].name}" a further column. --media picks another.{apart}'
            )
        return best

    def attached(
        self, blobs: Sequence[NamedBlob], taken: Mapping[str, File | list[File]] = {}
    ) -> dict[str, File | list[File]]:
        """Return `taken`, and each blob under the name of its column."""
        columns = dict(taken)
        rename = self._scan.settings.rename
        for blob in sorted(blobs, key=_preference):
            column = renamed(blob.name, rename) or renamed(blob.column, rename) or _blob_column(blob.column)
            if column.lower() in map(str.lower, columns):
                column = _blob_column(blob.name.replace(".", "_"))
            while column.lower() in map(str.lower, columns):
                column = f"meta_{column}"
            columns[column] = blob.files
        return columns


def media_rank(name: str) -> int:
    """Return the place in MEDIA_NAMES of a field or a suffix, or of its singular; past the end if it is not there."""
    label = plain_name(split_name(name)[0])
    label = label if label in MEDIA_NAMES else label.removesuffix("s")
    return MEDIA_NAMES.index(label) if label in MEDIA_NAMES else len(MEDIA_NAMES)


def _preference(blob: NamedBlob) -> tuple[bool, bool, bool, int, bool, str]:
    """Return the key that sorts the likeliest media first."""
    is_video = split_name(blob.name)[1] in VIDEO_EXTENSIONS
    is_further = isinstance(blob.files, list) and media_rank(blob.name) == len(MEDIA_NAMES)
    is_never = bool(_NEVER_MEDIA.search(blob.name.lower()))
    return (
        is_never,
        blob.is_tensor,
        is_further,
        2 * media_rank(blob.name) + isinstance(blob.files, list),
        not is_video,
        blob.name,
    )


def _blob_column(name: str) -> str:
    column = user_column(clean_name(whole_characters(name)))
    return f"meta_{column}" if column in ("caption", "captions") else column
