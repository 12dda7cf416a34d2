"""Listing the ids of the rows that an epoch leaves out, which an explanation only counts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packlake._lake.selections.selection import Selection
from packlake._lake.sql.querying import stream_query
from packlake._load.explain.accounting import DROPPED, candidate_uses, row_uses
from packlake._load.plan.plan import Plan
from packlake._plan.order.schedule import Schedule

UNSELECTED = "not selected by the SQL"


class LeftOut(NamedTuple):
    """Some rows that are left out for one reason. The same reason may come again."""

    reason: str
    part: int | None
    ids: pa.Array


def left_out(plan: Plan, schedule: Schedule, epoch: int) -> Iterator[LeftOut]:
    """Yield every row that an epoch leaves out, except those that only wait for their turn."""
    for number, (part, *uses) in enumerate(zip(plan.parts, *candidate_uses(plan, schedule, epoch), strict=True)):
        planned, delivered = (row_uses(part, counts) > 0 for counts in uses)
        usable = np.zeros_like(planned)
        usable[part.catalog.candidates["row"]] = True
        first = 0
        for batch in part.catalog.selection._rows.batches(["id", *part.catalog.columns]):
            in_batch, first = slice(first, first + len(batch)), first + len(batch)
            if not usable[in_batch].all():
                unusable = batch.filter(~usable[in_batch])
                for reason, rows in part.catalog.find(unusable).left_out.items():
                    yield LeftOut(reason, number, unusable["id"].take(rows))
            if (dropped := planned[in_batch] & ~delivered[in_batch]).any():
                yield LeftOut(DROPPED, number, batch["id"].filter(dropped))
    by_lake: dict[tuple[str, int], list[Selection]] = {}
    for selection in plan.settings.mix.parts:
        by_lake.setdefault((selection._snapshot.storage.root, selection._snapshot.version), []).append(selection)
    for selections in by_lake.values():
        yield from _unselected(selections)


def _unselected(selections: list[Selection]) -> Iterator[LeftOut]:
    """Yield the rows of one version of one lake that none of these selections of it has."""
    if any(selection._all_sql() is None for selection in selections):
        return
    chosen = pa.concat_tables(
        pa.table({"id": selection._rows.ids().cast(pa.large_string())}) for selection in selections
    )
    sql = "SELECT id FROM samples ANTI JOIN chosen USING (id) ORDER BY id"
    with stream_query(selections[0]._snapshot, sql, {"chosen": chosen}) as reader:
        yield from (LeftOut(UNSELECTED, None, batch["id"]) for batch in reader if len(batch))
