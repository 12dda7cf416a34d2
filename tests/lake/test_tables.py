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
from packlake._lake.edit.delimited import guard_formula, read_delimited
from packlake._lake.edit.numbers import typed_cells
from packlake._lake.edit.tables import read_table
from packlake._media.json_text import json_values, parse_json
from packlake._media.text import decode_text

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
    assert typed_cells("n", pa.chunked_array([["1.200", "5.125"]]), notes).to_pylist() == [1.2, 5.125] and not notes
    assert typed_cells("n", pa.chunked_array([["1.234", "3"]]), notes).to_pylist() == [1.234, 3] and "1.234" in notes[0]
    with pytest.raises(PacklakeError, match="decimals or thousands"):
        typed_cells("n", pa.chunked_array([["1.200", "3"]]), notes)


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


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9.5", "#DIV/0!", "#NAME?", "Err:502", "10.5"], [9.5, None, None, None, 10.5]),
        (["950", "1 200", "1\u202f300", "1,200,000"], [950, 1200, 1300, 1200000]),
        (["5,5", "1.200,25", "1 200"], [5.5, 1200.25, 1200]),
        (["5.5", "1,200.25"], [5.5, 1200.25]),
        (["555 123 456", "555 123 457"], ["555 123 456", "555 123 457"]),
        (["8", "10", "XL"], ["8", "10", "XL"]),
        (["1.5", "2.5", "1.2.3"], ["1.5", "2.5", "1.2.3"]),
        (["12345", "01234"], ["12345", "01234"]),
        (["9.5", "10.5", "high"], "Row 3.*'high'"),
        (["9.5", "10.5", "5,5"], "Row 3.*'5,5'"),
        ([*"123456789", "?"], "Row 10"),
    ],
)
def test_odd_cells_among_numbers(cells, expected):
    if isinstance(expected, str):
        with pytest.raises(PacklakeError, match=expected):
            typed_cells("n", pa.chunked_array([cells]), [])
    else:
        assert typed_cells("n", pa.chunked_array([cells]), []).to_pylist() == expected


def test_text_among_the_numbers_of_json():
    assert read_table([{"x": value} for value in (9.5, "5.5", "n/a", 2)]).table["x"].to_pylist() == [9.5, 5.5, None, 2]


@pytest.mark.parametrize(
    ("content", "cause"), [("```json\n{}\n```", "fence"), ('{"a": 1 // one\n}', "comment"), ('{"a": 1,}', "comma")]
)
def test_json_that_is_refused_is_told_the_cause(content, cause):
    with pytest.raises(BadSample, match=cause):
        parse_json(content)


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("captions", [['"open', "plain", 'closed"'], ['"Hi" she said', '5" nail'], ['"', '"', '"a']])
def test_a_stray_quote_swallows_no_rows(delimiter, captions):
    lines = [f"{number}.jpg{delimiter}{caption}" for number, caption in enumerate(captions)]
    assert read_delimited("\n".join([f"key{delimiter}x", *lines]), None)["x"].to_pylist() == captions
