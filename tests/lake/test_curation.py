import pytest
from fixtures import column, counts, photo_lake

import packlake
from packlake import PacklakeError


@pytest.fixture
def lake(tmp_path):
    lake = photo_lake(tmp_path, 4)

    def packs():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "lake/packs").rglob("*.parquet")}

    before = packs()
    yield lake
    assert packs() == before


def values(lake, name):
    return lake.sql(f"SELECT {name} FROM samples ORDER BY id")[name].to_list()


def test_delete_shows_the_count_and_asks(lake, cli, tmp_path):
    command = ("delete", tmp_path / "lake", "--where", "n < 2")
    assert "Delete 2 of 4 samples" in cli(*command, input="n\n", code=1).stderr
    assert "--yes" in cli(*command, code=1).stderr and len(lake.select()) == 4
    assert "2 samples deleted" in cli(*command, input="y\n").stdout and values(lake, "n") == [2, 3]
    version = lake.version
    assert "0 samples deleted" in cli(*command).stdout and lake.version == version
    report = packlake.ingest(tmp_path / "lake", tmp_path / "photos")
    assert (counts(report), report.deleted) == ((0, 0, 2), 2)


def test_delete_by_a_query_or_a_list(lake):
    assert lake.delete("SELECT id FROM samples ORDER BY n DESC LIMIT 1").deleted == 1
    assert lake.delete("id IN (FROM bad)", tables={"bad": ["photos/000.jpg", "nothing"]}).deleted == 1
    for where, message in (("", "true"), (None, "true"), ("SELECT n FROM samples", "id column"), ("m = 1", "not in")):
        with pytest.raises(PacklakeError, match=message):
            lake.delete(where)
    assert values(lake, "n") == [1, 2]


def test_columns_from_sql(lake, cli, tmp_path):
    report = lake.annotate(set={"area": "width * height", "Caption": "upper(caption) -- loud"}, where="n >= 2")
    assert (report.matched, report.changed, report.columns) == (2, 2, ["area", "caption"])
    assert values(lake, "area") == [None, None, 56 * 56, 96 * 40] and values(lake, "caption")[1:3] == [
        "short 1",
        "SHORT 2",
    ]
    assert lake.annotate(set={"area": "width * height"}, where="n >= 2").changed == 0
    cli("annotate", tmp_path / "lake", "--set", "n=n / 2", "--set", "place=rank() OVER (ORDER BY n DESC)")
    assert values(lake, "n") == [0, 0.5, 1, 1.5] and values(lake, "place") == [4, 3, 2, 1]
    lake.annotate(set={"caption": "NULL", "captions": "[caption, 'more']"}, where="n = 0")
    assert values(lake, "caption")[0] is None and values(lake, "captions")[0] == ["short 0", "more"]
    lake.annotate(
        set={"x": "(SELECT x FROM t WHERE t.id = samples.id)"}, tables={"t": {"id": ["photos/001.jpg"], "x": [5]}}
    )
    assert values(lake, "x") == [None, 5, None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"width": "1"}}, "packlake's own"),
        ({"set": {"n": "'text'"}}, "integer in the lake"),
        ({"set": {"x": "unnest([1, 2])"}}, "several values"),
        ({"set": {"x": "1), (2"}}, "one value"),
        ({"set": {"x": "1); DROP VIEW samples; SELECT (1"}}, "only read"),
        ({"set": {"x": "media"}}, "stored files"),
        ({"set": {"x": 1}}, "SQL text"),
        ({"set": {"x": "1"}, "drop": "n"}, "one of three"),
        ({"drop": "n", "where": "n = 1"}, "go with set"),
        ({"drop": "caption"}, "set it to NULL"),
        ({"drop": ["n", "scor"]}, 'Did you mean "score"'),
        ({"drop": "id"}, "can be dropped"),
    ],
)
def test_refusals_change_nothing(photos, options, message):
    version = photos.version
    with pytest.raises(PacklakeError, match=message):
        photos.annotate(**options)
    assert photos.version == version


def test_a_dropped_column_does_not_come_back(lake, cli, tmp_path):
    cli("annotate", tmp_path / "lake", "--drop", "Score")
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "photos")) == (0, 0, 4)
    assert "score" not in lake.sql("FROM samples").columns
    lake.annotate({"id": ["photos/001.jpg"], "score": ["high"]})
    assert list(column(lake, "score").values()) == [None, "high", None, None]
