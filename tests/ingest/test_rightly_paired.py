"""Inputs in which a sample could lose its caption, get another's files, or go in twice."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from fixtures import write
from layout_fixtures import blob, jpeg, reasons, rows, samples_of, take
from video_fixtures import encode_video, grey_frames

import packlake
from packlake._ingest.layouts.folders import registry
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import TableRow
from packlake._ingest.layouts.rows.row_reader import RowReader


def test_the_ranges_of_a_row_keep_their_own_tensors_of_one_size(tmp_path):
    from safetensors.numpy import load

    video, tensors = encode_video(grey_frames(24)), [np.full(4, number, np.float32) for number in range(3)]
    row = {"video": video, "ranges": [[0, 0.3], [0.3, 0.6]], "latent": tensors[:2], "refs": tensors}
    lake, _ = take(tmp_path, [row], source="in", ranges="ranges")
    stored = [[latent, *refs] for latent, refs in rows(lake, "latent, refs")]
    numbers = [[next(iter(load(blob(lake, locator)).values()))[0] for locator in sample] for sample in stored]
    assert numbers == [[0, 0, 1, 2], [1, 0, 1, 2]]


def test_the_ranges_of_a_row_keep_their_own_videos(tmp_path):
    videos = [encode_video(grey_frames(count)) for count in (24, 30)]
    row = {"id": "a", "video": videos, "ranges": [[0, 0.3], [0.3, 0.6]]}
    lake, _ = take(tmp_path, [row], source="in", ranges="ranges")
    assert [size for (size,) in rows(lake, "media.size")] == list(map(len, videos))


def test_captions_that_a_table_holds_as_bytes_are_all_kept():
    found, _ = samples_of(pa.table({"id": ["a"], "image": [jpeg(1)], "text": [b"alt"], "caption": [b"a cat"]}))
    assert (found["a"]["caption"], found["a"]["text"]) == ("a cat", "alt")
    repeated = {"id": ["a", "a"], "image": [jpeg(1)] * 2, "txt": [b"a cat", b"a pet"]}
    assert samples_of(pa.table(repeated))[0]["a"]["captions"] == ["a cat", "a pet"]


def test_rows_of_one_picture_whose_json_differs_get_a_remark(tmp_path):
    table = pa.table({"id": ["a", "a"], "image": [jpeg(1)] * 2, "json": [b'{"text": "a cat"}', b'{"text": "a pet"}']})
    lake, report = take(tmp_path, table, source="in")
    assert rows(lake, "caption") == [("a cat",)] and 'rows differ in "json"' in report.remarks[0].reason


def test_prompts_that_are_not_paired_with_their_list_are_reported(tmp_path):
    files = {"a.jpg": 1, "b.jpg": 2, "images.txt": "a.jpg 0\nb.jpg 1\n", "prompt.txt": "a cat\na dog\n"}
    found, report = samples_of(write(tmp_path, files))
    assert len(found) == 2 and report.captions_without_media == [str(tmp_path / "prompt.txt")]


@pytest.mark.parametrize("folder", ["images/", ""])
def test_coco_takes_the_pictures_beside_it_before_those_of_the_folder_above(tmp_path, folder):
    document = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": "a cat"}]}
    write(tmp_path, {"pets/captions.json": document, f"pets/{folder}1.jpg": 1, "images/1.jpg": 2})
    assert samples_of(tmp_path / "pets/captions.json")[0]["1.jpg"]["media"] == jpeg(1)


@pytest.mark.parametrize(("link", "target", "given"), [("alias", "real", "alias"), ("in/images", "real/images", "in")])
def test_a_manifest_may_name_its_pictures_past_a_symbolic_link(tmp_path, link, target, given):
    real = write(tmp_path / "real/images", {"a.jpg": 1, "control.jpg": 2, "unlisted.jpg": 3})
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / target)
    row = {"file_name": str(real / "a.jpg"), "control_path": str(real / "control.jpg"), "text": "a cat"}
    found, _ = samples_of(write(tmp_path / given, {"metadata.jsonl": json.dumps(row)}))
    samples = [(sample["media"], sample.get("control"), sample.get("caption")) for sample in found.values()]
    assert samples == [(jpeg(1), jpeg(2), "a cat"), (jpeg(3), None, None)]


def test_a_sample_whose_file_was_gzipped_goes_on_into_another_lake(tmp_path):
    take(tmp_path, write(tmp_path / "in", {"a.jpg.gz": gzip.compress(jpeg(1))}))
    report = packlake.ingest(tmp_path / "second", tmp_path / "lake")
    assert not reasons(report) and packlake.open(tmp_path / "second").read("in/a.jpg.gz") == jpeg(1)


def test_a_folder_layout_is_two_functions_and_an_entry_in_a_list(tmp_path, monkeypatch):
    def items(listing, scan):
        paths = PathFinder((listing.contents.filesystem, listing.contents.folder), scan)
        reader = RowReader(scan, paths, prefix=listing.prefix, implied=listing.implied)
        file = listing.contents.file("labels.lst")
        for number, line in enumerate(file.read(1 << 20).decode().splitlines(), 1):
            path, caption = line.split("=")
            yield from reader.items(TableRow(f"{file.path}, line {number}", {"path": path, "caption": caption}))

    layout = SimpleNamespace(recognises=lambda listing: "labels.lst" in listing.contents.files, items=items)
    monkeypatch.setattr(registry, "FOLDER_LAYOUTS", [layout])
    found, _ = samples_of(write(tmp_path, {"train/a.jpg": 1, "train/labels.lst": "a.jpg=a cat", "b.jpg": 2}))
    assert found == {
        "train/a.jpg": {"media": jpeg(1), "caption": "a cat", "split": "train"},
        "b.jpg": {"media": jpeg(2)},
    }
