"""A selection gives the same rows whatever the machine, and however the index is cut into files."""

import hashlib
import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from fixtures import lake_of

import packlake
from packlake._lake.index.commits import IndexWriter
from packlake._lake.sql import engine, repeatable, syntax

ROWS = 6000
IN_ID_ORDER = [
    "id IN (SELECT arg_max(id, score) FROM samples GROUP BY batch)",
    "id IN (SELECT first(id) FROM samples GROUP BY batch)",
    "id IN (SELECT list(id)[1] FROM samples GROUP BY batch)",
    "id IN (SELECT split_part(string_agg(id, ' '), ' ', 2) FROM samples GROUP BY batch)",
    "id IN (SELECT DISTINCT ON (batch) id FROM samples)",
    "id IN (SELECT id FROM samples LIMIT 3)",
    "id = (SELECT mode(id) FROM samples)",
    "SELECT max_by(id, score) AS id FROM samples",
    "SELECT id FROM samples QUALIFY row_number() OVER () % 100 = 0",
    "SELECT id FROM samples WHERE score = 1 LIMIT 5 OFFSET 2",
    "noise < (SELECT approx_quantile(noise, 0.01) FROM samples)",
]
SETTLED_SOMEHOW = [
    "id IN (SELECT first(id ORDER BY score) FROM samples GROUP BY batch)",
    "FROM samples QUALIFY id = first_value(id) OVER (PARTITION BY batch ORDER BY score)",
    "FROM samples QUALIFY lag(noise) OVER (ORDER BY score) < 0.01",
    "FROM samples QUALIFY sum(noise) OVER (ORDER BY score ROWS 2 PRECEDING) < 0.3",
    "WITH top AS (SELECT key FROM samples ORDER BY score LIMIT 9) FROM samples JOIN top USING (key)",
    "batch IN (SELECT batch FROM samples GROUP BY batch LIMIT 2)",
    "noise < (SELECT reservoir_quantile(noise, 0.01, 100) FROM samples)",
    "SELECT id, sum(noise) OVER () AS total FROM samples",
]


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    """The same rows, full of ties: in order in one file, and shuffled in five."""
    random, lakes = np.random.default_rng(0), []
    values = {"score": random.integers(0, 3, ROWS), "batch": random.integers(0, 20, ROWS), "noise": random.random(ROWS)}
    names = {"key": [f"{n:04}" for n in range(ROWS)], "id": [f"in/{n:04}" for n in range(ROWS)]}
    for files in ([np.arange(ROWS)], np.split(random.permutation(ROWS), 5)):
        lake, _ = lake_of(
            tmp_path_factory.mktemp("ties"), {"a.jpg": 1, "a.json": {"score": 1, "batch": 1, "noise": 0.5}}
        )

        def multiply(edit, files=files):
            (name,) = edit.snapshot.files
            table = edit.read(name).take([0] * ROWS)
            for column, cells in (values | names).items():
                table = table.set_column(table.schema.get_field_index(column), column, pa.array(cells))
            edit.removed.add(name)
            for rows in files:
                edit.append(table.take(rows))

        IndexWriter(lake._storage).transact("ingest", multiply)
        lakes.append(lake)
    return lakes


@pytest.mark.parametrize("sql", IN_ID_ORDER + SETTLED_SOMEHOW)
def test_ties_come_out_alike(lakes, monkeypatch, sql):
    results = []
    for lake, threads in zip(lakes, (1, 7), strict=True):
        monkeypatch.setitem(engine._SETTINGS, "threads", threads)
        results.append(lake.select(sql).to_polars().drop("media", strict=False))
    assert len(results[0]) and results[0].equals(results[1])
    if sql in IN_ID_ORDER:
        with duckdb.connect(config={"threads": 1}) as db:
            db.register("samples", lakes[0].select().to_polars().to_arrow())
            expected = db.sql(sql if sql.startswith("SELECT") else f"SELECT id FROM samples WHERE {sql}").fetchall()
        assert results[1]["id"].to_list() == sorted(row[0] for row in expected)


@pytest.mark.parametrize("sql", ["FROM samples ORDER BY score LIMIT 7", IN_ID_ORDER[0], SETTLED_SOMEHOW[5]])
def test_delete_and_annotate_choose_the_rows_that_select_shows(lakes, tmp_path, sql):
    lake = packlake.open(shutil.copytree(lakes[1]._storage.root, tmp_path / "lake"))
    shown = lake.select(sql).to_polars()["id"].to_list()
    lake.annotate(set={"marked": "true"}, where=sql)
    assert lake.select("marked").to_polars()["id"].to_list() == shown
    assert lake.delete(sql).deleted == len(shown) and not len(lake.select("marked"))


def test_a_limit_takes_the_first_rows_of_a_sorted_subquery(photos):
    assert photos.select("FROM (FROM samples ORDER BY n DESC) LIMIT 2").to_polars()["n"].to_list() == [38, 39]


@pytest.mark.parametrize(
    "sql",
    [
        "score > 5 AND NOT holdout(id, 0.1) AND year(make_timestamptz(2020, 1, 1, 0, 0, 0) + INTERVAL 1 DAY) > n",
        "id NOT IN (SELECT id FROM samples WHERE n > 3)",
        "SELECT id, upper(caption) AS loud FROM samples ORDER BY shuffle(id) LIMIT 5",
    ],
)
def test_a_plain_filter_keeps_its_threads(photos, sql):
    with engine.connect(photos._snapshot, settings={"threads": "3"}) as db:
        repeatable.repeatable_sql(db, syntax.parse(db, syntax.as_statement(db, sql)))
        assert db.sql("SELECT current_setting('threads')").fetchall() == [(3,)]


def test_a_random_sample_is_not_the_validation_set(lakes):
    def sample(order):
        return set(lakes[0].select(f"FROM samples ORDER BY {order} LIMIT 500").to_polars()["id"])

    held_out = set(lakes[0].select("holdout(id, 0.1)").to_polars()["id"])
    assert 25 < len(sample("shuffle(id)") & held_out) < 75
    assert 20 < len(sample("shuffle(id)") & sample("shuffle(id, seed := 1)")) < 65
    digest = hashlib.md5(b"shuffle 7 a/b").hexdigest()
    assert lakes[0].sql("SELECT shuffle('a/b', 7)").item() == int(digest[:13], 16) / 16**13
