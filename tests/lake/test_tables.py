import csv
import io
import json
from contextlib import suppress

import pyarrow as pa
import pytest
from fixtures import write
from hypothesis import given
from hypothesis import strategies as st

from packlake._errors import BadSample, PacklakeError
from packlake._lake.edit.delimited import guard_formula, read_delimited, typed
from packlake._lake.edit.tables import read_table
from packlake._media.text import decode_text, json_values, parse_json

ROWS = [{"key": "007", "x": 1}, {"key": "8", "x": 2}]
CELLS = st.text(st.sampled_from("ab1 ,;\t\n\"'=é"), min_size=1, max_size=8).filter(lambda cell: cell == cell.strip())


@pytest.mark.parametrize("document", [ROWS, {"count": 2, "rows": ROWS}, {"key": ["007", "8"], "x": [1, 2]}])
def test_shapes_of_json(tmp_path, document):
    assert read_table(write(tmp_path, {"t.json": document}) / "t.json").table.to_pylist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"key": "a", "x": 1, "x": 2}', '"x" twice'),
        ('{"key": "a", "x": 1.5}\n{"key": "b", "x": true}', "one type"),
        ('{"key": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
        ('{"key": ["a", "b"], "x": [1]}', "differ in length"),
        ("\n".join(json.dumps({f"f{n}": 1}) for n in range(1001)), "limit is 1,000"),
        ("key,caption\na.jpg,a cat\0\n", "NUL"),
    ],
    ids=range(6),
)
def test_nothing_is_dropped_or_retyped_in_silence(tmp_path, content, message):
    with pytest.raises(PacklakeError, match=message):
        read_table(write(tmp_path, {"t.txt": content}) / "t.txt")


def test_a_point_that_may_mark_thousands():
    notes = []
    assert typed("n", pa.chunked_array([["1.200", "5.125"]]), notes).to_pylist() == [1.2, 5.125] and not notes
    assert typed("n", pa.chunked_array([["1.234", "3"]]), notes).to_pylist() == [1.234, 3] and "1.234" in notes[0]
    with pytest.raises(PacklakeError, match="decimals or thousands"):
        typed("n", pa.chunked_array([["1.200", "3"]]), notes)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t"), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_what_the_csv_module_writes_reads_back(rows, delimiter, encoding):
    sheet = io.StringIO()
    csv.writer(sheet, delimiter=delimiter).writerows([["Title"], ["Key", "x"], *(map(guard_formula, r) for r in rows)])
    table = read_delimited(decode_text(sheet.getvalue().encode(encoding)), ["key"])
    assert [tuple(row.values()) for row in table.to_pylist()] == rows


@given(st.text(st.sampled_from('key,;"\n{}[]:1 \0\ufeff'), max_size=30).map(str.encode) | st.binary(max_size=30))
def test_any_bytes_are_read_or_refused(data):
    with suppress(BadSample):
        text = decode_text(data)
        with suppress(BadSample):
            assert read_delimited(text, None).num_columns
        assert [parse_json(text)] == list(json_values(text))
