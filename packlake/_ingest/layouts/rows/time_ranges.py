"""Rows that name stretches of a video: a start and an end, or a list of ranges with lists of captions beside it."""

from __future__ import annotations

import ast
import datetime
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from packlake._errors import BadSample, counted, listed
from packlake._ingest.find.field_names import CAPTION_NAMES, plain_name, renamed
from packlake._ingest.find.items import Settings
from packlake._ingest.find.names import VIDEO_EXTENSIONS, split_name
from packlake._ingest.find.sidecars import MAX_SIDECAR_BYTES
from packlake._lake.ranges import TimeRange

RANGE_LIST_NAMES = ("timestamp", "clips")
"""What Panda-70M and video2dataset call a row's list of ranges."""
_CLOCK = re.compile(r"(?:0 days )?(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)", re.ASCII)
_SECONDS = re.compile(r"([-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?) ?s?", re.ASCII | re.IGNORECASE)
_NO_VALUE = ("", "nan", "null", "none")


class RangeOfRow(NamedTuple):
    """One of the samples that a row gives."""

    values: dict[str, Any]
    """The fields that it has in place of the row's. None removes one."""
    times: TimeRange | None
    """None for the whole file, or if there is a `fault`."""
    label: str
    """What follows the file's key in the sample's."""
    fault: str | None = None


def ranges_of(values: Mapping[str, Any], settings: Settings) -> list[RangeOfRow] | None:
    """Return the ranges that a row names, or None if it is an ordinary row. A faulty one has its `fault`.

    A list of pairs under one of `RANGE_LIST_NAMES` counts without an option that names it.
    """
    if not settings.range_fields and values.keys().isdisjoint(RANGE_LIST_NAMES):
        return None
    names = {plain_name(str(name)): name for name in values}
    try:
        if named := settings.range_fields:
            if lacking := [option for option, field in named.items() if plain_name(field) not in names]:
                raise BadSample(f'it has no "{named[lacking[0]]}", which {lacking[0]} names; it has {listed(values)}')
            return list(
                _ranges(values, {option: names[plain_name(field)] for option, field in named.items()}, settings)
            )
        for name in (names[plain] for plain in RANGE_LIST_NAMES if plain in names):
            if not renamed(name, settings.rename) and _is_list_of_pairs(_as_list(values[name])):
                return list(_ranges(values, {"--ranges": name}, settings))
    except BadSample as error:
        return [RangeOfRow({}, None, "#?", str(error))]
    return None


def unused_times(rows: Sequence[Mapping[str, Any]], settings: Settings) -> str | None:
    """Return a note if a manifest's first rows look like ranges, and --start or --end has been forgotten."""
    named = settings.range_fields
    fields = {plain_name(str(name)): name for row in rows for name in row}
    pairs = ((start, start.replace("start", "end", 1)) for start in fields if "start" in start and "frame" not in start)
    start, end = next(((fields[start], fields[end]) for start, end in pairs if end in fields), (None, None))
    if start is None or "--ranges" in named or len(named) > 1:
        return None
    texts = ({value for value in row.values() if isinstance(value, str)} for row in rows)
    videos = [text for cell in texts for text in cell if split_name(text)[1] in VIDEO_EXTENSIONS]
    if not named and len(set(videos)) == len(videos):  # clips that are cut already often keep their times
        return None
    unused = listed([name for option, name in (("--start", start), ("--end", end)) if option not in named])
    return f"Not used to cut the videos: {unused}. For a sample of each row's range, give --start {start} --end {end}."


def parse_time(value: Any) -> float | None:
    """Return the seconds that a number, a duration or a text such as 01:02:03.500 means; None for an empty value."""
    if value is None or value != value or (isinstance(value, str) and value.strip().lower() in _NO_VALUE):
        return None
    seconds, text = math.nan, str(value).strip()
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, float | Decimal):
        seconds = float(value)
    elif found := _SECONDS.fullmatch(text):
        seconds = float(found[1].replace(",", "."))
    elif (found := _CLOCK.fullmatch(text)) and not (found[1] and float(found[2]) >= 60):
        seconds = 3600 * float(found[1] or 0) + 60 * float(found[2]) + float(found[3].replace(",", "."))
    if not math.isfinite(seconds):
        raise BadSample(f"{text[:40]!r} is no time; write seconds, or HH:MM:SS.mmm")
    return round(seconds, 6) + 0.0  # without the sign of -0.0


def _ranges(values: Mapping[str, Any], fields: Mapping[str, str], settings: Settings) -> Iterator[RangeOfRow]:
    """Yield a row's ranges. `fields` has the name of the field that each option stands for."""
    start, end = fields.get("--start"), fields.get("--end")
    if name := fields.get("--ranges") or (start == end and start):
        pairs = _as_list(values[name])
        if pairs and not any(isinstance(entry, list | tuple) for entry in pairs):
            yield _range(pairs, {name: None}, "start_seconds", "end_seconds")
            return
        if not pairs:
            raise BadSample(f'its "{name}" is no list of ranges, such as [[0, 1.5], ["0:00:04", "0:00:07.250"]]')
        used, start, end = {name}, "start_seconds", "end_seconds"
    else:
        sides = [values[field] if field else None for field in (start, end)]
        starts, ends = map(_as_list, sides)
        if not (starts and ends):
            yield _range(sides, {}, start, end)
            return
        if len(starts) != len(ends):
            raise BadSample(f'it has {counted(len(starts), "start")} in "{start}" and {len(ends)} ends in "{end}"')
        pairs, used = list(zip(starts, ends, strict=True)), set()
    lists = {name: found for name, value in values.items() if name not in used and (found := _as_list(value))}
    for name, found in lists.items():
        is_caption = (renamed(name, settings.rename) or plain_name(name)) in (*CAPTION_NAMES, "captions")
        if is_caption and len(found) != len(pairs) > 1:
            raise BadSample(f'it has {len(pairs):,} ranges, and {counted(len(found), "caption")} in "{name}"')
    for place, pair in enumerate(pairs):
        entries = {name: found[place] for name, found in lists.items() if len(found) == len(pairs)}
        yield _range(pair, dict.fromkeys(used) | entries, start, end)


def _range(pair: Any, values: dict[str, Any], start_field: str | None, end_field: str | None) -> RangeOfRow:
    """Return one range, whose times go to the two fields as seconds."""
    try:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadSample(f"its range {str(pair)[:60]} is no pair of a start and an end")
        start, end = map(parse_time, pair)
        if (start or 0) < 0:
            raise BadSample(f"its range starts at {start:.10g} s, before its video does")
        if end is not None and end <= (start or 0):
            raise BadSample(f"its range ends at {end:.10g} s, which is not after its start at {start or 0:.10g} s")
    except BadSample as error:
        written = "-".join("" if time is None else str(time) for time in _as_list(pair) or ())
        return RangeOfRow(values, None, f"#{written[:60]}?", str(error))
    values = values | {field: time for field, time in ((start_field, start), (end_field, end)) if field}
    times = None if start is None and end is None else TimeRange(start or 0.0, end)
    return RangeOfRow(values, times, str(times or ""))


def _as_list(value: Any) -> list[Any] | None:
    """Return a list, also one that a CSV holds as JSON or as Python prints it. None for any other value."""
    if isinstance(value, str) and value.lstrip().startswith("[") and len(value) <= MAX_SIDECAR_BYTES:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    return list(value) if isinstance(value, list | tuple) else None


def _is_list_of_pairs(entries: list[Any] | None) -> bool:
    return bool(entries) and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries or ())
