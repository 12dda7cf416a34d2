import json

import pytest
from fixtures import column, write
from layout_fixtures import archive, jpeg, samples_of

import packlake

DOCUMENT = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "width": 1},
        {"id": 2, "file_name": "b.jpg"},
        {"id": 3, "file_name": "c.jpg"},
    ],
    "annotations": [{"image_id": n, "caption": text} for n, text in [(1, "one "), (1, "two\n"), (9, "lost")]],
}


@pytest.mark.parametrize("folder", ["val2017", "images/val2017", "annotations/val2017", "images", "annotations"])
def test_images_are_found_and_every_input_is_accounted_for(tmp_path, folder):
    write(tmp_path, {"annotations/captions_val2017.json": DOCUMENT, f"{folder}/a.jpg": 1, f"{folder}/b.jpg": 2})
    report = packlake.ingest(tmp_path / "lake", tmp_path / "annotations/captions_val2017.json")
    assert column(packlake.open(tmp_path / "lake"), "captions", "id") == {
        "captions_val2017/a.jpg": ["one", "two"],
        "captions_val2017/b.jpg": None,
    }
    assert report.rejected[0].name.endswith("c.jpg") and report.without_caption == 1
    assert "image_id 9" in report.captions_without_media[0]


@pytest.mark.parametrize(("kind", "inside"), [("zip", "val2017/"), ("tar.gz", "")])
def test_the_images_may_still_be_in_their_archive(tmp_path, kind, inside):
    packed = archive({f"{inside}b.jpg": jpeg(2), f"{inside}a.jpg": jpeg(1), f"{inside}c.jpg": jpeg(3)}, kind)
    write(tmp_path, {"annotations/captions_val2017.json": DOCUMENT, f"val2017.{kind}": packed})
    found, _ = samples_of(tmp_path / "annotations/captions_val2017.json")
    assert found["a.jpg"] == {"media": jpeg(1), "captions": ["one", "two"], "image_id": 1} and len(found) == 3


def test_root_names_the_folder(tmp_path):
    write(tmp_path, {"captions.json": DOCUMENT, "elsewhere/a.jpg": 1})
    with pytest.raises(packlake.PacklakeError, match="--root"):
        packlake.ingest(tmp_path / "lake", tmp_path / "captions.json")
    assert packlake.ingest(tmp_path / "lake", tmp_path / "captions.json", root=tmp_path / "elsewhere").added == 1


def test_a_file_of_boxes_is_refused(tmp_path):
    write(tmp_path, {"instances.json": DOCUMENT | {"annotations": [{"image_id": 1, "bbox": [1, 2, 3, 4]}]}})
    with pytest.raises(packlake.PacklakeError, match="caption"):
        packlake.ingest(tmp_path / "lake", tmp_path / "instances.json")


def test_real_coco(data_dir, tmp_path):
    manifest = data_dir / "photos/coco/annotations/captions_val2017.json"
    assert packlake.ingest(tmp_path / "lake", manifest).added == 20
    expected = {}
    for note in json.loads(manifest.read_text())["annotations"]:
        expected.setdefault(note["image_id"], []).append(note["caption"].strip())
    assert column(packlake.open(tmp_path / "lake"), "captions", "image_id") == expected
