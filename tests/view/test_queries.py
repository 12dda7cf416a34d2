import pytest
from fixtures import lake_of
from view.client import HOSTILE, HOSTILE_COLUMN, TOGETHER, run_copied, viewing

pytestmark = TOGETHER

SCORES = {"column": "score", "low": 2, "high": 6.5}
IN_SCORES = "score >= 2 AND score < 6.5"


def ids(samples):
    return [sample["id"] for sample in samples]


@pytest.mark.parametrize(
    ("fields", "reference"),
    [
        ({}, "true ORDER BY id"),
        (
            {"sql": "where n < 9 OR n > 100 -- ends", "filters": [SCORES]},
            f"(n < 9 OR n > 100) AND {IN_SCORES} ORDER BY id",
        ),
        ({"sql": "@split_train", "sort": "width"}, "NOT holdout(hash, 0.1) ORDER BY width, id"),
        ({"sql": "n < 50;", "sort": "score", "descending": 1}, "n < 50 ORDER BY score DESC, id"),
        ({"sort": "_shuffled", "filters": [{"column": "even", "values": [True]}]}, "even ORDER BY shuffle(id)"),
        ({"sql": "n > 3 ORDER BY n DESC LIMIT 20", "filters": [SCORES]}, f"n >= 90 AND {IN_SCORES} ORDER BY n DESC"),
        ({"sql": "SELECT id FROM samples ORDER BY height;", "filters": [SCORES]}, f"{IN_SCORES} ORDER BY height, id"),
        ({"sql": "SELECT id, -n AS score FROM samples WHERE n < 9", "sort": "score"}, "n < 9 ORDER BY n DESC"),
        ({"filters": [{"column": HOSTILE_COLUMN, "low": 4, "high": 9}]}, "key = 'turned.jpg'"),
        ({"filters": [{"column": "caption", "values": [HOSTILE]}]}, "caption LIKE '<img%'"),
        ({"sql": 'regexp_matches("caption", \'^short \\d$\') OR key = \'"""\''}, "n < 10 ORDER BY id"),
        ({"sql": 'n < 3 AND n = "n"'}, "n < 3 ORDER BY id"),
        ({"search": 'WORD "long 1"', "sql": "n > 5"}, "n > 5 AND n::VARCHAR LIKE '1%' ORDER BY id"),
        ({"search": "'ran' $a$", "sql": "SELECT id FROM samples"}, "caption LIKE '<img%'"),
        (
            {"filters": [{"column": "codec", "values": ["gif", "mpeg4", None]}]},
            "codec IS DISTINCT FROM 'h264' ORDER BY id",
        ),
        ({"version": 1, "sql": "width > 60"}, "width > 60 AND source = 'photos' ORDER BY id"),
    ],
)
def test_the_page_and_its_python_give_the_same_rows(client, lake, fields, reference):
    expected = lake.sql(f"SELECT id FROM samples WHERE {reference}")["id"].to_list()
    assert expected and ids(client.samples(**fields)) == expected
    assert run_copied(client.json("/page", **fields)["python"])["id"].to_list() == expected


def test_sql_without_ids_gives_a_table(client):
    sql = "SELECT kind, count(*) AS n, NULL AS n FROM samples GROUP BY kind ORDER BY kind"
    answer = client.json("/page", sql=sql)
    assert answer["rows"] == [["image", "114", None], ["tensor", "1", None], ["video", "4", None]]
    assert run_copied(answer["python"]).row(0)[:2] == ("image", 114)
    endless = client.json("/page", sql="FROM range(100_000_000_000)")
    assert len(endless["rows"]) == 500 and endless["more"]


def test_a_table_heeds_the_filters_and_the_search(client):
    fields = {"sql": "SELECT even, count(*) FROM samples GROUP BY even ORDER BY even DESC;", "filters": [SCORES]}
    answer = client.json("/page", search='"short 1"', **fields)
    assert answer["rows"] == [["true", "4"], ["false", "4"]]  # 12 to 15, and 102 to 105
    assert run_copied(answer["python"]).rows() == [(True, 4), (False, 4)]
    totals = {one["column"]: sum(one["counts"]) for one in client.json("/histograms", **fields)["histograms"]}
    assert (totals["score"], totals["even"]) == (110, 44)


def test_numbers_are_shown_with_the_digits_that_they_have(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    lake.annotate(set={"near": "5.49999999::DOUBLE", "tenth": "0.1::FLOAT", "pair": "[0.1::FLOAT, 16777216]"})
    with viewing(lake) as client:
        shown = {name: text for name, text, _ in client.json("/sample", id="in/a.jpg")["columns"]}
        assert (shown["near"], shown["tenth"], shown["pair"]) == ("5.49999999", "0.1", "[0.1, 16777216.0]")
        assert [client.samples(sort=name)[0]["sorted_by"] for name in ("near", "tenth")] == ["5.49999999", "0.1"]


def test_computed_columns_are_shown(client):
    sql = "SELECT * REPLACE (upper(caption) AS caption), n * 2 AS twice FROM samples WHERE n = 4"
    (sample,) = client.samples(sql=sql, sort="twice")
    assert (sample["caption"], sample["sorted_by"]) == ("SHORT 4", "8")
    assert dict(sample["computed"]) == {"caption": "SHORT 4", "twice": "8"}


def test_a_page_past_the_end_is_the_last(client):
    answer = client.json("/page", page=99)
    assert (answer["page"], answer["first"], len(answer["samples"])) == (2, 100, 19)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sql": "scoer > 1"}, 'Did you mean "score"?'),
        ({"sql": "score >"}, "does not parse"),
        ({"sql": "random() < 0.5"}, "shuffle(id)"),
        ({"sql": "SELECT id FROM samples, range(1_000_000_000_000) WHERE false UNION ALL SELECT 'x'"}, "no samples of"),
        ({"sql": "SELECT id FROM samples, range(2)"}, "more than once"),
        ({"sql": "(" * 400 + "n" + "+1)" * 400 + " = 'x'"}, "SQL"),
        ({"sort": "gone"}, 'no column "gone"'),
        ({"filters": [{"column": "n", "low": "0 OR true", "high": 1}]}, "damaged"),
        ({"filters": [{"column": "media", "low": 0, "high": 1}]}, "no range"),
        ({"filters": {"n": 1}}, "damaged"),
        ({"page": "-1"}, "whole number"),
        ({"version": 99}, "no version 99"),
    ],
)
def test_errors_are_sentences(client, fields, message):
    assert message in client.error("/page", **fields)


def test_every_bar_counts_the_rows_that_a_click_on_it_selects(client, lake):
    histograms = {one["column"]: one for one in client.json("/histograms")["histograms"]}
    assert {"score", "narrow", "odds", "aspect", "duration", "caption", "kind", "even"} <= histograms.keys()
    rows = lake.sql("FROM samples").to_dicts()
    for name, histogram in histograms.items():
        assert sum(histogram["counts"]) + histogram["missing"] == len(rows), name
        values = [row[name] for row in rows if row[name] is not None]
        if "values" in histogram:
            assert histogram["counts"] == [values.count(value) for value in histogram["values"]]
            continue
        numbers = [len(value) if histogram["unit"] else round(value, 6) for value in values]
        bars = zip(histogram["edges"], histogram["edges"][1:], strict=False)
        assert histogram["counts"] == [sum(low <= one < high for one in numbers) for low, high in bars], name
    assert histograms["codec"]["values"] == ["h264", "gif", "mpeg4"]
    assert histograms["likes"]["edges"][:5] == [0, 1, 2, 5, 10]  # one outlier does not squeeze the rest into a bar
    for name, at in (("narrow", 7), ("aspect", 0), ("caption", 1)):
        low, high = histograms[name]["edges"][at : at + 2]
        clicked = client.json("/page", filters=[{"column": name, "low": low, "high": high}])
        assert clicked["count"] == histograms[name]["counts"][at]
    assert client.json("/page", filters=[{"column": "odds"}])["count"] == histograms["odds"]["missing"] == 11


def test_a_histogram_heeds_every_filter_but_its_own(client):
    found = client.json("/histograms", sql="SELECT id, n * 2 AS twice FROM samples WHERE n < 50", filters=[SCORES])
    totals = {one["column"]: sum(one["counts"]) for one in found["histograms"]}
    assert (totals["score"], totals["twice"], totals["aspect"]) == (50, 20, 20)
    assert client.json("/histograms", sql="false")["histograms"] == []


def test_many_columns_of_text_crowd_out_no_flag_and_nothing_computed(client):
    texts = ", ".join(f"key || {n} AS text{n}" for n in range(8))
    found = client.json("/histograms", sql=f"SELECT *, {texts} FROM samples")["histograms"]
    assert {"even", "text0", "text7"} <= {one["column"] for one in found}


def test_versions_are_listed_with_their_tags(client, lake):
    answer = client.json("/lake", version="photos")
    assert [one["version"] for one in answer["versions"]] == list(range(lake.version, -1, -1))
    assert [one["version"] for one in answer["versions"] if one["tags"] == ["photos"]] == [answer["version"]] == [1]
    assert client.json("/page", version=0)["total"] == 0
