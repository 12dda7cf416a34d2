"""The ids behind an explanation's counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._lake.querying import stream_query
from packlake._lake.selection import Selection
from packlake._load.catalog import Catalog, _find_entries, repeats_of
from packlake._load.explain import DROPPED, entry_uses, row_uses
from packlake._load.plan import Plan
from packlake._load.shapes import ShapeCatalog
from packlake._plan.order import Schedule

UNSELECTED = "not selected by the SQL"


class LeftOut(NamedTuple):
    """Some rows with one reason. The same reason may come again."""

    reason: str
    part: int | None
    ids: pa.Array


def left_out(plan: Plan, schedule: Schedule, epoch: int) -> Iterator[LeftOut]:
    """Every row that the epoch leaves out, except those that only wait for their turn."""
    for number, (part, *uses) in enumerate(zip(plan.parts, *entry_uses(plan, schedule, epoch), strict=True)):
        planned, delivered = (row_uses(part, one) > 0 for one in uses)
        usable = np.zeros_like(planned)
        usable[part.catalog.entries["row"]] = True
        first = 0
        for batch in part.catalog.selection._rows.batches():
            own, first = slice(first, first + len(batch)), first + len(batch)
            if not usable[own].all():
                for reason, ids in _by_reason(part.catalog, batch.filter(~usable[own])).items():
                    yield LeftOut(reason, number, ids)
            if (dropped := planned[own] & ~delivered[own]).any():
                yield LeftOut(DROPPED, number, batch["id"].filter(dropped))
    by_lake: dict[tuple[str, int], list[Selection]] = {}
    for selection in plan.recipe.mix.parts:
        by_lake.setdefault((selection._snapshot.storage.root, selection._snapshot.version), []).append(selection)
    for selections in by_lake.values():
        yield from _unselected(selections)


def _by_reason(catalog: Catalog, rows: pa.RecordBatch) -> dict[str, pa.Array]:
    """The catalog only counts reasons, so rows are halved until each run has one. Sorting makes the runs long."""
    repeat = catalog.selection._repeat_column
    if len(catalog.left_out) == 1:
        return dict.fromkeys(catalog.left_out, rows["id"])
    if isinstance(catalog, ShapeCatalog):  # it has two reasons, of which a repeat of 0 is the one that names a column
        idle = repeats_of(rows, repeat) == 0
        return {reason: rows["id"].filter(idle == (f'"{repeat}"' in reason)) for reason in catalog.left_out}
    keys = {"idle": pc.fill_null(pc.equal(rows[repeat], 0), False)} if repeat else {}
    keys |= {name: rows["media"].field(name) for name in ("kind", "width", "height", "frames")}
    rows = rows.take(pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys]))
    found: dict[str, list[pa.Array]] = {}
    waiting = [rows]
    while waiting:
        run, reasons = waiting.pop(), Counter[str]()
        _find_entries(run, catalog.options, repeat, reasons)
        if len(+reasons) > 1:
            waiting += [run.slice(0, len(run) // 2), run.slice(len(run) // 2)]
        else:
            found.setdefault(reasons.most_common(1)[0][0], []).append(run["id"])
    return {reason: pa.concat_arrays(ids).sort() for reason, ids in found.items()}


def _unselected(selections: list[Selection]) -> Iterator[LeftOut]:
    """Of one version of one lake."""
    if any(selection._sql is None for selection in selections):
        return
    chosen = pa.concat_tables(selection._rows.table().select(["id"]) for selection in selections)
    sql = "SELECT id FROM samples ANTI JOIN chosen USING (id) ORDER BY id"
    with stream_query(selections[0]._snapshot, sql, {"chosen": chosen}) as reader:
        yield from (LeftOut(UNSELECTED, None, batch["id"]) for batch in reader if len(batch))
