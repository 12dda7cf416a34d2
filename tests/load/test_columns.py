import io

import numpy as np
import pytest
import torch
from batches import plain, rows
from fixtures import encoded, lake_of, picture, psnr
from PIL import Image
from safetensors.torch import save

from packlake import Column, Dataset, Loader, PacklakeError


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    files = {}
    for n in range(3):
        image = picture(n, 90, 40)
        files |= {
            f"{n}.png": encoded(image, "png"),
            f"{n}.json": {"caption": "c", "vector": [n, 0.5], "tokens": list(range(n + 1))},
            f"control/{n}.png": encoded(image.resize((180, 80), Image.Resampling.BICUBIC), "png"),
            f"reference/{n}.png": encoded(picture(n, 20 + n, 30), "png"),
            f"latent/{n}.npy": npy(np.full((2, 2), n, np.float16)),
            f"text/{n}.safetensors": save({"states": torch.ones(n + 1, 4).bfloat16(), "ids": torch.arange(n + 1)}),
        } | {f"views/{n}_{view}.png": 10 * n + view for view in range(n)}
    files |= {"mask/1.png": encoded(picture(1, 90, 40).convert("L"), "png"), "own/1.npy": npy(np.ones(3, np.float32))}
    files["0.json"] |= {"label": 7, "negative": "blurry", "rating": 1.5}
    attach = {name: name for name in ("control", "reference", "latent", "text", "mask", "own")}
    return lake_of(tmp_path_factory.mktemp("columns"), files, attach=attach | {"views": "views/{stem}_{n}"})[0]


def batch_of(lake, columns, **options):
    (batch,) = Dataset(lake.select(), batch_size=3, size=32, shuffle=False, columns=columns, **options)
    return batch


def test_aligned_pictures_share_crop_and_flip_at_any_resolution(lake):
    columns = {"control": "control", "mask": Column("mask", mode="L", default=1)}
    dataset = Dataset(
        lake.select().repeat(4), batch_size=3, size=32, crop="random", flip=True, columns=columns, normalize=None
    )
    for batch, place in rows(dataset):
        pixels, mask = batch["pixels"][place].numpy() * 255, batch["mask"][place].numpy() * 255
        assert psnr(batch["control"][place].numpy() * 255, pixels) > 45
        grey = np.tensordot([0.299, 0.587, 0.114], pixels, 1)[None]
        assert psnr(mask, grey if batch["id"][place] == "in/1.png" else np.full_like(grey, 255)) > 45


def test_a_mask_runs_from_0_to_1_whatever_the_pixels_do(lake):
    batch = batch_of(
        lake, {"mask": Column("mask", mode="L", default=0), "rgb": Column("mask", default=0)}, dtype=torch.float16
    )
    assert batch["mask"].dtype == torch.float16 and (batch["mask"][0] == 0).all() and (batch["rgb"][0] == -1).all()


def test_a_lake_without_the_mask_column_and_empty_lists(lake):
    assert batch_of(lake, [Column("alpha", mode="L", default=1)])["alpha"].equal(torch.ones(3, 1, 32, 32))
    (batch,) = Dataset(lake.select("SELECT id, views[2:] AS rest FROM samples"), batch_size=3, size=8, columns=["rest"])
    assert sorted(map(len, batch["rest"])) == [0, 0, 1]
    with pytest.raises(PacklakeError, match="columns="):
        Dataset(lake.select(), size=8, media="control")


def test_references_keep_a_size_of_their_own(lake):
    columns = {"fixed": Column("reference", size="8x12"), "whole": Column("reference", align=False), "views": "views"}
    batch = batch_of(lake, columns | {"padded": Column("views", size=8, collate="pad")}, flip=True, dtype=torch.uint8)
    assert batch["fixed"].shape == (3, 3, 12, 8)
    for n, whole in enumerate(batch["whole"]):
        assert (whole.permute(1, 2, 0).numpy() == np.asarray(picture(n, 20 + n, 30))).all()
    assert [len(views) for views in batch["views"]] == [0, 1, 2]
    assert batch["padded"].shape == (3, 2, 3, 8, 8) and batch["padded_mask"].sum(1).tolist() == [0, 1, 2]


def test_tensors_are_stacked_padded_or_listed(lake):
    columns = {"latent": "latent", "vector": "vector", "tokens": Column("tokens", collate="pad")}
    batch = batch_of(lake, columns | {"text": Column("text", collate="pad"), "each": Column("text", collate="list")})
    assert batch["latent"].dtype == torch.float16 and batch["latent"][:, 0, 0].tolist() == [0, 1, 2]
    assert batch["vector"].tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    assert batch["tokens"].tolist() == batch["text"]["ids"].tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 2]]
    assert torch.equal(batch["tokens_mask"], torch.ones(3, 3, dtype=torch.bool).tril())
    assert torch.equal(batch["text"]["states"], batch["text"]["states_mask"][:, :, None].expand(3, 3, 4).bfloat16())
    assert [len(one["ids"]) for one in batch["each"]] == [1, 2, 3]
    with pytest.raises(PacklakeError, match='collate="pad"'):
        batch_of(lake, ["tokens"])


def test_defaults_and_constants(lake):
    columns = {
        "label": Column("label", default=-1),
        "negative": Column("negative", default="ugly"),
        "as_is": "negative",
        "rating": "rating",
        "own": Column("own", default=np.zeros(3)),
        "prompt": Column(default="always"),
        "empty": Column(default=np.arange(2)),
    }
    batch = batch_of(lake, columns)
    assert batch["label"].tolist() == [7, -1, -1] and batch["label"].dtype == torch.int64
    assert batch["negative"] == ["blurry", "ugly", "ugly"] and batch["as_is"] == ["blurry", None, None]
    assert batch["rating"].isnan().tolist() == [False, True, True] and batch["own"].sum(1).tolist() == [0, 3, 0]
    assert batch["prompt"] == ["always"] * 3 and batch["empty"].tolist() == [[0, 1]] * 3


@pytest.mark.parametrize("name", ["label", "mask", "own"])
def test_a_missing_value_is_an_error_before_training(lake, name):
    with pytest.raises(PacklakeError, match="NULL in 2 selected rows"):
        Dataset(lake.select(), size=8, columns=[name])


def test_a_mistyped_name_is_an_error_also_with_a_default(lake):
    for slip, name in (("negativ", "negative"), ("maks", "mask"), ("duraton", "duration")):
        with pytest.raises(PacklakeError, match=f'Did you mean "{name}".* leave out the name'):
            batch_of(lake, [Column(slip, default=1)])
    batch = batch_of(lake, {"maks": Column(default=1, mode="L"), "weight": Column("weight", default=2)})
    assert batch["maks"].equal(torch.ones(3, 1, 32, 32)) and batch["weight"].tolist() == [2] * 3


def test_a_transform_sees_uint8_and_draws_repeatably(lake):
    def transform(sample, rng):
        sample["pixels"] = 255 - sample["pixels"]
        sample["control"][0] = 0
        return sample | {"caption": sample["caption"] + sample["id"], "noise": rng.random()}

    before, after = batch_of(lake, ["control"]), batch_of(lake, ["control"], transform=transform)
    torch.testing.assert_close(after["pixels"], -before["pixels"])
    assert (after["control"][:, 0] == -1).all() and after["caption"][1] == "cin/1.png"
    dataset = Dataset(lake.select(), batch_size=3, size=32, shuffle=False, columns=["control"], transform=transform)
    first, second = Loader(dataset, epochs=2, threads=3)
    assert plain(first) == plain(after) and len({*first["noise"].tolist(), *second["noise"].tolist()}) == 6


def test_a_wrong_or_failing_transform(lake):
    with pytest.raises(PacklakeError, match="uint8"):
        batch_of(lake, [], transform=lambda sample, rng: sample | {"pixels": sample["pixels"] / 255})
    with pytest.raises(ZeroDivisionError, match=r"in/0\.png"):
        batch_of(lake, [], transform=lambda sample, rng: 1 / 0)
