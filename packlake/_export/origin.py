"""The file in every export that says where its samples came from."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from packlake._export.files import ExportFolder
from packlake._lake.selections.selection import Selection
from packlake._lake.store.storage import Storage

_FILE = ".packlake-origin.json"


def write_origin(folder: ExportFolder, selections: Sequence[Selection], layout: str) -> None:
    """Record each selection's lake, version, SQL and subset. A lake's address holds no credentials."""
    record = {"to": layout, "selections": list(map(_described, selections))}
    folder.write(_FILE, json.dumps(record, ensure_ascii=False, indent=1).encode(errors="backslashreplace"))


def read_origin(storage: Storage) -> list[dict[str, Any]]:
    """Return what a lake was exported from: a dict for each selection, or none if it is no export."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return list(json.loads(storage.read(_FILE))["selections"])
    return []


def _described(selection: Selection) -> dict[str, Any]:
    snapshot, recorded = selection._snapshot, selection._recorded()
    sql = recorded["sql"] and snapshot.storage.redact(recorded["sql"])
    lake = {"lake": snapshot.storage.root, "lake_id": snapshot.table_id}
    return lake | {"subset": None} | recorded | {"sql": sql, "samples": len(selection)}
