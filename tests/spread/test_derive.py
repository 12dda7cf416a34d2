import pytest
from caches import check_cached, copy_of, fill

import packlake
from packlake import Buckets, Dataset, PacklakeError


def test_derive_on_a_cluster_gives_what_one_machine_does(photos, tmp_path, address):
    class Model:
        def __init__(self):
            with open(loads, "a") as file:
                file.write("x")

        def __call__(self, batch):
            if "photos/039.jpg" in batch["id"] and broken:
                raise RuntimeError("out of memory")
            return {"latents": batch["pixels"][..., ::2, ::2].bfloat16()}

    lake, loads, broken = copy_of(photos, tmp_path), tmp_path / "loads", True
    settings = {"size": Buckets(32), "batch_size": 2, "crop": "random", "variants": 2}
    with pytest.raises(PacklakeError, match=r'"photos/039.jpg".*out of memory'):
        fill(Dataset(lake.select(), **settings), function=Model, ray=address, gpus=1)
    assert 0 < len(loads.read_text()) <= 2
    broken = False
    assert fill(Dataset(lake.select(), **settings), function=Model).done_before > 0
    check_cached(lake.select(), epochs=range(2), **settings)
    assert not packlake.open(tmp_path / "lake").verify().damaged
