import hashlib
import shutil

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from fixtures import damage, lake_of, photo_lake, plain_index, run_python
from hypothesis import given
from hypothesis import strategies as st

import packlake
from packlake import PacklakeError
from packlake._lake.store import pack_file, packs
from packlake._lake.store.blobs import Blob, checksum
from packlake._lake.store.storage import Storage


def test_other_engines_read_the_packs_and_the_index(tmp_path):
    lake = photo_lake(tmp_path, 6)
    lake.annotate({"id": ["photos/000.jpg"], "late": [1.5]})
    lake_of(tmp_path, {"x.jpg": 99, "x.json": {"later": "yes"}})
    files = sorted(map(str, (tmp_path / "lake/packs").rglob("*.parquet")))
    expected = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in tmp_path.glob("*/*.jpg")}
    arrow = pq.read_table(files)
    assert dict(zip(arrow["id"].to_pylist(), arrow["media"].to_pylist(), strict=True)) == expected
    with duckdb.connect() as db:
        assert dict(db.sql(f"SELECT id, media FROM read_parquet({files})").fetchall()) == expected
    frame = pl.read_parquet(files)
    assert dict(frame.select("id", "media").rows()) == expected
    assert frame.filter(id="photos/003.jpg")["caption"].item() == "short 3"
    index = plain_index(lake).sort("id")
    ours = lake.select().to_polars()
    assert "start_frame" not in pl.read_delta(str(tmp_path / "lake/index"))["media"].struct.fields
    assert index.select(ours.columns).to_dicts() == ours.to_dicts()


@given(sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=30))
def test_every_locator_is_the_byte_range_of_its_blob(tmp_path_factory, sizes):
    folder = tmp_path_factory.mktemp("pack")
    blobs = [hashlib.shake_128(bytes([n])).digest(size) for n, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pack_file, "_ROW_GROUP_BYTES", 5000)
        writer = packs.PackWriter(Storage.at(folder))
        locators = [writer.add(Blob(data, checksum(data), b"", "image", "jpeg"), id="x") for data in blobs]
        pack = writer.seal()
    content = (folder / pack.name).read_bytes()
    assert [content[one["offset"] :][: one["size"]] for one in locators] == blobs
    assert pq.read_table(folder / pack.name)["media"].to_pylist() == blobs


def test_a_newer_format_is_refused(tmp_path):
    lake_of(tmp_path, {"a.jpg": 1})
    table = DeltaTable(tmp_path / "lake/index")
    assert table.metadata().configuration["delta.enableExpiredLogCleanup"] == "false"
    table.alter.set_table_properties({"packlake.minWriterVersion": "4"}, raise_if_not_exists=False)
    assert len(packlake.open(tmp_path / "lake").select()) == 1
    with pytest.raises(PacklakeError, match=r"Writing to.*Upgrade"):
        lake_of(tmp_path, {"b.jpg": 2})
    table.alter.set_table_properties({"packlake.minReaderVersion": "4"}, raise_if_not_exists=False)
    with pytest.raises(PacklakeError, match=r"Reading.*Upgrade"):
        packlake.open(tmp_path / "lake")


def test_versions(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1})
    early = lake.select()
    lake_of(tmp_path, {"b.jpg": 2})
    pinned = packlake.open(tmp_path / "lake", version=report.version)
    assert (len(early), len(pinned.select()), len(lake.select())) == (1, 1, 2)
    with pytest.raises(PacklakeError, match="no version 99"):
        packlake.open(tmp_path / "lake", version=99)
    with pytest.raises(PacklakeError, match="opened at version"):
        pinned.annotate({"id": ["in/a.jpg"], "x": [1]})
    with pytest.raises(PacklakeError, match="no lake"):
        packlake.open(tmp_path / "in")


def test_read_checks_what_it_returns(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    with pytest.raises(PacklakeError, match="no sample"):
        lake.read("a.jpg")
    damage(tmp_path / "lake", "in/a.jpg")
    with pytest.raises(PacklakeError, match="checksum"):
        lake.read("in/a.jpg")


@pytest.mark.parametrize("name", ["my lake é", "100% b", "lake[1]", "it's x=1", "a*b?#"])
def test_odd_paths_and_moved_lakes(tmp_path, name):
    lake, _ = lake_of(tmp_path / name, {"a.jpg": 1})
    assert lake.annotate({"id": ["in/a.jpg"], "x": [5]}).changed == 1
    assert lake.select().to_polars()["x"].to_list() == [5]
    shutil.move(tmp_path / name / "lake", tmp_path / "moved")
    assert packlake.open(tmp_path / "moved").read("in/a.jpg") == (tmp_path / name / "in/a.jpg").read_bytes()


def test_a_path_that_delta_misreads_is_refused_first(tmp_path):
    with pytest.raises(PacklakeError, match="%20"):
        lake_of(tmp_path / "a%20b", {"a.jpg": 1})
    assert not (tmp_path / "a%20b/lake").exists()


def test_a_forked_child_opens_selects_and_loads(tmp_path):
    photo_lake(tmp_path, 5)
    script = """
import multiprocessing, sys, packlake
def rows(sql):
    dataset = packlake.Dataset(packlake.open(sys.argv[1]).select(sql), batch_size=2, size=16)
    print(sum(len(batch["id"]) for batch in packlake.Loader(dataset)), flush=True)
    lake = packlake.open(sys.argv[1])
    frames = lake.sql("FROM samples"), lake.select(sql).to_polars(), lake.history(limit=1), lake.diff(0)
    print(*(len(frame.to_dicts()) for frame in frames), flush=True)
rows("n < 4")
packlake.open(sys.argv[1]).sql("FROM samples").sort("n")
child = multiprocessing.get_context("fork").Process(target=rows, args=["n < 3"])
child.start()
child.join(100)
child.kill()
sys.exit(child.exitcode != 0)
"""
    assert run_python(script, tmp_path / "lake").splitlines() == ["4", "5 4 1 5", "3", "5 3 1 5"]
