"""What the name of a file tells: its stem, its extension, and so what it probably holds."""

from __future__ import annotations

import re
import unicodedata

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif"}
    | {"avifs", "heic", "heif", "jxl"}
)
VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "ts", "mts", "m2ts", "frames"}
    | {"3gp", "3g2", "mpg", "mpeg", "flv", "wmv"}
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
TENSOR_EXTENSIONS = frozenset({"npy", "npz", "pth", "pt", "safetensors"})
CAPTION_EXTENSIONS = ("txt", "caption")
"""The extensions of plain caption files."""
LABEL_EXTENSIONS = ("cls", "cls2", "class", "index", "inx", "id")
"""The extensions of the files in which WebDataset keeps a class or a number."""
MANIFEST_EXTENSIONS = ("csv", "tsv", "jsonl", "ndjson", "json", "parquet", "txt", "list")
_CLUTTER = ("__MACOSX", "@eaDir")
_ARCHIVE_NAME = re.compile(r"(?i)(.*?)\.(tar(\.(gz|bz2|xz))?|tgz|zip)")


def is_gzipped(name: str) -> bool:
    """Tell whether a name ends in .gz. Such a file is read unpacked."""
    return name.endswith((".gz", ".GZ"))


def is_hidden(name: str) -> bool:
    """Tell whether a name begins with a dot, or is the clutter of an archiver or a file server."""
    return (name.startswith(".") and name != "..") or name in _CLUTTER


def without_query(path: str) -> str:
    """Cut the query off a web address. It may hold a token, and is no part of the file's name."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def nfc(text: str) -> str:
    """Return a text with its accents composed, so that names from macOS and from other systems compare equal."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def split_name(name: str) -> tuple[str, str]:
    """Return the stem in NFC and the extension in lower case. A last .gz does not count, as it is read unpacked."""
    stem, dot, extension = nfc(name[:-3] if is_gzipped(name) else name).rpartition(".")
    return (stem, extension.lower()) if dot else (extension, "")


def archive_stem(name: str) -> str | None:
    """Return the name without its extension if it is a tar's or a zip's."""
    return found[1] if (found := _ARCHIVE_NAME.fullmatch(name)) else None


def shard_stem(name: str) -> str | None:
    """Return the name without its extension if it is that of a file of many samples: tar, zip or Parquet."""
    return nfc(name[:-8]) if name.lower().endswith(".parquet") else archive_stem(name)
