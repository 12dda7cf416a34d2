"""`@NAME` means a ready-made query wherever SQL is taken. What each query selects is tested beside its feature."""

import pytest
from fixtures import ROOT, photo_lake

import packlake
from packlake._view.queries import query_of

SQL = (ROOT / "sql/split_validation.sql").read_text()


@pytest.fixture
def lake(tmp_path):
    return photo_lake(tmp_path, 24)


def ids(selection):
    return selection.to_polars()["id"].to_list()


def test_a_name_means_its_query_in_python_recipes_and_the_viewer(lake, tmp_path):
    wanted = ids(lake.select("holdout(hash, 0.1)"))
    assert 0 < len(wanted) < 24
    assert ids(lake.select("@split_validation")) == ids(lake.select().select(" @split_validation\n")) == wanted
    assert sorted(lake.sql("@split_validation")["id"]) == wanted
    (tmp_path / "recipe.toml").write_text('lake = "lake"\nsql = "@split_validation"\nsize = 16\n')
    assert packlake.Dataset.from_config(tmp_path / "recipe.toml").explain().selected == len(wanted)
    assert query_of({"sql": "@split_validation"}).sql == SQL
    report = lake.shrink(16, where="@split_validation")
    assert report.made + report.not_smaller == len(wanted)
    lake.select("@split_validation").save("held")
    assert lake.subsets()["sql"][0].strip() == SQL.strip()
    assert lake.delete("@split_validation").deleted == len(wanted)


def test_commands_list_print_and_run_them(lake, tmp_path, cli):
    listing = cli("queries").stdout
    assert all(f"@{file.stem}\n" in listing for file in (ROOT / "sql").iterdir())
    assert cli("queries", "@split_validation").stdout == SQL
    by_name, by_file = (
        cli("query", tmp_path / "lake", sql, "--format", "csv").stdout
        for sql in ("@split_validation", ROOT / "sql/split_validation.sql")
    )
    assert by_name == by_file and by_name.count("\n") > 1


def test_a_misspelled_name_is_refused_and_other_sql_is_left_alone(lake):
    with pytest.raises(packlake.PacklakeError, match=r'no ready-made query "by-score". Did you mean "by_score"'):
        lake.select("@by-score")
    assert len(lake.select("@width > 0")) == 24  # DuckDB's absolute value
    assert lake.annotate(set={"size": "@width"}).changed == len(lake.select("size = width")) == 24
