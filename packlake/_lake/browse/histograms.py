"""Histograms of a query's rows. Each leaves its own filter out, so that a range can be widened again.

A bar is counted with the same comparisons that a click on it filters by.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise
from typing import Any

from packlake._lake.browse.query import QueriedRows, Query, as_written, is_numeric
from packlake._lake.column_names import is_named_as_caption
from packlake._lake.schema import BUILT_IN
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.quoting import guarded
from packlake._lake.sql.selecting import hide_cut_videos
from packlake._lake.sql.syntax import as_statement, parse

_BARS, _CHOICES, _CHOICE_CHARACTERS = 32, 12, 60
_NUMBER_COLUMNS, _TEXT_COLUMNS, _FLAG_COLUMNS = 10, 8, 8
_SHAPES = ("aspect", "duration", "frames", "width", "height")
_LABELS = ("kind", "source", "format", "codec")
_TEXT_KINDS = ("VARCHAR", "VARCHAR[]")
# Square, 4:3, 3:2, 16:9 and their reverses each lie well inside a bar.
_ASPECT_EDGES = "0.01 0.2 0.3 0.4 0.47 0.53 0.61 0.7 0.78 0.86 0.95 1.05 1.16 1.28 1.42 1.63 1.9 2.15 2.5 3.3 5 100"
_LARGEST = 10**15

Histogram = dict[str, Any]


def histograms(db: Connection, query: Query, of_subset: bool) -> list[Histogram]:
    """Return the histograms of the columns in which a query's rows differ, or by which they are filtered.

    Each has `column`, `counts` and `missing`; and `values`, or `edges` (one more than counts) and their `unit`.
    """
    queried = QueriedRows(db, query.sql)
    if not queried.has_ids:  # the filters then choose the samples that the SQL reads
        queried = QueriedRows(db, "")
    elif not of_subset:
        hide_cut_videos(db, parse(db, as_statement(db, queried.narrowed(query))))
    filtered = [queried.find(chosen.column) for chosen in query.filters]
    columns = _columns(queried, filtered)
    values = [f"({queried.condition(chosen)}) AS kept{n}" for n, chosen in enumerate(query.filters)]
    for n, column in enumerate(columns):
        name, kind = as_written(column), queried.types[column]
        if kind != "BOOLEAN":
            finite = f"isfinite({name})" if kind in ("FLOAT", "DOUBLE") else "true"
            values.append(f"CASE WHEN {finite} THEN {queried.measure(column)} END AS number{n}")
        if kind in ("BOOLEAN", "VARCHAR"):
            short = "true" if kind == "BOOLEAN" or column in _LABELS else f"strlen({name}) <= {_CHOICE_CHARACTERS}"
            values.append(f"CASE WHEN {short} THEN {name} END AS label{n}")
    rows = f"SELECT {', '.join(values)} FROM {queried.table([*columns, *filtered])}"
    rows += f" WHERE {' AND '.join(['true', *query.conditions_on_id()])}"
    db.execute(f"CREATE TEMP TABLE _values AS FROM {guarded(rows)}")
    found = []
    for n, column in enumerate(columns):
        others = " AND ".join(["true", *(f"kept{at}" for at, other in enumerate(filtered) if other != column)])
        kind = queried.types[column]
        if kind == "BOOLEAN" or column in _LABELS or (kind == "VARCHAR" and _holds_labels(db, n, column)):
            counted = _count_values(db, f"label{n}", others)
        else:
            unit = "characters" if kind == "VARCHAR" else "entries" if kind.endswith("[]") else ""
            counted = _count_ranges(db, f"number{n}", others, column) | {"unit": unit}
        if counted.pop("varies") or column in filtered:
            found.append({"column": column, **counted})
    return sorted(found, key=lambda histogram: "values" in histogram)


def _columns(queried: QueriedRows, filtered: Sequence[str]) -> list[str]:
    """Return the columns to draw: first what the SQL computes, then fractions, which are mostly scores."""
    theirs = [name for name in queried.types if name.lower() not in BUILT_IN]
    usable = [name for name, kind in queried.types.items() if is_numeric(kind) or kind in (*_TEXT_KINDS, "BOOLEAN")]
    numbers = [name for name in theirs if is_numeric(queried.types[name]) and not name.lower().endswith("_id")]
    numbers = sorted(numbers, key=lambda name: (name in queried.lake, "INT" in queried.types[name]))[:_NUMBER_COLUMNS]
    theirs.sort(key=lambda name: name in queried.lake)
    flags = [name for name in theirs if queried.types[name] == "BOOLEAN"][:_FLAG_COLUMNS]
    texts = [name for name in theirs if queried.types[name] in _TEXT_KINDS][:_TEXT_COLUMNS]
    return [name for name in dict.fromkeys([*numbers, *_SHAPES, *flags, *_LABELS, *texts, *filtered]) if name in usable]


def _holds_labels(db: Connection, n: int, column: str) -> bool:
    """Tell whether a column of text is better shown by its values than by their lengths."""
    filled, short = db.execute(f"SELECT count(number{n}), count(label{n}) FROM _values").fetchall()[0]
    if not filled or short < filled:
        return False
    distinct = db.execute(f"SELECT count(DISTINCT label{n}) FROM _values").fetchall()[0][0]
    are_few, recur = distinct <= _CHOICES, distinct <= filled / 2
    return bool(are_few and recur if is_named_as_caption(column) else are_few or recur)


def _count_values(db: Connection, value: str, others: str) -> Histogram:
    rows = db.execute(
        f"SELECT {value}, count(*) FILTER ({others}) FROM _values GROUP BY 1 "
        f"ORDER BY {value} IS NULL DESC, count(*) DESC, 1 LIMIT {_CHOICES + 2}"
    ).fetchall()
    counts = dict(rows)
    missing, shown = counts.pop(None, 0), list(counts)[:_CHOICES]
    return {
        "values": shown,
        "counts": [counts[label] for label in shown],
        "missing": missing,
        "more": len(counts) > _CHOICES,
        "varies": len(rows) > 1,
    }


def _count_ranges(db: Connection, value: str, others: str, column: str) -> Histogram:
    # As text, the ends are the decimals that a 32-bit column compares equal to.
    least, most, mean, whole, gaps = db.execute(
        f"SELECT min({value})::VARCHAR, max({value})::VARCHAR, avg(least(greatest({value}::DOUBLE, 0), {_LARGEST})"
        f") FILTER ({value} IS NOT NULL), bool_and({value} = round({value})), count(*) > count({value}) FROM _values"
    ).fetchall()[0]
    edges = [] if least is None else _edges(Decimal(least), Decimal(most), mean, whole, column)
    bar = _bar_of(value, edges, 0, len(edges) - 1) if edges else "0"
    counts = dict(
        db.execute(
            f"SELECT CASE WHEN {value} IS NOT NULL THEN {bar} END, count(*) FROM _values WHERE {others} GROUP BY 1"
        ).fetchall()
    )
    return {
        "edges": edges,
        "counts": [counts.get(n, 0) for n in range(len(edges) - 1)],
        "missing": counts.get(None, 0),
        "whole": whole and column != "aspect",
        "varies": bool(edges) and (least != most or (gaps and column not in _SHAPES)),
    }


def _edges(least: Decimal, most: Decimal, mean: float, whole: bool, column: str) -> list[float]:
    """Return round numbers from at most `least` to above `most`, or none for numbers so large that they are names."""
    if max(-least, most) >= _LARGEST:
        return []
    aspects = list(map(Decimal, _ASPECT_EDGES.split()))
    if column == "aspect" and aspects[0] < least <= most < aspects[-1]:
        edges = [*aspects[:-1], max(aspects[-2], most.to_integral_value(ROUND_FLOOR)) + 1]
    elif least >= 0 and most > 20 * mean > 0 and most > _BARS:  # a long tail, as counts and durations have
        first = 0 if whole else most.adjusted() - 5
        edges = [Decimal(0), *(Decimal(step).scaleb(power) for power in range(first, 16) for step in (1, 2, 5))]
    else:
        wanted = max((most - least) / _BARS, abs(most) / 10**5 if not whole else Decimal(1), Decimal("1e-30"))
        step = next(
            candidate for digit in (1, 2, 5, 10) if (candidate := Decimal(digit).scaleb(wanted.adjusted())) >= wanted
        )
        start = (least / step).to_integral_value(ROUND_FLOOR) * step
        edges = [start + step * n for n in range(math.floor((most - start) / step) + 2)]
    kept = [pair for pair in pairwise(edges) if pair[1] > least and pair[0] <= most]
    return [int(edge) if edge == int(edge) else float(edge) for edge in (kept[0][0], *(high for _, high in kept))]


def _bar_of(value: str, edges: Sequence[float], first: int, stop: int) -> str:
    """Return SQL for the number of the bar that a value lies in, found by a binary search."""
    if stop - first == 1:
        return str(first)
    middle = (first + stop) // 2
    below, above = _bar_of(value, edges, first, middle), _bar_of(value, edges, middle, stop)
    return f"CASE WHEN {value} < {edges[middle]!r} THEN {below} ELSE {above} END"
