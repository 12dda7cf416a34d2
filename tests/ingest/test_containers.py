"""A dataset gives the same samples however it is wrapped, and every file of it is accounted for."""

import csv
import gzip
import io
import json
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import write
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_fixtures import archive, jpeg, png, samples_of

from packlake._lake.store.storage import locate

jpeg, png = cache(jpeg), cache(png)
CAPTIONS = st.text(st.sampled_from('ab1 ,;\t\n"é猫'), min_size=1, max_size=8).filter(lambda text: text == text.strip())
SAMPLE = st.fixed_dictionaries(
    {
        "folder": st.sampled_from(["", "train/cat/", "train/dog/", "val/", "some where/"]),
        "stem": st.sampled_from(["007", "a", "café", "photo.v1", "photo.v2", "2023.05.01 beach", "2023.05.02 hills"]),
        "caption": CAPTIONS,
        "score": st.none() | st.sampled_from([0.5, 7.25]),
        "mask": st.sampled_from([None, ".mask.png", "-masklabel.png"]),
        "gzip": st.booleans(),
    }
)
DATASETS = st.lists(SAMPLE, min_size=1, max_size=5, unique_by=lambda sample: (sample["folder"], sample["stem"]))
STRAYS = {"notes.pdf": b"x", "lost.txt": b"no picture", ".hidden.jpg": b"x", "val/model.safetensors": b"x"}


def sheet(records, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([records[0], *(record.values() for record in records)])
    return text.getvalue()


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file)
    return file.getvalue()


def wrappings(dataset, shuffle):
    """Yield each way to keep the dataset: its files, what to give to ingest, and whether STRAYS are among them."""
    media, sidecars, records, held = {}, {}, [], []
    for number, sample in enumerate(dataset):
        stem, caption = sample["folder"] + sample["stem"], sample["caption"].encode()
        mask = sample["mask"] and stem + sample["mask"]
        media |= {f"{stem}.jpg": jpeg(number)} | ({mask: png(number)} if mask else {})
        sidecars |= {f"{stem}.txt.gz": gzip.compress(caption)} if sample["gzip"] else {f"{stem}.txt": caption}
        sidecars |= {f"{stem}.json": {"score": sample["score"]}} if sample["score"] else {}
        fields = {"text": sample["caption"], "score": sample["score"]}
        records.append({"file_name": f"{stem}.jpg", "mask_file_name": mask} | fields)
        held.append({"key": stem, "image": jpeg(number), "mask": mask and png(number)} | fields | implied(sample))
    lines = "".join(json.dumps(record) + "\n" for record in records)
    for files in (media | sidecars | STRAYS, media | {"metadata.jsonl": lines} | STRAYS):
        yield files, "", True
        for kind in ("tar", "tar.gz", "zip"):
            yield {f"all.{kind}": archive(shuffle(list(files.items())), kind)}, "", True
    for kind in ("tar", "tar.gz", "zip"):
        packed = archive(shuffle(list(media.items())), kind)
        yield {f"all.{kind}": packed, "metadata.csv": sheet(records, ",")}, "", False
        yield {f"all.{kind}": packed, "m.jsonl": lines}, "m.jsonl", False
    yield media | {"metadata.parquet": parquet(records)}, "", False
    manifests = {"m.csv": sheet(records, ";"), "m.tsv": sheet(records, "\t"), "m.json": records}
    for name, content in (manifests | {"m.jsonl.gz": gzip.compress(lines.encode())}).items():
        yield media | {name: content}, name, False
    yield {"all.parquet": parquet(held)}, "", False
    yield {}, held, False


def implied(sample):
    split, label, *_ = [*sample["folder"].split("/"), ""]
    return {"split": split, "label": label or None} if split in ("train", "val") else {"split": None, "label": None}


def check_wrappings(dataset, shuffle, stored, **options):
    """`stored` writes files to a new folder, and returns its path or URL."""
    expected = {}
    for number, sample in enumerate(dataset):
        fields = {"media": jpeg(number), "mask": sample["mask"] and png(number)} | implied(sample)
        fields |= {"caption": sample["caption"], "score": sample["score"]}
        expected[sample["folder"] + sample["stem"]] = {name: value for name, value in fields.items() if value}
    for files, source, has_strays in wrappings(dataset, shuffle):
        found, report = samples_of(f"{stored(files)}/{source}" if isinstance(source, str) else source, **options)
        assert {key.removesuffix(".jpg"): fields for key, fields in found.items()} == expected, list(files)
        assert not report.rejected
        named = [*report.captions_without_media, *(name for name, _ in report.skipped)]
        strays = {stray for stray in STRAYS for name in named if name.endswith(f"/{stray}")}
        assert len(named) == len(strays) and strays == (set(STRAYS) if has_strays else set())


@settings(max_examples=8)
@given(dataset=DATASETS, random=st.randoms(use_true_random=True))
def test_every_container_gives_the_same_samples(tmp_path_factory, dataset, random):
    check_wrappings(
        dataset,
        lambda members: random.sample(members, len(members)),
        lambda files: write(tmp_path_factory.mktemp("in"), files),
    )


def test_every_container_gives_the_same_samples_in_a_bucket(tmp_path_factory, s3_url, s3_options):
    def stored(files):
        folder = write(tmp_path_factory.mktemp("in"), files)
        filesystem, top = locate(f"{s3_url}/{folder.name}", s3_options)
        for name in files:
            filesystem.pipe_file(f"{top}/{name}", (folder / name).read_bytes())
        return f"{s3_url}/{folder.name}"

    sample = {"folder": "train/cat/", "stem": "café.v1", "caption": 'a, "b"', "score": 0.5, "mask": ".mask.png"}
    check_wrappings([sample | {"gzip": True}], list, stored, storage_options=s3_options)


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("k.jpg k.txt k.depth.png k.info.json k.long.txt", {}, {"k": "caption caption_long depth info_x"}),
        ("k.input_image k.output_image k.input_prompt", {}, {"k": "caption input_image"}),
        ("k.input_image k.output_image", {"media": "input_image"}, {"k": "output_image"}),
        ("k.jpg k.edges", {"blob": ["edges"]}, {"k": "edges"}),
        ("k.jpg k.outputs.txt", {}, {"k": "caption caption_outputs"}),
        ("k.jpg k.txt k.caption k.cls", {}, {"k": "caption caption_2 cls"}),
        ("k.jpg k.refs.0.png k.refs.1.png k.txt", {}, {"k": "caption refs"}),
        ("k.0.jpg k.1.jpg k.txt", {}, {"k": "1 caption"}),
        ("a.l.jpg a.r.jpg a.txt b.l.jpg b.r.jpg b.txt", {}, {"a": "caption r", "b": "caption r"}),
        ("a.left.jpg a.right.jpg b.left.jpg b.right.jpg", {"media": "left"}, {"a": "right", "b": "right"}),
        ("k.rgb.png k.depth.png k.txt", {}, {"k": "caption depth"}),
        ("1.jan.jpg 1.feb.jpg 2.jan.jpg 3.jan.jpg", {}, dict.fromkeys(["1.feb", "1.jan", "2", "3"], "")),
        ("cat.1.jpg cat.2.jpg dog.1.jpg dog.2.jpg", {}, dict.fromkeys(["cat.1", "cat.2", "dog.1", "dog.2"], "")),
        ("a.jpg a.edited.jpg b.jpg c.jpg", {}, dict.fromkeys(["a", "a.edited", "b", "c"], "")),
        ("a.jpg a.txt a.v2.jpg a.v2.txt", {}, {"a": "caption", "a.v2": "caption"}),
        ("1.jpg 1.png 2.jpg 3.png", {}, dict.fromkeys(["1.jpg", "1.png", "2", "3"], "")),
        ("a.jpg a.jpg.txt a.png a.png.txt", {}, {"a.jpg": "caption", "a.png": "caption"}),
        ("a.jpg a_mask.png", {"attach": {"mask": "{stem}_mask.png"}}, {"a": "mask"}),
        ("a.jpg masks/a.png", {"attach": {"mask": "masks"}}, {"a": "mask"}),
        ("5_cat/a.jpg", {}, {"a": "class_tokens repeats"}),
        ("a.latent.npy a.txt", {}, {"a": "caption latent"}),
        ("a.jpg a.npy b.npy", {}, {"a": "npy"}),
    ],
)
def test_the_rules_of_pairing(tmp_path, kind, names, options, expected):
    contents = {"txt": b"text", "caption": b"more", "input_prompt": b"text", "json": b'{"x": 1}', "cls": b"3"}
    contents["npy"] = b"\x93NUMPY"
    files = {name: contents.get(name.rpartition(".")[2], jpeg(1)) for name in names.split()}
    folder = write(tmp_path, files if kind == "folder" else {f"all.{kind}": archive(files, kind)})
    found, report = samples_of(folder, **options)
    columns = {key.rpartition("/")[2]: " ".join(sorted(fields.keys() - {"media"})) for key, fields in found.items()}
    assert sorted(columns.values()) == sorted(expected.values()) and not report.rejected
    assert kind == "folder" or columns == expected  # in a folder, a key is the whole name of the media
