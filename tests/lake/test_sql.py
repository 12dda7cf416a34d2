import hashlib
import math
import pickle
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pytest
from fixtures import ROOT, SIZES, encoded, lake_of, picture, plain_index

import packlake
from packlake import Buckets, PacklakeError
from packlake._lake.sql import selecting
from packlake._plan.buckets import assign_buckets


def numbers(selection):
    return [int(name[7:10]) for name in selection.to_polars()["id"]]


@pytest.mark.parametrize(
    "predicate",
    [
        "score >= 5.5 AND aspect BETWEEN 0.5 AND 2",
        "caption LIKE '%1%' -- a comment",
        "(SELECT max(score) FROM samples) = score",
        "WHERE n % 3 = 0;",
    ],
)
def test_a_predicate_selects_what_plain_duckdb_does(photos, predicate):
    with duckdb.connect() as db:
        db.register("samples", plain_index(photos).to_arrow())
        expected = db.sql(f"SELECT id FROM samples WHERE {predicate.removeprefix('WHERE')}").fetchall()
    assert photos.select(predicate).to_polars()["id"].to_list() == sorted(row[0] for row in expected) != []


def test_id_settles_ties_at_every_level(photos):
    assert numbers(photos.select("SELECT * FROM samples ORDER BY score DESC LIMIT 6")) == [9, 19, 29, 39, 8, 18]
    assert numbers(photos.select("id IN (SELECT id FROM samples ORDER BY score DESC LIMIT 2)")) == [9, 19]
    assert numbers(photos.select("FROM samples QUALIFY row_number() OVER (ORDER BY score) <= 2")) == [0, 10]
    assert numbers(photos.select("SELECT id FROM samples WHERE n > 37 UNION SELECT 'photos/001.jpg'")) == [1, 38, 39]


def test_a_bare_row_number_keeps_the_order_of_its_input(photos):
    assert numbers(photos.select("FROM (FROM samples ORDER BY n DESC) QUALIFY row_number() OVER () <= 2")) == [38, 39]


def test_a_narrow_select_shows_its_columns_and_still_loads(photos):
    selection = photos.select("SELECT upper(caption) AS loud, ID FROM samples WHERE n < 3 ORDER BY n DESC")
    assert selection.to_polars().rows() == [(f"SHORT {n}", f"photos/00{n}.jpg") for n in (2, 1, 0)]
    (batch,) = packlake.Dataset(selection, batch_size=3, size=8, captions="loud", columns=["n"], shuffle=False)
    assert batch["caption"] == ["SHORT 2", "SHORT 1", "SHORT 0"] and batch["n"].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("random() < 0.5", "shuffle"),
        ("SELECT * FROM samples ORDER BY uuid() LIMIT 3", "shuffle"),
        ("SELECT * FROM samples USING SAMPLE 10", "shuffle"),
        ("SELECT * FROM samples TABLESAMPLE 10%", "shuffle"),
        ("n < current_setting('threads')", "current_setting"),
        ("n < current_connection_id()", "current_connection_id"),
        ("year(pg_postmaster_start_time()) > n", "clock"),
        ("year(ago(INTERVAL 1 DAY)) > n", "clock"),
        ("year(age(TIMESTAMP '2000-01-01')) > n", "clock"),
        ("year(now()) > n", "clock"),
        ("year(current_date) > n", "clock"),
    ],
)
def test_unrepeatable_sql_is_refused_in_a_selection_only(photos, sql, message):
    with pytest.raises(PacklakeError, match=message):
        photos.select(sql)
    assert "id" in photos.sql(sql).columns


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("scroe > 5", 'Did you mean "score"'),
        ("SELECT * FROM samples s WHERE s.scroe > 5", 'Did you mean "score"'),
        ('source = "photos"', "single quotes"),
        ("SELECT caption FROM samples", "id column"),
        ("SELECT samples.* FROM samples, range(2)", "more than once"),
        ("SELECT 'nobody' AS id", "no sample"),
        ("score >", "does not parse"),
        ("_deleted", "not in this lake"),
        ("bucket(width, height, 'big') = ''", "not a size"),
        ("caption::INT > 0", "convert"),
    ],
)
def test_errors_name_the_cause(photos, sql, message):
    with pytest.raises(PacklakeError, match=message):
        photos.select(sql)


@pytest.mark.parametrize(
    ("sql", "marked", "hint"),
    [
        ("SELCT * FROM samples", "SELCT * FROM samples", "Did you mean SELECT?"),
        ("SELECT * FORM samples", "FORM samples", "Did you mean FROM?"),
        ("WHERE n > 1 ADN n < 3", "ADN n < 3", "Did you mean AND?"),
        ("SELECT *\nFROM samples\nWHER n > 3", "WHER n > 3", "Did you mean WHERE?"),
        ("caption = ')' AND (width > 30", "(width > 30", "never closed"),
        ("n IN (1, 2))", ")", "never opened"),
        ("caption = 'é' OR key = 'a", "'a", "never closed"),
        ("caption ILIKE %cat%", "%cat%", "single quotes"),
        ("order > 3", "order > 3", 'write "order"'),
        ("n > 1, n < 3", ", n < 3", "AND or OR"),
        ("caption = 'é' AND n > 1 n < 3", "n < 3", "at the mark"),
        ("n > 1 AND AND n < 3", "AND n < 3", "one too many"),
        ("n >", "", "ends too early"),
    ],
)
def test_a_slip_in_sql_is_marked_where_it_is(photos, sql, marked, hint):
    with pytest.raises(PacklakeError) as raised:
        photos.sql(sql)
    sentence, line, carets = str(raised.value).split("\n")
    assert hint in sentence and line[carets.index("^") :] == marked


def test_mentions_searches_every_caption_column(tmp_path):
    fields = {"a": {"captions": ["x", "A Bathroom"]}, "b": {"prompt": "100% bathroom"}, "c": {"place": "bathroom"}}
    files = {f"{name}.jpg": seed for seed, name in enumerate("abcd")} | {"d.txt": "BATHROOMS"}
    lake, _ = lake_of(tmp_path, files | {f"{name}.json": value for name, value in fields.items()})
    for sql, keys in (
        ("mentions(id, 'bathRoom')", "abd"),
        ("NOT mentions(id, 'bath')", "c"),
        ("mentions(id, '%')", "b"),
    ):
        assert lake.select(sql).to_polars()["key"].to_list() == [f"{key}.jpg" for key in keys]
    with pytest.raises(PacklakeError, match=r"mentions\(id, 'cat'\) searches all"):
        lake.select("captions ILIKE '%bathroom%'")


def test_sql_cannot_write_or_read_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "other.csv": "a\n1\n"})
    (index_file,) = (tmp_path / "lake/index").glob("*.parquet")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for sql in (
        f"COPY samples TO '{index_file}'",
        f"WITH a AS (COPY (SELECT 1) TO '{index_file}') SELECT 1",
        "SELECT 1; COPY samples TO 'x.csv'",
        "DELETE FROM samples",
        "CREATE TABLE t AS SELECT 1",
        "ATTACH 'x.db'",
        "SET enable_external_access = true",
        f"FROM enable_logging(storage = 'file', storage_path = '{index_file}')",
        "FROM read_csv('in/other.csv')",
        "FROM 'in/other.csv'",
    ):
        for run in (lake.sql, lake.select):
            with pytest.raises(PacklakeError):
                run(sql)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_nan_in_a_table_is_null(photos):
    scores = pl.DataFrame({"key": ["001.jpg", "002.jpg"], "level": [math.nan, 6.0]})
    assert numbers(photos.select("key IN (SELECT key FROM t WHERE level >= 5.5)", tables={"t": scores})) == [2]


def test_tables(photos, tmp_path):
    (tmp_path / "keep.csv").write_text("key;level\n001.jpg;2,5\n002.jpg;1\n")
    ignored = [f"photos/{n:03}.jpg" for n in range(2, 40)]
    assert numbers(photos.select("id NOT IN (FROM ignored)", tables={"ignored": ignored})) == [0, 1]
    assert numbers(photos.select("id NOT IN (FROM ignored)", tables={"ignored": set(ignored[1:])})) == [0, 1, 2]
    assert len(photos.select("id NOT IN (FROM ignored)", tables={"ignored": []})) == 40
    joined = "FROM samples JOIN keep USING (key) WHERE level > 2"
    assert numbers(photos.select(joined, tables={"keep": tmp_path / "keep.csv"})) == [1]


@pytest.mark.parametrize(
    ("arguments", "buckets"),
    [
        ("512", Buckets(512)),
        ("'832x480'", Buckets("832x480")),
        ("1024, rule := 'musubi', upscale := false", Buckets(1024, rule="musubi", upscale=False)),
        ("['64x32', '32x32']", Buckets(["64x32", "32x32"])),
    ],
)
def test_bucket_is_the_loaders(photos, arguments, buckets):
    widths, heights = np.random.default_rng(0).integers(1, 3000, (2, 5000))
    found = photos.sql(f"SELECT bucket(w, h, {arguments}) AS b FROM t", tables={"t": {"w": widths, "h": heights}})
    assert found["b"].to_list() == [f"{w}x{h}" for w, h in zip(*assign_buckets(buckets, widths, heights), strict=True)]
    assert photos.sql(f"SELECT bucket(NULL, 5, {arguments})").item() is None


def test_bucket_names_the_shape_of_each_batch(photos):
    expected = dict(photos.sql("SELECT id, bucket(width, height, 48) FROM samples").rows())
    for batch in packlake.Dataset(photos.select(), batch_size=4, size=Buckets(48)):
        assert {expected[name] for name in batch["id"]} == {"{1}x{0}".format(*batch["pixels"].shape[2:])}


def test_aspect_bin_is_nearest_in_log_space(photos):
    aspects, ratios = np.geomspace(0.2, 5, 200).tolist(), [2, 0.5, 1, 4 / 3]
    found = photos.sql("SELECT aspect_bin(id, [2, 0.5, 1, 4/3]) AS r FROM t", tables={"t": aspects})["r"].to_list()
    assert found == [min(ratios, key=lambda ratio: abs(math.log(aspect / ratio))) for aspect in aspects]
    assert photos.sql("SELECT aspect_bin(NULL, [1])").item() is None


def held_out(text, fraction):
    return int(hashlib.md5(text.encode()).hexdigest()[:13], 16) / 16**13 < fraction


def test_holdout_follows_its_documented_formula(photos):
    ids = [f"é/{n}.jpg" for n in range(3000)]
    found = photos.sql("SELECT holdout(id, 0.1) AS h FROM t", tables={"t": ids})["h"].to_list()
    assert found == [held_out(name, 0.1) for name in ids] and 250 < sum(found) < 350


def test_the_result_is_written_once_and_survives_pickling(photos, monkeypatch):
    first = photos.select("n < 7")
    monkeypatch.setattr(selecting, "write_selection", None)
    assert numbers(photos.select("n < 7")) == numbers(pickle.loads(pickle.dumps(first))) == list(range(7))


# Those that tests/derive/test_dedupe.py runs.
MEASURED_RECIPES = {
    "sharp_and_well_lit",
    "moving_videos",
    "near_duplicates",
    "without_near_duplicates",
    "split_by_group",
}


def test_every_recipe(tmp_path):
    files = {}
    for n in range(40):
        width, height = SIZES[n % 5]
        scale = 14 if n % 2 else 1
        files[f"{n:02}.jpg"] = encoded(picture(n % 30, width * scale, height * scale))
        files[f"{n:02}.json"] = {"caption": "word " * (2 * n), "aesthetic": None if n % 7 == 0 else n * 37 % 41 / 4}
    lake, _ = lake_of(tmp_path, files)
    rows = lake.sql("SELECT *, bucket(width, height, 512) AS b FROM samples").to_dicts()
    scored = [row for row in rows if row["aesthetic"] is not None]

    def in_top_quarter(row):
        peers = [other["aesthetic"] for other in scored if other["b"] == row["b"]]
        return row in scored and sum(score > row["aesthetic"] for score in peers) < math.ceil(len(peers) / 4)

    models = {
        "by_score": lambda r: (r not in scored or r["aesthetic"] >= 5.5) and min(r["width"], r["height"]) >= 512,
        "by_aspect_bin": lambda r: r["aspect"] > math.sqrt(4 / 3),
        "top_share_per_bucket": in_top_quarter,
        "without_duplicates": lambda r: int(r["key"][:2]) >= 10,
        "split_train": lambda r: not held_out(r["hash"], 0.1),
        "split_validation": lambda r: held_out(r["hash"], 0.1),
        "caption_length": lambda r: 3 <= len(r["caption"].split()) <= 60,
    }
    recipes = {path.stem: path.read_text() for path in (ROOT / "sql").glob("*.sql")}
    recipes = {name: sql for name, sql in recipes.items() if name not in MEASURED_RECIPES}
    groups = lake.sql(recipes.pop("duplicates"))
    assert Counter(map(tuple, groups["ids"])) == Counter((f"in/{n:02}.jpg", f"in/{n + 30}.jpg") for n in range(10))
    assert recipes.keys() == models.keys()
    for name, sql in recipes.items():
        assert lake.select(sql).to_polars()["id"].to_list() == sorted(r["id"] for r in rows if models[name](r)), name
