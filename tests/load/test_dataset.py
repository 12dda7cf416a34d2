import io
import pickle

import numpy as np
import pytest
import torch
from batches import all_ids, ids, plain, rows
from fixtures import AWKWARD, lake_of, psnr
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import packlake
from packlake import Buckets, Captions, Dataset, Loader, PacklakeError

RANDOM = {
    "batch_size": 3,
    "size": Buckets(32),
    "crop": "random",
    "flip": True,
    "captions": Captions({"caption_long": 0.7, "caption": 0.3}, prefix_rate=0.5, dropout=0.1),
}
many_workers = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


def test_the_batch_has_the_documented_keys(photos):
    batch = next(iter(Dataset(photos.select(), batch_size=4, size="24x16", columns=["score", "key"], shuffle=False)))
    assert list(batch) == [
        "pixels",
        "caption",
        "id",
        "geometry",
        "padding",
        "failed",
        "part",
        "position",
        "score",
        "key",
    ]
    assert batch["pixels"].shape == (4, 3, 16, 24) and batch["pixels"].is_contiguous()
    assert batch["id"] == [f"photos/00{n}.jpg" for n in range(4)] and batch["caption"] == [
        f"short {n}" for n in range(4)
    ]
    assert batch["score"].tolist() == [0.5, 1.5, 2.5, 3.5] and batch["key"][0] == "000.jpg"
    assert {name: values[0].item() for name, values in batch["geometry"].items()} == {
        "original_width": 64,
        "original_height": 48,
        "resized_width": 24,
        "resized_height": 18,
        "left": 0,
        "top": 1,
        "flipped": False,
    }


def test_geometry_says_where_the_pixels_came_from(photos):
    found = rows(Dataset(photos.select(), batch_size=4, size=40, crop="random", flip=True, dtype=torch.uint8))
    for batch, place in found:
        where = {name: values[place].item() for name, values in batch["geometry"].items()}
        image = Image.open(io.BytesIO(photos.read(batch["id"][place])))
        image = image.resize((where["resized_width"], where["resized_height"]), Image.Resampling.BICUBIC)
        image = image.crop((where["left"], where["top"], where["left"] + 40, where["top"] + 40))
        assert (
            psnr(batch["pixels"][place].permute(1, 2, 0).numpy(), ImageOps.mirror(image) if where["flipped"] else image)
            > 45
        )
    assert 10 < sum(batch["geometry"]["flipped"][place] for batch, place in found) < 30
    assert len({batch["geometry"]["left"][place].item() for batch, place in found}) > 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("normalize", [(0.5, 0.5), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), None])
def test_normalising_equals_torchvision(photos, dtype, normalize):
    settings = {"selection": photos.select("n < 4"), "batch_size": 4, "size": 24}
    (raw,), (batch,) = Dataset(**settings, dtype=torch.uint8), Dataset(**settings, dtype=dtype, normalize=normalize)
    mean, std = (np.broadcast_to(value, 3).tolist() for value in normalize or (0, 1))
    torch.testing.assert_close(batch["pixels"], v2.Normalize(mean, std)(raw["pixels"] / 255).to(dtype))


@many_workers
@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (3, "fork"), (2, "spawn")])
def test_batches_are_identical_for_any_workers(photos, workers, start):
    dataset = Dataset(photos.select(), **RANDOM | {"batch_size": lambda bucket: 3})
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=start, persistent_workers=workers > 0
    )
    for epoch in (2, 0, 1):
        dataset.set_epoch(epoch)
        expected = Loader(Dataset(photos.select(), **RANDOM))
        expected.set_epoch(epoch)
        assert plain(list(loader)) == plain(list(expected))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_batches_are_identical_for_any_threads(photos, threads):
    dataset = Dataset(photos.select(), **RANDOM)
    assert plain(list(Loader(dataset, threads=threads))) == plain(list(dataset))


def test_the_shuffle_follows_seed_and_epoch_and_no_global_generator(photos):
    def order(seed, epoch):
        dataset = Dataset(photos.select(), batch_size=8, size=8, seed=seed)
        dataset.set_epoch(epoch)
        return tuple(ids(pickle.loads(pickle.dumps(dataset))))

    state = torch.get_rng_state()
    orders = [order(0, 0), order(0, 1), order(1, 0), order(1, 1)]
    assert len(set(orders)) == 4 and order(0, 1) == orders[1] and sorted(orders[0]) == all_ids(photos.select())
    assert torch.equal(state, torch.get_rng_state())


def test_a_kept_batch_is_never_overwritten(photos):
    kept = [
        (batch["pixels"][0, 1], batch["pixels"][0, 1].clone())
        for batch in Loader(Dataset(photos.select(), size=16), epochs=2)
    ]
    assert all(torch.equal(view, copy) for view, copy in kept)


def test_single_rows_for_pytorch_to_batch(photos):
    single = Dataset(photos.select(), batch_size=None, size=16, columns=["n"])
    for ours, theirs in zip(
        Dataset(photos.select(), batch_size=8, size=16, columns=["n"]), DataLoader(single, batch_size=8), strict=True
    ):
        assert plain(ours | {"position": None}) == plain(theirs | {"position": None})
    with pytest.raises(PacklakeError, match="buckets"):
        Dataset(photos.select(), batch_size=None, size=Buckets(32))


def test_default_captions_and_the_one_warning(tmp_path):
    lake, _ = lake_of(
        tmp_path, {"a.jpg": 1, "a.json": {"caption": "x", "captions": ["y", "z"]}, "b.jpg": 2, "c.jpg": 3, "c.txt": " "}
    )
    with pytest.warns(UserWarning, match="no caption for 2 selected rows") as caught:
        loader = Loader(Dataset(lake.select(), batch_size=3, size=8, shuffle=False), epochs=30)
        found = {tuple(batch["caption"]) for batch in loader}
    assert len(caught) == 1 and caught[0].filename == __file__
    assert found == {(text, "", "") for text in "xyz"}


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_awkward_images_load(tmp_path):
    packlake.ingest(tmp_path / "lake", AWKWARD / "images")
    selection = packlake.open(tmp_path / "lake").select()
    batches = list(Dataset(selection, size=Buckets(96, upscale=False, step=16), background="black"))
    pixels = {batch["id"][0].removeprefix("images/"): batch["pixels"][0] for batch in batches}
    assert len(pixels) == 14 and not any(batch["failed"].any() for batch in batches)
    assert pixels["sliver.png"].shape == (3, 16, 400)
    assert (pixels["hidden_red.png"][:, 0, 0].tolist(), pixels["hidden_red.png"][:, 0, -1].tolist()) == (
        [-1, -1, -1],
        [-1, -1, 1],
    )


def test_an_empty_selection_says_what_removed_the_rows(photos):
    with pytest.raises(
        PacklakeError, match=r"Of 40 samples, \(n < 10\) keeps 10; \(fps > 1\) keeps 0 \(it is NULL for 40\)"
    ):
        Dataset(photos.select("n < 10 AND fps > 1"), size=8)
    with pytest.raises(PacklakeError, match="40: smaller than every size"):
        Dataset(photos.select(), size=Buckets([512], upscale=False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (832, 480)}, "832x480"),
        ({"size": None}, "no size"),
        ({"captions": Captions("caption_lng")}, 'Did you mean "caption_long"'),
        ({"columns": ["scoer"]}, 'Did you mean "score"'),
        ({"columns": ["caption"]}, "already has"),
        ({"crop": "centre"}, "center"),
        ({"batch_size": 0}, "batch_size"),
        ({"normalize": True}, "mean, std"),
        ({"dtype": torch.int32}, "dtype"),
        ({"background": "whitish"}, "colour"),
        ({"rank": 1}, "both"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"batch_size": 50, "remainder": "drop"}, "leaves nothing"),
    ],
)
def test_wrong_arguments(photos, options, message):
    with pytest.raises(PacklakeError, match=message):
        Dataset(photos.select(), **{"size": 8} | options)


def test_preprocess_equals_training(photos):
    for batch, place in rows(Dataset(photos.select("n < 5"), batch_size=2, size=Buckets(32), dtype=torch.bfloat16)):
        alone = packlake.preprocess(photos.read(batch["id"][place]), size=Buckets(32), dtype=torch.bfloat16)
        assert torch.equal(alone["pixels"], batch["pixels"][place])
        assert alone["geometry"] == {name: values[place] for name, values in batch["geometry"].items()}


def test_a_dtype_may_be_given_by_its_name(photos):
    named, usual = (Dataset(photos.select(), size=8, dtype=dtype)[0]["pixels"] for dtype in ("float16", torch.float16))
    assert named.dtype == torch.float16 and torch.equal(named, usual)
    with pytest.raises(PacklakeError, match=r"dtype=torch\.float64 is not known.*torch\.bfloat16"):
        Dataset(photos.select(), size=8, dtype=torch.float64)
