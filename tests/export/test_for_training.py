import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from batches import all_ids, plain
from caches import cached, copy_of, embed, fill
from fixtures import AWKWARD, ROOT, encoded, lake_of, photo_lake, picture, write
from lake import servers
from PIL import Image
from view.client import viewing

import packlake
from packlake import Buckets, Captions, Clips, Column, Dataset, PacklakeError
from packlake._lake.derived.table import list_caches
from packlake._lake.store.storage import locate

SETTINGS = {"batch_size": 3, "size": Buckets(32, step=8), "crop": "random", "flip": True, "variants": 2, "seed": 5}
SETTINGS["captions"] = Captions({"caption": 1, "caption_long": 1}, dropout=0.3)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def lake(photos, tmp_path_factory):
    """Its latents are made from smaller copies. Tests must not change it."""
    lake = copy_of(photos, tmp_path_factory.mktemp("cached"))
    lake.shrink(40)
    source = Dataset(lake.select(), media="small", **SETTINGS)
    fill(source), fill(source, "caption")
    lake.select("SELECT * FROM samples WHERE n > 4 ORDER BY score DESC").save("best")
    return lake


@pytest.fixture(scope="module")
def exported(lake, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "light"
    packlake.export(cached(lake.select("n < 9"), "vae", "text", **SETTINGS), folder, to="lake", media=False)
    return folder


def epochs(dataset):
    """Two epochs. A position also names the lake's version."""
    batches = [batch for _ in range(2) for batch in dataset]
    return plain([batch | {"position": batch["position"]["digest"]} for batch in batches])


def test_a_lake_of_latents_gives_the_same_batches_and_holds_nothing_else(lake, exported):
    light = packlake.open(exported)
    here, there = (cached(rows, "vae", "text", **SETTINGS) for rows in (lake.select("n < 9"), light.select()))
    assert epochs(there) == epochs(here)
    assert list_caches(light._storage)[0]["entries"] == 2 * 9 + 1
    stored = b"".join(file.read_bytes() for file in exported.rglob("*") if file.is_file())
    assert b"JFIF" not in stored and b"packlake-drafts" not in stored
    assert light._snapshot.format == 2  # which the first release refuses


def test_what_needs_the_media_says_so_and_upkeep_copes(lake, exported, cli):
    light = packlake.open(shutil.copytree(exported, "light"))
    for call in (
        lambda: Dataset(light.select(), size=16),
        lambda: Dataset(light.select(), size=16, media=None, columns=[Column("small", default=0)]),
        lambda: light.read("photos/001.jpg"),
        lambda: packlake.export(light, "again", to="folder"),
    ):
        with pytest.raises(PacklakeError, match=r"exported without.*media=None"):
            call()
    assert "exported without" in packlake.ingest("other", "light").rejected[0].reason
    assert "exported without" in light.measure().failed["photos/001.jpg"]
    assert "exported without" in light._repr_html_() + light.select()._repr_html_()
    said = cli("info", "light").stdout
    assert "without the media of 9 samples" in said and f"from {lake._storage.root}, version" in said
    light.annotate({"id": ["photos/001.jpg"], "caption": ["new"]}), light.delete("n = 0")
    fill(Dataset(light.select(), media=None, captions=SETTINGS["captions"]), "caption")
    light.remove_subset("part-0"), light.compact(rewrite_all=True), light.vacuum(keep_days=0)
    report = light.verify()
    assert not report.damaged and "without the media of 8" in report.notes[0] and light._snapshot.format == 2
    assert len(epochs(cached(light.select(), "vae", "text", **SETTINGS))) > 2
    assert packlake.export(light, "lighter", to="lake", media=False).cache_entries

    assert not packlake.ingest("light", lake._storage.root).rejected
    assert light.read("photos/001.jpg") == lake.read("photos/001.jpg")
    light.compact()
    assert light._snapshot.format == 1


def test_the_parts_of_a_mix_come_back_as_subsets(lake, tmp_path):
    other = photo_lake(tmp_path / "other", 4, name="more", first=50)
    fill(Dataset(other.select(), **SETTINGS), revision="v0")
    parts = [
        lake.select("SELECT id, 1 + n % 2 AS times FROM samples WHERE n < 6 ORDER BY n DESC").repeat("times"),
        lake.select("SELECT id, 'a ' || caption AS caption, 3 AS times FROM samples WHERE n BETWEEN 4 AND 8"),
        lake.subset("best").select("score > 8").balance("score").options(size=24),
        other.select().repeat(0.5),
    ]
    weights, settings = [1, 2, 1, 1], SETTINGS | {"columns": {"times": Column("times", default=0)}}
    mixed = packlake.mix(zip(parts, weights, strict=True), epoch_size=20)
    fill(Dataset(mixed, **settings), function=lambda batch: {"latents": batch["pixels"][..., ::4, ::4]}, revision="v2")
    here = Dataset(mixed, media=None, derived={"vae": "v2"}, **settings)
    with pytest.warns(UserWarning, match=r'the SQL of "part-0", "part-1", "part-2", "part-3" no longer gives'):
        report = packlake.export(here, "light", to="lake", media=False)
    light = packlake.open("light")
    again = [light.subset(name) for name in report.subsets]
    again[2] = again[2].options(size=24)
    assert all_ids(light.subset("best").select("score > 8")) == all_ids(parts[2])
    mixed = packlake.mix(zip(again, weights, strict=True), epoch_size=20)
    assert epochs(Dataset(mixed, media=None, derived={"vae": "v2"}, **settings)) == epochs(here)
    assert report.samples == len(light.select()) == 9 + 7 + 4
    assert [row["revision"] for row in list_caches(light._storage)] == ["v2"]


def test_two_pictures_under_one_id_are_refused(lake, tmp_path):
    other, _ = lake_of(tmp_path, {"001.jpg": 99}, source="photos")
    with pytest.raises(PacklakeError, match=r'"photos/001.jpg", each with another picture'):
        packlake.export(packlake.mix([lake.select(), other.select()]), "out", to="lake")
    with pytest.raises(PacklakeError, match="Only a lake holds"):
        packlake.export(lake, "out", to="parquet", media=False)
    assert not Path("out").exists()


def test_a_selection_takes_the_entries_of_its_samples_and_of_captions_that_it_shares(tmp_path, cli):
    lake, _ = lake_of(tmp_path, {f"{n}.{end}": v for n in range(4) for end, v in [("jpg", n), ("txt", f"is {n % 2}")]})
    settings = {"size": 16, "captions": Captions(trigger="sks", dropout=0.5), "variants": 1}
    fill(Dataset(lake.select(), **settings)), fill(Dataset(lake.select(), **settings), "caption")
    said = cli(
        "export", "lake", "out", "--to", "lake", "--no-media", "--where", "key = $k", "--param", "k=3.jpg"
    ).stdout
    assert "1 sample and 3 cache entries" in said
    here, there = (
        cached(rows, "vae", "text", **settings)
        for rows in (lake.select("key = '3.jpg'"), packlake.open("out").select())
    )
    assert epochs(there) == epochs(here)


def test_a_recipe_goes_along_with_video_windows_and_the_masks_that_it_reads(tmp_path, cli):
    video = (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {"v.mp4": video, "c/v.mp4": (AWKWARD / "videos/bt709.mp4").read_bytes(), "a.jpg": 1, "m/a.png": 2}
    files |= {"t.jpg": encoded(picture(3), exif=turned), "m/t.png": 4} | dict.fromkeys(["v.txt", "a.txt", "t.txt"], "x")
    lake, _ = lake_of(tmp_path, files, attach={"mask": "m", "control": "c"})
    clips = {"frames": [1, 3], "window": "random"}
    columns = {"control": Column("control", default=0)}
    source = Dataset(lake.select(), size=16, clips=Clips(**clips), variants=3, columns=columns)
    fill(source), fill(source, "caption", embed)
    recipe = """
        lake = "lake"
        version = %d
        size = 16
        variants = 3
        clips = {frames = [1, 3], window = "random"}
        derived = {vae = "v1", text = "v1"}
        media = false
        columns.mask = {name = "mask", mode = "L", default = 1}
        storage_options = {secret = "hunter2hunter2"}
        [[mix]]
        sql = "SELECT id FROM samples WHERE kind = 'video'"
        repeat = 4
        [[mix]]
        sql = "kind = 'image'"
    """
    write(".", {"train.toml": recipe % lake.version})
    assert "light/recipe.toml" in cli("export", "train.toml", "light", "--to", "lake", "--no-media").stdout
    here = epochs(Dataset.from_config("train.toml"))
    shutil.rmtree("lake"), shutil.move("light", "rented")
    assert epochs(Dataset.from_config("rented/recipe.toml")) == here
    assert "storage_options" not in tomllib.loads(Path("rented/recipe.toml").read_text())
    stored = packlake.open("rented").sql("SELECT key FROM samples WHERE media.pack != '::absent'")
    assert stored.rows() == [("t.jpg",)]  # its mask takes the turn of its tag


@pytest.mark.parametrize("to", ["lake", "parquet", "webdataset", "folder"])
def test_every_export_says_where_it_came_from(lake, cli, to):
    cli("export", lake._storage.root, "out", "--to", to, "--subset", "best")
    (origin,) = json.loads(Path("out/.packlake-origin.json").read_text())["selections"]
    assert (origin["lake"], origin["subset"], origin["samples"]) == (lake._storage.root, "best", 35)
    assert origin["version"] == lake.version - 1 and "ORDER BY score DESC" in origin["sql"]


def test_from_a_bucket_to_a_bucket_without_a_secret(exported, s3_url, s3_options):
    servers.upload(exported, s3_url, s3_options)
    remote = packlake.open(s3_url, storage_options=s3_options)
    rows = remote.select("n < 2 AND caption != 'https://me:hunter2@127.0.0.1/a?token=hunter2'")
    packlake.export(cached(rows, **SETTINGS), f"{s3_url}2", to="lake", media=False, storage_options=s3_options)
    again = packlake.open(f"{s3_url}2", storage_options=s3_options)
    assert epochs(cached(again.select(), **SETTINGS)) == epochs(cached(rows, **SETTINGS))
    origin = locate(s3_url, s3_options)[0].cat_file(f"{s3_url}2/.packlake-origin.json").decode()
    assert s3_url in origin and "hunter2" not in origin


def test_entries_of_the_first_release_get_keys_that_need_no_media(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))
    rows = packlake.open(shutil.copytree(ROOT / "tests/data/format1/outdated", "old")).select("key != 'hd.mp4'")
    settings = {"size": 16, "clips": Clips(1), "dtype": torch.uint8, "media": None, "derived": {"vae": "1"}}
    packlake.export(Dataset(rows, **settings), "light", to="lake", media=False)
    assert epochs(Dataset(packlake.open("light").select(), **settings)) == epochs(Dataset(rows, **settings))
    with pytest.warns(UserWarning, match="The first release began the cache copied, masked, vae"):
        packlake.export(rows, "unsure", to="lake", media=False)


def test_the_viewer_lists_the_samples_and_says_why_it_has_no_pictures(exported):
    with viewing(packlake.open(exported)) as client:
        assert len(client.samples()) == 9 and client.json("/sample", id="photos/001.jpg")
        for path in ("/picture", "/blob"):
            assert b"without" in client.get(path, id="photos/001.jpg").body


def test_derive_does_not_repeat_its_work_in_an_exported_lake(tmp_path, monkeypatch):
    def scores(batch):
        mean = batch["pixels"].mean((1, 2, 3))
        return {"mean": mean, "vector": mean[:, None].repeat(1, 64)}

    def computed(lake, where=None):
        return packlake.derive(Dataset(lake.select(where), size=16), scores, name="scores", revision="1").computed

    monkeypatch.setattr("packlake._export.samples.SHARD_ROWS", 2)
    lake = photo_lake(tmp_path, 6)
    assert computed(lake, "key >= '001'") == 5
    packlake.export(lake.select("FROM samples WHERE key < '005' ORDER BY id DESC"), "whole", to="lake")
    packlake.export(lake.select("SELECT * REPLACE (0.5::FLOAT AS mean) FROM samples"), "changed", to="lake")
    assert packlake.ingest("joined", "whole").notes == []
    assert [computed(packlake.open(name)) for name in ("whole", "joined", "changed")] == [1, 1, 6]
