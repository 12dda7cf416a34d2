import codecs
import re

import pytest
import torch
from batches import ids, plain
from fixtures import AWKWARD, ROOT, photo_lake, write

import packlake
from packlake import Buckets, Captions, Clips, Column, Dataset, PacklakeError, mix


@pytest.fixture
def recipe(photos, tmp_path):
    """Writes a recipe beside a link to the lake."""
    (tmp_path / "lake").symlink_to(photos._storage.root)
    return lambda text, lake='lake = "lake"\n': write(tmp_path, {"r.toml": lake + text}) / "r.toml"


def same(ours, reference):
    assert len(reference) and plain(list(ours)) == plain(list(reference))


def test_it_gives_the_batches_of_the_same_python(photos, recipe, tmp_path):
    write(tmp_path, {"lists/bad.csv": "id\nphotos/003.jpg\n"})
    path = recipe("""
        sql = "n < 20 AND id NOT IN (FROM bad) AND id NOT IN (FROM worse)"
        tables = {bad = "lists/bad.csv", worse = ["photos/004.jpg"]}
        repeat = 2
        batch_size = 3
        crop = "random"
        flip = true
        dtype = "bfloat16"
        normalize = [[0.1, 0.2, 0.3], 0.5]
        background = [1, 2, 3]
        seed = 5
        remainder = "pad"
        buckets = {size = 32, step = 8, upscale = false}
        clips = {frames = [1, 5], window = "uniform", count = 2}
        [captions]
        weights = {caption = 1, caption_long = 3}
        prefix_rate = 0.5
        prefix_max_words = {caption_long = false}
        [columns]
        number = "n"
        negative = {default = "blurry"}
        listed = {name = "score", collate = "list"}
    """)
    reference = Dataset(
        photos.select("n < 20 AND n NOT IN (3, 4)").repeat(2),
        batch_size=3,
        crop="random",
        flip=True,
        dtype=torch.bfloat16,
        normalize=((0.1, 0.2, 0.3), 0.5),
        seed=5,
        remainder="pad",
        size=Buckets(32, step=8, upscale=False),
        clips=Clips([1, 5], window="uniform", count=2),
        captions=Captions({"caption": 1, "caption_long": 3}, prefix_rate=0.5, prefix_max_words={"caption_long": None}),
        columns={"number": "n", "negative": Column(default="blurry"), "listed": Column("score", collate="list")},
    )
    same(Dataset.from_config(path), reference)


def test_a_mix_across_lakes_and_versions(photos, recipe, tmp_path):
    other = photo_lake(tmp_path / "other", 4, name="more")
    other.tag("first")
    photo_lake(tmp_path / "other", 4, first=4, name="more")
    write(tmp_path, {"low.sql": "SELECT * FROM samples WHERE n < 9"})
    path = recipe(f"""
        version = {photos.version}
        size = 16
        batch_size = 2
        epoch_size = 12
        [[mix]]
        sql = "low.sql"
        weight = 2
        [[mix]]
        lake = 'other\\lake'
        version = "first"
        weight = 1
        buckets = 32
        flip = true
        captions = "caption_long"
    """)
    first = packlake.open(tmp_path / "other/lake", version="first").select()
    parts = [(photos.select("n < 9"), 2), (first.options(size=Buckets(32), flip=True, captions="caption_long"), 1)]
    same(Dataset.from_config(path), Dataset(mix(parts, epoch_size=12), size=16, batch_size=2))
    assert {batch["pixels"].shape[2:] for batch in Dataset.from_config(path, size=8)} == {(8, 8)}


def test_settings_add_and_replace(photos, recipe):
    path = recipe("buckets = 32\nsql = 'n < 5'\nnormalize = false\nbatch_size = false")
    added = {"size": 8, "transform": lambda sample, rng: sample | {"extra": 1}}
    reference = Dataset(photos.select("n > 35"), normalize=None, batch_size=None, **added)
    same(Dataset.from_config(path, sql="n > 35", **added), reference)
    with pytest.raises(PacklakeError, match=r'"sise" is not a setting. Did you mean "size"'):
        Dataset.from_config(path, sise=8)


def fullest(dataset):
    found = {}
    for batch in dataset:
        name = "{1}x{0}".format(*batch["pixels"].shape[2:])
        found[name] = max(found.get(name, 0), len(batch["id"]))
    return found


def test_a_batch_size_per_bucket(recipe):
    sizes = "buckets = ['40x24', '24x40', 16]\n[batch_size]\n"
    by_name = Dataset.from_config(recipe(sizes + "'40x24x9' = 1\n40x24 = 5\n'*x40x1' = 3\ndefault = 2"))
    assert fullest(by_name) == {"40x24": 5, "24x40": 3, "16x16": 2}
    by_pixels = Dataset.from_config(recipe(sizes + "pixels = 900\n24x40 = 4"))
    assert fullest(by_pixels) == {"40x24": 1, "24x40": 4, "16x16": 3}


def test_a_batch_size_per_part(recipe):
    path = recipe("""
        batch_size = 6
        mix = [
            {sql = "n < 10", size = 8, batch_size = 5},
            {sql = "n >= 10 AND n < 20", size = 8, batch_size = 3},
            {sql = "n >= 20 AND n < 30", size = 16, batch_size = 4},
            {sql = "n >= 30", size = 24},
        ]
    """)
    dataset = Dataset.from_config(path)
    assert fullest(dataset) == {"8x8": 3, "16x16": 4, "24x24": 6} and len(set(ids(dataset))) == 40
    assert set(fullest(Dataset.from_config(path, batch_size=2)).values()) == {2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size = 8\nwhere = 'true'", "where: .*called sql"),
        ("size = 8\nbatchsize = 2", 'batchsize: .*Did you mean "batch_size"'),
        ("size = 8\n[captions]\ndropuot = 0.1", 'captions.dropuot: .*Did you mean "dropout"'),
        ("size = 8\n[captions]\nbatch_size = 1", "captions.batch_size: .*belongs at the top"),
        ("size = 8\n[[mix]]\n[[mix]]\nwieght = 1", r'mix\[1\].wieght: .*Did you mean "weight"'),
        ("size = 8\n[[mix]]\nweight = 1\n[[mix]]", r"mix\[1\].weight: Give every part"),
        ("size = 8\n[[mix]]\nclips = {frames = 0}", r"mix\[0\].clips: A clip length"),
        ("size = 8\n[mix]\nweight = 1", r"mix: .*\[\[mix\]\]"),
        ("size = 8\nsql = 'true'\n[[mix]]", "sql: In a mix"),
        ("size = 8\n[clips]\nfps = 2", "clips.frames: This key is needed"),
        ("size = 8\ncaptions = {prefixes = 3}", "captions: A value is of the wrong kind"),
        ("size = 8\ncolumns.a = {name = 'n', colate = 'list'}", 'columns.a.colate: .*"collate"'),
        ("size = 8\ncolumns = 3", "columns: Give a list"),
        ("size = 8\nsql = 'scor > 1'", "sql: .*scor"),
        ("size = 8\nsql = 'gone.sql'", "sql: .*gone.sql cannot be read"),
        ("size = 8\ntables.t = 'gone.csv'", "tables.t: .*gone.csv"),
        ("size = 8\nrepeat = 'm'", "repeat: .*no column"),
        ("size = 8\nversion = 99", "version: "),
        ("size = 8\ndtype = 'float64'", "dtype: .*bfloat16"),
        ("size = 8\nseed = false", "seed: .*whole number"),
        ("size = 8\nshuffle = 'no'", "shuffle: "),
        ("size = 8\ntransform = 'mine.py'", "transform: .*from_config"),
        ("size = 8\nbatch_size = {defualt = 1}", 'batch_size.defualt: .*"default"'),
        ("size = 8\nbatch_size = {9x9 = 1}", "batch_size: No key fits the bucket 8x8"),
        ("size = 8\nbuckets = 8", "buckets: This replaces size"),
        ("size = [832, 480]", 'size: .*"832x480"'),
        ("size = {step = 8}", "size: Aspect buckets"),
        ("", "size: Pictures need a size"),
        ("[[datasets]]", "packlake convert"),
        ("size = 832x480", "line 2.*Text goes in quotes"),
        ("flip = True", "true and false"),
        ("media = None", "write false"),
        ("crop = “random”", "straight quotes"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:40],
)
def test_an_error_names_the_file_and_the_key(recipe, text, expected):
    with pytest.raises(PacklakeError, match=rf"r\.toml.*{expected}"):
        Dataset.from_config(recipe(text))


@pytest.mark.parametrize(
    ("lake", "expected"),
    [
        (r'lake = "C:\Users\me"', "single quotes"),
        (r'lake = "data\new"', "lake: .*single quotes"),
        (r"lake = 'C:\data'", "lake: .*path on Windows"),
        ("lake = 'gone'", "lake: .*gone"),
        ("", "lake: This key is needed"),
    ],
)
def test_a_wrong_lake(recipe, lake, expected):
    with pytest.raises(PacklakeError, match=rf"r\.toml.*{expected}"):
        Dataset.from_config(recipe("\nsize = 8", lake))


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_files_as_editors_save_them(recipe, mark, encoding):
    path = recipe("size = 8\nsql = 'n = 1'\ncaptions.trigger = 'café'\n")
    path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    assert [batch["caption"] for batch in Dataset.from_config(path)] == [["café, short 1"]]


def test_what_is_no_recipe(tmp_path):
    write(tmp_path, {"big.toml": "#" * (5 << 20), "photo.toml": 1})
    for name, expected in (("gone", "No such file"), ("big", "larger than 4 MiB"), ("photo", "UTF-8")):
        with pytest.raises(PacklakeError, match=f"{name}.toml cannot be read: .*{expected}"):
            Dataset.from_config(tmp_path / f"{name}.toml")


@pytest.mark.filterwarnings("ignore:Each epoch leaves out")
def test_the_recipes_of_the_manual(tmp_path, monkeypatch):
    lake = photo_lake(tmp_path, 8)
    packlake.ingest(
        tmp_path / "lake", [{"video": AWKWARD / "videos/exactly_89_frames.mp4", "caption": "v"}], source="v"
    )
    lake.annotate(set={"aesthetic": "score"})
    page = (ROOT / "docs/guides/train/recipes.md").read_text()
    texts, (python,) = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("toml", "python"))
    samples = [Dataset.from_config(write(tmp_path, {"r.toml": text}) / "r.toml").explain().samples for text in texts]
    assert samples == [3, 1000, 9]
    monkeypatch.chdir(write(tmp_path, {"recipe.toml": texts[0]}))
    exec(python, names := {"packlake": packlake})
    assert len(ids(names["dataset"])) == 3
