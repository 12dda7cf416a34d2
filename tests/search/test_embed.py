"""`embed`, against transformers run by hand on pictures from Pillow and frames from PyAV."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from fixtures import column, damage, encoded, lake_of, picture, write
from model_fixtures import tiny_classifier, tiny_clip
from PIL import Image, ImageDraw, ImageOps
from torch.nn.functional import normalize

import packlake
from packlake import PacklakeError

pytestmark = pytest.mark.xdist_group("examples")  # one process imports transformers


@pytest.fixture(autouse=True)
def one_thread_without_gradients():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the other core runs other tests
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("clip"))


def by_hand(folder, pictures, texts=("a",)):
    """The unit vectors of the pictures, and of the texts."""
    from transformers import CLIPModel, CLIPProcessor

    inputs = CLIPProcessor.from_pretrained(folder)(text=list(texts), images=pictures, padding=True, return_tensors="pt")
    output = CLIPModel.from_pretrained(folder)(**inputs)
    return output.image_embeds, output.text_embeds


def stored(lake, key, name="embedding"):
    return torch.tensor(column(lake, name)[key])


def test_vectors_fits_and_text_search_are_the_models_own(tmp_path, clip, cli):
    pictures, texts = [picture(n, 64, 64) for n in range(3)], ["a dog", "two cats", "sea"]
    files = {f"{n}.png": encoded(one, "png") for n, one in enumerate(pictures)} | {"0.txt": texts[0]}
    lake, _ = lake_of(tmp_path, files)
    lake.annotate([{"id": "in/1.png", "captions": [texts[1], " ", texts[2]], "other": texts[0]}])
    report = json.loads(cli("embed", tmp_path / "lake", "--model", clip, "--json").stdout)
    assert (report["computed"], report["fits_computed"]) == (3, 2)
    images, words = by_hand(clip, pictures, texts)
    fits = (images @ words.T).numpy()
    torch.testing.assert_close(torch.stack([stored(lake, f"{n}.png") for n in range(3)]), images, atol=1e-3, rtol=0)
    close = lambda value: pytest.approx(value, abs=1e-3)  # noqa: E731
    assert column(lake, "embedding_caption_fit") == {"0.png": close(fits[0, 0]), "1.png": None, "2.png": None}
    assert column(lake, "embedding_captions_fit")["1.png"] == [close(fits[1, 1]), None, close(fits[1, 2])]
    found = lake.similar("two cats").to_polars()
    assert dict(found["key", "similarity"].rows()) == {f"{n}.png": close(fits[n, 1]) for n in range(3)}
    assert lake.embed(captions="other").fits_computed == 1
    assert column(lake, "embedding_other_fit")["1.png"] == close(fits[1, 0])
    assert len(lake.similar("long " * 500)) == 3


def test_a_fit_goes_with_its_caption_and_only_what_changed_is_computed(tmp_path, clip):
    lake, _ = lake_of(
        tmp_path, {f"{n}.{end}": n if end == "png" else "old" for n in range(4) for end in ("png", "txt")}
    )
    assert lake.embed(clip, where="key < '2'").computed == 2
    report = lake.embed()
    assert (report.computed, report.done_before, report.fits_computed) == (2, 2, 2)
    before, version = column(lake, "embedding_caption_fit"), lake.version
    assert lake.embed(clip).fits_computed == 0 and lake.version == version

    packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"0.txt": "newer", "1.png": 9}))
    lake.annotate(set={"caption": "'newest'"}, where="key = '2.png'")
    expected = dict.fromkeys(before) | {"3.png": before["3.png"]}
    assert column(lake, "embedding_caption_fit") == expected
    assert dict(lake.select().to_polars()["key", "embedding_caption_fit"].rows()) == expected
    report = lake.embed()
    assert (report.computed, report.fits_computed) == (1, 3)
    after = column(lake, "embedding_caption_fit")
    assert all(after.values()) and [key for key in after if after[key] == before[key]] == ["3.png"]
    lake.restore(version)
    lake.compact()
    assert column(lake, "embedding_caption_fit") == before
    packlake.export(lake, tmp_path / "copy", to="lake")
    copy = packlake.open(tmp_path / "copy")
    copy.annotate(set={"caption": "NULL"}, where="key = '2.png'")
    assert column(copy, "embedding_caption_fit") == before | {"2.png": None}


def test_a_column_keeps_to_one_model(tmp_path, clip):
    lake, _ = lake_of(tmp_path, {"a.png": 0, "a.txt": "a", "b.png": 1})
    first, other = shutil.copytree(clip, tmp_path / "first"), tiny_clip(tmp_path / "other", seed=1)
    lake.embed(first, where="key = 'a.png'")
    with pytest.raises(PacklakeError, match="Choose another --name"):
        lake.embed(other)
    shutil.copy(other / "model.safetensors", first)
    for use in (lake.embed, lambda: lake.similar("a text")):
        with pytest.raises(PacklakeError, match="has changed since"):
            use()
    assert lake.embed(clip).computed == 1  # the same weights in another folder
    fit = column(lake, "embedding_caption_fit")["a.png"]
    lake.annotate(drop="embedding")
    assert lake.embed(other).computed == 2 and column(lake, "embedding_caption_fit")["a.png"] not in (fit, None)
    for options, message in [
        ({"model": tmp_path / "in", "name": "v"}, "cannot be loaded"),
        ({"name": "width"}, "own name"),
        ({"where": "false"}, "nothing to embed"),
        ({"captions": "captoin"}, 'Did you mean "caption"'),
    ]:
        with pytest.raises(PacklakeError, match=message):
            lake.embed(**options)


def slideshow(path, seconds, fps):
    """A lossless video that shows `picture(n)` during second n."""
    with av.open(path, "w") as file:
        stream = file.add_stream("ffv1", fps, width=64, height=64, pix_fmt="bgr0")
        for number in range(seconds * fps):
            file.mux(stream.encode(av.VideoFrame.from_image(picture(number // fps, 64, 64))))
        file.mux(stream.encode())


def test_a_video_or_a_range_gets_the_mean_of_frames_from_its_whole_length(tmp_path, clip):
    lake, _ = lake_of(tmp_path, {"a.png": 0})
    lake.embed(clip)
    for name, seconds, fps in (("slow", 11, 2), ("fast", 11, 5), ("short", 1, 1)):
        slideshow(tmp_path / f"in/{name}.mkv", seconds, fps)
    packlake.ingest(tmp_path / "lake", tmp_path / "in")
    ranges = [{"path": str(tmp_path / "in/fast.mkv"), "key": f"{n}.mkv", "from": n, "to": n + 1} for n in (4, 8)]
    packlake.ingest(tmp_path / "lake", ranges, source="ranges", key="key", start="from", end="to")
    report = lake.embed()
    assert (report.computed, report.done_before) == (5, 1)
    frames = by_hand(clip, [picture(second, 64, 64) for second in range(0, 11, 2)])[0]
    seen = {"slow": frames, "fast": frames, "short": frames[:1], "4": frames[2:3], "8": frames[4:5]}
    for name, expected in seen.items():
        torch.testing.assert_close(stored(lake, f"{name}.mkv"), normalize(expected.mean(0), dim=0), atol=2e-3, rtol=0)


def test_a_classifiers_random_pooler_is_not_used_and_damage_is_named(tmp_path, cli):
    from transformers import AutoImageProcessor, ViTForImageClassification

    folder, shown = tiny_classifier(tmp_path / "vit"), picture(0, 64, 64)
    lake, _ = lake_of(tmp_path, {"a.png": encoded(shown, "png"), "b.png": 1})
    damage(tmp_path / "lake", "in/b.png")
    assert "in/b.png" in cli("embed", tmp_path / "lake", "--model", folder, code=1).stdout
    inputs = AutoImageProcessor.from_pretrained(folder)([shown, ImageOps.mirror(shown)], return_tensors="pt")
    both = normalize(ViTForImageClassification.from_pretrained(folder).vit(**inputs).last_hidden_state[:, 0])
    torch.testing.assert_close(stored(lake, "a.png"), normalize(both.sum(0), dim=0), atol=1e-3, rtol=0)
    with pytest.raises(PacklakeError, match="takes no text"):
        lake.similar("a dog")


def test_dinov2_finds_cropped_mirrored_and_watermarked_copies(tmp_path, data_dir):
    from transformers import AutoModel

    try:
        AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small cannot be downloaded: {error}")
    files = {}
    for number, path in enumerate(sorted((data_dir / "photos/coco/val2017").glob("*.jpg"))[:2]):
        photo = Image.open(path).convert("RGB")
        marked, margins = photo.copy(), np.array(photo.size) // 40
        ImageDraw.Draw(marked).text((20, 20), "stock photo", "white", font_size=40)
        copies = photo, photo.crop((*margins, *(photo.size - margins))), ImageOps.mirror(photo), marked
        files |= {f"{number}-{kind}.jpg": encoded(copy) for kind, copy in enumerate(copies)}
    lake, _ = lake_of(tmp_path, files)
    assert lake.embed().model.startswith("facebook/dinov2-small@")
    assert lake.dedupe(by="embedding").duplicates == 6
    assert all(group.startswith(f"in/{key[0]}-") for key, group in column(lake, "duplicate_group").items())
