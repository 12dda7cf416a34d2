"""Small datasets in the layouts that people really have, from tests/data/faults, and more of their kinds."""

import base64
import gzip
import io
import json
import re
import shlex
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import ROOT, column, counts, lake_of, picture, write
from layout_fixtures import archive, blob, datasets, jpeg, png, reasons, rows, samples_of, take  # noqa: F401
from PIL import Image

import packlake
from packlake._media import text

CASES = ROOT / "tests/data/faults"
KITE, BOAT, BRIDGE = "a red kite", "a paper boat", "a stone bridge"
FADES = {"videos/a.mp4": "a slow fade", "videos/b.mp4": "a quick fade, dark to light"}
BY_NAME = {"a": [KITE], "b": [BOAT, "a boat on a pond"]}


@pytest.mark.parametrize(
    ("source", "field", "expected"),
    [
        ("archive_dotted_names/takes.zip", "caption", {"photo.v1": "first take", "photo.v2": "second take"}),
        (
            "archive_dotted_names/dates.tar",
            "caption",
            {"2023.05.01 beach": "a beach", "2023.05.02 hills": "green hills"},
        ),
        ("caption_list_beside_paths/set", "caption", FADES),
        ("caption_list_beside_paths/set/videos.txt", "caption", FADES),
        ("caption_not_chosen/null.jsonl", "caption", {"a.jpg": KITE, "b.jpg": BOAT}),
        ("caption_not_chosen/cap.json", "captions", {"a.jpg": [KITE, "a kite in the wind"], "b.jpg": [BOAT]}),
        ("caption_not_chosen/shard.tar", "caption", {"0001": BRIDGE}),
        ("compressed_members/shard.tar", "caption", {"0001": KITE}),
        ("compressed_members/shard.tar", "score", {"0001": 5.5}),
        ("json_by_name_in_archive/inside.zip", "captions", BY_NAME),
        ("json_by_name_in_archive/beside", "captions", BY_NAME),
        ("kohya_folder_names/img", "repeats", {"1girl/a.jpg": 10, "style/b.jpg": 1000, "2024_holiday/c.jpg": None}),
        ("list_without_header/train.txt", "label", {"img/a.jpg": 0, "img/b 2.jpg": 0, "img/c.jpg": 1}),
        ("list_without_header/pairs.tsv", "caption", {"img/a.jpg": KITE, "img/b 2.jpg": BOAT, "img/c.jpg": BRIDGE}),
        ("metadata_beside_archive/set", "caption", {"a": KITE, "b": BOAT}),
        ("metadata_beside_archive/set/*", "caption", {"a": KITE, "b": BOAT}),
        ("several_files_per_row/views", "caption", {"a.jpg": KITE, "c.jpg": BOAT}),
        ("several_files_per_row/rows.parquet", "caption", {"d": BRIDGE}),
        (
            "several_rows_per_picture/rows.csv",
            "captions",
            {"a.jpg": [KITE, "a kite in the wind", "a toy in the sky"], "b.jpg": BY_NAME["b"]},
        ),
        (
            "split_from_folder/pets",
            "label",
            {"train/cat/a.jpg": "cat", "train/dog/b.jpg": "dog", "val/cat/c.jpg": "cat", "test/d.jpg": None},
        ),
        (
            "tsv_open_quote/after.tsv",
            "caption",
            {"a.jpg": KITE, "b.jpg": '"open all day, says the sign', "c.jpg": BRIDGE, "d.jpg": BOAT},
        ),
        ("tsv_open_quote/spaced.csv", "caption", {"a.jpg": "a cat"}),
    ],
)
def test_each_layout_gives_its_values(source, field, expected):
    found, report = samples_of(CASES / source)
    assert {key: values.get(field) for key, values in found.items()} == expected
    assert not (report.rejected or report.skipped or report.captions_without_media)


def test_pictures_as_base64(tmp_path):
    pq.write_table(pa.table({"id": [4], "image": [base64.b64encode(jpeg(1)).decode()]}), tmp_path / "t.parquet")
    write(tmp_path, {"bad.csv": f"image\n{'x' * 5001}\n{'x/' * 400}.jpg\n"})
    sources = [*(CASES / "base64_in_table" / name for name in ("rows.tsv", "more.jsonl")), tmp_path / "t.parquet"]
    lake, report = take(tmp_path, [*sources, tmp_path / "bad.csv"])
    assert rows(lake, "id, format, caption") == [
        ("more/3", "png", BRIDGE),
        ("rows/1", "jpeg", KITE),
        ("rows/2", "jpeg", BOAT),
        ("t/4", "jpeg", None),
    ]
    assert lake.read("t/4") == jpeg(1) and [len(reason) < 500 for _, reason in report.rejected] == [True, True]


def test_further_files_become_columns():
    found, _ = samples_of(CASES / "masks_become_samples/photos")
    assert found["a.jpg"]["mask"] == (CASES / "masks_become_samples/photos/a-masklabel.png").read_bytes()
    assert found.keys() == {"a.jpg", "b.jpg"} and "mask" not in found["b.jpg"]
    found, report = samples_of(CASES / "several_files_per_row/views")
    assert found["a.jpg"]["more_media"] == [(CASES / "several_files_per_row/views/b.jpg").read_bytes()]
    assert '"more_media"' in report.notes[0]


def test_the_advice_to_give_blob_leads_to_a_blob_column(cli, tmp_path):
    pairs = CASES / "control_path_fields/pairs"
    said = cli("ingest", tmp_path / "used", pairs).stdout
    option, further = map(shlex.split, re.search(r"(--blob .*) stores the files; .* add (.*)\.", said).groups())
    for folder, options, name in (
        ("new", option, "conditioning_image"),
        ("used", option + further, "conditioning_image_file"),
    ):
        cli("ingest", tmp_path / folder, pairs, "--strict", *options)
        lake = packlake.open(tmp_path / folder)
        found = {key: locator and blob(lake, locator) for key, locator in column(lake, name).items()}
        assert found == {f"images/{stem}.jpg": (pairs / f"edges/{stem}.png").read_bytes() for stem in "ab"}


def test_a_path_from_two_fields():
    options = {"media": "{page_dir}/{videoid}.mp4", "rename": {"name": "caption"}}
    found, _ = samples_of(CASES / "path_from_two_fields/results.csv", **options)
    captions = {key: values["caption"] for key, values in found.items()}
    assert captions == {"000001_000050/1007.mp4": "a slow fade", "000051_000100/0042.mp4": "a quick fade"}


def test_the_advice_to_give_an_encoding_leads_to_the_right_captions(tmp_path):
    case = CASES / "short_legacy_captions"
    _, report = take(tmp_path, [case / "gbk", case / "sjis"])
    assert [("a.txt" in why or "c.txt" in why) and "--encoding" in why for _, why in report.rejected] == [True, True]
    take(tmp_path, case / "gbk", encoding="gbk")
    lake, _ = take(tmp_path, case / "sjis", encoding="shift_jis")
    assert column(lake, "caption") == {"a.jpg": "女孩", "b.jpg": "雪山", "c.jpg": "猫"}


def test_the_names_in_a_zip_from_windows_follow_the_encoding(tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        info = zipfile.ZipInfo("XXXX.jpg")
        info.create_system = 0
        zipped.writestr(info, jpeg(1))
    write(tmp_path, {"all.zip": file.getvalue().replace(b"XXXX.jpg", "女孩.jpg".encode("gbk"))})
    assert "--encoding" in reasons(samples_of(tmp_path)[1])
    assert samples_of(tmp_path, encoding="gbk")[0].keys() == {"女孩"}


def test_files_that_match_no_sample_are_named(cli, tmp_path):
    case = CASES / "unmatched_files_unreported"
    attach = ("--attach", f"caption={case / 'captions'}", "--attach", f"mask={case / 'masks'}")
    report = json.loads(cli("ingest", tmp_path / "lake", case / "photos", *attach, "--json").stdout)
    assert (report["added"], report["hidden"]) == (1, 1)
    assert report["captions_without_media"] == [str(case / "captions/kite 2.txt")]
    assert [skipped["name"] for skipped in report["skipped"]] == [
        str(case / "photos/.b.jpg"),
        str(case / "masks/a_old.png"),
    ]
    printed = cli("ingest", tmp_path / "lake", case / "photos", *attach).stdout
    assert "1 file (it is hidden" in printed and "a_old.png" in printed


def test_less_usual_extensions_are_listed():
    assert samples_of(CASES / "video_extension_ignored/clips")[0].keys() == {"a.mp4", "b.3gp", "c.mpg", "d.avifs"}


def test_lists_of_unequal_length_are_not_paired(tmp_path):
    folder = shutil.copytree(CASES / "caption_list_beside_paths/set", tmp_path / "set")
    (folder / "prompt.txt").rename(folder / "prompts.txt").write_text("only one\n")
    found, report = samples_of(folder)
    assert not found and "videos.txt: it has 2 lines and prompts.txt has 1" in reasons(report)


def test_rows_of_one_picture_and_the_advice_that_keeps_them_apart(tmp_path):
    write(tmp_path, {"a.jpg": 1, "m.csv": "image,n,caption\na.jpg,1,one\na.jpg,2,two\n"})
    lake, report = take(tmp_path, tmp_path / "m.csv")
    assert rows(lake, "captions, n") == [(["one", "two"], 1)] and '--key "{key}/{n}"' in report.remarks[0].reason
    assert counts(take(tmp_path, tmp_path / "m.csv")[1]) == (0, 0, 1)
    found, _ = samples_of(tmp_path / "m.csv", key="{key}/{n}")
    assert {key: values["caption"] for key, values in found.items()} == {"a.jpg/1": "one", "a.jpg/2": "two"}
    found, _ = samples_of([{"key": "a", "image": jpeg(1), "text": caption} for caption in ("one", "two")])
    assert found["a"]["captions"] == ["one", "two"]


def test_a_line_that_cannot_be_read_costs_no_sample_its_caption(tmp_path):
    line = '{"file_name": "%s.jpg", "text": "cat"}\n'
    lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "metadata.jsonl": line % "a" + line % "b"})
    for broken in (line % "a" + (line % "b")[:-3], (line % "a" + line % "b").replace("cat", "é").encode("cp1252")):
        lake, report = lake_of(tmp_path, {"metadata.jsonl": broken}, prune=True)
        assert "line" in reasons(report) and column(lake, "caption") == {"a.jpg": "cat", "b.jpg": "cat"}


def test_an_overlong_line_costs_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    records = [{"path": "a.jpg"}, {"path": "b.jpg", "text": "x" * 350}, {"path": "c.jpg"}]
    write(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3, "m.jsonl": "\n".join(map(json.dumps, records))})
    found, report = samples_of(tmp_path / "m.jsonl")
    assert found.keys() == {"a.jpg", "c.jpg"} and "line 2: it is longer than the limit" in reasons(report)


def test_an_odd_cell_among_numbers_costs_only_its_own_row(tmp_path):
    cells = {"a": "9.5", "b": "#DIV/0!", "c": "1 200", "d": "high", "e": "10.5"}
    table = "path,score\n" + "".join(f"{stem}.jpg,{cell}\n" for stem, cell in cells.items())
    found, report = samples_of(write(tmp_path, {f"{stem}.jpg": 1 for stem in cells} | {"m.csv": table}) / "m.csv")
    assert [values.get("score") for values in found.values()] == [9.5, None, 1200, 10.5]
    assert "line 5" in reasons(report) and "'high'" in reasons(report)


def test_text_among_the_numbers_of_json_does_not_make_them_text(tmp_path):
    scores = ["n/a", "high", "5.5", 9.5, 10.5, 7]
    files = {f"{n}.jpg": n + 1 for n in range(6)} | {f"{n}.json": {"score": score} for n, score in enumerate(scores)}
    preview = packlake.ingest(tmp_path / "lake", write(tmp_path / "in", files), dry_run=True)
    lake, report = lake_of(tmp_path, {})
    assert column(lake, "score") == {"0.jpg": None, "2.jpg": 5.5, "3.jpg": 9.5, "4.jpg": 10.5, "5.jpg": 7}
    assert "1.jpg" in reasons(report) and "'high'" in reasons(report) and preview.rejected == report.rejected


def test_a_folder_s_name_gives_way_to_a_label_of_another_kind(tmp_path):
    lake, _ = lake_of(tmp_path, {"train/cat/a.jpg": 1, "train/cat/b.jpg": 2, "train/cat/b.json": {"label": 3}})
    assert column(lake, "label") == {"train/cat/a.jpg": None, "train/cat/b.jpg": 3}
    lake, report = lake_of(tmp_path, {"train/dog/c.jpg": 3})
    assert counts(report) == (1, 0, 2) and not report.rejected and '"label"' in report.notes[0]


def test_the_limit_of_a_sidecar_holds_for_its_unpacked_bytes(tmp_path):
    _, report = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "b.txt.gz": gzip.compress(b"x" * (5 << 20))})
    assert report.added == 1 and "limit of 4 MiB" in reasons(report)


def test_a_header_that_claims_gigabytes_is_not_read(tmp_path):
    header = tarfile.TarInfo("huge")
    header.type, header.size = tarfile.XHDTYPE, 4 << 30
    whole = archive({"a.jpg": jpeg(1), "b.jpg": jpeg(2)})
    write(tmp_path, {"s.tar": whole[: whole.index(b"b.jpg")] + header.tobuf(tarfile.USTAR_FORMAT) + whole})
    assert "impossible size" in reasons(samples_of(tmp_path)[1])


@pytest.mark.parametrize("pattern", ["{}/{{a,b}}-0.tar", "{0}/a-0.tar::{0}/b-{{0..0}}.tar"])
def test_shards_as_webdataset_names_them(tmp_path, pattern):
    write(tmp_path, {f"{name}-0.tar": archive({f"{name}.jpg": jpeg(1)}) for name in "abc"})
    assert samples_of(pattern.format(tmp_path))[0].keys() == {"a", "b"}


def test_the_log_of_a_download_is_no_table_of_tensors(tmp_path):
    log = {"key": ["0"], "status": ["success"], "error_message": [None], "face_bboxes": [[[0.1, 0.2, 0.3, 0.4]]]}
    pq.write_table(pa.table(log), write(tmp_path, {"00000.tar": archive({"0.jpg": jpeg(1)})}) / "00000.parquet")
    assert samples_of(tmp_path)[0] == {"0": {"media": jpeg(1)}}


def test_splits_whose_ids_restart_and_the_names_of_classes(tmp_path, datasets):  # noqa: F811
    features = {
        "id": datasets.Value("int64"),
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["x", "y"]),
    }

    def split(number, label):
        values = {"id": [number], "image": [{"bytes": jpeg(1), "path": None}], "label": [label]}
        return datasets.Dataset.from_dict(values, features=datasets.Features(features))

    splits = datasets.DatasetDict(train=split(0, 1), test=split(0, -1))
    for name, table in splits.items():
        table.to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    for source in (splits, tmp_path):
        found = {key: (values["split"], values.get("label_name")) for key, values in samples_of(source)[0].items()}
        assert found == {"train/0": ("train", "y"), "test/0": ("test", None)}
    split(1, 0).to_parquet(tmp_path / "test-00000-of-00001.parquet")
    assert samples_of(tmp_path)[0].keys() == {"0", "1"}


def test_an_opened_jpeg_keeps_its_bytes_until_it_is_changed(tmp_path):
    write(tmp_path, {"a.jpg": 1})
    fresh, loaded, changed = Image.open(io.BytesIO(jpeg(1))), *(Image.open(tmp_path / "a.jpg") for _ in range(2))
    loaded.load()
    changed.paste(picture(2, 8, 8))
    found, _ = samples_of([{"key": number, "image": image} for number, image in enumerate((fresh, loaded, changed))])
    assert found["0"]["media"] == found["1"]["media"] == jpeg(1)
    assert Image.open(io.BytesIO(found["2"]["media"])).tobytes() == changed.tobytes()
    assert samples_of([{"image": loaded}])[0].keys() == samples_of([{"image": loaded.copy()}])[0].keys()


def test_rejected_replaces_only_an_earlier_listing(cli, tmp_path):
    write(tmp_path, {"in/a.jpg": 1, "in/b.jpg": "", "mine.csv": "key,score\n"})
    command = ("ingest", tmp_path / "lake", tmp_path / "in", "--dry-run", "--rejected")
    assert "no earlier listing" in cli(*command, tmp_path / "mine.csv", code=1).output
    for _ in range(2):
        cli(*command, tmp_path / "bad.csv")
    assert (tmp_path / "mine.csv").read_text() == "key,score\n" and (tmp_path / "bad.csv").read_text().count("\n") == 2
