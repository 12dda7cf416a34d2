"""What a notebook shows for a lake or a selection. The work does not grow with the lake beyond a fixed size."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from packlake._errors import PacklakeError, counted, listed
from packlake._lake.column_names import caption_columns
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local.threads import RequestThreads
from packlake._lake.schema import BUILT_IN, as_seen, describe_type, visible
from packlake._lake.selections.rows import Rows
from packlake._lake.show.thumbnails import as_jpeg, first_caption, thumbnail
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote
from packlake._lake.store.storage import Storage

_THUMBNAILS, _BOX, _CAPTION_CHARACTERS = 12, (256, 128), 200
# Past these a summary would keep the notebook waiting.
_COUNTED_ROWS, _DOWNLOADED_BYTES = 2_000_000, 64 << 20
_FAINT = "opacity:.65"


def lake_html(snapshot: Snapshot) -> str:
    """Return the HTML for a lake: its totals, its columns and a few thumbnails."""
    stored_rows = sum(snapshot.files.values())
    small = not snapshot.storage.is_remote or sum(snapshot.sizes.values()) <= _DOWNLOADED_BYTES
    if small and stored_rows <= _COUNTED_ROWS:
        part = snapshot
        with connect(snapshot) as db:
            groups = db.sql("SELECT source, kind, count(*), sum(bytes) FROM samples GROUP BY ALL").fetchall()
        facts = _totals(groups)
    else:
        first = next(iter(snapshot.files))
        part = replace(snapshot, files={first: snapshot.files[first]})
        facts = [f"{stored_rows:,} rows in its index, counting deleted ones; packlake info has the exact numbers"]
    with connect(part, reveal=["_frame_index"]) as db:
        shown = ", ".join(map(quote, _shown_columns(snapshot.schema)))
        rows = db.sql(f"SELECT {shown} FROM samples LIMIT {_THUMBNAILS}").to_arrow_table().to_pylist()
    title = f"<b>Lake</b> {_where(snapshot)}"
    return _page(title, facts, snapshot.storage, snapshot.schema, visible(snapshot.schema), rows)


def selection_html(snapshot: Snapshot, sql: str | None, rows: Rows, columns: Sequence[str]) -> str:
    """Return the HTML for a selection: its SQL, its totals, its columns and its first thumbnails."""
    title = f"<b>Selection</b> from {_where(snapshot)}"
    if sql:
        title += f'<pre style="margin:4px 0;white-space:pre-wrap">{_text(sql.strip()[:2000])}</pre>'
    facts = [counted(len(rows), "sample")]
    if len(rows) <= _COUNTED_ROWS:
        table = rows.read(["source", "media", "bytes"])
        media = {name: pc.struct_field(table["media"], name) for name in ("kind", "size", "start_frame")}
        if table["bytes"].type == pa.int64():  # SQL may have made it anything
            media["size"] = pc.if_else(media["start_frame"].is_null(), media["size"], table["bytes"])
        groups = pa.table({"source": table["source"], **media}).group_by(["source", "kind"])
        totals = groups.aggregate([([], "count_all"), ("size", "sum")]).to_pylist()
        facts = _totals(
            [(group["source"], group["kind"], group["count_all"], group["size_sum"] or 0) for group in totals]
        )
    first = rows.read(_shown_columns(rows.schema), range(min(len(rows), _THUMBNAILS))).to_pylist()
    return _page(title, facts, snapshot.storage, rows.schema, columns, first)


def _where(snapshot: Snapshot) -> str:
    return f'{_text(snapshot.storage.root)} <span style="{_FAINT}">at version {snapshot.version}</span>'


def _shown_columns(schema: pa.Schema) -> list[str]:
    return ["id", "media", "_frame_index", *caption_columns(schema)]


def _totals(groups: Sequence[tuple[Any, ...]]) -> list[str]:
    """Return the lines that sum up some rows of source, kind, samples and bytes."""
    kinds: Counter[str] = Counter()
    sources: Counter[str] = Counter()
    for source, kind, samples, _ in groups:
        kinds[kind] += samples
        sources[source] += samples
    if not groups:
        return ["0 samples"]
    by_kind = ", ".join(counted(samples, str(kind)) for kind, samples in kinds.most_common())
    return [
        f"{counted(kinds.total(), 'sample')}: {by_kind}; {decimal(sum(group[3] or 0 for group in groups))}",
        "Sources: " + listed((f"{name} ({samples:,})" for name, samples in sources.most_common()), 8),
    ]


def _page(
    title: str,
    facts: list[str],
    storage: Storage,
    schema: pa.Schema,
    columns: Sequence[str],
    rows: list[dict[str, Any]],
) -> str:
    users_columns = [
        f"{name} ({describe_type(as_seen(schema.field(name)).type)})" for name in columns if name not in BUILT_IN
    ]
    lines = "".join(
        f"<div>{_text(line)}</div>"
        for line in [*facts, *([f"Columns: {listed(users_columns, 30)}"] if users_columns else [])]
    )
    captions = caption_columns(schema)
    with RequestThreads(4) as pool:
        tiles = "".join(pool.map(lambda row: _tile(storage, row, first_caption(row, captions)), rows))
    # The classes keep MathJax from reading users' dollar signs as formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5"><div>{title}</div>{lines}'
        f'<div style="display:flex;flex-wrap:wrap;gap:10px;margin-top:8px">{tiles}</div></div>'
    )


def _tile(storage: Storage, row: dict[str, Any], caption: str) -> str:
    width = _BOX[1]
    try:
        picture = thumbnail(storage, row, row["media"], _BOX)
        width = max(picture.width, 96)
        address = "data:image/jpeg;base64," + b64encode(as_jpeg(picture, 80)).decode()
        inside = f'<img src="{address}" alt="" style="margin:0;border-radius:4px">'
    except PacklakeError as error:
        reason = "tensor" if row["media"]["kind"] == "tensor" else f"Cannot be shown: {error}"
        inside = f'<span style="padding:6px;{_FAINT}">{_text(reason)}</span>'
    caption = caption[:_CAPTION_CHARACTERS]
    return (
        f'<div title="{escape(row["id"])}" style="width:{width}px;font-size:11px;line-height:1.3">'
        f'<div style="height:{_BOX[1]}px;display:flex;align-items:center;justify-content:center;overflow:hidden;'
        f'border-radius:4px;background:rgba(128,128,128,.12)">{inside}</div>'
        f'<div style="margin-top:3px;max-height:3.9em;overflow:hidden;overflow-wrap:anywhere;'
        f'{"" if caption else _FAINT}">{_text(caption or row["id"])}</div></div>'
    )


def _text(text: str) -> str:
    """Escape text. Some notebooks look for formulas whatever the class says, but not across elements."""
    return escape(text).replace("$", "<span>$</span>")
