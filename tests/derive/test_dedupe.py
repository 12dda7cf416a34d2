import hashlib
import json
import string

import numpy as np
import pytest
from fixtures import ROOT, column, encoded, lake_of, picture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, ImageOps
from video_fixtures import encode_video, moving_frames

import packlake
from packlake._derive import hash_groups
from packlake._derive.dedupe import dedupe


def groups(lake):
    """Of two or more: the best's key → the others'."""
    found = {}
    for key, group, best in lake.sql("SELECT key, duplicate_group, duplicate_best FROM samples ORDER BY key").rows():
        assert best == (group == f"in/{key}")
        if not best:
            found.setdefault(group.removeprefix("in/"), []).append(key)
    return found


def deduped(folder, files):
    lake, _ = lake_of(folder, files)
    dedupe(lake._storage, prefix="", threads=None)
    return lake


def prints(bits, sketches=None):
    hashes = np.packbits(bits, axis=1).view(np.uint64)
    sketches = np.zeros((len(bits), 96), np.uint8) if sketches is None else sketches
    return hash_groups.PictureHashes(hashes, sketches, np.zeros(len(bits), np.float32), np.arange(len(bits)))


@settings(max_examples=15)
@given(st.integers(0, 999), st.lists(st.integers(0, 30), min_size=1, max_size=80))
def test_groups_are_those_of_comparing_all_pairs(seed, originals):
    random = np.random.default_rng(seed)
    bits = (random.random((31, 256)) < 0.5)[originals] ^ (random.random((len(originals), 256)) < 0.02)
    assert (
        hash_groups.group_leaders(prints(bits)).tolist() == (((bits[:, None] != bits).sum(2) <= 32).argmax(1)).tolist()
    )


def test_a_chain_is_cut_and_crowds_cost_a_bounded_number_of_comparisons(monkeypatch):
    random, compared, real = np.random.default_rng(0), [], hash_groups._similar
    monkeypatch.setattr(hash_groups, "_similar", lambda *given: compared.append(len(given[1])) or real(*given))
    monkeypatch.setattr(hash_groups, "_PAIRS_AT_ONCE", 1000)
    start = random.random(256) < 0.5
    chain = start ^ np.logical_xor.accumulate(np.eye(256, dtype=bool)[random.integers(0, 256, 2000)])
    leader = hash_groups.group_leaders(prints(chain))
    assert (chain != chain[leader]).sum(1).max() <= 32 and (leader[leader] == leader).all() and len(set(leader)) < 200

    # One hash for all: 2,000 identical pictures, and 1,000 pairs that differ in colour.
    colours = random.integers(0, 256, (1000, 96), dtype=np.uint8)
    sketches, compared[:] = np.concatenate([np.zeros((2000, 96), np.uint8), colours, colours]), []
    leader = hash_groups.group_leaders(prints(np.tile(start, (4000, 1)), sketches))
    assert leader.tolist() == [0] * 2000 + 2 * list(range(2000, 3000)) and sum(compared) < 30 * 4000


def test_blank_pictures_small_marks_and_other_colours_stay_apart(tmp_path):
    files = {f"flat{level}.png": encoded(Image.new("L", (40, 40), level), "png") for level in (0, 1, 2, 254, 255)}
    files["same.png"] = files["flat0.png"]
    for letter in string.ascii_uppercase[:13]:
        image = Image.new("L", (300, 300), 255)
        ImageDraw.Draw(image).text((140, 140), letter, 0, ImageFont.load_default(40))
        files[f"{letter}.png"] = encoded(image, "png")
    for name, colour in {"red": (200, 60, 60), "green": (40, 140, 70)}.items():
        files[f"{name}.png"] = encoded(ImageOps.colorize(picture(0).convert("L"), colour, "white"), "png")
    assert groups(deduped(tmp_path, files)) == {"flat0.png": ["same.png"]}


def test_videos_are_compared_all_along(tmp_path):
    frames, other = moving_frames(24, 192, 128), moving_frames(24, 192, 128, seed=1)
    files = {
        "clip.mp4": encode_video(frames),
        "small.webm": encode_video(
            [np.asarray(Image.fromarray(frame).reduce(2)) for frame in frames], container="webm", codec="vp9"
        ),
        "other_end.mp4": encode_video(frames[:16] + other[16:]),
        "reversed.mp4": encode_video(frames[::-1]),
        "slow.mp4": encode_video(frames, fps=10),
        "still.mp4": encode_video(frames[:1] * 4),
        "frame.png": encoded(Image.fromarray(frames[0]), "png"),
    }
    assert groups(deduped(tmp_path, files)) == {"clip.mp4": ["small.webm"]}


def test_reruns_and_recipes(tmp_path, cli):
    frames = moving_frames(8)
    files = {f"{n}.jpg": encoded(picture(n, 320, 240)) for n in range(12)}
    files |= {f"{n}-small.jpg": encoded(picture(n, 320, 240).reduce(2), quality=80) for n in (1, 2)}
    files |= {"1-rough.jpg": encoded(picture(1, 320, 240), quality=50), "twin.jpg": files["2.jpg"]}
    files |= {"pan.mp4": encode_video(frames, fps=4), "still.mp4": encode_video(frames[:1] * 4)}
    sharp = Image.fromarray(moving_frames(1, 300, 220, seed=2)[0])
    files |= {"sharp.jpg": encoded(sharp), "dark.jpg": encoded(sharp.point(lambda level: level // 8))}
    lake, _ = lake_of(tmp_path, files)
    report = json.loads(cli("dedupe", tmp_path / "lake", "--json").stdout)
    assert [report[name] for name in ("measured", "samples", "groups", "duplicates")] == [20, 20, 2, 4]
    assert groups(lake) == {"1.jpg": ["1-rough.jpg", "1-small.jpg"], "2.jpg": ["2-small.jpg", "twin.jpg"]}
    version = lake.version
    assert "4 duplicates in 2 groups" in cli("dedupe", tmp_path / "lake").stdout and lake.version == version

    def recipe(name):
        return set(lake.select((ROOT / f"sql/{name}.sql").read_text()).to_polars()["key"])

    assert recipe("sharp_and_well_lit") == {"sharp.jpg"} and recipe("moving_videos") == {"pan.mp4"}
    held_out = {
        key
        for key, group in column(lake, "duplicate_group").items()
        if int(hashlib.md5(group.encode()).hexdigest()[:13], 16) < 0.1 * 16**13
    }
    assert held_out and recipe("split_by_group") == held_out
    assert lake.sql((ROOT / "sql/near_duplicates.sql").read_text())["ids"].to_list() == [
        ["in/1.jpg", "in/1-rough.jpg", "in/1-small.jpg"],
        ["in/2.jpg", "in/2-small.jpg", "in/twin.jpg"],
    ]
    lake.delete("key = '1.jpg'")
    lake_of(tmp_path, {"2.jpg": 50, "new.jpg": 51})
    assert recipe("without_near_duplicates") == {*files, "new.jpg"} - {"1.jpg", "1-small.jpg", "2-small.jpg"}
    cli("dedupe", tmp_path / "lake")
    assert groups(lake) == {"1-rough.jpg": ["1-small.jpg"], "twin.jpg": ["2-small.jpg"]}


@pytest.mark.parametrize("loss", ["delete", "prune", "change"])
def test_a_group_that_loses_its_best_keeps_its_next_best(tmp_path, cli, loss):
    sizes = {"a": (80, 60), "b": (160, 120), "c": (320, 240)}
    files = {f"{n}{name}.jpg": encoded(picture(n, 320, 240).resize(sizes[name])) for n in (1, 2) for name in sizes}
    lake, _ = lake_of(tmp_path, files)
    cli("dedupe", tmp_path / "lake", "--prefix", "X_")
    if loss == "delete":
        lake.delete("key = '1c.jpg'")
    else:
        (tmp_path / "in/1c.jpg").unlink()
        lake_of(tmp_path, {"1c.jpg": 9} if loss == "change" else {}, prune=True)
    assert lake.select("x_duplicate_best").to_polars()["key"].to_list() == ["1b.jpg", "2c.jpg"]
    assert lake.delete("NOT x_duplicate_best").deleted == 3
    assert lake.delete("NOT x_duplicate_best").deleted == 0
    assert column(lake, "x_duplicate_group")["1b.jpg"] == "in/1c.jpg"  # a split by group stays as it was


@pytest.mark.parametrize("to", ["parquet", "webdataset", "lake"])
def test_a_group_that_is_exported_without_its_best_keeps_its_next_best(tmp_path, cli, to):
    sizes = {"a": (80, 60), "b": (160, 120), "c": (320, 240)}
    lake, _ = lake_of(tmp_path, {f"{name}.jpg": encoded(picture(1, 320, 240).resize(sizes[name])) for name in sizes})
    cli("dedupe", tmp_path / "lake")
    packlake.export(lake.select("key != 'c.jpg'"), tmp_path / "out", to=to)
    if to != "lake":
        packlake.ingest(tmp_path / "other", tmp_path / "out")
    other = packlake.open(tmp_path / ("out" if to == "lake" else "other"))
    assert other.delete("NOT duplicate_best").deleted == 1
    assert other.sql("SELECT width FROM samples").rows() == [(160,)]


def test_of_identical_files_one_with_a_caption_is_the_best(tmp_path, cli):
    lake, _ = lake_of(tmp_path, {f"{name}.jpg": 1 for name in "abcd"} | {"b.txt": "a cat", "d.txt": "a cat too"})
    cli("dedupe", tmp_path / "lake")
    for best in ("b.jpg", "d.jpg", "a.jpg"):
        assert lake.select("duplicate_best").to_polars()["key"].to_list() == [best]
        lake.delete("duplicate_best")


def test_no_lake_and_an_empty_one(tmp_path, cli):
    for command in (["dedupe"], ["measure"], ["shrink", "--size", 8]):
        assert "There is no lake" in cli(*command, tmp_path / "lake", code=1).stderr
    lake_of(tmp_path, {"0.jpg": 0})[0].delete("true")
    assert "among 0 samples" in cli("dedupe", tmp_path / "lake").stdout


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_real_photos_meet_their_copies_and_no_others(data_dir, tmp_path):
    files, expected = {}, {}
    for number, path in enumerate(sorted((data_dir / "photos").rglob("*.jpg"))):
        with Image.open(path) as image:
            image.draft("RGB", (400, 400))
            image = ImageOps.contain(ImageOps.exif_transpose(image).convert("RGB"), (400, 400))
        copies = {f"{number}-rough.jpg": encoded(image, quality=30), f"{number}-small.jpg": encoded(image.reduce(2))}
        files |= copies | {f"{number}.jpg": path.read_bytes()}
        expected[f"{number}.jpg"] = sorted(copies)
    assert groups(deduped(tmp_path, files)) == expected
    assert len(packlake.open(tmp_path / "lake").select("duplicate_best")) == len(expected) >= 60


def test_a_duplicate_that_is_renumbered_to_the_name_of_its_lost_best_is_no_spare_copy(tmp_path):
    best, other = picture(1, 128, 128), encoded(picture(2, 64, 64))
    copy = encoded(best.resize((96, 96)))
    lake = deduped(tmp_path, {"0.jpg": encoded(best), "1.jpg": copy, "2.jpg": other})
    assert groups(lake) == {"0.jpg": ["1.jpg"]}
    (tmp_path / "in/2.jpg").unlink()
    lake_of(tmp_path, {"0.jpg": copy, "1.jpg": other}, prune=True)
    assert lake.delete("NOT duplicate_best").deleted == 0 and lake.read("in/0.jpg") == copy
