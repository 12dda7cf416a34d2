import json
from collections import Counter

import numpy as np
import pytest
import torch
from batches import rows
from fixtures import PARITY, encoded, picture, write
from video_fixtures import encode_video, grey_frames, grey_number

import packlake
from packlake import Dataset
from packlake._convert import sd_scripts
from packlake._convert.sd_buckets import SdBucketing


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    """Writes the files and the trainer's file, and converts it."""
    monkeypatch.chdir(tmp_path)

    def run(config, files, *flags, code=0):
        write(tmp_path, files | {"dataset.toml": config})
        return cli("convert", "lake", "dataset.toml", *flags, code=code).output

    return run


def epoch(number=0):
    dataset = Dataset.from_config("recipe.toml", dtype=torch.uint8)
    dataset.set_epoch(number)
    return rows(list(dataset))


def uses(number=0):
    """(id, caption, size) → how often."""
    return Counter((b["id"][n], b["caption"][n], "{1}x{0}".format(*b["pixels"].shape[-2:])) for b, n in epoch(number))


def photo(width, height):
    return encoded(picture(width, width, height))


def test_musubi_images(convert):
    files = {"a/wide.jpg": photo(1600, 900), "a/wide.cap": "wide\nsecond line", "a/wide.txt": "not this"}
    files |= {"a/small.JPG": photo(100, 70), "a/small.cap": "small", "a/bare.jpg": 1, "a/in/deep.jpg": 2}
    files |= {"a/in/deep.cap": "deep", "a/broken.jpg": "", "a/broken.cap": "broken"}
    output = convert(
        """
        [general]
        caption_extension = ".cap"
        enable_bucket = true
        num_repeats = 2
        [[datasets]]
        image_directory = "a"
        bucket_no_upscale = true
        cache_directory = "cache"
        fp_1f_no_post = false
        [[datasets]]
        image_directory = "./a/"
        resolution = [48, 32]
        enable_bucket = false
        num_repeats = 1
        batch_size = 2
        num_repaets = 5
        """,
        files,
    )
    wide, small = ("a/wide.jpg", "wide\nsecond line"), ("a/small.JPG", "small")
    assert uses() == {(*wide, "960x544"): 2, (*small, "96x64"): 2, (*wide, "48x32"): 1, (*small, "48x32"): 1}
    assert "6 samples in 3 buckets, 5 steps" in output
    assert "Not carried over (2)" in output and "datasets[0].cache_directory: " in output
    assert 'datasets[1].num_repaets: It is not known, or does not apply here. Did you mean "num_repeats"?' in output
    assert "none without a .cap file: bare.jpg" in output and "broken.jpg: the file is empty" in output
    assert packlake.open("lake").sql("FROM samples").columns[-1] == "captions"  # no column of the conversion's own


@pytest.fixture(scope="module")
def videos():
    files = {f"v/{count}.mp4": encode_video(grey_frames(count, 16, 16), fps=32) for count in (12, 40)}
    return files | {f"v/{count}.txt": "clip" for count in (12, 40)}


def windows():
    return sorted([b["id"][n], grey_number(b["pixels"][n, :, 0].numpy()), b["pixels"].shape[2]] for b, n in epoch())


@pytest.mark.filterwarnings("ignore:Each epoch leaves out")
@pytest.mark.parametrize("window", ["head", "chunk", "slide", "uniform"])
def test_musubi_windows(convert, videos, window):
    keys = f"frame_extraction = '{window}'\ntarget_frames = [5, 16, 25]\nframe_stride = 10\nframe_sample = 4"
    output = convert(f"[[datasets]]\nvideo_directory = 'v'\nresolution = 16\n{keys}", videos)
    cases = [case for case in PARITY["windows"] if case["window"] == window and case["video_frames"] < 100]
    assert windows() == sorted([f"v/{c['video_frames']}.mp4", *pair] for c in cases for pair in c["start_and_length"])
    assert "Differs" not in output and "Not carried" not in output


def test_musubi_source_fps(convert, videos):
    config = "[[datasets]]\nvideo_directory = 'v'\nresolution = 16\nframe_extraction = 'full'\nmax_frames = 15\n"
    assert "--fps" in convert(config + "source_fps = 32.0", videos, code=1)
    assert "Differs" not in convert(config + "source_fps = 32.0", {}, "--fps", 16)
    assert windows() == [["v/12.mp4", 0, 5], ["v/40.mp4", 0, 13]]
    assert all(grey_number(b["pixels"][n, :, 3].numpy()) == 6 for b, n in epoch())
    output = convert(config + "source_fps = 60.0", {}, "--fps", 16, "--overwrite")
    assert "by their timestamps" in output and "windows differ for 2 videos" in output


def test_musubi_jsonl_with_controls_frame_folders_and_images(convert, videos, tmp_path):
    files = videos | {f"frames/{n}.png": encoded(picture(n, 16, 16), "png") for n in range(5)} | {"i/a.jpg": 1}
    lines = [
        {"video_path": "v/12.mp4", "control_path": str(tmp_path / "v/40.mp4"), "caption": "file", "rating": 3},
        {"video_path": "..\\frames", "control_path": "frames", "caption": "folder"},
    ]
    files |= {"lists/v.jsonl": "\ufeff" + "\r\n".join(map(json.dumps, lines)), "i/a.txt": "image"}
    config = "general.resolution = 16\ndatasets = [{video_jsonl_file = 'lists/v.jsonl', target_frames = [5]}, "
    convert(config + "{image_directory = 'i'}]", files)
    found = {batch["caption"][n]: (batch["pixels"][n], batch["control"][n]) for batch, n in epoch()}
    assert found.keys() == {"file", "folder", "image"} and found["image"][1] is None
    assert [grey_number(frame.numpy()) for frame in found["file"][1].unbind(1)] == list(range(5))
    for clip in found["folder"]:
        assert np.array_equal(clip.permute(1, 2, 3, 0), [np.asarray(picture(n, 16, 16)) for n in range(5)])
    assert packlake.open("lake").sql("SELECT max(rating) FROM samples").item() == 3


def test_musubi_numbered_controls(convert):
    files = {"i/a.jpg": 1, "i/a_1.jpg": 2, "i/b.jpg": 3} | {f"i/{name}.txt": name for name in ("a", "a_1", "b")}
    files |= {"c/a_10.png": photo(30, 10), "c/a_0002.png": photo(20, 10), "c/a_1.png": photo(40, 10)}
    config = "[[datasets]]\nimage_directory = 'i'\ncontrol_directory = 'c'\nresolution = 16\n"
    assert "no control of that name: b.jpg" in convert(config + "no_resize_control = true", files)
    widths = {batch["caption"][n]: [one.shape[-1] for one in batch["controls"][n]] for batch, n in epoch()}
    assert widths == {"a": [20, 30], "a_1": [40]}
    assert "For 2 samples a control of another shape is stretched" in convert(config, {}, "--overwrite")


def test_sd_scripts_adds_the_dot_of_a_caption_extension(convert):
    subset = "{image_dir = 'i', caption_extension = 'txt', class_tokens = 'not this'}"
    convert(f"[[datasets]]\nresolution = 16\nsubsets = [{subset}]", {"i/a.jpg": 1, "i/a.txt": "its own"})
    assert list(uses()) == [("i/a.jpg", "its own", "16x16")]


def test_the_file_before_the_lake_is_told(cli):
    assert "packlake convert lake d.toml" in cli("convert", "d.toml", "lake", code=2).stderr


def test_sd_scripts_inheritance_class_tokens_and_regularisation(convert):
    files = {"10_x/a.jpg": 1, "10_x/a.txt": "a, b, c\nignored", "10_x/b.jpg": 2, "more/10_x/c.jpg": 3}
    files |= {"reg/1.jpg": 4, "reg/2.jpg": 5, "off/d.jpg": 6}
    output = convert(
        """
        [general]
        caption_extension = ".txt"
        num_repeats = 9
        color_aug = true
        [[datasets]]
        resolution = 16
        num_repeats = 3
        subsets = [
            {image_dir = "10_x", class_tokens = "sks dog", caption_prefix = "it's,", caption_suffix = "end"},
            {image_dir = "more/10_x", class_tokens = "cat", num_repeats = 2},
            {image_dir = "10_x"},
            {image_dir = "off", num_repeats = 0},
            {image_dir = "reg", class_tokens = "dog", is_reg = true, num_repeats = 1},
        ]
        """,
        files,
    )
    assert {(name, caption): count for (name, caption, _), count in uses().items()} == {
        ("10_x/a.jpg", "it's, a, b, c end"): 3,
        ("10_x/b.jpg", "it's, sks dog end"): 3,
        ("more_10_x/c.jpg", "cat"): 2,
        ("reg/1.jpg", "dog"): 4,
        ("reg/2.jpg", "dog"): 4,
    }
    assert all(batch["is_reg"][n] == batch["id"][n].startswith("reg/") for batch, n in epoch())
    assert "general.color_aug: " in output and "subsets[2]: It repeats an earlier subset" in output


def test_sd_scripts_regularisation_images_take_turns(convert):
    files = {"a/1.jpg": 1, "a/2.jpg": 2} | {f"reg/{n}.jpg": n for n in range(6)}
    subsets = "[{image_dir = 'a'}, {image_dir = 'reg', is_reg = true}]"
    assert "take turns" in convert(f"[[datasets]]\nresolution = 16\nclass_tokens = 'x'\nsubsets = {subsets}", files)
    assert [uses(n).total() for n in range(3)] == [4] * 3 and len(uses(0) + uses(1) + uses(2)) == 8


def test_sd_scripts_metadata_and_caption_options(convert):
    metadata = {"a": {"caption": "one {x|y}\ntwo", "tags": "t;;;u"}, "b.jpg": {"tags": "only"}, "gone": {}}
    output = convert(
        """
        [[datasets]]
        resolution = [16, 8]
        [[datasets.subsets]]
        metadata_file = "meta.json"
        image_dir = "i"
        num_repeats = 40
        enable_wildcard = true
        secondary_separator = ";;;"
        caption_prefix = "P"
        [[datasets.subsets]]
        metadata_file = "meta.jsonl"
        num_repeats = 60
        shuffle_caption = true
        keep_tokens = 1
        caption_dropout_rate = 0.2
        flip_aug = true
        """,
        {"i/a.png": 1, "i/b.jpg": 2, "meta.json": metadata}
        | {"meta.jsonl": json.dumps({"image_path": "i/b.jpg", "caption": "k, m", "tags": "n"})},
    )
    captions = {caption for _, caption, _ in uses()}
    assert captions == {"P one x,t,u", "P one y,t,u", "P two,t,u", "P only", "k, m, n", "k, n, m", ""}
    assert {int(batch["part"][n]) for batch, n in epoch() if batch["geometry"]["flipped"][n]} == {1}
    assert "Rejected (1)" in output and "i/gone" in output


def test_the_buckets_of_sd_scripts():
    """SDXL's well-known sizes; without upscaling, the sizes that its rounding gives."""
    fixed, own = (SdBucketing((1024, 1024), 64, 256, 2048, upscale) for upscale in (True, False))
    photos = [(3000, 2000), (1920, 1080), (1500, 2000), (700, 700)]
    assert [fixed.bucket(*size) for size in photos] == [(1216, 832), (1344, 768), (896, 1152), (1024, 1024)]
    assert [own.bucket(*size) for size in photos] == [(1216, 832), (1344, 768), (832, 1088), (640, 640)]


@pytest.mark.parametrize("upscale", [True, False])
def test_sd_scripts_buckets_are_given_or_the_difference_is_told(convert, monkeypatch, upscale):
    sizes = [(width, 40) for width in range(17, 120, 6)] + [(113, 100), (20, 20), (9, 9)]
    keys = f"bucket_no_upscale = {str(not upscale).lower()}\nbucket_reso_steps = 8\nmin_bucket_reso = 16"
    config = f"[[datasets]]\nresolution = 32\nenable_bucket = true\nskip_image_resolution = 9\n{keys}\n"
    config += "subsets = [{image_dir = 'i', class_tokens = 'x'}]"
    assert "Differs" not in convert(config, {f"i/{w}x{h}.jpg": photo(w, h) for w, h in sizes})
    theirs = SdBucketing((32, 32), 8, 16, 1024, upscale)
    expected = Counter((f"i/{w}x{h}.jpg", "x", "{}x{}".format(*theirs.bucket(w, h))) for w, h in sizes[:-1])
    assert uses() == expected
    monkeypatch.setattr(sd_scripts, "_MOST_PINNED_SIZES", 0)
    output = convert(config, {}, "--overwrite")
    assert f"The bucket differs for {(uses() - expected).total()} of 20 images" in output


SIMPLE = "[[datasets]]\nresolution = 16\nimage_directory = 'i'"
ONE = {"i/a.jpg": 1, "i/a.txt": "a"}


def test_datasets_that_share_a_bucket_are_told(convert):
    both = SIMPLE + "\nbatch_size = 2\n" + SIMPLE
    assert "share a bucket" in convert(both, ONE)
    assert "Differs" not in convert(both.replace("16", "32", 1), {}, "--overwrite")


def test_nothing_is_overwritten_unasked(convert, tmp_path):
    assert "recipe.toml exists" in convert(SIMPLE, ONE | {"recipe.toml": "mine"}, code=1)
    assert "trainer's own file" in convert(SIMPLE, {}, "--out", "dataset.toml", "--overwrite", code=1)
    assert "no recipe that convert wrote" in convert(SIMPLE, {}, "--overwrite", code=1)
    assert (tmp_path / "recipe.toml").read_text() == "mine" and not (tmp_path / "lake").exists()
    (tmp_path / "recipe.toml").unlink()
    convert(SIMPLE, {"i/b.jpg": 2, "i/b.txt": "b"}, "--out", "i/recipe.toml")
    assert len(Dataset.from_config("i/recipe.toml")) == 2
    assert "already has samples from i" in convert(SIMPLE, {}, "--out", "other.toml", code=1)
    (tmp_path / "i/b.jpg").unlink()
    assert "1 updated, 0 unchanged, 1 pruned" in convert(SIMPLE, {"i/a.txt": "edited"}, "--overwrite")
    assert "--overwrite to replace" in convert(SIMPLE, {}, code=1)
    convert(SIMPLE, {}, "--overwrite")
    assert uses() == {("i/a.jpg", "edited", "16x16"): 1}


def test_samples_that_the_lake_already_had_are_told(convert, tmp_path):
    packlake.ingest("lake", write(tmp_path / "old/i", {"z.jpg": 3, "z.txt": "z"}))
    assert "also gets 1 sample that the lake had" in convert(SIMPLE, ONE, "--overwrite")


def test_data_that_has_moved_from_windows(convert):
    config = SIMPLE.replace("'i'", r"'C:\train\i'")
    assert "datasets[0].image_directory: There is no folder" in convert(config, ONE, code=1)
    assert "1 added" in convert(config, {}, "--root", ".")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("lake = 'lake'", "no [[datasets]]"),
        ("[[datasets]]\nresolution = 16", "datasets[0]: A dataset needs exactly one"),
        (SIMPLE + "\nnum_repeats = '2'", "datasets[0].num_repeats: This must be a whole number"),
        (SIMPLE + "\ncaption_extension = '.cap'", "no file that the trainer would use. 1 file of"),
        (SIMPLE + "\ncaption_extension = '/x'", "no file that the trainer would use"),
        ("general.batch_size = 0\n" + SIMPLE, "general.batch_size: "),
        ('[[datasets]]\nimage_directory = "data\\new"', "single quotes"),
        ("[[datasets]]\nvideo_directory = 'i'", "target_frames: A video dataset needs this"),
        ("[[datasets]]\nimage_jsonl_file = 'i/a.txt'", "a.txt, line 1 cannot be read"),
        ("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'i'", "resolution: Add the resolution"),
        ("[[datasets]]\nresolution = 2048\nenable_bucket = true\nsubsets = [{}]", "max_bucket_reso: 1024 does not go"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_written(convert, tmp_path, config, expected):
    assert expected in convert(config, ONE, code=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dataset.toml", "i"]


def test_a_converted_folder_is_the_same_source_for_ingest(convert):
    convert(
        '[[datasets]]\nimage_directory = "photos"\ncaption_extension = ".txt"', {"photos/a.jpg": 1, "photos/a.txt": "a"}
    )
    report = packlake.ingest("lake", "photos")
    assert (report.added, report.updated + report.unchanged, report.missing) == (0, 1, 0)


def test_the_python_call_reports_what_the_command_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = "[[datasets]]\nimage_directory = 'a'\ncaption_extension = '.txt'\nresolution = 64\ncolour = 1\n"
    write(tmp_path, {"dataset.toml": config, "a/bad.jpg": b"", "a/bad.txt": "bad"})
    with pytest.raises(packlake.PacklakeError, match=r"gives no samples.*Rejected: .*bad.jpg"):
        packlake.convert("lake", "dataset.toml")
    write(tmp_path, {"a/one.jpg": 1, "a/one.txt": "one"})
    report = packlake.convert(tmp_path / "lake", "dataset.toml")
    assert (report.trainer, report.ingested["a"].added, len(report.not_carried)) == ("musubi-tuner", 1, 1)
    assert [batch["caption"] for batch in Dataset.from_config(report.recipe)] == [["one"]]
