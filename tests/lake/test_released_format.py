"""The lake and checkpoint in tests/data/format1 are never made again: every later release must open them."""

import hashlib
import json
import shutil

import pytest
from fixtures import ROOT, write

import packlake

FORMAT_1 = ROOT / "tests/data/format1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(FORMAT_1 / "lake", tmp_path / "lake")


def digests(lake):
    return {id: hashlib.sha256(lake.read(id)).hexdigest() for id in lake.sql("SELECT id FROM samples")["id"]}


def test_it_reads(path):
    lake = packlake.open(path)
    assert digests(lake) == EXPECTED["sha256"] and not lake.verify().damaged
    assert lake.sql("SELECT caption, twice FROM samples WHERE n = 3").rows() == [("short 3", 6)]
    assert len(packlake.open(path, version="all").select()) == len(EXPECTED["sha256"]) + 1
    (batch,) = packlake.Dataset(lake.select("kind = 'video'"), batch_size=1, size=16, clips=packlake.Clips(3))
    assert batch["pixels"].shape == (1, 3, 3, 16, 16) and not batch["failed"].any()


def test_it_can_be_changed_and_kept_up(path, tmp_path):
    lake = packlake.open(path)
    report = packlake.ingest(path, write(tmp_path / "in", {"007.jpg": 7, "new.jpg": 99}), source="photos")
    assert (report.added, report.deleted) == (1, 1)
    lake.delete("key = 'new.jpg'")
    lake.compact()
    lake.vacuum(keep_days=0)
    assert digests(lake) == EXPECTED["sha256"] and not packlake.open(path, version="all").verify().damaged


def test_the_checkpoint_resumes(path):
    selection = packlake.open(path).select("kind = 'image'")
    loader = packlake.Loader(
        packlake.Dataset(selection, batch_size=2, size=packlake.Buckets(["32x24", "24x32"]), seed=1), epochs=2
    )
    loader.load_state_dict(json.loads((FORMAT_1 / "checkpoint.json").read_text()))
    assert [batch["id"] for batch in loader] == EXPECTED["batches after the checkpoint"]
