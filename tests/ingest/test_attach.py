import io

import numpy as np
import pytest
from fixtures import column, counts, lake_of, write

import packlake


def stored(tmp_path, locator):
    return (tmp_path / "lake" / locator["pack"]).read_bytes()[locator["offset"] :][: locator["size"]]


def test_stems_match_exactly_and_subfolders_are_mirrored(tmp_path):
    masks = write(tmp_path / "masks", {"image10.png": 10, "sub/image1.png": 11})
    lake, report = lake_of(tmp_path, {"image1.jpg": 1, "image10.jpg": 2, "sub/image1.jpg": 3}, attach={"mask": masks})
    found = column(lake, "mask")
    assert found["image1.jpg"] is None and "1 sample" in report.notes[0]
    assert stored(tmp_path, found["image10.jpg"]) == (masks / "image10.png").read_bytes()
    assert stored(tmp_path, found["sub/image1.jpg"]) == (masks / "sub/image1.png").read_bytes()


def test_attached_files_inside_the_source_are_no_samples(tmp_path):
    files = {"a.jpg": 1, "a_mask.png": 2, "depth/a.png": 3, "long/a.txt": "more words"}
    lake, report = lake_of(tmp_path, files, attach={"mask": "{stem}_mask.png", "depth": "depth", "long": "long"})
    assert lake.sql("SELECT key, mask.format, depth.format, long FROM samples").rows() == [
        ("a.jpg", "png", "png", "more words")
    ]
    assert not report.ignored and not report.captions_without_media


def test_numbered_files_form_a_list_in_order(tmp_path):
    files = {"image1.jpg": 1, "refs/image1_10.png": 2, "refs/image1_2.png": 3, "refs/image10_0.png": 4}
    lake, _ = lake_of(tmp_path, files, attach={"refs": "refs/{stem}_{n}"})
    expected = [(tmp_path / f"in/refs/image1_{n}.png").read_bytes() for n in (2, 10)]
    assert [stored(tmp_path, one) for one in column(lake, "refs")["image1.jpg"]] == expected


def test_a_changed_attachment_updates_the_sample(tmp_path):
    lake_of(tmp_path, {"a.jpg": 1, "m/a.png": 2}, attach={"mask": "m"})
    lake, report = lake_of(tmp_path, {"m/a.png": 3}, attach={"mask": "m"})
    assert counts(report) == (0, 1, 0)
    assert stored(tmp_path, column(lake, "mask")["a.jpg"]) == (tmp_path / "in/m/a.png").read_bytes()


def test_unclear_broken_and_pickled_attachments_reject_their_sample(tmp_path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], dtype=object))
    files = {f"{name}.jpg": n for n, name in enumerate("abcd")}
    files |= {"m/a.png": 5, "m/a.jpg": 6, "m/b.png": "junk", "m/c.npy": pickled.getvalue()}
    _, report = lake_of(tmp_path, files, attach={"mask": "m"})
    assert report.added == 1
    assert sorted(reason.split()[:4] for _, reason in report.rejected) == [
        ["both", "a.jpg", "and", "a.png"],
        ["its", "mask", "file", "b.png"],
        ["its", "mask", "file", "c.npy"],
    ]


@pytest.mark.parametrize("attach", [{"width": "{stem}.png"}, {"mask": "nowhere"}, {"mask": "{name}_{stem}.png"}])
def test_wrong_rules_are_refused_first(tmp_path, attach):
    with pytest.raises(packlake.PacklakeError, match="attach"):
        lake_of(tmp_path, {"a.jpg": 1}, attach=attach)
    assert not (tmp_path / "lake").exists()
