import json
import os
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from batches import plain
from caches import Counting, cached, check_cached, copy_of, encode, fill
from fixtures import column, photo_lake, write

import packlake
from packlake import Dataset, Loader, PacklakeError
from packlake._lake.derived import writer
from packlake._lake.derived.table import drop_cache
from packlake._lake.upkeep import vacuum

SMALL = {"size": 16, "batch_size": 2}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    lake = photo_lake(tmp_path_factory.mktemp("filled"), 12)
    for on in ("pixels", "caption"):
        fill(Dataset(lake.select(), **SMALL), on)
    return lake


@pytest.fixture
def lake(filled, tmp_path):
    return copy_of(filled, tmp_path)


def table(lake):
    return {row["id"]: row["tensors"] for row in pl.read_delta(f"{lake._storage.root}/derived/vae").to_dicts()}


def stored(lake, locator):
    return Path(lake._storage.root, locator["pack"]).read_bytes()[locator["offset"] :][: locator["size"]]


def test_compact_and_vacuum_keep_caches_and_erase_the_latents_of_a_deleted_sample(lake):
    latents, running = stored(lake, table(lake)["photos/003.jpg"]), cached(lake.select(), **SMALL)
    expected = plain(list(running))
    lake.delete("n = 3")
    assert lake.compact().cache_entries_dropped == 1 and len({one["pack"] for one in table(lake).values()}) == 1
    lake.vacuum()
    running.set_epoch(0)
    assert plain(list(running)) == expected
    lake.vacuum(keep_days=0)
    assert not any(latents in path.read_bytes() for path in Path(lake._storage.root).rglob("*.parquet"))
    assert len(list(Path(lake._storage.root, "derived/vae").glob("*.parquet"))) == 1
    check_cached(lake.select(), "vae", "text", **SMALL)
    report = lake.verify()
    assert (report.cache_entries, report.damaged) == (11 + 13, []) and not lake.compact().packs_written


def test_a_run_resumes_on_its_own_version_after_a_compaction_and_a_tag_outlasts_a_vacuum(lake):
    loader = Loader(cached(lake.select(), **SMALL))
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), plain(list(batches))
    lake.delete("n = 3")
    lake.tag("kept")
    lake.delete("n = 4")
    assert lake.compact().cache_entries_dropped == 1
    resumed = Loader(cached(lake.select(), **SMALL))
    with pytest.warns(UserWarning, match="continues on version"):
        resumed.load_state_dict(state)
    assert plain(list(resumed)) == rest
    lake.vacuum(keep_days=0)
    check_cached(packlake.open(lake._storage.root, version="kept").select(), **SMALL)


@pytest.mark.parametrize("revision", ["v1", None])
def test_dropped_entries_do_not_come_back_for_an_older_version(lake, revision):
    before = lake.select()
    lake.delete("n = 3")
    lake.compact()
    fill(Dataset(lake.select("n = 0"), **SMALL), revision="other")
    drop_cache(lake._storage, "vae", "other")
    cached(before, **SMALL)
    drop_cache(lake._storage, "vae", revision)
    fill(Dataset(lake.select(), **SMALL), function=lambda batch: {"latents": -encode(batch)["latents"]})
    with pytest.raises(PacklakeError, match="lacks 1 of the 12"):
        cached(before, **SMALL)


def test_entries_that_two_writers_made_are_merged(lake):
    def racing(batch):
        if not raced:
            raced.append(fill(dataset))
        return encode(batch)

    dataset, raced = Dataset(lake.select(), size=8, batch_size=8), []
    assert fill(dataset, function=racing).computed == raced[0].computed == 12
    check_cached(lake.select(), size=8)
    assert lake.compact().cache_entries_dropped == 12
    check_cached(lake.select(), size=8)


def test_a_commit_that_slips_in_during_a_vacuum_keeps_its_pack(lake, monkeypatch):
    commit, spare, late = writer.CacheWriter.commit, vacuum._Sweep.spare, []

    def commit_during_a_vacuum(self, packs):
        def sparing(sweep, snapshot):
            oldest = spare(sweep, snapshot)
            if snapshot.folder == "derived/vae" and not late:
                late.append(commit(self, packs))
            return oldest

        monkeypatch.setattr(vacuum._Sweep, "spare", sparing)
        lake.vacuum(keep_days=0)
        return late[0]

    monkeypatch.setattr(writer.CacheWriter, "commit", commit_during_a_vacuum)
    assert fill(Dataset(lake.select(), size=8, batch_size=12)).computed == 12
    check_cached(lake.select(), size=8)


def test_damaged_entries_are_found_stood_in_for_and_made_again(lake, cli):
    entries = table(lake)
    with open(Path(lake._storage.root, entries["photos/001.jpg"]["pack"]), "r+b") as pack:
        times = os.stat(pack.name)
        pack.seek(entries["photos/001.jpg"]["offset"] + 100)
        pack.write(b"rot")
    os.utime(pack.name, ns=(times.st_atime_ns, times.st_mtime_ns))
    batches = list(cached(lake.select(), **SMALL))
    assert sum(batch["failed"].sum() for batch in batches) == 1
    live = {batch["id"][0]: encode(batch)["latents"][0] for batch in Dataset(lake.select(), size=16)}
    assert all(live[i].equal(one) for b in batches for i, one in zip(b["id"], b["vae"]["latents"], strict=True))
    result = cli("verify", lake._storage.root, code=1)
    assert "photos/001.jpg (derived/vae)" in result.stdout and "run derive again" in result.stderr
    lost = entries["photos/011.jpg"]["pack"]
    os.remove(Path(lake._storage.root, lost))
    fill(Dataset(lake.select(), **SMALL), function=(counting := Counting(encode)))
    assert counting.ids == ["photos/001.jpg", *sorted(name for name, one in entries.items() if one["pack"] == lost)]
    assert not lake.verify().damaged
    check_cached(lake.select(), **SMALL)


def test_listing_and_dropping(lake, cli):
    root = lake._storage.root
    fill(Dataset(lake.select("n < 2"), **SMALL), revision="it's v2")

    def listed():
        return [
            (c["name"], c["revision"], c["entries"]) for c in json.loads(cli("info", root, "--json").stdout)["caches"]
        ]

    assert listed() == [("text", "v1", 13), ("vae", "it's v2", 2), ("vae", "v1", 12)]
    assert "latents (bfloat16)" in cli("info", root).stdout
    assert 'Did you mean "vae"' in cli("drop", root, "vaee", code=1).stderr
    assert "Nothing was changed" in cli("drop", root, "vae", input="n\n", code=1).stderr
    assert "12 entries" in cli("drop", root, "vae", "--revision", "v1", "--yes").stdout
    with pytest.raises(PacklakeError, match=r'no revision "v1"\. Revisions: it\'s v2\. .* 12 selected rows'):
        cached(lake.select(), **SMALL)
    assert drop_cache(lake._storage, "vae") == 2 and listed() == [("text", "v1", 13)]
    assert not lake.vacuum().files and sum(name.startswith("packs") for name in lake.vacuum(keep_days=0).files) == 3
    assert fill(Dataset(lake.select(), dtype=torch.float16, **SMALL)).computed == 12


MODELS = """
def bright(batch):
    return batch["pixels"].mean((1, 2, 3))

class Vae:
    def __call__(self, batch):
        return {"latents": batch["pixels"][..., ::2, ::2].bfloat16()}

def broken(batch):
    return 1 / 0
"""


def test_the_command(lake, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.rmtree("lake/derived")
    recipe = 'lake = "lake"\nsize = 16\ncrop = "random"\nvariants = 2\nmedia = false\nderived = {vae = "v1"}\n'
    write(tmp_path, {"cli_models.py": MODELS, "json.py": MODELS, "train.toml": recipe})
    options = ("--revision", "v1", "--name")
    output = cli("derive", "lake", "cli_models:bright", *options, "bright", "--size", 8, "--where", "n < 5").stdout
    assert "5 samples computed" in output and sum(value is not None for value in column(lake, "bright").values()) == 5
    assert "derived=" in cli("derive", "train.toml", "cli_models.py:Vae", *options, "vae", "--on", "pixels").stdout
    assert all(batch["vae"]["latents"].shape == (1, 3, 8, 8) for batch in Dataset.from_config("train.toml"))
    report = cli("derive", "lake", "caches:embed", *options, "text", "--on", "caption", "--json").stdout
    assert json.loads(report)["computed"] == 13
    for function, message in (
        ("cli_models:broken", "return 1 / 0"),
        ("cli_models:x", "bright, Vae"),
        ("no:x", "no mod"),
        ("sys:x", 'has no "x"'),
        ("elsewhere/cli_models.py:bright", "There is no file"),
        ("json.py:loads", "Give json.py another name"),
    ):
        assert message in cli("derive", "lake", function, *options, "x", "--size", 8, code=1).stderr
