import pytest
import torch
from batches import plain
from caches import copy_of, encode, fill

from packlake import Dataset, PacklakeError


def test_entries_are_looked_up_by_caption_and_by_sample(photos, tmp_path):
    lake = copy_of(photos, tmp_path)
    dataset = Dataset(lake.select("n = 3"), size=16, flip=True)
    fill(dataset), fill(dataset, "caption")
    assert bytes(lake.cached("text", caption="short 3")["codes"].tolist()) == b"short 3"
    assert lake.cached("text", "v1", caption="")["codes"].shape == (0,)
    pixels = next(iter(Dataset(lake.select("n = 3"), size=16)))["pixels"]
    expected = [plain(encode({"pixels": side})["latents"][0]) for side in (pixels, pixels.flip(-1))]
    assert sorted(plain(entry["latents"])[2] for entry in lake.cached("vae", id="photos/003.jpg")) == sorted(
        one[2] for one in expected
    )
    fill(dataset, "caption", lambda batch: torch.ones(len(batch["id"]), 2), revision="v2")
    assert lake.cached("text", "v2", caption="").tolist() == [1, 1]
    for arguments, options, message in [
        (["text"], {"caption": ""}, "several revisions"),
        (["text", "v3"], {"caption": ""}, "no revision"),
        (["txt"], {"caption": ""}, 'Did you mean "text"'),
        (["text", "v1"], {"caption": "short 4"}, 'no entry for the caption "short 4"'),
        (["text", "v1"], {"id": "photos/003.jpg"}, "Ask by caption="),
        (["vae"], {"caption": ""}, "Ask by id="),
        (["vae"], {"id": "photos/004.jpg"}, "no entry for"),
        (["vae"], {"id": "003.jpg"}, "no sample"),
        (["vae"], {}, "either caption= or id="),
    ]:
        with pytest.raises(PacklakeError, match=message):
            lake.cached(*arguments, **options)
