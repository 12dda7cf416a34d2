"""Named subsets, selections made from selections, and values for placeholders."""

import datetime
import pickle
import shutil

import pytest
import torch
from batches import all_ids, ids
from fixtures import photo_lake
from hypothesis import given, settings
from hypothesis import strategies as st

import packlake
from packlake import PacklakeError


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Twelve photos with `n` from 0 to 11, in the order of their ids."""
    folder = tmp_path_factory.mktemp("numbered")
    lake = photo_lake(folder, 12)
    names = all_ids(lake.select())
    lake.annotate({"id": names, "n": list(range(12)), "secret": ["x"] * 12})
    return lake


@pytest.fixture
def lake(numbered, tmp_path):
    shutil.copytree(numbered._storage.root, tmp_path / "lake [1]")
    return packlake.open(tmp_path / "lake [1]")


def numbers(selection):
    return selection._rows.read(["n"])["n"].to_pylist()


def test_a_subset_keeps_its_rows_order_and_columns_through_deleting_and_vacuum(lake):
    sql = "SELECT * REPLACE ('photo ' || n AS caption), n * 2 AS twice FROM samples WHERE n > 6 ORDER BY n DESC"
    chosen = lake.select(sql)
    before = chosen.to_polars()
    chosen.save("train-v3")
    lake.annotate(set={"n": "-n"})
    lake.delete("n IN (-8, -1)")
    lake.compact(rewrite_all=True)
    lake.vacuum(keep_days=0)
    subset = packlake.open(lake._storage.root).subset("train-v3")
    assert subset.to_polars().equals(before)
    batches = list(packlake.Dataset(subset, size=16, batch_size=5, shuffle=False, max_failures=0))
    assert batches[0]["caption"] == [f"photo {n}" for n in (11, 10, 9, 8, 7)]
    assert numbers(lake.select("id IN (FROM subset('train-v3'))")) == [-7, -9, -10, -11]
    assert lake.sql("SELECT count(*) FROM subset('train-v3')").item() == 5
    assert lake.subsets().select("name", "rows", "version", "sql").rows() == [
        ("train-v3", 5, chosen._snapshot.version, sql)
    ]


def test_a_name_changes_its_rows_only_when_asked_to_and_a_vacuum_frees_a_removed_subset(lake):
    lake.select("n < 3").save("a")
    version = lake.version
    lake.select("n < 3")._at_version(version - 1).save("a")  # as when a script runs again
    assert lake.version == version
    with pytest.raises(PacklakeError, match="replace=True"):
        lake.select("n < 4").save("a")
    running = lake.select("id IN (FROM subset('a'))")
    lake.select("n < 4").save("a", replace=True)
    assert len(lake.select("id IN (FROM subset('a'))")) == 4 and len(running) == 3
    assert not any(name.startswith("subsets/") for name in lake.vacuum().files)
    with pytest.raises(PacklakeError, match="belongs to a subset"):
        lake.tag("subset:a", remove=True)
    lake.remove_subset("a")
    assert sum(name.startswith("subsets/") for name in lake.vacuum(keep_days=0).files) == 2
    for read in (lambda: lake.subset("a"), lambda: lake.sql("FROM subset('a')")):
        with pytest.raises(PacklakeError, match='no subset "a"'):
            read()


def test_a_damaged_subset_is_refused(lake, tmp_path):
    lake.select("n < 3").save("a")
    (file,) = (tmp_path / "lake [1]" / "subsets").iterdir()
    file.write_bytes(file.read_bytes()[:20] + b"?" + file.read_bytes()[21:])
    for read in (lambda: lake.subset("a"), lambda: lake.sql("FROM subset('a')")):
        with pytest.raises(PacklakeError, match="save it again"):
            read()


def test_a_subset_keeps_repeats_and_balance_and_sees_later_subsets(lake):
    lake.select("n < 6").repeat(2).balance("aspect").save("train")
    lake.select("n < 2").save("validation")
    rest = lake.subset("train").select("id NOT IN (FROM subset('validation'))")
    assert numbers(rest) == [2, 3, 4, 5] and rest._balance.column == "aspect"
    assert len(ids(packlake.Dataset(rest, size=16, batch_size=8))) == 8
    with pytest.raises(PacklakeError, match="before calling"):
        lake.select().options(size=16).save("sized")


def test_narrowing_keeps_order_and_computed_columns(numbered):
    wide = numbered.select("SELECT *, n % 3 AS rest FROM samples WHERE n > 1 ORDER BY n DESC")
    assert numbers(wide.select("rest = 0")) == [9, 6, 3]
    assert numbers(wide.select("FROM samples LIMIT 2")) == [11, 10]
    assert numbers(wide.select("SELECT id FROM samples ORDER BY rest, n LIMIT 4")) == [3, 6, 9, 4]
    assert wide.select("rest = 2").select("n < 9").to_polars()["rest"].to_list() == [2, 2, 2]
    assert numbers(wide.select("n < (SELECT avg(n) FROM samples)")) == [6, 5, 4, 3, 2]
    rest = pickle.loads(pickle.dumps(wide - numbered.select("n BETWEEN 4 AND 9")))
    assert numbers(rest) == [11, 10, 3, 2]
    with pytest.raises(PacklakeError, match=r"n > 50. keeps 0"):
        packlake.Dataset(wide.select("n > 50"), size=16)


def test_narrowing_does_not_bring_back_what_was_left_out(lake, tmp_path):
    for sql in ("SELECT * EXCLUDE (secret) FROM samples", "SELECT id, n FROM samples"):
        narrowed = lake.select(sql).select("SELECT *, 1 AS one FROM samples WHERE n < 2").save("a", replace=True)
        assert "secret" not in narrowed.to_polars() and {"n", "one"} <= set(narrowed.to_polars().columns)


def test_selections_are_tables(lake, numbered):
    other = numbered.select("n < 3")
    for sql in ("id IN (FROM other)", "hash IN (SELECT hash FROM other) AND id in ( from Other )"):
        assert numbers(lake.select(sql, tables={"other": other})) == [0, 1, 2]
    assert lake.sql("FROM other", tables={"other": other}).columns == other.to_polars().columns
    assert lake.annotate(set={"n": "0"}, where="id IN (FROM other)", tables={"other": other}).changed == 2
    assert lake.delete("id NOT IN (FROM other)", tables={"other": other}).deleted == 9


def test_a_run_on_a_difference_resumes_on_the_version_that_it_began_with(lake):
    def loader():
        rows = lake.select("n < 10").select("n > 0") - lake.select("n % 2 = 0")
        return packlake.Loader(packlake.Dataset(rows, size=16))

    first = loader()
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    expected = ids(batches)
    lake.annotate(set={"n": "n + 1"})
    second = loader()
    with pytest.warns(UserWarning, match="continues on version"):
        second.load_state_dict(state)
    assert ids(second) == expected


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.text(st.sampled_from("'\"\\$?-/*;\n é1a"), max_size=8), st.floats(allow_nan=False), st.integers(-9, 9))
def test_params_come_back_as_they_were_given(numbered, text, fraction, whole):
    day = datetime.date(2026, 1, 31)
    sql = "SELECT 'é$a?', $a, $B, 1-$c, $d, $e -- $f ?"
    found = numbered.sql(sql, params={"a": text, "b": fraction, "c": whole, "d": day, "e": [text]}).row(0)
    assert found == ("é$a?", text, fraction, 1 - whole, day, [text])


def test_params_in_every_kind_of_sql(lake, cli, tmp_path):
    assert numbers(lake.select("n > ? AND n IN ?", params=[2, {1, 3, 5}])) == [3, 5]
    assert lake.annotate(set={"caption": "$text"}, where="n < $n", params={"text": "it's", "n": 2}).changed == 2
    path = lake._storage.root
    assert "2 samples" in cli("subset", path, "quoted", "--where", "caption = $c", "--param", "c=it's").stdout
    assert "quoted" in cli("subset", path).stdout
    (tmp_path / "r.toml").write_text(f"lake = '{path}'\nsize = 16\nsubset = 'quoted'\nsql = 'n = $n'\nparams.n = 1")
    assert len(packlake.Dataset.from_config(tmp_path / "r.toml")) == 1
    assert "2 samples deleted" in cli("delete", path, "--where", "n > $n", "--param", "n=9", "--yes").stdout
    for sql, params, message in [
        ("n = $n", None, r"\$n"),
        ("n = $n", {"m": 1}, r"placeholder \$n"),
        ("caption = '$n'", {"n": 1}, "no quotes"),
        ("n = ?", [object()], "cannot hold"),
        ("n = ?", 1, "a dict"),
    ]:
        with pytest.raises(PacklakeError, match=message):
            lake.select(sql, params=params)


@pytest.mark.parametrize(("limit", "expected"), [("", [11, 10, 9, 8]), ("LIMIT 2 OFFSET 1", [10, 9])])
def test_narrowing_by_a_join_keeps_the_order(numbered, limit, expected):
    best = numbered.select("SELECT *, n * 2 AS twice FROM samples ORDER BY n DESC")
    joined = best.select(f"SELECT s.* FROM samples s JOIN t ON s.id = t.id {limit}", tables={"t": best.select("n > 7")})
    assert numbers(joined) == expected and joined.to_polars()["twice"].to_list() == [2 * n for n in expected]


@pytest.mark.parametrize("sql", ["-- all\nFROM t", "WITH a AS (SELECT 1) FROM t", "TABLE t"])
def test_a_selection_as_a_table_has_all_its_columns_without_a_star(numbered, sql):
    assert "secret" in numbered.sql(sql, tables={"t": numbered.select()}).columns


def test_params_take_series_and_tensors(numbered):
    params = {"ids": numbered.select("n < 4").to_polars()["id"], "ns": torch.tensor([1, 2, 9]), "more": range(2, 9)}
    assert numbers(numbered.select("id IN $ids AND n IN $ns AND n IN $more", params=params)) == [2]


def test_a_column_that_is_younger_than_a_subset_is_named_as_such(lake):
    subset = lake.select("n < 3").save("a")
    lake.annotate(set={"later": "[n + 1.0, 1]::FLOAT[]"})
    uses = (lambda: subset.select("later IS NULL"), lambda: subset.balance("later"))
    for use in (*uses, lambda: lake.nearest(to=subset, by="later", name="eval")):
        with pytest.raises(PacklakeError, match="added after version"):
            use()
    assert numbers(lake.select("id IN (FROM earlier)", tables={"earlier": subset}).select("later[1] > 1")) == [1, 2]
