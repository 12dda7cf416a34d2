"""A selection takes columns from the index when they are first read, and keeps only those."""

import pickle
import shutil

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from fixtures import lake_of, photo_folder, photo_lake, plain_index
from hypothesis import given, settings
from hypothesis import strategies as st

import packlake
from packlake._lake.index import files
from packlake._lake.local.flat_columns import ColumnWriter, map_column
from packlake._lake.schema import locator_fields

RATED = pa.table({"id": [f"in0/{n:03}.jpg" for n in (1, 2, 3)], "caption": ["x", "y", "z"], "stars": [3, 1, 2]})


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Three index files of several row groups, with tombstones, and with a column that only one of them has."""
    folder = tmp_path_factory.mktemp("several")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_ROW_GROUP_ROWS", 3)
        for part in (2, 0, 1):
            packlake.ingest(folder / "lake", photo_folder(folder / f"in{part}", 8, first=8 * part))
        packlake.open(folder / "lake").delete("n % 7 = 6")
        packlake.open(folder / "lake").annotate(set={"late": "[n, NULL, n / 2]"}, where="source = 'in1'")
    return packlake.open(folder / "lake")


@pytest.mark.parametrize(
    ("sql", "kept"),
    [
        ("SELECT * FROM samples WHERE n > 2", ""),
        ("SELECT s.*, n * 2 AS twice FROM samples s WHERE n % 3 = 1", "twice"),
        ("SELECT -n AS score, id, late FROM samples", "score"),
        ("SELECT * REPLACE (upper(caption) AS caption) FROM samples", "caption"),
        ("SELECT * RENAME (n AS score, score AS n) FROM samples", "n score"),
        ("SELECT n AS score, id, score AS n FROM samples", "n score"),
        ("SELECT id, media.* FROM samples", "pack offset size checksum kind format width height frames start_frame"),
        ("SELECT unnest({'n': 1}) AS other, id FROM samples", "n"),
        ("SELECT id, lag(n) OVER (ORDER BY id) AS n FROM samples", "n"),
        ("SELECT id, n FROM samples WHERE main.samples.n > 3", ""),
        ("SELECT id, n FROM samples WHERE NOT contains(samples::VARCHAR, '_place')", ""),
        ("SELECT id, n, 1 AS _place FROM samples", "_place"),
        ("SELECT id, n FROM samples ORDER BY ALL", ""),
        ("FROM samples QUALIFY row_number() OVER (PARTITION BY score ORDER BY id) = 1", ""),
        ("WITH a AS (SELECT * REPLACE (0 AS n) FROM samples) FROM (FROM a WHERE score > 3)", "n"),
        ("WITH samples AS (SELECT id, 7::BIGINT AS n FROM rated) FROM samples", "n"),
        ("SELECT id, n FROM (SELECT id, width, n FROM samples) AS t(id, n, width)", "n"),
        ("SELECT samples.*, stars FROM samples JOIN rated USING (id)", "stars"),
        ("SELECT id, rated.caption, n FROM samples LEFT JOIN rated USING (id)", "caption"),
        ("FROM rated JOIN (SELECT id, n FROM samples) USING (id)", "caption stars"),
        ("SELECT a.id, b.n FROM samples a JOIN samples b ON b.n = a.n + 1", "n"),
        ("SELECT b.id, a.n FROM samples a JOIN samples b ON b.n = a.n + 1", "n"),
        ("SELECT id, sum(n)::BIGINT AS n FROM samples GROUP BY id", "n"),
        ("SELECT id, n FROM samples WHERE n < 2 UNION SELECT id, width FROM samples WHERE n > 20", "n"),
    ],
)
def test_it_has_the_values_of_plain_duckdb_and_stores_only_those_that_the_index_lacks(lake, sql, kept):
    index = plain_index(lake).filter(~pl.col("_deleted").fill_null(False))
    index = index.select(pl.exclude("^_.*$"))
    with duckdb.connect() as db:
        db.register("stored", index.to_arrow())
        db.register("rated", RATED)
        db.execute("CREATE TABLE samples AS FROM stored")
        expected = db.sql(f"FROM ({sql}) ORDER BY id").to_arrow_table()
    selection = lake.select(sql, tables={"rated": RATED})
    assert selection.to_polars().to_dicts() == expected.to_pylist() != []
    assert set(selection._facts["own"]) == {"id", *kept.split()}
    by_id = {row["id"]: row for row in index.to_dicts()}
    whole = [by_id[row["id"]] | row for row in expected.to_pylist()]
    assert selection._rows.take(range(len(whole)), ["id", "n", "late", "caption", "media"]) == [
        {name: row[name] for name in ("id", "n", "late", "caption", "media")} for row in whole
    ]


def test_parts_of_locators_in_any_order(lake):
    selection = lake.select("SELECT * FROM samples ORDER BY score, n DESC")
    sizes = [{"size": size} for size in selection.to_polars()["bytes"]]
    rows, wanted = selection._rows, [locator_fields("media", "size")]
    assert [one for batch in rows.batches(wanted, 5) for one in batch["media"].to_pylist()] == sizes
    assert sorted(one["size"] for batch in rows.scan(wanted) for one in batch["media"].to_pylist()) == sorted(
        one["size"] for one in sizes
    )


def test_training_stores_only_the_columns_that_it_reads(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "a red kite", "b.jpg": 2, "b.txt": "a blue boat"})
    lake.annotate(set={"essay": "'never read ' || key", "label": "'asked for ' || key"})
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))
    selection = lake.select("essay LIKE 'never%'")
    hashes = selection.to_polars()["hash"]
    (batch,) = packlake.Dataset(selection, batch_size=2, size=8, columns=["label"], shuffle=False)
    assert (batch["caption"], batch["label"]) == (["a red kite", "a blue boat"], ["asked for a.jpg", "asked for b.jpg"])
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert b"a red kite" in stored and b"never read" not in stored and hashes[0].encode() not in stored


def test_a_dataset_needs_neither_the_index_nor_the_cache_once_it_is_made(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "a red kite"})
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))
    dataset = packlake.Dataset(lake.select(), batch_size=1, size=8, columns=["width"])
    pickled = pickle.dumps(dataset)
    shutil.rmtree(tmp_path / "cache")
    assert [batch["caption"] for batch in pickle.loads(pickled)] == [["a red kite"]]
    for folder in (tmp_path / "cache", lake._storage.path("index")):
        shutil.rmtree(folder)
    assert [batch["caption"] for batch in dataset] == [["a red kite"]]


WHOLE = st.sampled_from([0, -1, 127, 128, -129, 1 << 15, 1 << 31, -(1 << 63), (1 << 63) - 1])
TEXT = st.sampled_from(["", "a", "é" * 9])
KINDS = [
    (pa.int64(), WHOLE),
    (pa.string(), TEXT),
    (pa.bool_(), st.booleans()),
    (pa.list_(pa.float32()), st.lists(st.none() | st.floats(width=32, allow_nan=False), max_size=3)),
    (pa.list_(pa.list_(pa.string())), st.lists(st.none() | st.lists(st.none() | TEXT, max_size=2), max_size=2)),
    (pa.struct({"a": pa.int64(), "b": pa.string()}), st.fixed_dictionaries({"a": WHOLE, "b": st.none() | TEXT})),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@settings(max_examples=30)
@given(data=st.data())
def test_a_column_reads_back_as_its_pieces(tmp_path_factory, kind, values, data):
    pieces = data.draw(st.lists(st.lists(st.none() | values, max_size=9), max_size=4))
    folder = tmp_path_factory.mktemp("flat")
    writer = ColumnWriter(folder / "column", kind)
    for piece in pieces:
        array = pa.array([None, *piece], kind).slice(1)
        writer.append(array.dictionary_encode() if kind == pa.string() and data.draw(st.booleans()) else array)
    layout = writer.finish()
    column = map_column({path.name: pa.py_buffer(path.read_bytes()) for path in folder.iterdir()}, layout, kind)
    column.validate(full=True)
    backwards = column.take(np.arange(len(column))[::-1]).cast(kind)
    assert backwards.to_pylist() == [value for piece in pieces for value in piece][::-1]


def test_an_interval_is_refused_by_name_and_its_remedy_works(tmp_path):
    lake = photo_lake(tmp_path, 1)
    age = "TIMESTAMP '2026-01-02' - TIMESTAMP '2026-01-01'"
    with pytest.raises(packlake.PacklakeError, match='INTERVAL in "age"'):
        lake.select(f"SELECT id, {age} AS age FROM samples").to_polars()
    assert lake.sql(f"SELECT epoch({age})").item() == 86400
