"""Batches of one part, frozen epochs, indexing and endless passes."""

from collections import Counter
from itertools import islice

import pytest
import torch
from batches import all_ids, ids, plain
from fixtures import damage, photo_lake
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from packlake import Buckets, Captions, Dataset, Loader, PacklakeError, mix

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:.*set_vital"
)
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def dataset(selection, **options):
    drawn = {"crop": "random", "flip": True, "captions": Captions(["caption", "caption_long"])}
    return Dataset(selection, **{"batch_size": 3, "size": Buckets(32)} | drawn | options)


def noise(sample, rng):
    return sample | {"noise": rng.random()}


@pytest.mark.parametrize("options", [{}, {"same_bucket": True}, {"remainder": "pad"}, {"shuffle": "blocks"}])
def test_each_batch_is_of_one_part(photos, options):
    parts = mix([(photos.select("n < 30"), 1), (photos.select("n >= 30"), 1)], per="batch")
    ranks = [dataset(parts, rank=rank, world_size=2, **options) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    for step in steps:
        used = [set(batch["part"].tolist()) for batch in step]
        assert all(len(one) == 1 for one in used) and (used[0] == used[1] or "same_bucket" not in options)
    uses = Counter(ids(batch for step in steps for batch in step))
    assert Counter(uses.values()) == {1: 20, 2: 10}
    account = ranks[0].explain()
    assert account.parts == [20, 20] and account.steps == len(steps) and sum(account.buckets.values()) == 40
    assert plain(ranks[0].batch_at(steps[-1][1]["position"])) == plain(steps[-1][1])
    with pytest.raises(PacklakeError, match="per is 'sample' here"):
        Loader(dataset(mix(zip(parts.parts, [1, 1], strict=True)), **options)).load_state_dict(
            Loader(ranks[0]).state_dict()
        )


def test_a_stand_in_is_of_the_same_part(tmp_path):
    lake = photo_lake(tmp_path, 10)
    damage(tmp_path / "lake", "photos/000.jpg")
    batches = list(dataset(mix([lake.select("n < 2"), lake.select("n >= 2")], per="batch")))
    assert [batch["id"] for batch in batches if batch["failed"].any()] == [["photos/001.jpg"]]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_every_frozen_pass_is_the_same(photos, shuffle):
    parts = mix([(photos.select("n < 30"), 1), (photos.select("n >= 30"), 1)], epoch_size=12)
    frozen = dataset(parts, frozen=True, transform=noise, shuffle=shuffle)
    first, loader = plain(list(dataset(parts, transform=noise, shuffle=shuffle))), Loader(frozen)
    passes = [plain(list(source)) for source in (frozen, frozen, loader, loader)]
    assert all(one == passes[0] for one in passes) and plain(frozen[1]) == passes[0][1]
    assert [batch | {"position": 0} for batch in passes[0]] == [batch | {"position": 0} for batch in first]
    next(iter(loader))
    resumed = Loader(frozen)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == passes[0][1:] and resumed.state_dict()["epoch"] == 3
    assert plain(list(loader)) == passes[0]
    assert repr(frozen.explain(epoch=5)) == repr(frozen.explain()) and "Every epoch" in repr(frozen.explain())


@pytest.mark.parametrize("options", [{}, {"shuffle": "blocks"}, {"rank": 1, "world_size": 3}])
def test_an_index_gives_that_step_of_the_next_pass(photos, options):
    indexed = dataset(photos.select(), **options)
    indexed.set_epoch(2)
    found = [indexed[number] for number in range(len(indexed))]
    assert plain(indexed[torch.tensor(-1)]) == plain(found[-1]) and plain(found) == plain(list(indexed))
    with pytest.raises(IndexError, match="no step"):
        indexed[len(indexed)]
    with pytest.raises(PacklakeError, match="whole number"):
        indexed[:2]


def test_a_sampler_splits_an_indexed_dataset_once(photos, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(PacklakeError, match="world_size=1"):
        dataset(photos.select())[0]
    samples = dataset(photos.select(), batch_size=None, size=8, world_size=1, transform=noise)
    indexed, found = Subset(samples, range(len(samples))), [[], []]
    for rank in range(2):
        sampler = DistributedSampler(indexed, 2, rank)
        loader = DataLoader(indexed, batch_size=4, sampler=sampler, persistent_workers=True, **WORKERS)
        for epoch, batches in enumerate(found):
            samples.set_epoch(epoch)
            batches += loader
    assert sorted(ids(found[0])) == sorted(ids(found[1])) == all_ids(photos.select())
    assert len({value for batches in found for batch in batches for value in batch["noise"].tolist()}) == 80


def test_an_endless_dataset_gives_epoch_after_epoch(photos):
    selection = photos.select("n < 5")
    options = {"batch_size": 1}  # five steps, which two workers do not share evenly
    expected = plain(list(Loader(dataset(selection, **options), epochs=3)))
    endless = dataset(selection, endless=True, **options)
    loader = StatefulDataLoader(endless, batch_size=None, **WORKERS)
    for source in (endless, Loader(endless), DataLoader(endless, batch_size=None, **WORKERS)):
        assert plain(list(islice(source, 15))) == expected
        with pytest.raises(TypeError, match="no length"):
            len(source)
    assert plain(list(islice(loader, 7))) == expected[:7]
    resumed = StatefulDataLoader(endless, batch_size=None, **WORKERS)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(islice(resumed, 8))) == expected[7:]
    with pytest.raises(PacklakeError, match="endless"):
        Loader(endless, epochs=2)


def test_a_recipe_has_these_settings(photos, tmp_path, cli):
    recipe = tmp_path / "recipe.toml"
    top = f"lake = '{photos._snapshot.storage.root}'\nsize = 16\nbatch_size = 4\nfrozen = true\nendless = true\n"
    recipe.write_text(top + "per = 'batch'\n[[mix]]\nsql = 'n < 4'\n[[mix]]\nsql = 'n >= 36'\n")
    batches = plain(list(islice(Dataset.from_config(recipe), 4)))
    assert batches[:2] == batches[2:]
    text = cli("explain", recipe).output
    assert "Every epoch: 2 steps" in text and "16x16 of part 1" in text
    for epoch in (0, 3):
        cli("preview", recipe, "--epoch", epoch, "--out", tmp_path / f"{epoch}.png")
    assert (tmp_path / "0.png").read_bytes() == (tmp_path / "3.png").read_bytes()
    recipe.write_text(top + "per = 'step'\n")
    with pytest.raises(PacklakeError, match="per='step' is not known"):
        Dataset.from_config(recipe)
