"""File names from keys, which may hold anything."""

from __future__ import annotations

import re

import xxhash

_EXTENSIONS = {"jpeg": ("jpg", "jpeg", "jpe", "jfif", "mpo"), "tiff": ("tif", "tiff"), "heic": ("heic", "heif")}
_UNSAFE = r"""[%/\\<>:"|?*\x00-\x1f\x7f]|^[. @]|^_(?=_)|[. ]$"""  # also what would hide the file from a reader
_RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_LONGEST_NAME_BYTES = 160
_MOST_FOLDERS = 4


def safe_name(text: str, *, dots: bool = True) -> str:
    """Return a text as one step of a path on any system. Different texts give different names."""
    name = re.sub(_UNSAFE if dots else _UNSAFE + r"|\.", _escaped, text) or "%"
    if _RESERVED_ON_WINDOWS.fullmatch(name):
        name = re.sub("^.", _escaped, name)
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        name = f"{name.encode()[: _LONGEST_NAME_BYTES - 17].decode(errors='ignore')}~{_digest(text)}"
    return name


def safe_path(key: str, form: str, *, dots: bool) -> tuple[str, str]:
    """Return a key as a relative path without extension, and the extension for media of this format."""
    stem, dot, extension = key.rpartition(".")
    fits = bool(dot) and extension.lower() in _EXTENSIONS.get(form, (form,))
    *folders, name = (stem if fits else key).split("/")
    if len("/".join(folders).encode()) > _LONGEST_NAME_BYTES * _MOST_FOLDERS:
        folders = ["/".join(folders)]
    # A folder with a dot could have the name of another sample's file.
    steps = [*(safe_name(folder, dots=False) for folder in folders), safe_name(name, dots=dots)]
    return "/".join(steps), extension if fits else extension_of(form)


def extension_of(form: str) -> str:
    """Return the usual extension of a format, such as "jpg" for "jpeg"."""
    return _EXTENSIONS.get(form, (form,))[0]


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


class UniqueNames:
    """Keeps the file names of one folder or source apart, even where they differ only in letter case."""

    def __init__(self) -> None:
        self._taken: set[int] = set()

    def unique(self, stem: str, extension: str, key: str) -> str:
        """Return a stem that no earlier file has. The whole name is taken too, as a.jpg.txt is a.jpg's caption."""
        while True:
            marks = {xxhash.xxh3_64_intdigest(name.casefold().encode()) for name in (stem, f"{stem}.{extension}")}
            if not marks & self._taken:
                self._taken |= marks
                return stem
            stem = f"{stem}~{_digest(key)[:8]}"


def _escaped(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):02X}"
