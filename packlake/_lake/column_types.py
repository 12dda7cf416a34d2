"""The Arrow types of columns: telling them apart, and finding the type in which a lake stores some values."""

from __future__ import annotations

import pyarrow as pa

from packlake._errors import PacklakeError


def is_list(kind: pa.DataType) -> bool:
    """Tell whether a type is any of Arrow's lists."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_string(kind: pa.DataType) -> bool:
    """Tell whether a type is any of Arrow's strings."""
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_text(kind: pa.DataType) -> bool:
    """Tell whether a type can serve as a caption: a string, or a list of them."""
    return is_string(kind.value_type if is_list(kind) else kind)


def is_number(kind: pa.DataType) -> bool:
    """Tell whether a type is that of whole, floating-point or decimal numbers."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def holds_floats(kind: pa.DataType) -> bool:
    """Tell whether a stored type is a floating-point type, or a list or struct with one inside."""
    if pa.types.is_list(kind) or pa.types.is_struct(kind):
        return any(holds_floats(kind.field(number).type) for number in range(kind.num_fields))
    return pa.types.is_floating(kind)


def is_float_list(kind: pa.DataType) -> bool:
    """Tell whether a type is one that a column of vectors may be seen in."""
    return kind in (pa.list_(pa.float32()), pa.list_(pa.float64()))


def storable_type(name: str, kind: pa.DataType) -> pa.DataType:
    """Return the type in which Delta can hold the values of the column `name`, or refuse them."""
    types = pa.types
    if types.is_dictionary(kind):
        return storable_type(name, kind.value_type)
    if is_list(kind):
        return pa.list_(storable_type(name, kind.value_type))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, storable_type(name, field.type)) for field in kind])
    for matches, stored in (
        (is_string, pa.string()),
        (types.is_integer, pa.int64()),
        (types.is_float16, pa.float32()),
        (types.is_decimal, pa.float64()),
        (types.is_date, pa.date32()),
        (types.is_timestamp, pa.timestamp("us", tz="UTC")),
        (types.is_large_binary, pa.binary()),
        (types.is_binary_view, pa.binary()),
    ):
        if matches(kind):
            return stored
    if kind in (pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.binary()):
        return kind
    raise PacklakeError(f'Column "{name}" has the type {kind}, which a lake cannot hold. Cast it to a number or text.')


def is_unknown(kind: pa.DataType) -> bool:
    """Tell whether a type is that of nothing but nulls and empty lists."""
    return is_unknown(kind.value_type) if is_list(kind) else pa.types.is_null(kind)


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both without changing their meaning, or None if there is none."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if is_number(first) and is_number(second):
        return pa.float64()
    if is_list(first) and is_list(second) and (inner := common_type(first.value_type, second.value_type)):
        return pa.list_(inner)
    return None
