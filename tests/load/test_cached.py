import json
import pickle
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from batches import plain, rows
from caches import cached, check_cached, copy_of, encode, fill, texts_in
from fixtures import lake_of, photo_lake
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from video_fixtures import encode_video, moving_frames
from xxhash import xxh3_128_digest

import packlake
from packlake import Buckets, Captions, Clips, Dataset, Loader, PacklakeError
from packlake._lake.derived.lookup import EntryLookup
from packlake._lake.derived.table import CACHE_SCHEMA
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.new_table import create_table
from packlake._load.caches.keys import text_keys
from packlake._plan.captions import draw_caption
from packlake._plan.draws import Draws
from packlake._plan.variants import fixed_captions, variant_draws

SETTINGS = {
    "size": Buckets(32),
    "batch_size": 4,
    "crop": "random",
    "flip": True,
    "variants": 2,
    "captions": Captions({"caption": 0.6, "caption_long": 0.4}, dropout=0.2, prefix_rate=0.5, trigger="sks"),
}


@pytest.fixture(scope="module")
def lake(photos, tmp_path_factory):
    lake = copy_of(photos, tmp_path_factory.mktemp("cached"))
    for on in ("pixels", "caption"):
        fill(Dataset(lake.select(), **SETTINGS), on)
    return lake


def test_cached_batches_are_the_live_ones_for_any_seed(lake):
    batches = check_cached(lake.select(), "vae", "text", epochs=(0, 7), seed=5, columns=["score"], **SETTINGS)
    assert "" in (caption for batch in batches for caption in batch["caption"])


def test_variants_limit_the_draws_but_not_the_choice_of_caption(lake):
    dataset, crops, captions = cached(lake.select("n < 10"), **SETTINGS), defaultdict(set), defaultdict(set)
    for batch, at in rows(Loader(dataset, epochs=30)):
        crops[batch["id"][at]].add(tuple(int(batch["geometry"][key][at]) for key in ("left", "top", "flipped")))
        captions[batch["id"][at]].add(batch["caption"][at])
    assert max(map(len, crops.values())) == 2 and max(map(len, captions.values())) == 4
    assert all("" in own and any("long" in text for text in own) for own in captions.values())


def test_more_variants_only_add_entries(lake, tmp_path):
    selection, more = copy_of(lake, tmp_path).select(), SETTINGS | {"variants": 3}
    check_cached(selection, **SETTINGS | {"variants": 1})
    report = fill(Dataset(selection, **more))
    assert 0 < report.computed <= 40 < report.done_before
    check_cached(selection, **more)


TEXTS = st.sampled_from([None, "", " ", "a, b, c", "{x|y} z, w ||| k", "sks one"])


@settings(max_examples=40)
@given(TEXTS, st.lists(TEXTS, max_size=2), st.integers(1, 3), st.booleans(), st.sampled_from([None, "sks"]))
def test_every_caption_that_can_be_drawn_is_listed(one, many, variants, augmented, trigger):
    options = {"prefix_rate": 0.5, "shuffle_tags": True, "tag_dropout": 0.3, "wildcards": True} if augmented else {}
    captions, row = (
        Captions(dropout=0.1, trigger=trigger, keep_separator="|||", **options),
        {"caption": one, "captions": many},
    )
    drawn = {draw_caption(captions, row, Draws(0, n, "id"), variant_draws("id", n % variants)) for n in range(200)}
    assert drawn == {"", *fixed_captions(captions, variants, "id", row)}


def test_no_media_is_read(lake, tmp_path):
    own = copy_of(lake, tmp_path)
    for pack in own.sql("SELECT DISTINCT media.pack FROM samples")["pack"]:
        Path(own._storage.root, pack).unlink()
    assert plain(list(cached(own.select(), "vae", "text", **SETTINGS))) == plain(
        list(cached(lake.select(), "vae", "text", **SETTINGS))
    )


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_every_way_of_loading_gives_the_same_batches(lake):
    dataset = cached(lake.select(), "vae", "text", **SETTINGS)
    batches = list(dataset)
    dataset.set_epoch(0)
    ways = [
        Loader(dataset, threads=3),
        Loader(dataset, processes=2),
        Loader(dataset, device="cpu", resize="gpu"),
        DataLoader(dataset, batch_size=None, num_workers=2),
        pickle.loads(pickle.dumps(dataset)),
        [dataset.batch_at(batch["position"]) for batch in batches],
    ]
    assert all(plain(list(way)) == plain(batches) for way in ways)
    assert next(iter(Loader(dataset, device="meta")))["vae"]["latents"].is_meta
    loader = Loader(dataset)
    for taken, _ in enumerate(loader, 1):
        resumed = Loader(dataset)
        resumed.load_state_dict(loader.state_dict())
        assert plain(list(resumed)) == plain(batches[taken:])


def test_caches_go_with_pixels_and_transforms_but_not_with_a_changed_caption(lake):
    def dataset(transform, **options):
        return cached(lake.select("n < 8"), "vae", "text", transform=transform, **SETTINGS, **options)

    for batch in Loader(dataset(lambda sample, rng: sample | {"own": 1}, media="media")):
        assert plain(batch["vae"]) == plain(encode(batch)) and texts_in(batch) == batch["caption"]
    assert all(batch["own"].all() for batch in dataset(lambda sample, rng: sample | {"own": 1}))
    with pytest.raises(PacklakeError, match='changed the caption of "photos/'):
        list(dataset(lambda sample, rng: sample | {"caption": "other"}))


def test_a_mix_of_lakes_with_settings_of_their_own(lake, tmp_path):
    other = photo_lake(tmp_path, 6, first=50)
    parts = [
        lake.select("n < 9"),
        other.select("n < 53").options(size=24),
        other.select().options(flip=False).repeat(2),
    ]
    mixed = packlake.mix(list(zip(parts, (1, 2, 1), strict=True)), epoch_size=12)
    with pytest.raises(PacklakeError, match='"photos/05'):
        cached(mixed, **SETTINGS)
    for on in ("pixels", "caption"):
        fill(Dataset(mixed, **SETTINGS), on)
    check_cached(mixed, "vae", "text", epochs=range(3), **SETTINGS)
    shutil.rmtree(tmp_path / "lake/derived/vae")
    fill(Dataset(other.select(), normalize=None, **SETTINGS))
    with pytest.raises(PacklakeError, match="in one lake of this mix"):
        cached(mixed, **SETTINGS)


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_windows_of_videos(tmp_path):
    files = {f"{n}.mp4": encode_video(moving_frames(n)) for n in (12, 31)} | {"still.jpg": 1}
    selection = lake_of(tmp_path, files)[0].select()
    for clips in (
        Clips([1, 5, 9], window="uniform", count=3, lengths="all"),
        Clips([1, 5], window="uniform", count=3, frame_step=2),
        Clips([1, 3], window="random", fps=10),
    ):
        settings = {"size": 16, "clips": clips, "batch_size": 2, "variants": 2}
        fill(Dataset(selection, **settings))
        check_cached(selection, epochs=range(3), **settings)
    with pytest.raises(PacklakeError, match="lacks 1 of the 1 "):  # its entry has a time axis
        cached(packlake.open(tmp_path / "lake").select("kind = 'image'"), size=16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variants": None}, 'crop="random" draws afresh.*variants=4'),
        ({"variants": None, "derived": {"text": "v1"}}, "prefix_rate draws afresh"),
        ({"size": 24}, r"lacks \d+ of the \d+ entries"),
        ({"size": None}, "give the size"),
        ({"derived": {"vea": "v1"}}, "Caches: text, vae"),
        ({"derived": ["vae"]}, "name and revision"),
        ({"derived": {"vae": 1}}, "A revision is"),
        ({"derived": {"../index": "v1"}}, "cannot name a cache"),
        ({"derived": {"pixels": "v1"}}, "already has"),
        ({"columns": {"vae": "score"}}, "clash"),
        ({"variants": 0}, "at least 1"),
    ],
)
def test_what_cannot_work_fails_when_the_dataset_is_built(lake, changes, message):
    with pytest.raises(PacklakeError, match=message):
        cached(lake.select(), **SETTINGS | changes)


def test_keys_never_change(tmp_path):
    """The text of each key is spelled out as docs/reference/format.md describes it."""
    selection = lake_of(tmp_path, {"a.png": 1, "a.txt": "cat"})[0].select()
    dataset = Dataset(selection, size=16, background="red")
    fill(dataset)
    fill(dataset, revision="both", inputs=["caption", "width"])
    (row,), (geometry,) = selection.to_polars().to_dicts(), (batch["geometry"] for batch in dataset)

    def words(*numbers):
        return np.array(numbers, "<i8").tobytes()

    def settings_of(value):
        return xxh3_128_digest(json.dumps(value, sort_keys=True).encode())[:8]

    crop = [int(geometry[name]) for name in ("resized_width", "resized_height", "left", "top")]
    view = row["hash"].encode() + words(0, *crop, 16, 16, 0, 0, 0, 0, 0xFF0001)
    view += settings_of(["float32", [[0.5] * 3] * 2])
    width = {"name": "width", "default": None, "align": True, "size": None, "mode": "RGB", "collate": None}
    more = xxh3_128_digest(b"cat") + xxh3_128_digest(words(row["width"])) + settings_of(width)
    stored = dict(pl.read_delta(f"{tmp_path}/lake/derived/vae")["revision", "key"].rows())
    assert stored == {"v1": xxh3_128_digest(view).hex(), "both": xxh3_128_digest(view + more).hex()}
    assert text_keys([""])[0].hex() == "99aa06d3014798d86001c324468d497f"
    assert variant_draws("photos/1.jpg", 1).uniform("crop x") == 0.04380766172109618


def test_the_lookup_tells_keys_with_one_high_half_apart(lake, tmp_path):
    import pyarrow as pa

    storage = copy_of(lake, tmp_path)._storage
    create_table(storage, "derived/x", CACHE_SCHEMA)
    keys = [bytes([high] * 8 + [low] * 8) for high in (0, 7, 255) for low in (0, 9, 255)]
    locators = [{"pack": "p", "offset": n, "size": 1, "checksum": 0} for n in range(9)]
    stored = [
        {"revision": "r", "inputs": '{"on": "caption"}', "key": key.hex(), "tensors": one}
        for key, one in zip(keys, locators, strict=True)
    ]
    index = IndexWriter(storage, "derived/x")
    index.transact("test", lambda edit: edit.append(pa.Table.from_pylist(stored[1:-1], CACHE_SCHEMA)))
    found = EntryLookup(index.snapshot, "r").locators(keys)
    assert [offset if size else None for offset, size in found[["offset", "size"]].tolist()] == [
        None,
        *range(1, 8),
        None,
    ]
    assert not EntryLookup(index.snapshot, "other").has(np.zeros(1, np.uint64), np.zeros(1, np.uint64)).any()
