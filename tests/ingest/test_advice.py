"""What a report or an error advises gives the right samples when it is followed."""

import gzip
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import write
from layout_fixtures import archive, datasets, jpeg, png, samples_of  # noqa: F401

from packlake import PacklakeError

CAT = {"media": jpeg(1), "caption": "cat"}


def said_about(source, **options):
    try:
        report = samples_of(source, **options)[1]
    except PacklakeError as error:
        return str(error)
    return " | ".join([*(f"{name}: {reason}" for name, reason in report.rejected + report.skipped), *report.notes])


def values_of(source, **options):
    found, report = samples_of(source, **options)
    assert not (report.rejected or report.skipped or report.captions_without_media)
    return list(found.values())


@pytest.mark.parametrize(
    ("files", "source", "advice", "options", "expected"),
    [
        ({"pics/a.jpg": jpeg(1), "m.csv": "path,text\na.jpg,cat\n"}, "m.csv", "--root", {"root": "pics"}, CAT),
        ({"pics/a.jpg": jpeg(1), "m.csv": "path,text\nD:\\x\\a.jpg,cat\n"}, "m.csv", "--root", {"root": "pics"}, CAT),
        ({"a.depth.png": jpeg(1), "a.txt": "cat"}, "", '"depth.png".*--media', {"media": "depth.png"}, CAT),
        ({"a.jpg": jpeg(1), "m.csv": "foto,text\na.jpg,cat\n"}, "m.csv", "foto.*--media", {"media": "foto"}, CAT),
        (
            {"a.jpg": jpeg(1), "m.tsv": "foto\ttext\na.jpg\tcat, grey, old\n"},
            "m.tsv",
            "it has foto.* text, and --media",
            {"media": "foto"},
            CAT | {"caption": "cat, grey, old"},
        ),
        ({"a.jpg": jpeg(1), "metadata.csv": "foto,text\na.jpg,cat\n"}, "", "foto.*--media", {"media": "foto"}, CAT),
        (
            {"s.zip": archive({"a.jpg": jpeg(1), "metadata.jsonl": {"foto": "a.jpg", "text": "cat"}}, "zip")},
            "",
            "foto.*--media",
            {"media": "foto"},
            CAT,
        ),
        (
            {"s.tar": archive({"a.jpg": jpeg(2), "a.png": png(1)})},
            "",
            '"png" a further column. --media',
            {"media": "png"},
            {"media": png(1), "jpg": jpeg(2)},
        ),
        (
            {"s.tar": archive({"a.depth.png": png(1), "a.txt": "cat"})},
            "",
            '"depth.png".*--media',
            {"media": "depth.png"},
            CAT | {"media": png(1)},
        ),
        (
            {"a.jpg": jpeg(1), "m.csv": "path,text,alt\na.jpg,dog,cat\n"},
            "m.csv",
            "--rename FIELD=caption",
            {"rename": {"alt": "caption"}},
            CAT | {"text": "dog"},
        ),
        (
            {"a.jpg": jpeg(1), "a.txt": "cat", "a.json": {"width": 7}},
            "",
            '"width".*--rename',
            {"rename": {"width": "first_width"}},
            CAT | {"first_width": 7},
        ),
    ],
)
def test_the_option_that_is_advised(tmp_path, monkeypatch, files, source, advice, options, expected):
    monkeypatch.chdir(write(tmp_path, files))
    assert re.search(advice, said_about(tmp_path / source))
    assert values_of(tmp_path / source, **options) == [expected]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.csv", "path,text\na.jpg,cat\n"),
        ("list.tsv", "a.jpg\tcat\n"),
        ("list.jsonl.gz", gzip.compress(b'{"path": "a.jpg", "text": "cat"}')),
        ("list.json", [{"path": "a.jpg", "text": "cat"}]),
        ("list.parquet", None),
    ],
)
def test_a_manifest_that_was_not_read_is_renamed_or_given_instead(tmp_path, name, content):
    write(tmp_path, {"a.jpg": jpeg(1), name: content or ""})
    if content is None:
        pq.write_table(pa.table({"path": ["a.jpg"], "text": ["cat"]}), tmp_path / name)
    new_name = re.search(r"rename it ([\w.]+), or .*instead of the folder", said_about(tmp_path))[1]
    assert values_of(tmp_path / name) == [CAT]
    (tmp_path / name).rename(tmp_path / new_name)
    assert values_of(tmp_path) == [CAT]


def test_the_title_of_a_list_without_a_header_is_removed(tmp_path):
    write(tmp_path, {"a.jpg": jpeg(1), "m.tsv": "My cats\na.jpg\tcat\n", "n.tsv": "a.jpg\tcat\n"})
    assert "remove what stands above a.jpg" in said_about(tmp_path / "m.tsv")
    assert values_of(tmp_path / "n.tsv") == [CAT]


def test_a_coco_file_is_given_instead_of_its_folder(tmp_path):
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "cat"}]}
    write(tmp_path, {"val2017/a.jpg": jpeg(1), "captions_val2017.json": document})
    assert said_about(tmp_path).endswith("instead of the folder, for a lake that does not have that folder yet")
    assert values_of(tmp_path / "captions_val2017.json") == [{"media": jpeg(1), "image_id": 1, "captions": ["cat"]}]


def test_a_caption_without_media_is_renamed_or_given_as_a_list(cli, tmp_path):
    folder = write(tmp_path / "in", {"a.jpg": jpeg(1), "b.txt": "cat", "list.txt": "a.jpg cat\n"})
    said = cli("ingest", tmp_path / "lake", folder, "--dry-run").stdout
    assert re.search(r"b\.txt\n.*list\.txt\n +Name each after its media file.*\n.*give it as the source", said)
    assert values_of(folder / "list.txt") == [CAT]
    (folder / "list.txt").unlink()
    (folder / "b.txt").rename(folder / "a.txt")
    assert values_of(folder) == [CAT]


def test_an_archive_beside_loose_media_is_given_as_a_source(tmp_path):
    write(tmp_path, {"cover.jpg": jpeg(2), "s.tar": archive({"a.jpg": jpeg(1), "a.txt": "cat"})})
    assert re.search(r"s\.tar: .*give it as a source of its own", said_about(tmp_path))
    assert values_of(tmp_path / "s.tar") == [CAT]


@pytest.mark.parametrize(
    ("files", "unclear", "advice", "clear"),
    [
        ({"a.jpg": jpeg(1), "a.png": png(2)}, "a", "give the extension", "a.jpg"),
        (
            {"x.tar": archive({"a.jpg": jpeg(2)}), "y.zip": archive({"a.jpg": jpeg(1)}, "zip")},
            "a.jpg",
            "put the archive's name in front",
            "y.zip/a.jpg",
        ),
    ],
)
def test_a_path_that_could_mean_two_files_is_made_clear(tmp_path, files, unclear, advice, clear):
    write(tmp_path, files | {"m.csv": f"path,text\n{unclear},cat\n", "n.csv": f"path,text\n{clear},cat\n"})
    assert advice in said_about(tmp_path / "m.csv") and values_of(tmp_path / "n.csv") == [CAT]


def test_a_picture_in_a_saved_dataset_is_moved_out(tmp_path, datasets):  # noqa: F811
    datasets.Dataset.from_dict({"image": [jpeg(2)]}).save_to_disk(tmp_path / "in/saved")
    write(tmp_path, {"in/saved/a.jpg": jpeg(1)})
    assert re.search(r"a\.jpg: .*move it out", said_about(tmp_path / "in"))
    (tmp_path / "in/saved/a.jpg").rename(tmp_path / "in/a.jpg")
    assert [values["media"] for values in values_of(tmp_path / "in")] == [jpeg(1), jpeg(2)]
