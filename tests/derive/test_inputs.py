"""A derived value depends on what its function was given, and on nothing else."""

import json

import pytest
import torch
from batches import plain
from caches import Counting, cached, check_cached, encode, fill
from fixtures import ROOT, column, encoded, lake_of, photo_lake, picture, write
from video_fixtures import encode_video, moving_frames

import packlake
from packlake import Captions, Clips, Column, Dataset, PacklakeError, derive
from packlake._derive.shrink import shrink

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


def describe(batch):
    parts = zip(batch["caption"], batch["n"].tolist(), batch["pixels"], strict=True)
    return [f"{text} {n} {pixels.shape[-1]} {pixels.dtype}" for text, n, pixels in parts]


def test_a_score_follows_its_caption_columns_and_settings(tmp_path):
    lake = photo_lake(tmp_path, 3)

    def run(function=describe, name="said", inputs=None, **settings):
        dataset = Dataset(lake.select(), **{"size": 8, "columns": ["n"], "batch_size": 3} | settings)
        report = derive(dataset, function, name=name, revision="1", inputs=inputs)
        return report.computed, report.changed

    def width(batch):
        assert not {"caption", "n"} & batch.keys()
        return batch["geometry"]["resized_width"]

    assert run() == run(width, "narrow", ["pixels"]) == (3, {})
    lake.annotate(set={"caption": "if(n = 0, 'new', caption)", "n": "if(n = 1, 9, n)", "score": "0.5"})
    assert run() == (2, {"caption": 1, 'column "n"': 1}) and run(width, "narrow", ["pixels"]) == (0, {})
    assert sorted(column(lake, "said").values()) == [
        f"{text} 8 torch.float32" for text in ("new 0", "short 1 9", "short 2 2")
    ]
    assert run(seed=3, batch_size=2, background="black") == (0, {})
    assert run(size=16, dtype=torch.uint8) == (3, {"size, crop or flip": 3, "dtype or normalize": 3})
    assert column(lake, "said")["002.jpg"] == "short 2 2 16 torch.uint8"
    assert run(size=16, dtype=torch.uint8, columns=["n", "score"]) == (3, {"inputs": 3})


def test_a_score_of_text_reads_no_pixels_and_follows_its_cache(tmp_path):
    lake = photo_lake(tmp_path, 2)
    for revision, factor in (("v1", 1), ("v2", 2)):
        fill(
            Dataset(lake.select(), size=8),
            function=lambda batch, factor=factor: torch.ones(1) * factor,
            revision=revision,
        )
        report = derive(
            cached(lake.select(), size=8, derived={"vae": revision}), lambda b: b["vae"], name="m", revision="1"
        )
    assert report.changed == {'cache "vae"': 2} and set(column(lake, "m").values()) == {2}
    for pack in lake.sql("SELECT DISTINCT media.pack FROM samples")["pack"]:
        (tmp_path / "lake" / pack).unlink()
    for size, computed in ((8, 2), (16, 0)):
        dataset = Dataset(lake.select(), size=size)
        assert (
            derive(dataset, lambda b: b["caption_long"], name="t", revision="1", inputs=["caption_long"]).computed
            == computed
        )
    assert column(lake, "t") == column(lake, "caption_long")


def test_latents_outlive_a_weight_that_their_function_was_not_given(tmp_path):
    lake = photo_lake(tmp_path, 3)
    settings = {"size": 8, "batch_size": 3, "columns": ["score"]}

    def weighted(batch):
        return batch["score"]

    for function in (weighted, lambda batch: batch.get("score", torch.ones(3))):
        with pytest.raises(PacklakeError, match=r"no 'score'.*inputs=\['pixels', 'score'\]"):
            fill(Dataset(lake.select(), **settings), function=function)
    fill(Dataset(lake.select(), **settings))
    fill(Dataset(lake.select(), **settings), function=weighted, revision="weighted", inputs=["score"])
    lake.annotate(set={"score": "-1"}, where="n = 1")
    check_cached(lake.select(), **settings)
    with pytest.raises(PacklakeError, match=r'lacks 1 of the 3 .*"photos/001.jpg".*samples: column "score"\. '):
        cached(lake.select(), size=8, derived={"vae": "weighted"})
    assert fill(Dataset(lake.select(), **settings), function=weighted, revision="weighted").computed == 1
    with pytest.raises(PacklakeError, match=r"samples: size, crop or flip\. "):
        cached(lake.select(), size=16)


def test_latents_follow_the_copy_that_was_read(tmp_path):
    lake, _ = lake_of(tmp_path, {"large.jpg": encoded(picture(1, 300, 200)), "small.jpg": encoded(picture(2, 24, 24))})
    for size, quality, made, computed in ((32, 90, 1, 2), (32, 90, 0, 0), (32, 30, 1, 1), (48, 30, 1, 1)):
        assert shrink(lake._storage, size=size, name="small", quality=quality, threads=1).made == made
        source = Dataset(lake.select(), size=32, batch_size=2, media="small")
        if computed == 1:
            with pytest.raises(PacklakeError, match=r'lacks 1 of the 2 .*"in/large.jpg".*samples: smaller copy\. '):
                cached(lake.select(), size=32)
        assert fill(source).computed == computed
        assert plain([batch["vae"] for batch in cached(lake.select(), size=32, batch_size=2)]) == plain(
            list(map(encode, source))
        )


def edit(batch):
    """Stands for an image editor's encoder, which reads the instruction together with the picture to edit."""
    pairs = zip(batch["caption"], batch["control"], strict=True)
    return {"states": [torch.cat([torch.tensor([*text.encode()]), control[0, 0]]) for text, control in pairs]}


@pytest.mark.parametrize(("control", "views"), [(Column("control", size=8), 1), (Column("control"), 2)])
def test_a_cache_on_caption_and_control_under_dropout(tmp_path, control, views):
    controls = write(tmp_path / "controls", {"a.png": 5, "b.png": 5, "c.png": 6})
    files = {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "a.txt": "x\n", "b.txt": "x", "c.txt": "yy"}
    lake, _ = lake_of(tmp_path, files, attach={"control": controls})
    lake.annotate(set={"other": "'more ' || key"})
    captions = Captions(["caption", "other"], dropout=0.3)
    settings = {"size": 16, "batch_size": 3, "flip": True, "captions": captions}

    def run(**changes):
        source = Dataset(lake.select(), columns={"control": control}, **settings | changes)
        return derive(source, edit, name="edit", revision="v1", on=("caption", "control")).computed

    assert run(captions=Captions(["caption", "other"])) == 5 * views  # a and b share a control and one caption
    with pytest.raises(
        PacklakeError, match=rf"lacks {2 * views} of .*dropout empties.*on=\[\"caption\", \"control\"\]"
    ):
        cached(lake.select(), "edit", **settings)
    assert run() == 2 * views
    lake.delete("key = 'a.jpg'")
    lake.compact()  # keeps the entries that were made for a, since b needs them too
    ours, live = (
        cached(lake.select(), "edit", **settings),
        Dataset(lake.select(), columns={"control": control}, **settings),
    )
    drawn = set()
    for batch, expected in zip(packlake.Loader(ours, epochs=8), packlake.Loader(live, epochs=8), strict=True):
        states = [row[real] for row, real in zip(batch["edit"]["states"], batch["edit"]["states_mask"], strict=True)]
        assert plain(states) == plain(edit(expected)["states"])
        drawn |= set(batch["caption"])
    assert drawn == {"", "x", "yy", "more b.jpg", "more c.jpg"}


@pytest.mark.parametrize("columns", [["control"], None])
def test_a_cache_of_a_short_control_video_follows_and_confines_the_windows(tmp_path, columns):
    controls = write(tmp_path / "controls", {"a.mp4": encode_video(moving_frames(7, seed=1))})
    lake, _ = lake_of(tmp_path, {"a.mp4": encode_video(moving_frames(24))}, attach={"control": controls})
    settings = {"size": 16, "clips": Clips([3, 9], window="random"), "variants": 3, "batch_size": lambda _: 2}
    controlled = Dataset(lake.select(), columns=["control"], **settings)
    source = Dataset(lake.select(), columns=columns, **settings)
    assert not derive(source, lambda batch: batch["control"], name="hint", revision="v1", on="control").failed
    ours, live = (packlake.Loader(d, epochs=6) for d in (cached(lake.select(), "hint", **settings), controlled))
    assert plain([batch["hint"] for batch in ours]) == plain([batch["control"] for batch in live])

    both = {"derived": {"hint": "v1", "vae": "v1"}}
    fill(Dataset(lake.select(), **settings))
    with pytest.raises(PacklakeError, match=r'frames\. .*on="pixels", inputs=\[\].*videos of control in columns='):
        cached(lake.select(), **both, **settings)
    fill(controlled, inputs=[])
    ours, live = (packlake.Loader(d, epochs=6) for d in (cached(lake.select(), **both, **settings), controlled))
    assert plain([batch["vae"] for batch in ours]) == plain(list(map(encode, live)))


def test_start_frame_is_true_without_media_at_a_variable_rate(tmp_path):
    lake, _ = lake_of(tmp_path, {"v.mp4": (ROOT / "tests/data/awkward/videos/variable_rate.mp4").read_bytes()})
    settings = {"size": 16, "clips": Clips(2, fps=10, window="slide", stride=3), "shuffle": False, "batch_size": 99}
    (ours,), (live,) = (Dataset(lake.select(), media=media, **settings) for media in (None, "media"))
    assert 27 in ours["geometry"]["start_frame"] and plain(ours["geometry"]) == plain(live["geometry"])


def test_the_id_can_be_an_input_and_wrong_names_are_refused(tmp_path, cli):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 1})
    dataset = Dataset(lake.select(), size=8)
    fill(dataset, function=(counting := Counting(encode)), inputs=["id"])
    assert counting.ids == ["in/a.jpg", "in/b.jpg"]
    for options, message in (
        ({"on": "pixel"}, 'Did you mean "pixels"'),
        ({"on": ()}, "nothing to compute from"),
        ({"inputs": []}, "nothing to compute from"),
        ({"inputs": [1]}, "a list of names"),
        ({"inputs": ["position"]}, "is not known"),
    ):
        with pytest.raises(PacklakeError, match=message):
            derive(dataset, encode, name="x", revision="1", **options)
    with pytest.raises(PacklakeError, match="what a transform did"):
        derive(
            Dataset(lake.select(), size=8, transform=lambda s, _: s), encode, name="x", revision="1", inputs="pixels"
        )
    with pytest.raises(PacklakeError, match="is a cache"):
        derive(cached(lake.select(), size=8), encode, name="x", revision="1", on="vae")
    call = "derive", tmp_path / "lake", "caches:embed", "--name", "t", "--revision", "1", "--json"
    assert json.loads(cli(*call, "--on", "caption,width", "--inputs", "id").stdout)["computed"] == 2
