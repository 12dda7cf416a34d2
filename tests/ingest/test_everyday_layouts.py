"""Datasets as phones, Windows and trainers leave them."""

import io
import re
import struct
import zipfile
import zlib

import pytest
from fixtures import write
from layout_fixtures import archive, jpeg, png, reasons, samples_of

import packlake


@pytest.fixture(params=["folder", "zip", "tar"])
def read(request, tmp_path):
    """Wrap the files in a container, and return their samples in the order of the keys, and the report."""

    def read(files, **options):
        write(tmp_path, files if request.param == "folder" else {f"s.{request.param}": archive(files, request.param)})
        found, report = samples_of(tmp_path, **options)
        return [found[key] for key in sorted(found)], report

    return read


def test_a_live_photo_does_not_cost_the_plain_photos(read):
    files = {"1.JPG": jpeg(1), "1.MOV": b"clip", "2.JPG": jpeg(2), "3.JPG": jpeg(3)}
    assert read(files)[0] == [{"media": data} for data in files.values()]


def test_a_path_finds_its_file_with_the_extension_in_another_case(read):
    found, report = read({"a.JPG": jpeg(1), "b.png": png(2), "metadata.csv": "file_name,text\na.jpg,A\nb.PNG,B\n"})
    assert found == [{"media": jpeg(1), "caption": "A"}, {"media": png(2), "caption": "B"}] and not report.rejected


def test_a_mask_whose_picture_is_gone_is_no_sample(read):
    found, report = read({"a.jpg": jpeg(1), "a_mask.png": png(1), "b_mask.png": png(2)}, attach={"mask": "{stem}_mask"})
    assert found == [{"media": jpeg(1), "mask": png(1)}]
    assert [name.rpartition("/")[2] for name, _ in report.skipped] == ["b_mask.png"]


def test_a_pattern_without_a_word_takes_no_sample_for_a_stray(read):
    found, _ = read({"a_1.jpg": jpeg(1), "a_1_0.png": png(1), "a_2.jpg": jpeg(2)}, attach={"refs": "{stem}_{n}"})
    assert found == [{"media": jpeg(1), "refs": [png(1)]}, {"media": jpeg(2)}]


def test_first_frames_belong_to_their_videos(read):
    lists = {"videos.txt": "a.mp4\nb.mp4\n", "images.txt": "i/2.png\ni/1.png\n", "prompts.txt": "A\nB\n"}
    found, report = read(lists | {"a.mp4": b"a", "b.mp4": b"b", "i/1.png": png(1), "i/2.png": png(2)})
    assert found == [
        {"media": b"a", "caption": "A", "first_frame": png(2)},
        {"media": b"b", "caption": "B", "first_frame": png(1)},
    ]
    assert not report.skipped and not report.captions_without_media


@pytest.mark.parametrize("token", ["@artist", "[style]", "(1girl)"])
def test_a_kohya_class_may_begin_with_a_sign(read, token):
    assert read({f"5_{token}/a.jpg": jpeg(1)})[0] == [{"media": jpeg(1), "repeats": 5, "class_tokens": token}]


def test_an_instruction_stays_with_its_own_control_picture(tmp_path):
    table = "image_path,control_path,caption\na.jpg,1.png,sharpen\na.jpg,2.png,colour it\n"
    write(tmp_path, {"a.jpg": jpeg(1), "1.png": png(1), "2.png": png(2), "m.csv": table})
    first, second = (
        {"media": jpeg(1), "control": png(number), "caption": text}
        for number, text in ((1, "sharpen"), (2, "colour it"))
    )
    assert list(samples_of(tmp_path / "m.csv")[0].values()) == [first]
    ((_, remark),) = packlake.ingest(tmp_path / "lake", tmp_path / "m.csv", dry_run=True).remarks
    advised = re.search('--key "(.+)"', remark)[1]
    assert list(samples_of(tmp_path / "m.csv", key=advised)[0].values()) == [first, second]


@pytest.mark.parametrize("has_unicode_path", [True, False])
def test_a_zip_with_names_in_a_code_page_and_text_in_utf8(tmp_path, has_unicode_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        for extension, data in {"jpg": jpeg(1), "txt": "thé"}.items():
            info, name = zipfile.ZipInfo(f"caf#.{extension}"), f"café.{extension}"
            info.create_system = 0
            header = struct.pack("<HHBL", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(name.encode("cp850")))
            info.extra = header + name.encode() if has_unicode_path else b""
            zipped.writestr(info, data)
    write(tmp_path, {"s.zip": file.getvalue().replace(b"caf#", "café".encode("cp850"))})
    found, report = samples_of(tmp_path)
    assert found == ({"café": {"media": jpeg(1), "caption": "thé"}} if has_unicode_path else {})
    assert has_unicode_path or "--encoding if its text files are in the same code page" in reasons(report)


@pytest.mark.parametrize(
    ("loose", "keys"), [(jpeg(1), {"photos/a.jpg"}), (png(2), {"photos/a.jpg", "photos/a"})], ids=["same", "other"]
)
def test_an_archive_that_was_unpacked_where_it_lies_is_not_read_too(tmp_path, loose, keys):
    packed = archive({"__MACOSX/photos/._a.jpg": "", "photos/a.jpg": jpeg(1)}, "zip")
    write(tmp_path, {"download.zip": packed, "photos/a.jpg": loose})
    assert samples_of(tmp_path)[0].keys() == keys
    assert samples_of(tmp_path / "download.zip")[0].keys() == {"photos/a"}


def test_a_preview_beside_the_shards_does_not_have_them_pruned(tmp_path):
    folder = write(tmp_path / "in", {"0.tar": archive({"a.jpg": jpeg(1)})})
    packlake.ingest(tmp_path / "lake", folder)
    write(folder, {"preview.png": png(2)})
    report = packlake.ingest(tmp_path / "lake", folder, prune=True)
    assert (report.missing, report.pruned) == (1, 0) and "0.tar" in report.notes[-1]


def test_rows_that_hold_different_control_pictures_are_not_joined(tmp_path):
    table = [{"id": 1, "image": jpeg(1), "control": png(number), "text": f"edit {number}"} for number in (1, 2)]
    report = packlake.ingest(tmp_path / "lake", table, source="in", dry_run=True)
    assert report.added == 1 and not report.remarks and "already has the id" in reasons(report)


@pytest.mark.parametrize(("mask", "source", "place"), [("images/a_mask.png", "", 0), ("masks/a.png", "images", 1)])
def test_masks_that_became_samples_are_noted_with_a_remedy(tmp_path, mask, source, place):
    write(tmp_path, {"images/a.jpg": jpeg(1), mask: png(1)})
    (note,) = samples_of(tmp_path)[1].notes
    found, report = samples_of(tmp_path / source, attach={"mask": re.findall(r'mask=([^"\s]+[^".\s])', note)[place]})
    assert list(found.values()) == [{"media": jpeg(1), "mask": png(1)}] and not report.notes
