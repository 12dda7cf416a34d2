import hashlib
import os
import unicodedata

import pytest
from fixtures import AWKWARD, column, counts, encoded, lake_of, picture, write

import packlake
from packlake import PacklakeError


def test_awkward_images_give_the_expected_results(tmp_path):
    report = packlake.ingest(tmp_path / "lake", AWKWARD / "images")
    lake = packlake.open(tmp_path / "lake")
    captions = column(lake, "caption")
    expected = {
        "bom.jpg": "café at dusk",
        "utf16.jpg": "夕方の猫",
        "UPPER.JPG": "upper case",
        "kohya.jpg": "from a caption file",
        "shot.v1.jpg": "first take",
        "shot.v2.jpg": "second take",
        "two_lines.jpg": "line one\nline two",
        "empty.jpg": "",
        "no_caption.jpg": None,
    }
    assert {key: captions[key] for key in expected} == expected
    assert captions.keys() - expected.keys() == {
        *("really_png.jpg", "sliver.png", "hidden_red.png", "grey16.png", "big_text_chunk.png")
    }
    assert column(lake, "format")["really_png.jpg"] == "png"
    reasons = {os.path.basename(name): reason for name, reason in report.rejected}
    assert reasons.keys() == {"truncated.jpg", "zero_bytes.jpg", "error_page.jpg", "cp1252.jpg"}
    assert "cut off" in reasons["truncated.jpg"] and "empty" in reasons["zero_bytes.jpg"]
    assert "web page" in reasons["error_page.jpg"]
    assert report.without_caption == 2
    assert [os.path.basename(name) for name in report.captions_without_media] == ["orphan.txt"]
    assert "cp1252.txt" in reasons["cp1252.jpg"] and "--encoding" in reasons["cp1252.jpg"]


def test_options_set_the_encoding_and_split_lines(tmp_path):
    packlake.ingest(tmp_path / "lake", AWKWARD / "images", encoding="cp1251", caption_per_line=True)
    captions = column(packlake.open(tmp_path / "lake"), "captions")
    assert captions["two_lines.jpg"] == ["line one", "line two"]
    assert captions["cp1252.jpg"] == ["the dog’s cafй"]
    assert captions["bom.jpg"] == ["café at dusk"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("naïve façade", "cp1252"),
        ("a cat", "utf-16-le"),
        ("a cat", "utf-16-be"),
        ("雪山", "gbk"),  # its bytes are valid UTF-8 too
        ("夕方の公園で猫が静かに眠っています。", "shift_jis"),
        ("Кошка спит на тёплом подоконнике вечером", "cp1251"),
    ],
)
def test_captions_in_other_encodings(tmp_path, text, encoding):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": (text + "\r\n").encode(encoding)}, encoding=encoding)
    assert column(lake, "caption") == {"a.jpg": text}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_no_encoding_is_guessed_and_the_sample_stays_in_the_lake(tmp_path, encoding):
    lake_of(tmp_path, {"a.jpg": 1, "a.txt": "café".encode(encoding), "b.jpg": 2}, encoding=encoding)
    lake, report = lake_of(tmp_path, {}, prune=True)
    assert "--encoding" in report.rejected[0].reason and column(lake, "caption") == {"a.jpg": "café", "b.jpg": None}


def test_sidecars_become_columns_and_bytes_are_kept(tmp_path):
    fields = {"score": 5.5, "tags": ["a", "b"], "Width": 7, "_x": 1, "exif": {"iso": 100}, "caption": "from json"}
    files = {"a/b/x.jpg": 1, "a/b/x.txt": "short", "a/b/x.long.txt": "long", "a/b/x.json": fields}
    lake, report = lake_of(tmp_path, files | {"y.png": 2, "y.png.json": {"caption": "only json"}, "notes.pdf": "x"})
    row, other = lake.select().to_polars().to_dicts()
    data = (tmp_path / "in/a/b/x.jpg").read_bytes()
    expected = {
        "id": "in/a/b/x.jpg",
        "source": "in",
        "key": "a/b/x.jpg",
        "kind": "image",
        "format": "jpeg",
        "width": 64,
        "height": 48,
        "aspect": 64 / 48,
        "frames": 1,
        "fps": None,
        "duration": None,
        "bytes": len(data),
        "hash": hashlib.sha256(data).hexdigest(),
        "caption": "short",
        "captions": None,
        "caption_long": "long",
        "score": 5.5,
        "tags": ["a", "b"],
        "meta_Width": 7,
        "meta__x": 1,
        "exif_iso": 100,
        "meta_caption": "from json",
    }
    assert {name: value for name, value in row.items() if name != "media"} == expected
    assert other["caption"] == "only json"
    assert lake.read("in/a/b/x.jpg") == data
    assert any('"Width" is stored as "meta_Width"' in note for note in report.notes)
    assert report.ignored == {"pdf": 1}


def test_rename_chooses_the_column(tmp_path):
    lake, report = lake_of(
        tmp_path, {"a.jpg": 1, "a.json": {"width": 9, "t": "hi"}}, rename={"width": "w", "t": "caption"}
    )
    assert lake.sql("SELECT w, caption, width FROM samples").rows() == [(9, "hi", 64)]
    assert not report.notes


def test_a_suffix_that_names_another_picture_is_not_a_caption_kind(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "one", "a.long.jpg": 2, "a.long.txt": "two", "a.2.txt": "x"})
    assert column(lake, "caption") == {"a.jpg": "one", "a.long.jpg": "two"}
    assert "caption_long" not in lake.select().to_polars().columns
    assert len(report.captions_without_media) == 1


def test_accents_match_in_either_form_and_keys_are_composed(tmp_path):
    lake, _ = lake_of(tmp_path, {unicodedata.normalize("NFD", "café.jpg"): 1, "café.txt": "x"})
    assert column(lake, "caption") == {"café.jpg": "x"}


def test_two_caption_files_are_both_kept(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "tags", "a.caption": "sentence"})
    assert lake.sql("SELECT caption, caption_2 FROM samples").rows() == [("tags", "sentence")]
    assert report.notes


def test_bad_inputs_are_rejected_and_the_rest_goes_in(tmp_path):
    files = {"ok.jpg": 0, "a.jpg": 1, "a.json": "{oops", "b.jpg": 2, "b.txt": b"x" * (5 << 20), "c.jpg": 3}
    folder = write(tmp_path / "in", files | {"c.json": "[" * 100_000, os.fsdecode(b"\xff.jpg"): 4})
    (folder / "gone.jpg").symlink_to("nowhere")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.jpg")
    report = packlake.ingest(tmp_path / "lake", folder)
    reasons = {os.path.basename(name): reason for name, reason in report.rejected}
    assert report.added == 1 and len(reasons) == 6
    assert "a.json" in reasons["a.jpg"] and "limit" in reasons["b.jpg"] and "deeply" in reasons["c.jpg"]


def test_a_field_whose_type_changes(tmp_path):
    files = {"a.jpg": 1, "a.json": {"x": 1, "y": 1}, "b.jpg": 2, "b.json": {"x": 2.5, "y": "XL"}}
    lake, report = lake_of(tmp_path, files)
    assert lake.sql("SELECT x, y FROM samples ORDER BY key").rows() == [(1.0, "1"), (2.5, "XL")]
    assert any('"y" is stored as text' in note and "b.jpg" in note for note in report.notes)
    _, report = lake_of(tmp_path, {"c.jpg": 3, "c.json": {"x": "high"}})
    assert counts(report) == (0, 0, 2) and '"x" holds numbers' in report.rejected[0].reason


def test_a_later_run_widens_whole_numbers(tmp_path):
    lake_of(tmp_path, {"a.jpg": 1, "a.json": {"x": 1}})
    lake, _ = lake_of(tmp_path, {"b.jpg": 2, "b.json": {"X": 2.5, "new": True}})
    assert lake.sql("SELECT x, new FROM samples ORDER BY key").rows() == [(1.0, None), (2.5, True)]


def test_single_files_belong_to_their_folder(tmp_path):
    folder = write(tmp_path / "in", {"a.jpg": 1, "a.txt": "one", "b.jpg": 2, "c.jpg": 3})
    assert packlake.ingest(tmp_path / "lake", [folder / "a.jpg", folder / "a.txt", folder / "b.jpg"]).added == 2
    assert column(packlake.open(tmp_path / "lake"), "caption", "id") == {"in/a.jpg": "one", "in/b.jpg": None}
    assert counts(packlake.ingest(tmp_path / "lake", folder)) == (1, 0, 2)
    assert packlake.ingest(tmp_path / "lake", folder / "a.jpg").missing == 0


def test_a_lake_inside_its_source_is_not_read(tmp_path):
    write(tmp_path, {"a.jpg": 1})
    packlake.ingest(tmp_path / "lake", tmp_path)
    assert packlake.ingest(tmp_path / "lake", tmp_path).ignored == {}


def test_swapped_arguments_touch_nothing(tmp_path):
    lake_of(tmp_path, {"a.jpg": 1})
    before = sorted(tmp_path.rglob("*"))
    for source in ("lake", "new"):
        with pytest.raises(PacklakeError, match="lake comes first"):
            packlake.ingest(tmp_path / "in", tmp_path / source)
    assert sorted(tmp_path.rglob("*")) == before


def test_no_lake_is_made_when_nothing_can_be_read(tmp_path):
    with pytest.raises(PacklakeError, match=r"No media files.*1 \.pdf"):
        packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"a.pdf": "x"}))
    assert packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"a.jpg": "x"})).version is None
    assert not (tmp_path / "lake").exists()


def test_a_defaulted_source_name_cannot_mean_two_places(tmp_path):
    first, second = write(tmp_path / "a/images", {"1.jpg": 1}), write(tmp_path / "b/images", {"1.jpg": 2})
    with pytest.raises(PacklakeError, match="--source"):
        packlake.ingest(tmp_path / "lake", [first, second])
    packlake.ingest(tmp_path / "lake", first)
    with pytest.raises(PacklakeError, match="--source"):
        packlake.ingest(tmp_path / "lake", second)
    assert packlake.ingest(tmp_path / "lake", second, source="other").added == 1
    report = packlake.ingest(tmp_path / "lake", [first, second], source="both")
    assert report.added == 1 and "already has the id" in report.rejected[0].reason


def test_sizes_are_as_displayed(tmp_path):
    image = picture(0)
    exif = image.getexif()
    exif[0x0112] = 6
    lake, _ = lake_of(tmp_path, {"a.jpg": encoded(image, exif=exif)})
    assert lake.sql("SELECT width, height, media.width FROM samples").rows() == [(48, 64, 48)]


def test_real_photos(data_dir, tmp_path):
    report = packlake.ingest(tmp_path / "lake", data_dir / "photos")
    assert (report.added, report.rejected) == (60, [])
    assert any(name.endswith("captions_val2017.json") for name, _ in report.skipped)
    lake = packlake.open(tmp_path / "lake")
    assert lake.sql("SELECT width, height FROM samples WHERE key LIKE '%Samsung%'").rows() == [(1932, 2576)]
