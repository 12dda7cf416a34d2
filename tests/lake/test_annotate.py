import json
import unicodedata

import polars as pl
import pyarrow as pa
import pytest
from fixtures import column, lake_of, write

import packlake
from packlake import PacklakeError

FILES = {"001.jpg": 1, "sub/café.jpg": 2, "c.jpg": 3, "c.txt": "kept"}
CLEAN = [("001.jpg", 5.5, "a, b"), ("c.jpg", None, "kept"), ("sub/café.jpg", 6.0, "é")]


@pytest.fixture
def lake(tmp_path):
    return lake_of(tmp_path, FILES)[0]


def result(lake):
    return lake.sql("SELECT key, score, caption FROM samples ORDER BY key").rows()


ROWS = {"key": ["001.jpg", "sub/café.jpg"], "score": [5.5, 6], "caption": ["a, b", "é"]}


@pytest.mark.parametrize("table", [ROWS, pl.DataFrame(ROWS, strict=False), pa.table(ROWS), pa.table(ROWS).to_pylist()])
def test_tables_in_memory_leave_media_alone(lake, tmp_path, table):
    packs = {path: path.stat().st_mtime_ns for path in (tmp_path / "lake/packs").rglob("*")}
    report = lake.annotate(table, on="key")
    assert result(lake) == CLEAN and (report.matched, report.changed, report.unmatched) == (2, 2, [])
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "lake/packs").rglob("*")} == packs
    again = lake.annotate(table, on="key")
    assert (again.changed, again.version) == (0, report.version)


@pytest.mark.parametrize(
    "content",
    [
        'key,score,caption\n001.jpg,5.5,"a, b"\nsub/café.jpg,6,é\n',
        '\ufeffKey , Score,CAPTION\r\n./001.jpg, 5.5,"a, b"\r\n\r\n,,\r\nsub\\café.jpg,6,é'.encode(),
        "sep=;\nScores of May\n\nkey;score;caption;\n001.jpg;5,5;a, b;\nsub/café.jpg;6;é;\n".encode("utf-8-sig"),
        ("key\tscore\tcaption\n001.jpg\t5.5\ta, b\n" + unicodedata.normalize("NFD", "sub/café.jpg") + "\t6\té").encode(
            "utf-16"
        ),
        '{"key": "001.jpg", "score": 5.5, "caption": "a, b"}\n\n{"key": "sub/café.jpg", "score": 6, "caption": "é"}\n',
        pa.table(ROWS).to_pylist(),
    ],
)
def test_files_as_people_save_them(lake, tmp_path, content):
    lake.annotate(write(tmp_path, {"scores.txt": content}) / "scores.txt", on="key")
    assert result(lake) == CLEAN


def test_parquet(lake, tmp_path):
    pl.DataFrame(ROWS, strict=False).write_parquet(tmp_path / "s.parquet")
    lake.annotate(tmp_path / "s.parquet", on="key")
    assert result(lake) == CLEAN


def test_cells_are_typed_only_where_nothing_is_lost(lake, tmp_path):
    text = "key,code,n,ok,odd,caption\n001.jpg,007,1,TRUE,15,12\nc.jpg,010,N/A,false,high,13\n"
    report = lake.annotate(write(tmp_path, {"s.csv": text}) / "s.csv", on="key")
    assert lake.sql("SELECT code, n, ok, odd, caption FROM samples WHERE code IS NOT NULL ORDER BY key").rows() == [
        ("007", 1, True, "15", "12"),
        ("010", None, False, "high", "13"),
    ]
    assert "'high'" in report.notes[0]
    for text, message in (("001.jpg;high", "'high' is not written"), ("001.jpg;1,234", "decimals or thousands")):
        with pytest.raises(PacklakeError, match=message):
            lake.annotate(write(tmp_path, {"s.csv": "key;n\n" + text}) / "s.csv", on="key")


def test_unmatched_rows_are_reported(lake):
    report = lake.annotate({"key": ["c.jpg", "zz.jpg", None], "score": [1, 2, 3]}, on="key")
    assert (report.matched, report.unmatched) == (1, ["zz.jpg", None])
    with pytest.raises(PacklakeError, match=r"None of.*such as 001, and the lake has 001\.jpg"):
        lake.annotate({"key": ["001"], "score": [1]}, on="key")


def test_ambiguous_rows_change_nothing(lake, tmp_path):
    assert lake.annotate({"key": ["c.jpg", "c.jpg"], "score": [1, 1]}, on="key").changed == 1
    packlake.ingest(tmp_path / "lake", write(tmp_path / "more", {"c.jpg": 3}))
    version = lake.version
    with pytest.raises(PacklakeError, match="several different rows"):
        lake.annotate({"key": ["001.jpg", "001.jpg"], "score": [1, 2]}, on="key")
    with pytest.raises(PacklakeError, match="Several samples"):
        lake.annotate({"key": ["c.jpg"], "score": [2]}, on="key")
    assert lake.version == version
    assert lake.annotate({"hash": [column(lake, "hash")["c.jpg"]], "score": [2]}, on="hash").matched == 2


def test_types_widen_but_never_change_kind(lake, tmp_path):
    packlake.ingest(tmp_path / "lake", write(tmp_path / "more", {"d.jpg": 4, "d.json": {"score": 1}}))
    lake.annotate({"key": ["c.jpg"], "score": [2.5]}, on="key")
    assert column(lake, "score") == {"001.jpg": None, "sub/café.jpg": None, "c.jpg": 2.5, "d.jpg": 1.0}
    assert pl.read_delta(str(tmp_path / "lake/index"))["score"].sum() == 3.5
    with pytest.raises(PacklakeError, match="number in the lake and text in the table"):
        lake.annotate({"key": ["c.jpg"], "score": ["12"]}, on="key")


def test_built_in_columns_cannot_be_set(lake):
    edited = lake.sql("SELECT * REPLACE ('new' AS caption, 5 AS height) FROM samples")
    report = lake.annotate(edited)
    assert report.columns == ["meta_height", "caption", "captions"] and "meta_height" in report.notes[0]
    assert lake.sql("SELECT DISTINCT height, meta_height, caption FROM samples").rows() == [(48, 5, "new")]


def test_only_the_files_with_changes_are_rewritten(lake, tmp_path):
    untouched = set(lake._snapshot.files)
    packlake.ingest(tmp_path / "lake", write(tmp_path / "more", {"d.jpg": 4}))
    lake.annotate({"key": ["d.jpg"], "score": [1]}, on="key")
    assert untouched < set(lake._snapshot.files) and column(lake, "score")["d.jpg"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,score\na,1\n", 'no column "key"'),
        ("key,score\nc.jpg,1,2\n", "3 cells"),
        ("key,a,A\nc.jpg,1,2\n", "2 columns named"),
        ("", "empty"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        ('{"key": "c.jpg", "x": 1}\n{"key": "001.jpg", "x": "a"}', 'row 2, "x" holds numbers'),
    ],
)
def test_unreadable_files(lake, tmp_path, content, message):
    with pytest.raises(PacklakeError, match=message):
        lake.annotate(write(tmp_path, {"s.csv": content}) / "s.csv", on="key")


@pytest.mark.parametrize("form", ["dicts", "array", "lines"])
def test_an_absent_key_leaves_the_value_and_null_clears_it(lake, tmp_path, form):
    lake.annotate(set={"score": "1", "caption": "'old'"})
    rows = [
        {"key": "001.jpg", "score": 2.5, "tags": ["new"], "width": 64},
        {"key": "c.jpg", "caption": None},
        {"key": "sub/café.jpg"},
    ]
    text = json.dumps(rows) if form == "array" else "\n".join(map(json.dumps, rows))
    report = lake.annotate(rows if form == "dicts" else write(tmp_path, {"a.json": text}) / "a.json", on="key")
    assert result(lake) == [("001.jpg", 2.5, "old"), ("c.jpg", 1, None), ("sub/café.jpg", 1, "old")]
    assert (report.changed, sorted(report.columns)) == (2, ["caption", "score", "tags"])
