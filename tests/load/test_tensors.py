import pickle

import pytest
import torch
from batches import all_ids, ids, plain, rows
from caches import fill, texts_in
from fixtures import lake_of, write
from layout_fixtures import archive
from safetensors.torch import save

import packlake
from packlake import Column, Dataset, Loader, PacklakeError

SHAPES = [(4, 8, 6), (4, 6, 8), (2, 8, 6)]


def latent(n):
    return torch.randn(SHAPES[n % 3], generator=torch.Generator().manual_seed(n)).bfloat16()


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    files = {f"{n}.safetensors": save({"z": latent(n)}) for n in range(11)} | {f"{n}.txt": f"t{n}" for n in range(11)}
    return lake_of(tmp_path_factory.mktemp("tensors"), {"shard.tar": archive(files)})[0]


def number(batch, at):
    return int(batch["caption"][at][1:])


def test_tensor_samples_are_batched_by_shape(lake):
    dataset = Dataset(lake.select(), batch_size=lambda bucket: 2 if bucket.width == 8 else 4)
    batches = list(Loader(dataset))
    assert sorted(ids(batches)) == all_ids(lake.select()) and plain(batches) == plain(list(dataset))
    assert sorted(len(batch["id"]) for batch in batches) == [2, 2, 3, 4]
    assert all(batch["tensor"][at].equal(latent(number(batch, at))) for batch, at in rows(batches))
    assert dataset.explain().buckets == {"tensor 2x8x6 BF16": 3, "tensor 4x8x6 BF16": 4, "tensor 4x6x8 BF16": 4}


def test_a_run_on_tensors_goes_on_without_a_deleted_row(lake):
    first = Loader(Dataset(lake.select(), batch_size=2))
    seen, fewer = next(iter(first))["id"], lake.select("caption != 't3'")
    second = Loader(Dataset(fewer, batch_size=3), on_change="continue")
    with pytest.warns(UserWarning, match="10 rows"):
        second.load_state_dict(first.state_dict())
    assert sorted(ids(second)) == sorted(set(all_ids(fewer)) - set(seen))


def test_or_padded_along_their_first_axis_or_listed(lake):
    batches = list(Dataset(lake.select(), batch_size=11, columns={"z": Column("media", collate="pad")}))
    assert sorted(len(batch["id"]) for batch in batches) == [4, 7] and "tensor" not in batches[0]
    assert all(b["z"][at][b["z_mask"][at]].equal(latent(number(b, at))) for b, at in rows(batches))
    (batch,) = Dataset(lake.select(), batch_size=11, columns={"z": Column("media", collate="list")})
    assert all(batch["z"][at].equal(latent(number(batch, at))) for at in range(11))


def test_they_mix_resume_and_take_cached_text(lake):
    mixed = packlake.mix([lake.select("key < '3'").repeat(2), lake.select("key >= '3'")])
    fill(Dataset(mixed, batch_size=4), "caption")
    loader = Loader(Dataset(mixed, batch_size=4, derived={"text": "v1"}))
    batches = iter(loader)
    first, state, rest = next(batches), loader.state_dict(), list(batches)
    loader.load_state_dict(state)
    assert plain(list(loader)) == plain(rest) and len(ids([first, *rest])) == 15
    assert all(texts_in(batch) == batch["caption"] for batch in rest)


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_latents_that_are_attached_to_pictures(tmp_path):
    latents = write(tmp_path / "latents", {f"{n}.safetensors": save({"z": latent(n)}) for n in range(5)})
    lake, _ = lake_of(tmp_path, {f"{n}.jpg": n for n in range(5)}, attach={"latent": latents})
    batches = list(Dataset(lake.select(), media=None, columns=["latent"], batch_size=5))
    assert len(batches) == 3 and all(b["latent"][at].equal(latent(int(b["id"][at][3]))) for b, at in rows(batches))
    with pytest.raises(PacklakeError, match="has no size"):
        Dataset(lake.select(), columns=["latent"])


def test_a_row_with_a_damaged_header_comes_back_once_its_pack_is_restored(tmp_path):
    files = {f"{n}.safetensors": save({"z": latent(n)}) for n in range(3)} | {f"{n}.txt": f"t{n}" for n in range(3)}
    lake, _ = lake_of(tmp_path, {"shard.tar": archive(files)})
    media = lake.sql("SELECT media FROM samples WHERE caption = 't0'")["media"][0]
    whole = (pack := tmp_path / "lake" / media["pack"]).read_bytes()
    pack.write_bytes(whole[: media["offset"]] + b"\xff" * 16 + whole[media["offset"] + 16 :])
    with pytest.warns(UserWarning, match="a tensor that cannot be read"):
        assert len(list(Dataset(lake.select()))) == 2
    pack.write_bytes(whole)
    for _ in range(2):
        batches = list(pickle.loads(pickle.dumps(Dataset(lake.select()))))
        assert len(batches) == 3 and all(batch["tensor"][0].equal(latent(number(batch, 0))) for batch in batches)


def test_a_size_is_for_pictures(lake):
    with pytest.raises(PacklakeError, match="a tensor, and size= is set"):
        Dataset(lake.select(), size=8)
