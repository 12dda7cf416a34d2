"""The report names the samples whose files will not load quite as they are stored."""

import pytest
from fixtures import ROOT, encoded, lake_of, picture

import packlake

FAULTS = ROOT / "tests/data/faults"


def test_following_the_remark_on_an_animation_gives_its_frames(tmp_path):
    clips = FAULTS / "animation_taken_as_still/clips"
    ((name, remark),) = packlake.ingest(tmp_path, clips).remarks
    assert name.endswith("fade.webp") and "taken as a still" in remark and "--animations" in remark
    report = packlake.ingest(tmp_path, clips, animations=True)
    assert (report.updated, report.remarks) == (1, [])
    assert packlake.open(tmp_path).sql("SELECT kind, frames FROM samples").rows() == [("video", 9)]


@pytest.mark.parametrize("kind", ["gif", "png", "webp", "tiff", "avif"])
def test_unused_frames_are_remarked_on_in_every_format(tmp_path, kind):
    several = encoded(picture(1, 16, 16), kind, save_all=True, append_images=[picture(2, 16, 16)])
    _, report = lake_of(tmp_path, {f"several.{kind}": several, f"single.{kind}": encoded(picture(1, 16, 16), kind)})
    assert report.added == 2 and [name.endswith(f"several.{kind}") for name, _ in report.remarks] == [True]


def test_a_mask_that_is_turned_with_its_photo_is_remarked_on(tmp_path):
    report = packlake.ingest(tmp_path, FAULTS / "mask_of_turned_photo/photos", attach={"mask": "{stem}_mask.png"})
    ((name, remark),) = report.remarks
    assert name.endswith("a.jpg") and all(part in remark for part in ("a_mask.png", "48x32", "32x48", "turned"))


def test_a_short_control_video_is_remarked_on(tmp_path):
    case = FAULTS / "control_video_too_short"
    ((name, remark),) = packlake.ingest(tmp_path, case / "clips", attach={"control": str(case / "depth")}).remarks
    assert name.endswith("b.mp4") and "has 17 frames" in remark and "has 12" in remark
