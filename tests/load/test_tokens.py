"""Batches with a budget of tokens. Each sample must be what a batch of one gives."""

import json
from itertools import islice

import pytest
import torch
from batches import all_ids, ids, plain, rows
from caches import cached, copy_of, encode, fill, texts_in
from fixtures import SIZES, damage, encoded, lake_of, picture, write
from layout_fixtures import archive
from safetensors.torch import save
from video_fixtures import encode_video, moving_frames

import packlake
from packlake import Buckets, Clips, Column, Dataset, Loader, PacklakeError, Tokens, Zoom, patchify

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption", "ignore:Each epoch leaves out")
SETTINGS = {"size": Buckets(48), "clips": Clips([1, 3, 5], window="random"), "crop": Zoom(), "flip": True}
TOKENS = Tokens(260, patch=8)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    files = {f"{n}.jpg": encoded(picture(n, *SIZES[n % 5])) for n in range(20)}
    files |= {f"{n}.txt": "word " * n + "end" for n in range(24)} | {f"{n}.json": {"n": n} for n in range(24)}
    files |= {f"mask/{n}.png": encoded(picture(-n % 7, *SIZES[n % 5]).convert("L"), "png") for n in range(15)}
    files |= {f"{n}.mp4": encode_video(moving_frames(n - 17, *[(96, 64), (48, 64)][n % 2])) for n in range(20, 24)}
    return lake_of(tmp_path_factory.mktemp("tokens"), files, attach={"mask": "mask"})[0]


def sample_of(batch, place):
    def own(value):
        return {key: own(entry) for key, entry in value.items()} if isinstance(value, dict) else value[place]

    return plain({key: own(v) for key, v in batch.items() if key not in ("position", "cu_seqlens", "max_seqlen")})


def singly(selection, **settings):
    return {batch["id"][0]: sample_of(batch, 0) for batch in Dataset(selection, batch_size=1, **settings)}


def with_edges(sample, rng):
    return sample | {"edges": sample["pixels"].diff(), "drawn": rng.random()}


@pytest.mark.parametrize(
    "more",
    [
        {
            "columns": {
                "mask": Column("mask", mode="L", default=1),
                "small": Column("mask", size=8, default=0),
                "n": "n",
            }
        },
        {"crop": "pad", "transform": with_edges, "dtype": torch.bfloat16},
        {"clips": None, "dtype": torch.uint8},
    ],
)
def test_samples_are_those_of_batches_of_one(lake, more):
    dataset, expected = (
        Dataset(lake.select(), batch_size=TOKENS, **SETTINGS | more),
        singly(lake.select(), **SETTINGS | more),
    )
    batches = list(Loader(dataset, threads=3))
    assert sorted(ids(batches)) == sorted(expected) and len(batches) == len(dataset)
    assert all(sample_of(batch, place) == expected[batch["id"][place]] for batch, place in rows(batches))
    assert plain(batches) == plain(list(dataset)) == plain(list(Loader(dataset, processes=2)))
    for batch in batches:
        assert all(isinstance(batch.get(key, []), list) for key in ("pixels", "mask", "edges", "pixels_mask"))
        assert all(torch.is_tensor(batch[key]) for key in batch.keys() & {"small", "n", "drawn"})


def test_offsets_and_positions_describe_the_one_sequence(lake):
    dataset = Dataset(lake.select(), batch_size=TOKENS, **SETTINGS)
    batches = list(dataset)
    assert any({pixels.shape[1] > 1 for pixels in batch["pixels"]} == {True, False} for batch in batches)
    for batch in batches:
        patches, positions = patchify(batch["pixels"], 8, layout="CTHW", positions=True)
        offsets = batch["cu_seqlens"]
        assert offsets.dtype == torch.int32 and offsets[-1] == len(patches) <= 260
        assert batch["max_seqlen"] == offsets.diff().max() and offsets[0] == 0
        owners = torch.arange(len(batch["id"])).repeat_interleave(offsets.diff())
        for patch, owner, (t, y, x) in zip(patches, owners, positions.tolist(), strict=True):
            assert torch.equal(patch, batch["pixels"][owner][:, t, 8 * y : 8 * y + 8, 8 * x : 8 * x + 8])
    filled = sum(int(batch["cu_seqlens"][-1]) for batch in batches) / (260 * len(batches))
    assert dataset.explain().filled == pytest.approx(filled)


def test_a_run_resumes_exactly_on_any_number_of_ranks(lake):
    def loader(rank, ranks, batch_size=TOKENS):
        return Loader(Dataset(lake.select(), batch_size=batch_size, rank=rank, world_size=ranks, **SETTINGS), epochs=1)

    whole, saved = list(loader(0, 1)), loader(1, 2)
    assert plain(next(iter(saved))) == plain(whole[1])
    state = json.loads(json.dumps(saved.state_dict()))
    for batch_size in (TOKENS, Tokens(190, patch=8), 2):
        resumed = [loader(rank, 3, batch_size) for rank in range(3)]
        for one in resumed:
            one.load_state_dict(state)
        rest = [batch for step in zip(*resumed, strict=True) for batch in step]
        assert sorted(ids(whole[:2] + rest)) == all_ids(lake.select())
        if batch_size is TOKENS:
            assert plain([batch for batch in rest if not batch["padding"].any()]) == plain(whole[2:])
    assert plain(saved.dataset.batch_at(json.loads(json.dumps(whole[2]["position"])))) == plain(whole[2])
    assert plain(saved.dataset[1]) == plain(whole[3])


@pytest.mark.filterwarnings("ignore::packlake._errors.PacklakeWarning")
def test_a_run_continues_with_other_rows_and_sizes_and_then_resumes_exactly(lake):
    def loader(rank=0, ranks=1):
        settings = SETTINGS | {
            "size": Buckets(32),
            "batch_size": Tokens(90, patch=8),
            "rank": rank,
            "world_size": ranks,
        }
        return Loader(Dataset(lake.select(), **settings), on_change="continue")

    earlier, later = Loader(Dataset(lake.select("n >= 3"), batch_size=TOKENS, **SETTINGS)), loader()
    seen = next(iter(earlier))
    later.load_state_dict(earlier.state_dict())
    batches = iter(later)
    first, state, rest = next(batches), json.loads(json.dumps(later.state_dict())), list(batches)
    assert sorted(ids([seen, first, *rest])) == all_ids(lake.select())
    resumed = [loader(rank, 2) for rank in range(2)]
    for one in resumed:
        one.load_state_dict(state)
    assert plain([batch for step in zip(*resumed, strict=True) for batch in step][: len(rest)]) == plain(rest)
    assert plain([later.dataset.batch_at(batch["position"]) for batch in rest]) == plain(rest)


def test_epochs_differ_unless_frozen_and_parts_can_be_kept_apart(lake):
    mixed = packlake.mix([lake.select("n % 2 = 0"), lake.select("n % 2 = 1")], per="batch")
    for frozen in (False, True):
        dataset = Dataset(mixed, batch_size=TOKENS, frozen=frozen, **SETTINGS)
        first, second = list(dataset), list(dataset)
        assert (ids(first) == ids(second)) == frozen and sorted(ids(second)) == all_ids(lake.select())
        assert all(len(batch["part"].unique()) == 1 for batch in first)


def test_a_stand_in_has_the_shape_of_the_sample_that_it_replaces(lake, tmp_path):
    selection, settings = copy_of(lake, tmp_path).select(), SETTINGS | {"max_failed_share": 0.5}
    sound = list(Dataset(selection, batch_size=TOKENS, **settings))
    for name in ("in/3.jpg", "in/4.jpg", "in/11.jpg"):
        damage(tmp_path / "lake", name)
    batches, expected = (
        list(Loader(Dataset(selection, batch_size=TOKENS, **settings))),
        singly(lake.select(), **settings),
    )
    assert sum(batch["failed"].sum() for batch in batches) == 3
    for batch, before in zip(batches, sound, strict=True):
        assert [one.shape for one in batch["pixels"]] == [one.shape for one in before["pixels"]]
        for place, name in enumerate(batch["id"]):
            assert (name != before["id"][place]) == batch["failed"][place]
            assert plain(batch["pixels"][place]) == expected[name]["pixels"]


def test_cached_latents_are_packed_and_cached_text_is_padded(lake, tmp_path):
    def shrink_time_too(batch):
        return {"latents": encode(batch)["latents"][:, :, ::2]}

    selection = copy_of(lake, tmp_path).select()
    settings = SETTINGS | {"batch_size": Tokens(200, patch=8, patch_frames=2), "variants": 1}
    live = Dataset(selection, **settings)
    fill(live, function=shrink_time_too), fill(live, "caption")
    for batch, expected in zip(Loader(cached(selection, "vae", "text", **settings)), live, strict=True):
        latents = [shrink_time_too({"pixels": pixels[None]})["latents"][0] for pixels in expected["pixels"]]
        assert plain(batch["vae"]) == plain({"latents": latents}) and texts_in(batch) == expected["caption"]
        assert batch["cu_seqlens"].diff().tolist() == [len(patchify(one, 4, layout="CTHW")) for one in latents]


def test_samples_that_are_tensors_are_counted_by_their_latents(tmp_path):
    files = {}
    for n in range(9):
        fields = {"caption": torch.ones(5, 6), "z": torch.full([(4, 8, 6), (4, 3, 4, 4), (4, 2, 10)][n % 3], n)}
        files |= {f"{n}.safetensors": save(fields), f"{n}.txt": str(n)}
    selection = lake_of(tmp_path, {"shard.tar": archive(files)})[0].select()
    batches = list(Dataset(selection, batch_size=Tokens(30, patch=2)))
    assert len(batches) == 3 and len(ids(batches)) == 9
    for batch in batches:
        assert [int(z.max()) for z in batch["tensor"]["z"]] == list(map(int, batch["caption"]))
        assert batch["cu_seqlens"].diff().tolist() == [z.numel() // 16 for z in batch["tensor"]["z"]]
    with pytest.raises(PacklakeError, match="unpadded tensors"):
        Dataset(selection, batch_size=Tokens(30, patch=2), columns={"z": Column("media", collate="pad")})


def test_explain_names_a_budget_that_is_filled_better(lake):
    def explained(budget):
        return repr(Dataset(lake.select("n < 20"), size=48, batch_size=Tokens(budget, patch=8)).explain())

    assert "fill 56.2% of their tokens; a budget of 72 would fill 100.0%" in explained(64)
    assert "fill 100.0% of their tokens\n" in explained(72)


def test_recipes_explain_and_preview(lake, tmp_path, cli):
    top = f"lake = '{lake._storage.root}'\nbuckets = 48\nclips = [1, 3]\n"
    budget = "batch_size = {tokens = 260, patch = 8}\n"
    recipe = write(tmp_path, {"r.toml": top + budget}) / "r.toml"
    expected = Dataset(lake.select(), batch_size=TOKENS, size=Buckets(48), clips=[1, 3])
    assert plain(list(islice(Dataset.from_config(recipe), 2))) == plain(list(islice(expected, 2)))
    assert f"fill {expected.explain().filled:.1%} of their tokens" in cli("explain", recipe, "--world-size", 2).stdout
    cli("preview", recipe, "--out", tmp_path / "sheet.png")
    for wrong, message in [
        ("batch_size = {tokens = 260}", "batch_size.patch: This key is needed"),
        (f"[[mix]]\n{budget}", "above the first"),
        (f"{budget}[[mix]]\nbatch_size = 2", "Remove their batch_size"),
    ]:
        with pytest.raises(PacklakeError, match=message):
            Dataset.from_config(write(tmp_path, {"r.toml": top + wrong}) / "r.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": Tokens(100, patch=8)}, "x5 takes 175 tokens"),
        ({"batch_size": Tokens(100, patch=64)}, "does not fit"),
        ({"same_bucket": True}, "same_bucket=True needs"),
        ({"remainder": "drop"}, "remainder='drop' needs"),
        ({"shuffle": "blocks"}, "blocks"),
    ],
)
def test_wrong_arguments(lake, options, message):
    with pytest.raises(PacklakeError, match=message):
        Dataset(lake.select(), **{"batch_size": TOKENS} | SETTINGS | options)
