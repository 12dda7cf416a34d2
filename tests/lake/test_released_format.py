"""The lakes and the checkpoint in tests/data/format1 are never made again: every later release must open them."""

import hashlib
import json
import shutil

import pytest
import torch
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


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_the_checkpoint_resumes(path, is_distributed, tmp_path):
    from torch.distributed import checkpoint

    selection = packlake.open(path).select("kind = 'image'")
    loader = packlake.Loader(
        packlake.Dataset(selection, batch_size=2, size=packlake.Buckets(["32x24", "24x32"]), seed=1), epochs=2
    )
    state = json.loads((FORMAT_1 / "checkpoint.json").read_text())
    if is_distributed:  # that format refuses a checkpoint that lacks a key of the new loader's state
        checkpoint.save({"loader": state}, checkpoint_id=tmp_path / "saved")
        checkpoint.load({"loader": loader}, checkpoint_id=tmp_path / "saved")
    else:
        loader.load_state_dict(state)
    assert [batch["id"] for batch in loader] == EXPECTED["batches after the checkpoint"]


def test_derived_data_trains_and_counts_as_done(tmp_path, cli):
    """Its caches hold every fourth pixel of each crop, and each caption's bytes."""
    path = shutil.copytree(FORMAT_1 / "derived", tmp_path / "lake")
    lake = packlake.open(path)
    captions = packlake.Captions(["caption", "caption_long"], prefix_rate=0.5, dropout=0.2)
    settings = {"batch_size": 3, "size": 16, "crop": "random", "flip": True, "captions": captions, "variants": 2}
    dataset = packlake.Dataset(lake.select(), dtype=torch.uint8, derived={"vae": "1", "text": "1"}, **settings)
    for batch in packlake.Loader(dataset, epochs=5):
        assert (batch["vae"]["latents"].int() - batch["pixels"][..., ::4, ::4]).abs().max() <= 3
        texts = [
            bytes(own[real].tolist()).decode() for own, real in zip(batch["text"], batch["text_mask"], strict=True)
        ]
        assert texts == batch["caption"]
    source = packlake.Dataset(lake.select(), dtype=torch.uint8, **settings)
    for name, on in (("vae", "pixels"), ("text", "caption"), ("red", "sample")):
        assert packlake.derive(source, pytest.fail, name=name, revision="1", on=on).computed == 0
    # Its measures lack the borders, so they are taken once more.
    assert [json.loads(cli("dedupe", path, "--json").stdout)["measured"] for _ in range(2)] == [3, 0]
    assert lake.sql("SELECT count(red), count(small), count(phash) FROM samples").rows() == [(3, 3, 3)]
    assert not lake.verify().damaged
