import csv
import json
import shutil

import numpy as np
import pytest
import torch
from batches import ids
from fixtures import AWKWARD, encoded, lake_of, photo_folder, write
from PIL import Image

import packlake
from packlake import Buckets, Captions, Dataset
from packlake._view import contact_sheet

RECIPE = """
lake = "lake"
batch_size = 2
remainder = "drop"
buckets = {size = [50], upscale = false}
[[mix]]
sql = "SELECT *, (coalesce(n, 1) <> 2)::INT AS times FROM samples WHERE coalesce(n, 0) < 15"
repeat = "times"
[[mix]]
sql = "n = 17 OR n = 19"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    shutil.copy(AWKWARD / "videos/exactly_89_frames.mp4", photo_folder(folder / "=in", 20) / "clip.mp4")
    packlake.ingest(folder / "lake", folder / "=in")
    return write(folder, {"r.toml": RECIPE})


def test_every_row_is_delivered_or_listed_with_its_reason(cli, folder, tmp_path):
    result = cli("explain", folder / "r.toml", "--epoch", 3, "--left-out", tmp_path / "out.csv")
    with pytest.warns(UserWarning):
        dataset = Dataset.from_config(folder / "r.toml")
    dataset.set_epoch(3)
    with open(tmp_path / "out.csv", newline="") as file:
        listed = [(row["id"], row["reason"], row["part"]) for row in csv.DictReader(file)]
    assert all(name.startswith("'=in/") for name, _, _ in listed)  # a spreadsheet takes it as text
    everything = packlake.open(folder / "lake").sql("SELECT id FROM samples")["id"]
    assert sorted([*ids(dataset), *(name[1:] for name, _, _ in listed)]) == sorted(everything)

    def having(words):
        return [name[5:8] for name, reason, _ in listed if words in reason]

    assert having("is 0") == ["002"] and len(having("short batch")) == 1
    assert [n for n in having("smaller") if n != "cli"] == [f"{n:03}" for n in range(15) if n % 5 in (0, 1, 3)]
    assert having("not selected") == ["015", "016", "018"]
    assert "left out: smaller than every size, with upscale=False\n    =in/000.jpg" in result.stdout
    assert "50x50      2" in result.stdout and "█" in result.stdout and not result.stderr


def test_a_listing_replaces_only_a_listing(cli, folder, tmp_path):
    for _ in range(2):
        cli("explain", folder / "r.toml", "--left-out", tmp_path / "out.csv")
    scores = write(tmp_path, {"scores.csv": "id,score\na,1"}) / "scores.csv"
    assert "no earlier listing" in cli("explain", folder / "r.toml", "--left-out", scores, code=1).stderr
    assert scores.read_text() == "id,score\na,1"


def test_a_bare_lake_with_flags(cli, photos, tmp_path):
    write(tmp_path, {"bad.csv": "id\nphotos/000.jpg"})
    flags = [
        "--where",
        "id NOT IN (FROM bad)",
        "--table",
        f"bad={tmp_path}/bad.csv",
        "--buckets",
        32,
        "--batch-size",
        3,
    ]
    flags += ["--captions", "caption=1,caption_long=3", "--world-size", 4, "--version", photos.version]
    report = json.loads(cli("explain", photos._storage.root, *flags, "--json").stdout)
    captions = Captions({"caption": 1, "caption_long": 3})
    same = Dataset(photos.select("n > 0"), size=Buckets(32), batch_size=3, captions=captions, rank=0, world_size=4)
    assert (report["steps"], report["buckets"], report["not_selected"]) == (len(same), same.explain().buckets, 1)
    assert report["captions"] == {"caption_long": 0.75, "caption": 0.25}


def test_flags_replace_the_recipe(cli, folder):
    report = json.loads(
        cli("explain", folder / "r.toml", "--size", 8, "--frames", "1,9", "--batch-size", 1, "--json").stdout
    )
    assert report["buckets"] == {"8x8": 16, "8x8x9": 1}


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["lake", "--size", 8, "--buckets", 8], 2, "one of them"),
        (["lake", "--fps", 8], 2, "goes with --frames"),
        (["lake", "--frames", "1-5"], 2, "whole numbers"),
        (["lake", "--captions", "caption=x"], 2, "takes columns"),
        (["lake", "--left-out", "no/such.csv"], 1, "cannot be written"),
        (["gone.toml"], 1, "gone.toml cannot be read"),
        (["r.toml", "--where", "n > 1"], 1, "r.toml, sql: In a mix"),
        (["r.toml", "--captions", "captoin"], 1, 'r.toml: Caption column "captoin"'),
    ],
)
def test_slips(cli, folder, monkeypatch, arguments, code, expected):
    monkeypatch.chdir(folder)
    assert expected in cli("explain", *arguments, code=code).stderr


@pytest.fixture
def tiles(monkeypatch):
    """What goes on the sheet."""
    found, page = [], contact_sheet._page
    monkeypatch.setattr(contact_sheet, "_page", lambda tiles: found.extend(tiles) or page(tiles))
    return found


def test_a_preview_has_the_batches_and_their_final_captions(cli, photos, tmp_path, tiles):
    text = (
        f"lake = '{photos._storage.root}'\nbuckets = 32\nbatch_size = 2\ncaptions = {{trigger = '猫é', dropout = 0.3}}"
    )
    recipe = write(tmp_path, {"r.toml": text}) / "r.toml"
    cli("preview", recipe, "--out", tmp_path / "p.png", "--batches", 4, "--epoch", 2)
    dataset = Dataset.from_config(recipe)
    dataset.set_epoch(2)
    rows = [pair for batch in list(dataset)[:4] for pair in zip(batch["caption"], batch["id"], strict=True)]
    assert [tuple(text for text, _ in tile.lines) for tile in tiles] == [(c or "(empty caption)", i) for c, i in rows]
    assert [tile.title[:7] for tile in tiles[::2]] == [f"Batch {n}" for n in range(4)]


def test_attached_pictures_stand_beside_their_sample(cli, tmp_path):
    red, blue = (encoded(Image.new("RGB", (32, 32), colour), "png") for colour in ("red", "blue"))
    lake_of(tmp_path, {"a.png": red, "a_c.png": blue, "a.txt": "word " * 999}, attach={"control": "{stem}_c.png"})
    write(tmp_path, {"r.toml": "lake = 'lake'\nsize = 16\nbatch_size = false\ncolumns = ['control']"})
    cli("preview", tmp_path / "r.toml", "--out", tmp_path / "p.png")
    with Image.open(tmp_path / "p.png") as sheet:
        assert [sheet.getpixel((x, 100)) for x in (100, 300)] == [(255, 0, 0), (0, 0, 255)]


@pytest.mark.filterwarnings("ignore:Each epoch leaves out", "ignore:There is no caption")
def test_a_clip_is_a_strip_from_its_first_frame_to_its_last(cli, folder, tmp_path, tiles):
    cli("preview", folder / "lake", "--size", 130, "--frames", 33, "--out", tmp_path / "p.png")
    clip = packlake.preprocess(folder / "=in/clip.mp4", size=130, clips=packlake.Clips(33), dtype=torch.uint8)["pixels"]
    strip = np.asarray(tiles[0].picture)
    assert np.array_equal(strip[:, :130], clip[:, 0].permute(1, 2, 0))
    assert np.array_equal(strip[:, -130:], clip[:, 32].permute(1, 2, 0))


def test_a_preview_replaces_only_a_preview(cli, photos, tmp_path, tiles):
    arguments = ["preview", photos._storage.root, "--size", 8, "--batch-size", 30, "--batches", 1, "--out"]
    for _ in range(2):
        cli(*arguments, tmp_path / "p.png")
    assert tiles[0].title == "Batch 0: 8x8, 8 of 30"
    before = (write(tmp_path, {"mine.png": 1}) / "mine.png").read_bytes()
    assert "no earlier preview" in cli(*arguments, tmp_path / "mine.png", code=1).stderr
    assert (tmp_path / "mine.png").read_bytes() == before
    assert "cannot be written" in cli(*arguments, tmp_path / "no/p.png", code=1).stderr


def test_a_file_that_appears_while_a_preview_is_drawn_stays(cli, photos, tmp_path, monkeypatch):
    def sheet(*arguments):
        write(tmp_path, {"p.png": "mine"})
        return Image.new("RGB", (8, 8))

    monkeypatch.setattr("packlake._view.contact_sheet.preview_sheet", sheet)
    cli("preview", photos._storage.root, "--size", 8, "--out", tmp_path / "p.png", code=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_preview_reads_the_copies_that_the_recipe_names(cli, tmp_path, tiles):
    lake_of(tmp_path, {"a.png": encoded(Image.effect_noise((600, 600), 90), "png"), "a.txt": "a"})
    cli("shrink", tmp_path / "lake", "--size", 200, "--name", "small", "--quality", 20)
    recipe = write(tmp_path, {"r.toml": "lake = 'lake'\nsize = 200\nmedia = 'small'"}) / "r.toml"
    cli("preview", recipe, "--out", tmp_path / "p.png")
    (batch,) = Dataset.from_config(recipe, dtype=torch.uint8)
    assert np.array_equal(tiles[0].picture, batch["pixels"][0].permute(1, 2, 0))


def test_a_recipe_that_trains_from_a_cache(cli, tmp_path, tiles):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "a"})
    text = "lake = 'lake'\nsize = 8\nflip = true\nvariants = 2\nmedia = false\nderived = {vae = 'v1'}"
    recipe = write(tmp_path, {"r.toml": text}) / "r.toml"
    cli("preview", recipe, "--out", tmp_path / "p.png")  # before there is a cache
    source = Dataset(lake.select(), size=8, flip=True, variants=2)
    packlake.derive(source, lambda batch: {"latents": batch["pixels"]}, name="vae", revision="v1", on="pixels")
    (batch,) = Dataset.from_config(recipe)
    assert len(tiles) == 1 and "pixels" not in batch and batch["vae"]["latents"].shape == (1, 3, 8, 8)
    assert "1 used" in cli("explain", recipe).stdout


def test_a_recipe_of_tensors(cli, tmp_path):
    rows = [{"key": n, "latent": np.full(2 + n % 2, n), "times": int(n > 0), "caption": "x"} for n in range(7)]
    packlake.ingest(tmp_path / "lake", rows, source="s")
    (media,) = packlake.open(tmp_path / "lake").sql("SELECT media FROM samples WHERE key = '6'")["media"]
    with open(tmp_path / "lake" / media["pack"], "r+b") as pack:
        pack.seek(media["offset"] + 8)
        pack.write(b"!")
    parts = "[{sql = 'key::INT % 2 = 0', repeat = 'times', batch_size = 1}, {sql = 'key::INT % 2 = 1', batch_size = 3}]"
    recipe = write(tmp_path, {"r.toml": f"lake = 'lake'\nmix = {parts}"}) / "r.toml"
    output = cli("explain", recipe).stdout
    assert "3 steps" in output and '"times" is 0\n    s/0\n' in output and "cannot be read\n    s/6\n" in output
    write(tmp_path, {"r.toml": "lake = 'lake'\nsql = \"key = '1'\""})
    assert "no pictures to show" in cli("preview", recipe, "--out", tmp_path / "p.png", code=1).stderr
    assert "2 steps" in cli("explain", tmp_path / "lake").stdout
