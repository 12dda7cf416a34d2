import json

import polars as pl
import pytest
from fixtures import column, lake_of, photo_folder, photo_lake, plain_index

import packlake


@pytest.fixture
def lake(tmp_path):
    return lake_of(tmp_path, {"a.jpg": 1, "a.json": {"n": 1}, "b.jpg": 2, "b.json": {"n": 2}})[0]


def rows(lake):
    return lake.sql("FROM samples ORDER BY id").to_dicts()


def test_history_says_what_when_and_by_which_command(lake, cli, tmp_path):
    lake.tag("first")
    lake.annotate(set={"n": "n + 1"})
    lake.delete("n = 2")
    history = lake.history()
    assert history["command"].to_list() == ["delete", "annotate", "tag", "ingest", "create"]
    assert history["version"].to_list() == [4, 3, 2, 1, 0] and history["time"].is_sorted(descending=True)
    assert history["changes"][:2].to_list() == ["deleted: 1", "changed: 2; columns: n"]
    assert history["tags"][3].to_list() == ["first"]
    shown = json.loads(cli("history", tmp_path / "lake", "--version", "first", "--limit", 1, "--json").stdout)
    assert [row["version"] for row in shown] == [1]


def test_tags(lake, cli, tmp_path):
    path = tmp_path / "lake"
    cli("tag", path, "v1.0")
    lake.delete("n = 1")
    assert len(packlake.open(path, version="v1.0").select()) == 2 and "v1.0" in cli("tag", path).stdout
    assert "in/a.jpg" in cli("query", path, "n = 1", "--version", "v1.0").stdout
    assert "--remove" in cli("tag", path, "v1.0", code=1).stderr
    assert "cannot name a tag" in cli("tag", path, "12", code=1).stderr
    assert 'Did you mean "v1.0"' in cli("info", path, "--version", "v1.1", code=1).stderr
    cli("tag", path, "v1.0", "--remove")
    assert "no tag" in cli("verify", path, "--version", "v1.0", code=1).stderr


def test_restore_brings_back_rows_columns_and_types_but_keeps_tags(lake, tmp_path):
    seen = {lake.version: rows(lake)}
    for change in (
        lambda: lake_of(tmp_path, {"c.jpg": 3, "c.json": {"late": "x"}}),
        lambda: lake.annotate(set={"n": "n / 4"}),
        lambda: lake.delete("key = 'a.jpg'"),
        lambda: lake.annotate(drop="n"),
    ):
        change()
        seen[lake.version] = rows(lake)
    lake.tag("last")
    for version in (*seen, *reversed(seen), "last"):
        assert lake.restore(version) == lake.version
        assert rows(lake) == seen.get(version, seen[max(seen)])
        delta = plain_index(lake).filter(~pl.col("_deleted")).sort("id")
        assert delta.select(pl.exclude("^_.*$")).to_dicts() == rows(lake)


def test_diff(lake, cli, tmp_path):
    lake_of(tmp_path, {"c.jpg": 3, "d.jpg": 4})
    old = lake.version
    lake.compact()
    assert lake.diff(old).is_empty()
    lake_of(tmp_path, {"e.jpg": 5, "c.jpg": 6})
    lake.annotate(set={"note": "'x'", "n": "7"}, where="key = 'a.jpg'")
    lake.delete("key = 'b.jpg'")
    changes = lake.diff(old).rows()
    assert changes[:2] == [("in/a.jpg", "changed", ["n", "note"]), ("in/b.jpg", "removed", [])]
    assert {"hash", "media"} < set(changes[2][2]) and changes[3:] == [("in/e.jpg", "added", [])]
    assert "in/a.jpg: n, note" in cli("diff", tmp_path / "lake", old).stdout
    assert "0 added, 0 removed, 0 changed" in cli("diff", tmp_path / "lake", old, old).stdout


def test_a_running_job_is_undisturbed_by_any_write(tmp_path):
    lake = photo_lake(tmp_path, 16)
    first, dataset = lake.version, packlake.Dataset(lake.select(), batch_size=2, size=16)
    expected = [(batch["id"], batch["caption"], batch["pixels"].tolist()) for batch in dataset]
    writes = [
        lambda: lake.annotate(set={"caption": "'changed'"}),
        lambda: lake.delete("n % 2 = 0"),
        lambda: packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "photos", 20, sizes=[(40, 40)])),
        lake.compact,
        lake.vacuum,
        lambda: lake.annotate(drop="score"),
        lambda: lake.restore(first),
        lambda: lake.delete("true"),
    ]
    dataset.set_epoch(0)
    for batch, same, change in zip(dataset, expected, writes, strict=True):
        assert (batch["id"], batch["caption"], batch["pixels"].tolist()) == same
        change()
    assert column(lake, "id") == {}
