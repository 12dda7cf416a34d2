import numpy as np
import pandas as pd
import pytest
import torch
from caches import Counting
from fixtures import column, encoded, lake_of, picture, psnr, write
from PIL import Image

import packlake
from packlake import Buckets, Column, Dataset, PacklakeError, derive

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")
SIZES = {"a.png": (96, 48), "b.png": (48, 72), "c.png": (64, 64)}


@pytest.fixture
def lake(tmp_path):
    files = {name: encoded(picture(seed, *size), "png") for seed, (name, size) in enumerate(SIZES.items())}
    return lake_of(tmp_path, files | {"a.txt": "by a person", "b.txt": " "})[0]


def cropped(lake, **columns):
    """Samples with random crops and flips, and their red channels as the reference."""
    columns = {name: Column(name, mode=mode) for name, mode in columns.items()}
    dataset = Dataset(lake.select(), size=32, crop="random", flip=True, normalize=None, columns=columns)
    return [(batch, batch["pixels"][0, 0].numpy() * 255) for _ in range(3) for batch in dataset]


def test_derived_pictures_follow_every_crop_and_flip(lake):
    def maps(batch):
        red = batch["pixels"][:, 0]
        return {
            "depth": (red * 1000).bfloat16().float()[:, None],
            "deep": (red.numpy() * 65535).astype(np.uint16),
            "edges": [Image.fromarray(one) for one in (red * 255).byte().numpy()],
            "mask": red > 0.5,
            "classes": (red > 0.5) * 300,
            "colours": batch["pixels"],
            "mean": red.mean((1, 2)),
        }

    def run(function, **options):
        source = Dataset(lake.select(), size=64, batch_size=2, crop="random", flip=True, normalize=None)
        return derive(source, function, name="maps", **{"revision": "v1"} | options)

    assert (run(maps).computed, run(counting := Counting(maps)).done_before, counting.ids) == (3, 3, [])
    for batch, red in cropped(lake, depth="F", deep="L", edges="L", mask="L", classes="P", colours="RGB"):
        for name, scale in {"depth": 0.255, "deep": 255, "edges": 255, "colours": 255}.items():
            assert psnr(batch[name][0, 0] * scale, red) > 35
        assert ((batch["mask"][0, 0].numpy() > 0.5) == (red > 127.5)).mean() > 0.95
        assert ((batch["classes"][0, 0].numpy() == 300) == (red > 127.5)).mean() > 0.95
    assert lake.sql("SELECT depth.width, depth.height FROM samples ORDER BY id").rows() == [
        (128, 64),
        (64, 96),
        (64, 64),
    ]
    with pytest.raises(PacklakeError, match="names no copies"):
        Dataset(lake.select(), size=32, media="depth")

    half = Counting(lambda batch: {"depth": batch["pixels"][:, 0, ::2, ::2] * 255})
    assert run(half, revision="v2", pictures="depth").computed == len(half.ids) == 3
    assert all(psnr(batch["depth"][0, 0], red) > 27 for batch, red in cropped(lake, depth="F"))
    lake.compact(), lake.vacuum(keep_days=0)
    assert not lake.verify().damaged and set(column(lake, "mask").values()) == {None}
    with pytest.raises(PacklakeError, match=r'"colours" that cannot be stored: it has 3 channels with values from -'):
        run(lambda batch: {"colours": batch["pixels"] - 1}, revision="v3")


def test_wide_matrices_become_tensors_and_narrow_ones_stay_lists(lake):
    def tokens(batch):
        rows = [1 + "abc".index(name[3]) for name in batch["id"]]
        return {"tokens": [torch.full((n, 70), n).bfloat16() for n in rows], "boxes": [np.ones((n, 4)) for n in rows]}

    derive(Dataset(lake.select(), size=Buckets(32, step=8), batch_size=2), tokens, name="t", revision="v1")
    columns = {name: Column(name, collate="pad") for name in ("tokens", "boxes")}
    (batch,) = Dataset(lake.select(), size=8, batch_size=3, shuffle=False, columns=columns)
    assert batch["tokens"].dtype == torch.bfloat16 and batch["tokens"].sum((1, 2), dtype=float).tolist() == [
        70,
        280,
        630,
    ]
    assert batch["boxes"].sum((1, 2)).tolist() == [4, 8, 12] and column(lake, "boxes")["a.png"] == [[1, 1, 1, 1]]


def test_annotate_takes_pictures_and_matrices(lake, tmp_path, cli):
    reds = [np.asarray(picture(seed, *size))[:, :, 0] for seed, size in enumerate(SIZES.values())]
    table = {"key": list(SIZES), "depth": [torch.tensor(red / 2.0) for red in reds]}
    table |= {"edges": [Image.fromarray(red) for red in reds], "deep": [red[::2, ::2] * np.uint16(257) for red in reds]}
    table |= {"tokens": np.arange(3 * 2 * 64, dtype=np.float16).reshape(3, 2, 64), "pose": torch.eye(3).expand(3, 3, 3)}
    assert lake.annotate(table, on="key", pictures=["deep"]).changed == 3
    version, packs = lake.version, sorted((tmp_path / "lake/packs").rglob("*.parquet"))
    frame = pd.DataFrame({"key": list(SIZES), "deep": table["deep"]})
    assert lake.annotate(table, on="key").changed == lake.annotate(frame, on="key").changed == 0
    with pytest.raises(PacklakeError, match=r'"depth" of "b.png" cannot be stored: its shape is \(2, 5, 5\)'):
        lake.annotate({"key": ["a.png", "b.png"], "depth": [reds[0], np.ones((2, 5, 5))]}, on="key")
    assert (version, packs) == (lake.version, sorted((tmp_path / "lake/packs").rglob("*.parquet")))

    write(tmp_path, {f"more/{n}.png": encoded(Image.fromarray(red), "png") for n, red in enumerate(reds)})
    write(tmp_path, {"more/list.csv": "key,listed\na.png,0.png\nb.png,1.png\nc.png,2.png\n"})
    cli("annotate", tmp_path / "lake", tmp_path / "more/list.csv", "--on", "key", "--picture", "listed")
    for batch, red in cropped(lake, depth="F", edges="L", deep="L", listed="L"):
        for name, (scale, least) in {
            "depth": (2, 40),
            "edges": (255, 40),
            "deep": (255, 27),
            "listed": (255, 40),
        }.items():
            assert psnr(batch[name][0, 0] * scale, red) > least
    columns = ["tokens", Column("pose", collate="stack")]
    (batch,) = Dataset(lake.select(), size=8, batch_size=3, shuffle=False, columns=columns)
    assert batch["tokens"].tolist() == table["tokens"].tolist() and batch["pose"].equal(table["pose"])

    lake.annotate([{"key": "a.png", "depth": None}, {"key": "b.png", "edges": reds[0]}], on="key")
    assert lake.sql(
        "SELECT count(depth), count(edges), max(edges.width) FILTER (key = 'b.png') FROM samples"
    ).rows() == [(2, 3, 96)]


def test_a_captioner_fills_only_what_no_one_else_has_written(lake, tmp_path):
    def run(revision="v1", during=lambda: None):
        def caption(batch):
            during()
            assert "caption" not in batch
            return {"caption": [f"{revision} {name}" for name in batch["id"]], "sure": [0.5] * len(batch["id"])}

        source = Dataset(lake.select(), size=16, batch_size=4)
        derive(source, counting := Counting(caption), name="blip", revision=revision, fill="caption")
        return [name[3] for name in counting.ids], [text for _, text in sorted(column(lake, "caption").items())]

    def edit(key, text):
        lake.annotate({"key": [key], "caption": [text]}, on="key")

    assert run(during=lambda: edit("c.png", "meanwhile")) == (["b", "c"], ["by a person", "v1 in/b.png", "meanwhile"])
    assert run()[0] == []
    assert run("v2") == (["b"], ["by a person", "v2 in/b.png", "meanwhile"])
    edit("b.png", ""), edit("c.png", None)
    assert run("v2") == (["b", "c"], ["by a person", "v2 in/b.png", "v2 in/c.png"])
    write(tmp_path / "in", {"c.png": 7, "a.png": 8})
    packlake.sync(tmp_path / "lake")
    assert column(lake, "caption") == {"a.png": "by a person", "b.png": "v2 in/b.png", "c.png": None}
    lake.annotate({"key": ["c.png"], "captions": [["in a list"]]}, on="key")
    assert run("v2")[0] == []
    source = Dataset(lake.select(), size=16)
    with pytest.raises(PacklakeError, match='use fill="caption"'):
        derive(source, lambda batch: {"caption": ["x"]}, name="other", revision="v1")
    with pytest.raises(PacklakeError, match='Did you mean "caption"'):
        derive(source, lambda batch: ["x"], name="other", revision="v1", fill="captoin")
