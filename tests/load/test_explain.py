import shutil
from collections import Counter

import pytest
from batches import ids, rows
from fixtures import photo_lake, run_python

from packlake import Buckets, Captions, Dataset, derive, mix
from packlake._plan.order.schedule import RankShare


def test_the_account_matches_what_the_ranks_deliver(photos):
    weighted = photos.select("SELECT *, n % 4 AS times FROM samples WHERE n < 24").repeat("times")
    parts = mix([weighted, photos.select("n >= 24").repeat(0.5).options(size=52)])
    with pytest.warns(UserWarning, match='"times" is 0.*remainder="drop"') as caught:
        datasets = [
            Dataset(parts, size=Buckets(32), batch_size=3, remainder="drop", rank=r, world_size=4) for r in range(4)
        ]
        for dataset in datasets:
            dataset.set_epoch(1)
        batches = [batch for dataset in datasets for batch in dataset]
    assert len(caught) == 4
    account, delivered = datasets[0].explain(), ids(batches)
    real = [(batch, place) for batch, place in rows(batches) if not batch["padding"][place]]
    assert account.selected == 40 == account.used + account.resting + sum(account.left_out.values())
    assert (account.used, account.samples, account.resting) == (len(set(delivered)), len(delivered), 8)
    assert (account.repeated, account.padding) == (len(delivered) - len(set(delivered)), len(rows(batches)) - len(real))
    assert account.buckets == Counter("{1}x{0}".format(*batch["pixels"].shape[2:]) for batch, _ in real)
    assert account.parts == [sum(batch["part"][place] == part for batch, place in real) for part in (0, 1)]
    assert account.steps == len(batches) / 4
    assert account.upscaled == len(photos.select("n >= 24 AND least(width, height) < 52"))
    kept = [
        b["pixels"][n, 0].numel() / (b["geometry"]["resized_width"][n] * b["geometry"]["resized_height"][n])
        for b, n in real
    ]
    assert account.cropped == pytest.approx(1 - sum(kept).item() / len(kept), abs=0.02)
    assert '6 left out: "times" is 0' in str(account)


def test_buckets_that_would_never_be_seen_are_named(photos):
    with pytest.warns(UserWarning, match="never be seen: 24x40"):
        Dataset(photos.select("n % 5 = 0 OR n = 1"), size=Buckets(32), batch_size=4, remainder="drop")


def test_it_reads_no_media(tmp_path):
    lake = photo_lake(tmp_path, 5)
    shutil.rmtree(tmp_path / "lake/packs")
    assert Dataset(lake.select(), size=8, batch_size=2).explain().steps == 3


def test_caption_shares_match_the_captions_drawn(photos):
    sql = "SELECT *, CASE WHEN n < 10 THEN 'a' END AS a, CASE WHEN n < 30 THEN 'b' END AS b FROM samples"
    parts = mix([photos.select(sql).repeat(60), photos.select(sql).repeat(20).options(captions="b")])
    with pytest.warns(UserWarning, match="no caption"):
        dataset = Dataset(parts, size=8, captions=Captions({"a": 3, "b": 1}, dropout=0.2))
    shares = dataset.explain().captions
    assert shares == pytest.approx({"a": 0.1125, "b": 0.525, "(dropout)": 0.15, "(none)": 0.2125})
    drawn = Counter(dataset._plan.batches([RankShare(0, 0, 0, 1, 3200, 3200)])[0].captions)
    assert [drawn[text] / 3200 for text in "ab"] == pytest.approx([shares["a"], shares["b"]], abs=0.03)


def test_the_command_gives_the_datasets_account_without_importing_torch(tmp_path):
    lake = photo_lake(tmp_path, 5)
    derive(Dataset(lake.select(), size=8), lambda batch: batch["pixels"], name="vae", revision="v1", on="pixels")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        'lake = "lake"\nsize = 8\ndtype = "bfloat16"\nnormalize = [0.4, 0.2]\nshuffle = "blocks"\n'
        'columns = ["width"]\nderived = {vae = "v1"}\n[[mix]]\nbatch_size = 2\n'
    )
    script = """
import sys
from packlake._cli import main
main(["explain", sys.argv[1], "--size", "8"], standalone_mode=False)
main(["explain", sys.argv[2], "--world-size", "2", "--by", "width"], standalone_mode=False)
print("torch" in sys.modules)
"""
    printed = run_python(script, tmp_path / "lake", recipe)
    assert printed.endswith("False\n")
    assert str(Dataset.from_config(recipe, rank=0, world_size=2).explain(by="width")) in printed
