"""shrink, measure, shots and derive on a cluster, each with a worker killed, against the same in one process."""

import json
import shutil
import sys

import pytest
import torch
from fixtures import AWKWARD, damage, lake_of, photo_folder, write
from layout_fixtures import blob
from model_fixtures import tiny_clip
from video_fixtures import encode_video, moving_frames

import packlake
from packlake._derive import measure, shots
from packlake._derive.copies import images

pytestmark = pytest.mark.xdist_group("ray")

MODELS = """
import os, uuid
import torch

class Unfit(Exception):
    pass

class Encoder:
    def __init__(self):
        with open(LOADS, "a") as file:
            print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)

    def __call__(self, batch):
        if os.path.exists(LOADS + ".stop") and "in/039.jpg" in batch["id"]:
            raise Unfit("not this one")
        return {"latents": batch["pixels"][:, :, ::4, ::4].to(torch.bfloat16)}
"""


@pytest.fixture
def lakes(tmp_path):
    """Two equal lakes."""
    folder = photo_folder(tmp_path / "in", 40)
    shutil.copy(AWKWARD / "videos/bt709.mp4", folder)
    packlake.ingest(tmp_path / "here", folder)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    return tmp_path / "here", tmp_path / "there"


def reports(cli, command, lakes, address, *options):
    """One sample is damaged, so the command fails after it has done the others."""
    for lake in lakes:
        damage(lake, "in/007.jpg")
    printed = (
        cli(command, lake, *options, "--json", *ray, code=1).stdout.replace(str(lake), "LAKE")
        for lake, ray in zip(lakes, ((), ("--ray", address)), strict=True)
    )
    return map(json.loads, printed)


def test_shrink(lakes, address, cli, kill_at_task, monkeypatch):
    monkeypatch.setattr(images, "_CLUSTER_TASK_ROWS", 4)
    killed = kill_at_task(6)
    here, there = reports(cli, "shrink", lakes, address, "--size", 16, "--name", "small")
    assert killed and here == there and here["made"] == 40 and list(here["failed"]) == ["in/007.jpg"]
    here, there = (
        [copy and blob(lake, copy) for copy in lake.sql("SELECT small FROM samples ORDER BY id")["small"]]
        for lake in map(packlake.open, lakes)
    )
    assert here == there


def test_measure(lakes, address, cli, kill_at_task, monkeypatch):
    monkeypatch.setattr(measure, "_TASK_IMAGES", 4)
    killed = kill_at_task(2)
    here, there = reports(cli, "measure", lakes, address)
    assert killed and here == there and here["measured"] == 40
    here, there = (packlake.open(lake).sql("SELECT * FROM samples ORDER BY id").to_dicts() for lake in lakes)
    assert here == there


def test_embed(lakes, address, tmp_path):
    for lake, ray in zip(map(packlake.open, lakes), (None, address), strict=True):
        report = lake.embed(tiny_clip(tmp_path / "clip"), where="key < '003' OR kind = 'video'", ray=ray)
        assert (report.computed, report.fits_computed) == (4, 3)
    sql = "SELECT embedding || [coalesce(embedding_caption_fit, 0)] FROM samples WHERE embedding NOT NULL ORDER BY id"
    here, there = (packlake.open(lake).sql(sql).to_series().to_list() for lake in lakes)
    torch.testing.assert_close(torch.tensor(here), torch.tensor(there), atol=1e-5, rtol=0)


def test_shots(tmp_path, address, kill_at_task, monkeypatch):
    films = {f"{n}.mp4": encode_video(moving_frames(9 + n) + moving_frames(9, seed=1), fps=5) for n in range(4)}
    here, _ = lake_of(tmp_path, films)
    there = packlake.open(shutil.copytree(tmp_path / "lake", tmp_path / "there"))
    monkeypatch.setattr(shots, "_TASK_FRAMES_PER_CORE", 1)
    killed = kill_at_task(2)
    assert there.shots(ray=address) == here.shots() and killed and len(there.select()) == 8
    assert here.select().to_polars().equals(there.select().to_polars())


def test_derive_loads_once_per_worker_and_keeps_what_it_did_before_an_error(
    lakes, address, tmp_path, cli, kill_at_task, monkeypatch
):
    loads = tmp_path / "loads"
    monkeypatch.chdir(write(tmp_path / "code", {"ray_models.py": f"LOADS = {str(loads)!r}\n{MODELS}"}))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("packlake._derive.function.tasks._GROWTH", 1)
    monkeypatch.setattr("packlake._derive.function.tasks._FIRST_BATCHES", 2)
    settings = {"batch_size": 2, "size": 16, "shuffle": False}
    selections = [packlake.open(lake).select("kind = 'image'") for lake in lakes]
    command = ("ray_models:Encoder", "--name", "vae", "--revision", "1", "--on", "pixels", "--json")
    command += ("--where", "kind = 'image'", "--size", 16, "--batch-size", 2)
    assert json.loads(cli("derive", lakes[0], *command).stdout)["computed"] == 40
    models = sys.modules.pop("ray_models")
    monkeypatch.setitem(sys.modules, "ray_models", models)

    loads.unlink()
    (stop := tmp_path / "loads.stop").touch()
    killed = kill_at_task(5)
    with pytest.raises(packlake.PacklakeError, match=r"in/039\.jpg.* not this one") as raised:
        dataset = packlake.Dataset(selections[1], **settings)
        packlake.derive(dataset, models.Encoder, name="vae", revision="1", on="pixels", ray=address, gpus=1)
    assert type(raised.value.__cause__) is models.Unfit
    assert "ray_models.py" in raised.value.__cause__.__notes__[0]
    loaded = [line.split() for line in loads.read_text().splitlines()]
    assert len(loaded) == len({pid for pid, _ in loaded}) == 3 and {gpu for _, gpu in loaded} == {"0"}
    assert [str(killed[0]), "0"] in loaded

    stop.unlink()
    assert json.loads(cli("derive", lakes[1], *command).stdout)["done_before"] >= 20
    here, there = (
        torch.cat(
            [batch["vae"]["latents"] for batch in packlake.Dataset(one, media=None, derived={"vae": "1"}, **settings)]
        )
        for one in selections
    )
    assert len(here) == 40 and torch.equal(here, there)
