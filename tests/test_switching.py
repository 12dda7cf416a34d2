"""Each row of docs/guides/collect/switching.md, as it is spelled there. The tests of each room go deeper."""

import io
import json
import tarfile
from collections import Counter
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from batches import all_ids, ids, rows
from fixtures import PARITY, damage, encoded, lake_of, picture, psnr, write
from layout_fixtures import archive, datasets, jpeg, npy, png, take  # noqa: F401
from PIL import Image
from video_fixtures import encode_video, grey_frames, grey_number, moving_frames

import packlake
from packlake import Buckets, Captions, Clips, Column, Dataset, Loader, mix
from packlake._plan.captions import PREFIXES

pytestmark = pytest.mark.filterwarnings("ignore:Each epoch leaves out")


def captions_of(dataset):
    return [caption for batch in dataset for caption in batch["caption"]]


def levels(pixels):
    """(3, H, W) from -1 to 1, as Pillow holds it."""
    return ((pixels / 2 + 0.5) * 255).permute(1, 2, 0)


def frame_numbers(selection, clips):
    dataset = Dataset(selection, size=16, clips=clips, dtype=torch.uint8)
    return sorted([grey_number(frame.numpy()) for frame in batch["pixels"][0].unbind(1)] for batch in dataset)


def pth(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return file.getvalue()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """From a list of JSON files, as HunyuanVideo has it."""
    files = {f"{n}.mp4": encode_video(grey_frames(n, 32, 16), fps=fps) for n, fps in ((12, 25), (40, 32), (50, 50))}
    files["moving.mp4"] = encode_video(moving_frames(1, 48, 16) * 5)
    records = {f"meta/{name}.json": {"video_path": name, "raw_caption": {"long caption": name}} for name in files}
    folder = write(tmp_path_factory.mktemp("videos"), files | records | {"meta.list": "\n".join(records)})
    return take(folder, folder / "meta.list")[0]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Three shards of four samples."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(3):
        members = {}
        for n in range(4 * shard, 4 * shard + 4):
            members |= {f"{n:02}.jpg": jpeg(n), f"{n:02}.txt": f"text {n}", f"{n:02}.cls": str(n)}
            members |= {f"{n:02}.json": {"score": None if n == 5 else n}}
        write(folder, {f"shards/{shard:05}.tar": archive(members | ({"07.txt": " "} if shard == 1 else {}))})
    return take(folder, str(folder / "shards/{00000..00002}.tar"), link=True)[0]


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    npz = io.BytesIO()
    np.savez(npz, a=np.ones(2), b=np.zeros(3))
    members = {"0.neg_emb.npy": npy(np.full(3, 7, np.float32))}
    for n in range(2):
        members |= {f"{n}.latent.pth": pth(torch.full((2, 4), n)), f"{n}.txt_emb.pth": pth(torch.ones(3))}
        members |= {f"{n}.more.npz": npz.getvalue(), f"{n}.txt": "text", f"{n}.json": {"n": n}}
    return lake_of(tmp_path_factory.mktemp("tensors"), {"0.tar": archive(members)})[0].select()


class TestPackedParquet:
    def test_folders_with_a_repeat_each(self, tmp_path):
        members = {"x.output_image": jpeg(3), "x.input_prompt": "from a tar"}
        write(tmp_path, {"b/deep/0.tar.gz": archive(members, "tar.gz"), "a/.keep": ""})
        pq.write_table(pa.table({"image": [jpeg(1), png(2)], "caption": ["one", "two"]}), tmp_path / "a/0.parquet")
        lake, _ = take(tmp_path, [tmp_path / "a", tmp_path / "b"])
        parts = mix([lake.select("source = 'a'").repeat(3), lake.select("source = 'b'")])
        assert Counter(captions_of(Dataset(parts, size=8))) == {"one": 3, "two": 3, "from a tar": 1}

    def test_a_caption_column_by_weight(self, photos):
        lacking = photos.select("SELECT * REPLACE (if(n < 30, caption_long, NULL) AS caption_long) FROM samples")
        captions = Captions({"caption_long": 0.7, "caption": 0.3})
        drawn = captions_of(Dataset(lacking.repeat(5), size=8, batch_size=50, captions=captions))
        long = [int(text.split()[1]) for text in drawn if text.startswith("long")]
        assert len(drawn) == 200 and all(drawn) and max(long) < 30 and len(long) / 150 == pytest.approx(0.7, abs=0.1)

    def test_prefixes(self, photos):
        wordy = photos.select("SELECT * REPLACE (caption || repeat(' word', 40) AS caption) FROM samples").repeat(5)
        limits = {"caption_long": 30, "caption": None}
        captions = Captions(["caption_long", "caption"], prefix_rate=0.5, prefix_max_words=limits)
        drawn = captions_of(Dataset(wordy, size=8, batch_size=50, captions=captions))
        starts = Counter(text.partition("short")[0] for text in drawn if not text.startswith("long"))
        assert starts.keys() == {"", *PREFIXES} and starts[""] / starts.total() == pytest.approx(0.5, abs=0.12)

    def test_small_images(self, photos):
        assert Dataset(photos.select(), size=50).explain().upscaled == 24
        account = Dataset(photos.select("least(width, height) >= 50"), size=50).explain()
        assert (account.used, account.upscaled) == (16, 0)

    @pytest.mark.parametrize("crop", ["center", "random"])
    def test_resize_and_crop(self, photos, crop):
        (batch,), (unit,) = (
            Dataset(photos.select("n = 0"), size=36, crop=crop, **more) for more in ({}, {"normalize": None})
        )
        left = int(batch["geometry"]["left"])
        resized = Image.open(io.BytesIO(photos.read("photos/000.jpg"))).resize((48, 36), Image.Resampling.BICUBIC)
        assert psnr(levels(batch["pixels"][0]), resized.crop((left, 0, left + 36, 36))) > 38
        assert (left == 6) == (crop == "center") and torch.allclose(
            batch["pixels"] / 2 + 0.5, unit["pixels"], atol=1e-6
        )

    def test_listed_ratios_without_end(self, photos):
        dataset = Dataset(photos.select("n < 4"), size=Buckets(["32x16", "16x16", "12x16"]))
        batches = list(islice(Loader(dataset, epochs=None), 12))
        found = Counter((batch["id"][0][7:10], *batch["pixels"].shape[2:]) for batch in batches)
        assert found == {("000", 16, 16): 3, ("001", 16, 12): 3, ("002", 16, 16): 3, ("003", 16, 32): 3}


class TestMusubi:
    def test_folders_and_jsonl(self, tmp_path):
        files = {f"in/a.{kind}": encoded(picture(1), kind) for kind in ("png", "webp", "bmp", "avif")}
        files |= {"in/a.txt": "a", "v.mp4": encode_video(grey_frames(2, 16, 16))}
        write(tmp_path, files | {"list.jsonl": json.dumps({"video_path": "v.mp4", "caption": "v"})})
        lake, _ = take(tmp_path, [tmp_path / "in", tmp_path / "list.jsonl"])
        assert Counter(captions_of(Dataset(lake.select(), size=8, clips=Clips(1)))) == {"a": 4, "v": 1}

    def test_buckets(self, photos):
        buckets = Dataset(photos.select(), size=Buckets("960x544", rule="musubi")).explain().buckets
        assert buckets.keys() == {"832x624", "624x832", "720x720", "1120x464", "848x608"}
        assert buckets.keys() <= set(PARITY["musubi_buckets"][0]["buckets"])
        own = Dataset(photos.select(), size=Buckets("960x544", rule="musubi", upscale=False)).explain().buckets
        assert own == {"64x48": 16, "48x64": 8, "48x48": 8, "96x32": 8}

    def test_cover_and_centre(self, photos):
        (batch,) = Dataset(photos.select("n = 0"), size="128x32")
        found = [int(batch["geometry"][name]) for name in ("resized_width", "resized_height", "left", "top")]
        assert found == [128, 96, 0, 32]

    @pytest.mark.parametrize(
        "case", [c for c in PARITY["windows"] if c["video_frames"] == 40], ids=lambda c: c["window"]
    )
    def test_windows(self, videos, case):
        clips = Clips(case["frames"], lengths="all", **{k: case[k] for k in ("window", "stride", "count") if k in case})
        expected = sorted(list(range(start, start + length)) for start, length in case["start_and_length"])
        assert frame_numbers(videos.select("frames = 40"), clips) == expected

    def test_full_videos_at_the_models_rate(self, videos):
        clips = Clips(129, window="full", fps=16)
        assert frame_numbers(videos.select("frames = 40").repeat(2), clips) == [list(range(0, 34, 2))] * 2

    def test_controls_and_frame_folders(self, tmp_path):
        frames = {f"a/{n}.png": encoded(Image.fromarray(frame), "png") for n, frame in enumerate(grey_frames(5))}
        files = frames | {"a.txt": "a", "controls/a.mp4": encode_video(grey_frames(5)[::-1])}
        lake, _ = lake_of(tmp_path, files, attach={"control": "controls"}, frame_folders_fps=24)
        (batch,) = Dataset(lake.select(), size=16, clips=Clips(5), columns=["control"], dtype=torch.uint8)
        found = [[grey_number(frame.numpy()) for frame in batch[name][0].unbind(1)] for name in ("pixels", "control")]
        assert found == [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]]

    def test_several_datasets(self, photos, videos):
        parts = mix([photos.select("n < 8").options(size=8), videos.select().options(clips=Clips([5, 13]))])
        dataset = Dataset(parts, size=16, batch_size=8, seed=1)
        first, second = (list(Loader(dataset, epochs=2))[start : start + 3] for start in (0, 3))
        assert {tuple(batch["pixels"].shape) for batch in first} == {
            (8, 3, 1, 8, 8),
            (2, 3, 5, 16, 16),
            (2, 3, 13, 16, 16),
        }
        assert ids(first) != ids(second) and sorted(ids(first)) == sorted(ids(second))
        assert "16x16x13" in str(dataset.explain())

    def test_training_from_caches(self, tmp_path):
        lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "one", "b.jpg": 2, "b.txt": "three"})

        def fill():
            source = Dataset(lake.select(), size=8, batch_size=2)
            packlake.derive(source, lambda b: {"latents": b["pixels"] * 2}, name="vae", revision="1", on="pixels")
            states = lambda b: {"embeds": [torch.ones(len(text), 2) for text in b["caption"]]}  # noqa: E731
            packlake.derive(source, states, name="t5", revision="1", on="caption")
            return next(iter(source))

        def cached():
            return next(iter(Dataset(lake.select(), size=8, batch_size=2, media=None, derived={"vae": "1", "t5": "1"})))

        plain, batch = fill(), cached()
        assert "pixels" not in batch and torch.equal(batch["vae"]["latents"], plain["pixels"] * 2)
        assert batch["t5"]["embeds_mask"].sum(1).tolist() == [len(text) for text in batch["caption"]]
        lake_of(tmp_path, {"a.jpg": 3})
        with pytest.raises(packlake.PacklakeError, match="derive"):
            cached()
        assert torch.equal(fill()["pixels"] * 2, cached()["vae"]["latents"])


class TestHunyuan:
    def test_a_list_of_json_files_over_ranks(self, videos):
        shares = [list(Dataset(videos.select(), size=8, clips=Clips(1), rank=r, world_size=3)) for r in range(3)]
        assert sorted(len(ids(share)) for share in shares) == [1, 1, 2]
        assert {batch["caption"][0] for share in shares for batch in share} == {
            "12.mp4",
            "40.mp4",
            "50.mp4",
            "moving.mp4",
        }

    def test_buckets(self, videos):
        dataset = Dataset(videos.select(), size=Buckets(720, rule="hunyuan"), clips=Clips(1))
        theirs = {name: np.divide(*map(int, name.split("x"))) for name in PARITY["hunyuan_buckets"][2]["buckets"]}
        nearest = [min(theirs, key=lambda name: abs(theirs[name] - aspect)) for aspect in (2, 2, 2, 3)]
        assert dataset.explain().buckets == Counter(nearest)

    def test_first_frames(self, videos):
        both = videos.select("frames IN (40, 50)")
        assert frame_numbers(both, Clips(45, short="trim")) == [list(range(37)), list(range(45))]
        halved = Clips(129, short="trim", multiple=8, frame_step=2, frame_step_min_fps=50)
        assert frame_numbers(both, halved) == [list(range(33)), list(range(0, 50, 2))]

    def test_one_crop_for_all_frames_and_no_latent_twice(self, videos, tmp_path):
        packlake.export(videos.select("key = 'moving.mp4'"), tmp_path / "lake", to="lake")
        dataset = Dataset(packlake.open(tmp_path / "lake").select(), size=16, clips=Clips(5), crop="random", variants=1)
        seen = []

        def encode(batch):
            seen.append(batch["pixels"][0].clone())
            return {"latents": batch["pixels"]}

        for _ in range(2):
            packlake.derive(dataset, encode, name="vae", revision="1", on="pixels")
        (clip,) = seen
        assert psnr(levels(clip[:, 0]), levels(clip[:, 4])) > 35  # the video stands still


class TestFastGen:
    def test_members_under_other_names(self, tensors):
        columns = {"real": "latent", "condition": "txt_emb", "more": "more", "number": "n"}
        (batch,) = Dataset(tensors, media=None, batch_size=2, columns=columns)
        assert torch.equal(batch["real"][:, 0, 0], batch["number"]) and batch["condition"].tolist() == [[1] * 3] * 2
        assert batch["more"]["b"].shape == (2, 3) and batch["caption"] == ["text"] * 2 and "pixels" not in batch

    def test_constants(self, tensors, tmp_path):
        np.save(tmp_path / "neg.npy", np.full(3, 2, np.float32))
        with fsspec.open(f"file://{tmp_path}/neg.npy").open() as file:
            columns = {"negative": Column(default="blurry"), "neg": Column("neg_emb", default=np.load(file))}
        batches = list(Dataset(tensors, media=None, batch_size=2, columns=columns))
        assert sorted((b["negative"][n], b["neg"][n].tolist()) for b, n in rows(batches)) == [
            ("blurry", [2] * 3),
            ("blurry", [7] * 3),
        ]

    def test_filters(self, shards):
        sql = "coalesce(score >= 5, true) AND caption <> '' AND key NOT IN (FROM ignored)"
        sql += " AND shard BETWEEN '00000.tar' AND '00001.tar'"
        assert all_ids(shards.select(sql, tables={"ignored": ["06"]})) == ["shards/05"]

    def test_mean_and_std(self, photos):
        mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
        (batch,), (unit,) = (Dataset(photos.select("n = 0"), size=16, normalize=one) for one in ((mean, std), None))
        expected = (unit["pixels"].permute(0, 2, 3, 1) - torch.tensor(mean)) / torch.tensor(std)
        assert torch.allclose(batch["pixels"].permute(0, 2, 3, 1), expected, atol=1e-5)

    def test_videos(self, tmp_path):
        video = encode_video(grey_frames(30))
        lake, _ = lake_of(tmp_path, {"0.tar": archive({"k.mp4": video, "k.depth.mp4": video, "k.txt": "k"})})
        (batch,) = Dataset(lake.select(), size="32x16", clips=Clips(9), columns=["depth"])
        one = packlake.preprocess(video, size="32x16", clips=Clips(9))
        assert batch["pixels"].shape == (1, 3, 9, 16, 32) and torch.equal(batch["pixels"], batch["depth"])
        assert torch.equal(batch["pixels"][0], one["pixels"])
        assert [int(batch["geometry"][name]) for name in ("resized_height", "top", "start_frame")] == [24, 4, 0]
        segments = frame_numbers(lake.select().repeat(6), Clips(9, window="random"))
        assert len({one[0] for one in segments}) > 2 and all(one == list(range(one[0], one[0] + 9)) for one in segments)

    def test_a_fixed_order_from_an_index(self, shards):
        """S3 and the cache are in tests/lake/test_object_storage.py, which has the server."""
        order = all_ids(shards.select("cls <> 7"))
        first, second = (Loader(Dataset(shards.select("cls <> 7"), size=8, shuffle=False)) for _ in range(2))
        assert ids(islice(first, 8)) == order[:8]
        second.load_state_dict(first.state_dict())
        later = shards.select("SELECT * FROM samples ORDER BY id OFFSET 9")
        assert ids(second) == ids(Dataset(later, size=8, shuffle=False)) == order[8:]


class TestOpenSora:
    def test_patches(self):
        video = torch.arange(60).view(2, 1, 5, 6)
        patches = packlake.patchify(video, 2, layout="TCHW")
        assert patches.flatten(1).tolist() == PARITY["patchify"]["patches"]
        assert torch.equal(packlake.unpatchify(patches, video.shape, layout="TCHW"), video[:, :, :4])

    def test_padding(self, tmp_path):
        states = [torch.ones(1, 2), torch.ones(3, 2)]
        padded, mask = packlake.pad(states)
        assert mask.int().tolist() == [[1, 0, 0], [1, 1, 1]] and padded.sum() == 8
        lake, _ = take(tmp_path, [{"key": len(one), "states": one, "caption": "x"} for one in states], source="s")
        columns = [Column("states", collate="pad")]
        (batch,) = Dataset(lake.select(), media=None, batch_size=2, shuffle=False, columns=columns)
        assert torch.equal(batch["states"], padded) and torch.equal(batch["states_mask"], mask)

    def test_saved_datasets_by_split(self, tmp_path, datasets):  # noqa: F811
        def split(value):
            return datasets.Dataset.from_dict({"latent": np.full((1, 2, 3), value).tolist(), "caption": ["x"]})

        for name, value in (("a", 1.0), ("b", 2.0)):
            datasets.DatasetDict(train=split(value), test=split(9.0)).save_to_disk(tmp_path / name)
        lake, _ = take(tmp_path, [tmp_path / "a", tmp_path / "b"])
        (batch,) = Dataset(lake.select("split = 'train'"), batch_size=4, media=None, columns=["latent"], shuffle=False)
        assert batch["latent"].tolist() == [[[1] * 3] * 2, [[2] * 3] * 2]


@pytest.mark.filterwarnings("ignore:There is no caption")
class TestWebDataset:
    def test_shards(self, shards, tmp_path):
        assert shards.read("shards/11") == jpeg(11) and not list(Path(shards._storage.root).glob("packs/*/*"))
        files = {f"{n}.tar": archive({"k.jpg": jpeg(n)}) for n in range(2)}
        assert all_ids(lake_of(tmp_path, files, key="{shard}/{key}")[0].select()) == ["in/0.tar/k", "in/1.tar/k"]

    def test_members(self, shards):
        (batch,) = Dataset(shards.select("cls = 3"), size="64x48", columns=["cls", "key", "score"])
        assert (batch["caption"], batch["key"], int(batch["cls"]), int(batch["score"])) == (["text 3"], ["03"], 3, 3)
        assert psnr(levels(batch["pixels"][0]), Image.open(io.BytesIO(jpeg(3)))) > 45

    def test_select_and_map(self, shards):
        shout = lambda sample, rng: sample | {"caption": sample["caption"].upper()}  # noqa: E731
        assert captions_of(Dataset(shards.select("score > 10"), size=8, transform=shout)) == ["TEXT 11"]

    def test_shuffling_and_splitting(self, shards):
        shares = [ids(Dataset(shards.select(), size=8, batch_size=2, rank=r, world_size=5)) for r in range(5)]
        together = [name for share in shares for name in share]
        assert together != sorted(together) == all_ids(shards.select())

    def test_resampling_and_mixing(self, shards):
        parts = mix([(shards.select("cls < 4"), 0.8), (shards.select("cls >= 4"), 0.2)], epoch_size=10)
        batches = islice(Loader(Dataset(parts, size=8, batch_size=10), epochs=None), 3)
        assert [int(batch["part"].sum()) for batch in batches] == [2] * 3

    def test_bad_samples(self, tmp_path):
        lake, report = lake_of(tmp_path, {"0.tar": archive({"a.jpg": jpeg(1), "b.jpg": jpeg(2), "c.jpg": b"no"})})
        damage(tmp_path / "lake", "in/a")
        (batch,) = Dataset(lake.select(), size=8, batch_size=2)
        assert "c.jpg" in report.rejected[0].name and batch["failed"].sum() == 1 and batch["id"] == ["in/b"] * 2

    def test_writing(self, cli, shards, tmp_path):
        cli("export", shards._storage.root, tmp_path / "out", "--to", "webdataset")
        with tarfile.open(next((tmp_path / "out").glob("*/*.tar"))) as tar:
            pictures = [tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg")]
        assert pictures == [jpeg(n) for n in range(12)]
