"""What the report says about the files that belong to no sample: the reason, and what would have them read."""

from __future__ import annotations

import re

from packlake._ingest.find.field_names import CAPTION_NAMES
from packlake._ingest.find.folders import FolderContents
from packlake._ingest.find.names import LABEL_EXTENSIONS, TENSOR_EXTENSIONS, is_gzipped, shard_stem, split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.report import shown

NOT_LINKED = "only loose files, Parquet, zips and uncompressed tars can be linked; ingest it without --link"
PACKED_COPY = "it may be a packed copy of what lies beside it; if it is not, give it as a source of its own"
# As a further source, a manifest would add its folder's files a second time.
INSTEAD = "give it as the source instead of the folder, for a lake that does not have that folder yet"
COCO_FILE = f"it is a COCO file; {INSTEAD}"
STRAY_ATTACHMENT = "it fits a pattern of --attach, and its sample is not there; if it is a sample itself, rename it"
_UNMATCHED = "it matches no sample; to belong to one it must be named after it"
_NAMES_THAT_ARE_READ = {"csv": "metadata.csv", "tsv": "metadata.csv", "jsonl": "metadata.jsonl"}


def if_it_lists_files(new_name: str) -> str:
    """Return the remedy for a possible manifest."""
    return f"if it lists samples, rename it {new_name}, or {INSTEAD}"


def report_unused(path: str, scan: SourceScan, *, in_archive: bool = False) -> None:
    """Report a file that belongs to no sample, with the reason."""
    name = path.rpartition("/")[2]
    if split_name(name)[1] in CAPTION_NAMES:
        scan.report.captions_without_media.append(shown(path))
    elif name != "dataset_dict.json":
        reason = _why_unused(name)
        scan.pass_over(path, f"{reason}; unpack its archive first" if in_archive and INSTEAD in reason else reason)


def note_if_named_like_a_mask(stem: str, scan: SourceScan) -> None:
    """Point to --attach if a sample is named like a mask. That does not settle it: gas_mask.jpg is a photo."""
    if re.search(r"(?i)(^|/)(masks?|controls?|conditioning)(_images)?/|[_-]mask$", stem):
        scan.report._note(
            "Files that are named like masks or control pictures are samples of their own. To have them as a column, "
            'add --attach "mask={stem}_mask" --prune; or make a new lake of images/ alone, with --attach mask=../masks.'
        )


def report_hidden(contents: FolderContents, scan: SourceScan) -> None:
    """Report the hidden files and folders in a folder."""
    for name in contents.hidden:
        scan.report._skip_hidden(f"{contents.folder}/{name}")


def _why_unused(name: str) -> str:
    stem, extension = split_name(name)
    if extension == "json" and re.fullmatch(r"\d+_stats", stem):
        return "it has the statistics of a download, which no sample needs"
    if extension == "json" and re.fullmatch(r"captions_[a-z]+\d{4}", stem):
        return COCO_FILE
    if extension == "json":
        return f"{_UNMATCHED}; {if_it_lists_files('captions.json')}"
    if new_name := _NAMES_THAT_ARE_READ.get(extension):
        return if_it_lists_files(f"{new_name}.gz" if is_gzipped(name) else new_name)
    if shard_stem(name) is not None or extension == "arrow":
        return "if it holds samples, unpack what it lies in, and give the folder as a source"
    if extension in ("pkl", "pickle", "pyd"):
        return "pickles are never opened; save tensors as .safetensors or .npy, and fields as .json"
    if extension in (*TENSOR_EXTENSIONS, *LABEL_EXTENSIONS):
        return _UNMATCHED
    return "its extension is not that of a known picture, video, tensor or text; if it is one, convert it"
