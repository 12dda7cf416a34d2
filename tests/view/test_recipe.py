from collections import defaultdict

import pytest
import torch
from fixtures import psnr, write
from view.client import TOGETHER, viewing

import packlake
from packlake._view.recipe.plan import RecipePlan

pytestmark = [TOGETHER, pytest.mark.filterwarnings("ignore:Each epoch leaves out", "ignore:There is no caption")]
GEOMETRY = ("resized_width", "resized_height", "left", "top", "flipped")


def test_the_uses_shown_are_those_of_the_batches(recipe_client, recipe):
    epoch, dataset = 3, packlake.Dataset.from_config(recipe, dtype=torch.uint8)
    dataset.set_epoch(epoch)
    made = defaultdict(dict)
    for batch in dataset:
        for at, id in enumerate(batch["id"]):
            numbers = [batch["geometry"][name][at].item() for name in (*GEOMETRY, "start_frame")]
            pixels = batch["pixels"][at, :, 0].permute(1, 2, 0).numpy()
            made[id].setdefault((*numbers, *pixels.shape[:2], batch["caption"][at]), []).append(pixels)
    assert {len(uses) for uses in made.values()} >= {1, 2, 4}
    for card in recipe_client.samples(epoch=epoch):
        id = card["id"]
        uses = recipe_client.json("/sample", id=id, epoch=epoch)["recipe"]["uses"]
        shown = [
            (*(use[name] for name in GEOMETRY), use.get("start_frame", 0), use["height"], use["width"], use["caption"])
            for use in uses
        ]
        assert sorted(shown) == sorted(key for key, times in made[id].items() for _ in times), id
        assert all(use.items() <= uses[0].items() for use in card["recipe"]["uses"])
        assert card["recipe"]["count"] == len(uses)
        assert bool(card["recipe"]["reason"]) != bool(uses)
        for number, key in enumerate(shown if id.startswith(("odd", "photos/00")) else ()):
            assert psnr(recipe_client.picture(id, use=number, epoch=epoch, size="full"), made[id][key][0]) > 45


def test_rows_that_are_left_out_say_why(recipe_client):
    reasons = {card["id"]: card["recipe"]["reason"] for card in recipe_client.samples()}
    assert reasons["photos/100.jpg"] == "the recipe does not select it"
    assert reasons["odd/plays.mp4"] == "a video, and clips= is not set"
    assert "its turn comes in another epoch" in reasons.values()
    assert any('remainder="drop"' in reason for reason in reasons.values())
    assert "no such use" in recipe_client.error("/picture", id="photos/100.jpg", use=0)


def test_a_recipe_of_another_lake_is_refused(recipe, photos):
    with pytest.raises(packlake.PacklakeError, match="View that lake instead"):
        RecipePlan(packlake.Dataset.from_config(recipe), photos._snapshot)


def test_a_recipe_without_a_size_is_refused(lake):
    with pytest.raises(packlake.PacklakeError, match="no crop to draw"):
        RecipePlan(packlake.Dataset(lake.select("kind = 'tensor'")), lake._snapshot)


def test_a_recipe_is_shown_before_its_cache_is_filled(photos, tmp_path):
    text = f"lake = '{photos._storage.root}'\nsize = 8\nmedia = false\nderived = {{vae = 'v1'}}"
    with viewing(photos, recipe=write(tmp_path, {"r.toml": text}) / "r.toml") as client:
        assert client.picture("photos/000.jpg", use=0).shape == (8, 8, 3)


@pytest.mark.parametrize("crop", ["'pad'", "{scale = [0.2, 0.5]}"])
def test_bars_and_zooms_are_shown_as_training_gets_them(photos, tmp_path, crop):
    text = f"lake = '{photos._storage.root}'\nsql = 'n = 3'\nsize = 96\ncrop = {crop}"
    (batch,) = packlake.Dataset.from_config(write(tmp_path, {"r.toml": text}) / "r.toml", dtype=torch.uint8)
    with viewing(photos, recipe=tmp_path / "r.toml") as client:
        (use,) = client.json("/sample", id="photos/003.jpg")["recipe"]["uses"]
        assert psnr(client.picture("photos/003.jpg", use=0), batch["pixels"][0].permute(1, 2, 0)) > 33
    assert [use[name] for name in (*GEOMETRY, "width", "height")] == [*(batch["geometry"][n] for n in GEOMETRY), 96, 96]


def test_a_recipe_in_place_of_the_lake_gets_the_command(cli):
    assert "packlake view LAKE --recipe r.toml" in cli("view", "r.toml", code=2).stderr
