import numpy as np
import pytest
import torch
from caches import Counting, cached, copy_of, fill
from fixtures import column, photo_lake, write

import packlake
from packlake import Buckets, Captions, Dataset, PacklakeError, derive


@pytest.fixture
def lake(photos, tmp_path):
    return copy_of(photos, tmp_path)


def brightness(batch):
    return batch["pixels"].mean((1, 2, 3))


def test_a_score_is_computed_once_for_each_sample_and_revision(tmp_path):
    lake = photo_lake(tmp_path, 7)
    dataset = Dataset(lake.select().repeat(2), size=Buckets(32), batch_size=3, remainder="pad")
    expected = {name: value for b in dataset for name, value in zip(b["id"], brightness(b).tolist(), strict=True)}
    report = derive(dataset, counting := Counting(brightness), name="bright", revision="v1")
    assert counting.ids == sorted(expected) and (report.computed, report.columns) == (7, ["bright"])
    assert column(lake, "bright", "id") == pytest.approx(expected, abs=1e-6)
    assert derive(dataset, brightness, name="bright", revision="v1").done_before == 7
    packlake.ingest(tmp_path / "lake", write(tmp_path / "photos", {"003.jpg": 99}))
    assert column(lake, "bright")["003.jpg"] is None
    derive(Dataset(lake.select(), size=Buckets(32)), counting := Counting(brightness), name="bright", revision="v1")
    assert counting.ids == ["photos/003.jpg"]
    assert derive(Dataset(lake.select(), size=32), brightness, name="bright", revision="v2").computed == 7


def test_fields_of_many_kinds_become_columns(lake):
    def describe(batch):
        n = batch["n"]
        return {
            "half": n.bfloat16() / 2,
            "even": (n % 2 == 0).numpy(),
            "vector": n[:, None] * torch.ones(2).half(),
            "boxes": [np.full((int(one), 2), 7) for one in n],
            "said": [text if one else None for one, text in zip(n, batch["caption"], strict=True)],
            "loss": [one.float() for one in n],
        }

    captions = Captions({"caption_long": 0.1, "caption": 0.9}, dropout=0.9)
    dataset = Dataset(lake.select("n < 3"), size=8, batch_size=2, columns=["n"], captions=captions)
    derive(dataset, describe, name="about", revision="1")
    assert lake.sql("SELECT half, even, vector, boxes, said, loss FROM samples WHERE n < 3 ORDER BY n").rows() == [
        (0, True, [0, 0], [], None, 0),
        (0.5, False, [1, 1], [[7, 7]], "short 1", 1),
        (1, True, [2, 2], [[7, 7], [7, 7]], "short 2", 2),
    ]


def test_errors_name_the_samples_and_keep_what_was_finished(lake):
    dataset = Dataset(lake.select("n < 6"), size=8, batch_size=2)
    with pytest.raises(PacklakeError, match=r'"photos/004.jpg", "photos/005.jpg", the function returned 1 value'):
        derive(dataset, lambda b: [1.0] * (1 if "photos/004.jpg" in b["id"] else 2), name="x", revision="1")
    assert lake.sql("SELECT count(x) FROM samples").item() == 4
    with pytest.raises(PacklakeError, match=r'"photos/004.jpg".*"x" holds number, and the new values are text'):
        derive(dataset, lambda batch: batch["id"], name="x", revision="1")
    with pytest.raises(PacklakeError, match='"score" holds values that were not computed here'):
        derive(dataset, lambda batch: {"score": brightness(batch)}, name="y", revision="1")


def test_a_score_can_be_computed_from_a_cache_and_by_several_ranks(lake):
    fill(Dataset(lake.select(), size=8, batch_size=8))
    counting = Counting(lambda batch: batch["vae"]["latents"].float().mean((1, 2, 3)))
    for rank in range(3):
        derive(cached(lake.select(), size=8, batch_size=8, rank=rank, world_size=3), counting, name="m", revision="1")
    assert len(counting.ids) == lake.sql("SELECT count(m) FROM samples").item() == 40


def test_commands_do_not_empty_each_others_columns_by_sharing_a_name(tmp_path, cli):
    lake = photo_lake(tmp_path, 2, sizes=[(200, 150)])
    cli("shrink", tmp_path / "lake", "--size", 32, "--name", "small")
    with pytest.raises(PacklakeError, match='"Small" is taken: under it, shrink fills the column "small"'):
        derive(Dataset(lake.select(), size=8), lambda batch: {"tiny": [True]}, name="Small", revision="1")
    derive(Dataset(lake.select(), size=8), lambda batch: {"mine": [1]}, name="measure", revision="1")
    assert 'derive fills the column "mine"' in cli("measure", tmp_path / "lake", code=1).stderr
    assert lake.sql("SELECT count(small), count(mine) FROM samples").rows() == [(2, 2)]


def test_a_sample_that_changed_meanwhile_gets_no_value_and_a_warning(tmp_path):
    lake = photo_lake(tmp_path, 2)
    dataset = Dataset(lake.select(), size=8)
    packlake.ingest(tmp_path / "lake", write(tmp_path / "photos", {"001.jpg": 99}))
    with pytest.warns(UserWarning, match="Nothing was stored for 1 sample that changed"):
        assert derive(dataset, brightness, name="bright", revision="1").computed == 1
    assert column(lake, "bright")["001.jpg"] is None
