"""A lakehouse and PyTorch loader for training image and video models.

Names are imported on first use, so that ingesting and querying never load torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from packlake._common.version import __version__ as __version__

if TYPE_CHECKING:
    from packlake._api.lake import Lake, open
    from packlake._convert.convert import convert
    from packlake._derive.derive import derive
    from packlake._errors import PacklakeError
    from packlake._export.export import export
    from packlake._ingest.ingest import ingest
    from packlake._ingest.sync import sync
    from packlake._lake.selections.mix import mix
    from packlake._lake.selections.selection import Selection
    from packlake._load.column import Column
    from packlake._load.dataset import Dataset
    from packlake._load.loader import Loader
    from packlake._load.preprocess import preprocess
    from packlake._load.sequences import pad, patchify, unpatchify
    from packlake._plan.buckets import Bucket, Buckets
    from packlake._plan.captions import Captions
    from packlake._plan.clips import Clips
    from packlake._plan.order.tokens import Tokens
    from packlake._plan.zoom import Zoom

_HOMES = {
    "Bucket": "_plan.buckets",
    "Buckets": "_plan.buckets",
    "Captions": "_plan.captions",
    "Clips": "_plan.clips",
    "Column": "_load.column",
    "Dataset": "_load.dataset",
    "Lake": "_api.lake",
    "Loader": "_load.loader",
    "PacklakeError": "_errors",
    "Selection": "_lake.selections.selection",
    "Tokens": "_plan.order.tokens",
    "Zoom": "_plan.zoom",
    "convert": "_convert.convert",
    "derive": "_derive.derive",
    "export": "_export.export",
    "ingest": "_ingest.ingest",
    "mix": "_lake.selections.mix",
    "open": "_api.lake",
    "pad": "_load.sequences",
    "patchify": "_load.sequences",
    "preprocess": "_load.preprocess",
    "sync": "_ingest.sync",
    "unpatchify": "_load.sequences",
}
__all__ = [
    "Bucket",
    "Buckets",
    "Captions",
    "Clips",
    "Column",
    "Dataset",
    "Lake",
    "Loader",
    "PacklakeError",
    "Selection",
    "Tokens",
    "Zoom",
    "convert",
    "derive",
    "export",
    "ingest",
    "mix",
    "open",
    "pad",
    "patchify",
    "preprocess",
    "sync",
    "unpatchify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'packlake' has no attribute {name!r}")
        return getattr(import_module(f"packlake.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
