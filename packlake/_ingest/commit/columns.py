"""Fitting samples' values into the lake's columns, whose types may have to widen."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from packlake._errors import BadSample
from packlake._ingest.check.fields import ImpliedName
from packlake._ingest.find.field_names import NestedName
from packlake._lake import schema as rules
from packlake._lake.column_types import common_type, is_list, is_number, is_unknown
from packlake._lake.edit.computations.columns import owner_of
from packlake._lake.edit.numbers import number_in
from packlake._lake.index.edit import IndexEdit

_SCALARS = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_TEXTS = pa.list_(pa.string())
# Fields that differ from sample to sample must not make columns without end. The rest share one column of JSON.
OVERFLOW = "other_fields"
_MOST_COLUMNS = 300
_MOST_PER_OBJECT = 64
_EXACT_IN_FLOAT = 2**53


class ColumnFitter:
    """Finds a column for each value of one commit's samples, and keeps the schema that they need.

    A column that this run `created` turns into text if it must. An older one keeps its kind: queries rely on it.
    """

    def __init__(self, schema: pa.Schema, created: set[str]) -> None:
        self.created = set(created)
        self.notes: dict[str, str] = {}
        self._schema = schema
        self._huge: set[str] = set()
        self._full_objects: set[str] = set()
        self._kinds: dict[str, Counter[type]] = defaultdict(Counter)
        self._types = {field.name: rules.as_seen(field).type for field in schema}
        self._spellings = {name.lower(): name for name in schema.names}
        self._owners = {field.name.lower(): owner.lower() for field in schema if (owner := owner_of(field))}
        """Computed column → the name of its computation, both in lower case."""
        self._marks: dict[str, dict[bytes, bytes]] = {}
        """The field metadata of the computed columns that come from another lake, and are new here."""

    @property
    def schema(self) -> pa.Schema:
        """The lake's schema, with the columns added and widened for all that has been admitted."""
        schema = self._schema
        for name, kind in self._types.items():
            if name not in schema.names or rules.as_seen(schema.field(name)).type != kind:
                schema = rules.with_column(schema, name, kind)
            if name in self._marks:
                schema = schema.set(schema.get_field_index(name), schema.field(name).with_metadata(self._marks[name]))
        return schema

    def expect(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Count the kinds of the values that are about to be admitted, so that "n/a" may come before its numbers."""
        for values in rows:
            for field, value in values.items():
                self._kinds[field.lower()][type(value)] += 1

    def admit(
        self, name: str, values: dict[str, Any], declared: Mapping[str, pa.Field] | None = None
    ) -> dict[str, Any]:
        """Return the values under the lake's spelling of each column. A sample that does not fit changes nothing.

        `declared` has the columns of the lake that the sample comes from. What is computed there is so here too.
        """
        spelled, types, left_over, computed = {}, {}, {}, {}
        room = (rules.MAX_COLUMNS if declared else _MOST_COLUMNS) - len(self._types)
        for field, value in values.items():
            theirs = declared.get(field) if declared else None
            owner = (owner_of(theirs) or "").lower() if theirs else ""
            if self._owners.get((given := field).lower(), owner) != owner:  # the next computation would overwrite it
                field, owner = f"meta_{field}", ""
                while field.lower() in self._owners.keys() | {other.lower() for other in values}:
                    field = f"meta_{field}"
                self.notes[given] = f'"{given}" is a computed column, so that field is stored as "{field}".'
            column = self._spellings.get(field.lower(), str(field))
            if isinstance(given, ImpliedName) and not self._has_room_for(column, value):
                self.notes[column] = f'"{column}" holds values of another kind, so it is not set from folder names.'
                continue
            if isinstance(value, str):
                value = self._among_numbers(column, value)
            kind = theirs.type if theirs and value is values[given] else _type_of(value)
            if theirs and owner and column not in self._types:
                computed[column] = owner, theirs.metadata
            if isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT:
                self._huge.add(column)
            if column in self._types:
                types[column] = self._widened(name, column, kind, value)
            elif is_unknown(kind):
                continue
            elif not rules.is_locator(kind) and (room <= 0 or self._is_crowded(field)):
                left_over[column] = value
                continue
            else:
                types[column] = kind
                room -= 1
            spelled[column] = value
        if left_over:
            given_overflow = {OVERFLOW: spelled[OVERFLOW]} if spelled.get(OVERFLOW) is not None else {}
            spelled[OVERFLOW], types[OVERFLOW] = json.dumps(given_overflow | left_over, ensure_ascii=False), pa.string()
            self.notes[OVERFLOW] = f'The fields vary too much for a column each. The rest are JSON in "{OVERFLOW}".'
        new = types.keys() - self._types.keys()
        if len(self._types) + len(new) > rules.MAX_COLUMNS:
            raise BadSample(f"its fields would take the lake past {rules.MAX_COLUMNS} columns; nest them in one field")
        for column in computed.keys() & new:
            self._owners[column.lower()], self._marks[column] = computed[column]
        self.created |= new
        self._types |= types
        self._spellings |= {column.lower(): column for column in new}
        return spelled

    def reserve(self, name: str) -> None:
        """Add a text column of packlake's own, if the lake lacks it."""
        self._types.setdefault(name, pa.string())

    def table(self, edit: IndexEdit, rows: list[dict[str, Any]]) -> pa.Table:
        """Return the rows as the edit stores them. A vector may be a list, or the locator that it has already."""
        schema = edit.schema
        arrays = []
        for name, kind in zip(schema.names, schema.types, strict=True):
            values = [row.get(name) for row in rows]
            if rules.is_vector(schema.field(name)):
                seen, ids = self._types[name], pa.table({"id": [row["id"] for row in rows]})
                lists = pa.array(
                    [_converted(value, seen) if isinstance(value, list) else None for value in values], seen
                )
                stored = edit.store_vectors(ids, pa.table({name: lists}))[name].to_pylist()
                values = [new or old for new, old in zip(stored, values, strict=True)]
            fits = name in rules.SCHEMA.names and name not in rules.CAPTION_COLUMNS and not pa.types.is_floating(kind)
            arrays.append(pa.array(values if fits else [_converted(value, kind) for value in values], kind))
        return pa.table(arrays, schema=schema)

    def _has_room_for(self, column: str, value: Any) -> bool:
        """Tell whether the column, as it is or as the samples' own fields will make it, can hold the value."""
        if column not in self._types:
            return not (isinstance(value, str) and self._numbers_expected(column))
        return self._types[column] == pa.string() or bool(common_type(self._types[column], _type_of(value)))

    def _numbers_expected(self, column: str) -> int:
        kinds = self._kinds[column.lower()]
        return kinds[int] + kinds[float]

    def _among_numbers(self, column: str, text: str) -> Any:
        """Read a text for a column of numbers: "5.5" is one and "n/a" is null. A word among fractions is refused."""
        numbers, kinds = self._numbers_expected(column), self._kinds[column.lower()]
        if not (is_number(self._types[column]) if column in self._types else numbers):
            return text
        try:
            return number_in(column, text)
        except BadSample:
            held_fractions = column in self._schema.names and self._schema.field(column).type == pa.float64()
            if held_fractions or (kinds[float] and kinds[str] <= numbers):
                raise
        return text

    def _is_crowded(self, field: str) -> bool:
        """Tell whether the object that a field lay in has all the columns that it may get."""
        if not isinstance(field, NestedName):
            return False
        if field.parent not in self._full_objects:
            if sum(name.startswith(f"{field.parent}_") for name in self._types) < _MOST_PER_OBJECT:
                return False
            self._full_objects.add(field.parent)
        return True

    def _widened(self, name: str, column: str, kind: pa.DataType, value: Any) -> pa.DataType:
        """Return the type that a column needs for one more value, or raise `BadSample`. `name` is the sample's."""
        have = self._types[column]
        merged = common_type(have, kind)
        if merged and not (merged == pa.float64() and column in self._huge):
            return merged
        if have == _TEXTS and kind == pa.string():
            return have
        can_be_text = have == pa.string() or (column in self.created and not is_list(have))
        if not can_be_text or rules.is_locator(have) or rules.is_locator(kind):
            raise BadSample(
                f'its field "{column}" is {rules.describe_type(kind)}, '
                f"and in the lake it is {rules.describe_type(have)}; "
                "mend the value, or store the field elsewhere with --rename"
            )
        self.notes.setdefault(
            column,
            f'"{column}" is stored as text, because it is {rules.describe_type(kind)} in {name} '
            f"({_converted(value, pa.string())[:40]}) and {rules.describe_type(have)} in other samples.",
        )
        return pa.string()


def _type_of(value: Any) -> pa.DataType:
    if isinstance(value, dict):
        return rules.LOCATOR
    if not isinstance(value, list):
        return _SCALARS[type(value)]
    kinds = {_type_of(entry) for entry in value if entry is not None}
    return pa.list_(pa.float64() if len(kinds) > 1 else next(iter(kinds), pa.null()))


def _converted(value: Any, kind: pa.DataType) -> Any:
    """Return a value as a column of this type holds it."""
    if isinstance(value, str):
        return [value] if kind == _TEXTS else value
    if value is None or (isinstance(value, dict) and kind != pa.string()):
        return value
    if kind == pa.string():
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list):
        return [
            _converted(entry, kind.value_type) for entry in value if entry is not None or not rules.is_locator(kind)
        ]
    return float(value) if pa.types.is_floating(kind) else value
