import csv
import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import AWKWARD, column, counts, lake_of, write
from layout_fixtures import blob, jpeg, png, reasons, rows, take

import packlake
from packlake._ingest import run

VIDEO = (AWKWARD / "videos/bt709.mp4").read_bytes()
PICTURES = {"pics/007.jpg": 1, unicodedata.normalize("NFD", "pics/café.jpg"): 2}
SHEET = 'path,text,score\npics/007.jpg,"a, b",5.5\npics/café.jpg,the café,6.25\n'
GERMAN_SHEET = "My list;;\n\n Path ;TEXT;score\n./pics/007.jpg;a, b;5,5\n;;\npics/café.jpg;the café;6,25"
RECORDS = [
    {"path": "pics/007.jpg", "text": "a, b", "score": 5.5},
    {"path": "pics/café.jpg", "text": "the café", "score": 6.25},
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", SHEET),
        ("m.csv", SHEET.replace("\n", "\r\n").replace("/", "\\").encode("utf-16")),
        ("m.csv", GERMAN_SHEET.encode("utf-8-sig")),
        ("m.tsv", "\ufeffpath\ttext\tscore\npics/007.jpg\ta, b\t5.5\npics/café.jpg\tthe café\t6.25\n"),
        ("m.jsonl", "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n")),
        ("m.jsonl", json.dumps(RECORDS, indent=2)),
        ("m.json", {"version": 1, "data": RECORDS}),
        ("m.json", {name: [record[name] for record in RECORDS] for name in RECORDS[0]}),
        ("m.parquet", None),
    ],
    ids=range(9),
)
def test_every_way_to_save_a_manifest_gives_the_same_rows(tmp_path, name, content):
    write(tmp_path, PICTURES | ({name: content} if content else {}))
    if content is None:
        pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / name)
    lake, report = take(tmp_path, tmp_path / name)
    assert rows(lake, "id, caption, score") == [("m/pics/007.jpg", "a, b", 5.5), ("m/pics/café.jpg", "the café", 6.25)]
    assert lake.read("m/pics/café.jpg") == jpeg(2) and not report.rejected


def test_musubi_tuner(tmp_path):
    records = [
        {"image_path": str(tmp_path / "a.jpg"), "control_path": str(tmp_path / "c/a.png"), "caption": "still"},
        {"video_path": "v.mp4", "caption": "moving"},
        {"image_path": "b.jpg", "control_path": "c/gone.png"},
        {"image_path": "gone.jpg"},
    ]
    write(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c/a.png": 3, "v.mp4": VIDEO, "m.jsonl": lines(records) + "{oops\n"})
    lake, report = take(tmp_path, tmp_path / "m.jsonl")
    assert rows(lake, "key, kind, caption") == [("a.jpg", "image", "still"), ("v.mp4", "video", "moving")]
    assert blob(lake, column(lake, "control")["a.jpg"]) == png(3)
    assert all(part in reasons(report) for part in ("c/gone.png is not", "line 4: the file gone.jpg", "line 5: it is"))


def test_openvid_with_root(tmp_path):
    write(tmp_path, {"video/v.mp4": VIDEO, "OpenVid.csv": "video,caption,aesthetic score,fps\nv.mp4,12,5.4,29.97\n"})
    assert "--root" in reasons(packlake.ingest(tmp_path / "lake", tmp_path / "OpenVid.csv"))
    lake, _ = take(tmp_path, tmp_path / "OpenVid.csv", root=tmp_path / "video")
    assert rows(lake, 'id, caption, "aesthetic score", meta_fps') == [("OpenVid/v.mp4", "12", 5.4, 29.97)]


def test_paths_from_another_machine_all_lose_the_same_beginning(tmp_path):
    write(
        tmp_path, {"here/cats/1.jpg": 1, "here/2.jpg": 2, "m.csv": "path\nD:\\set\\cats\\1.jpg\nD:\\set\\cats\\2.jpg\n"}
    )
    lake, report = take(tmp_path, tmp_path / "m.csv", root=tmp_path / "here")
    assert list(column(lake, "id")) == ["cats/1.jpg"] and "2.jpg is not there" in reasons(report)


def test_hunyuan_video(tmp_path):
    record = {"video_path": "v.mp4", "raw_caption": {"long caption": "long", "short caption": "short"}}
    write(tmp_path, {"v.mp4": VIDEO, "json/v.json": record, "train.list": "json/v.json\r\n\r\njson/gone.json\r\n"})
    lake, report = take(tmp_path, tmp_path / "train.list")
    assert rows(lake, 'id, caption, "raw_caption_short caption"') == [("train/v.mp4", "long", "short")]
    assert "gone.json" in reasons(report)


def test_sd_scripts(tmp_path):
    described = {"007": {"caption": "one", "tags": "a, b"}, "twice": {"caption": "two"}}
    write(tmp_path, {"007.png": 1, "twice.jpg": 2, "twice.png": 3, "meta_cap.json": described})
    lake, report = take(tmp_path, tmp_path / "meta_cap.json")
    assert rows(lake, "key, caption, tags") == [("007.png", "one", "a, b")] and "give the extension" in reasons(report)


def test_diffusion_pipe(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "captions.json": {"a.jpg": ["one", "two"]}})
    assert column(lake, "captions") == {"a.jpg": ["one", "two"], "b.jpg": None} and report.without_caption == 1


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_imagefolder_and_videofolder(tmp_path, kind):
    records = [
        {"file_name": "a.jpg", "text": "one", "mask_file_name": "masks/a.png"},
        {"file_name": "sub/v.mp4", "text": "two", "mask_file_name": None},
        {"file_name": "a.jpg", "text": "again", "mask_file_name": None},
        {"file_name": "gone.jpg", "text": "three", "mask_file_name": None},
    ]
    folder = write(tmp_path / "in/train", {"a.jpg": 1, "masks/a.png": 2, "sub/v.mp4": VIDEO, "unlisted.jpg": 3})
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), folder / "metadata.parquet")
    else:
        sheet = "\n".join(",".join(cell or "" for cell in row) for row in [records[0], *map(dict.values, records)])
        write(folder, {f"metadata.{kind}": lines(records) if kind == "jsonl" else sheet})
    lake, report = take(tmp_path, tmp_path / "in")
    assert rows(lake, "key, caption, captions, split, mask.format") == [
        ("train/a.jpg", None, ["one", "again"], "train", "png"),
        ("train/sub/v.mp4", "two", None, "train", None),
        ("train/unlisted.jpg", None, None, "train", None),
    ]
    assert len(report.rejected) == 1 and "gone.jpg" in reasons(report) and not report.ignored


def test_a_folder_whose_manifest_is_broken_keeps_its_samples(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "metadata.csv": "file_name,text\na.jpg,one\n"})
    _, report = lake_of(tmp_path, {"metadata.csv": "file_name,text\na.jpg,one,two\n"}, prune=True)
    assert "3 cells" in reasons(report) and column(lake, "caption") == {"a.jpg": "one"}


def test_options_settle_what_is_unclear(tmp_path):
    write(tmp_path, {"a.jpg": 1, "m.csv": "Photo,caption,Better Text,n\na.jpg,old,007,1\na.jpg,old,8,2\n"})
    with pytest.raises(packlake.PacklakeError, match=r"Photo, caption.*--media"):
        take(tmp_path, tmp_path / "m.csv")
    lake, _ = take(tmp_path, tmp_path / "m.csv", media="photo", key="{key}#{n}", rename={"better text": "caption"})
    assert rows(lake, "key, caption, meta_caption") == [("a.jpg#1", "007", "old"), ("a.jpg#2", "8", "old")]


def test_a_streamed_manifest_whose_field_changes_type_late(tmp_path):
    records = [{"path": "a.jpg", "n": n, "x": "late" if n == 149 else n} for n in range(150)]
    lake, report = take(tmp_path, write(tmp_path, {"a.jpg": 1, "m.jsonl": lines(records)}) / "m.jsonl", key="n")
    assert column(lake, "x") == {str(record["n"]): str(record["x"]) for record in records}
    assert '"x" is stored as text' in report.notes[0]


@pytest.mark.parametrize("given", ["in", "in/{}_dog"])
def test_renaming_a_kohya_folder_updates_its_rows(tmp_path, given):
    write(tmp_path / "in", {"10_dog/a.jpg": 1})
    take(tmp_path, tmp_path / given.format(10))
    shutil.move(tmp_path / "in/10_dog", tmp_path / "in/20_dog")
    lake, report = take(tmp_path, tmp_path / given.format(20))
    assert counts(report) == (0, 1, 0) and rows(lake, "repeats, class_tokens") == [(20, "dog")]


def test_folders_that_only_resemble_kohya_keep_their_names(tmp_path):
    files = {"1_a/x.jpg": 1, "2_a/x.jpg": 2, "2024_trip/x.jpg": 3, "5_b/x.jpg": 4}
    lake, _ = lake_of(tmp_path, files)
    assert column(lake, "repeats") == {"1_a/x.jpg": 1, "2_a/x.jpg": 2, "2024_trip/x.jpg": None, "b/x.jpg": 5}
    assert column(take(tmp_path / "plain", tmp_path / "in", kohya=False)[0], "id").keys() == files.keys()


def test_a_dry_run_shows_rows_and_columns_and_writes_nothing(cli, tmp_path, monkeypatch):
    write(tmp_path, PICTURES | {"m.csv": SHEET})
    output = cli("ingest", tmp_path / "lake", tmp_path / "m.csv", "--dry-run").stdout
    assert all(part in output for part in ("CSV manifest", "m/pics/007.jpg", "score (number)", "2 added"))
    assert not (tmp_path / "lake").exists()
    lake, _ = take(tmp_path, tmp_path / "m.csv")
    write(tmp_path, {"m.csv": "path,text\npics/007.jpg,new\nb.jpg,b\n", "b.jpg": 3})
    monkeypatch.setattr(run, "CHECKED_INPUTS", 1)
    report = packlake.ingest(tmp_path / "lake", tmp_path / "m.csv", dry_run=True, prune=True)
    assert (*counts(report), report.missing) == (1, 1, 0, 1) and column(lake, "caption")["pics/007.jpg"] == "a, b"
    assert len(report.rows) == 1 and len(lake.select()) == 2


def test_rejections_go_to_a_file_as_text(cli, tmp_path):
    write(tmp_path / "in", {"a.jpg": 1, "b.jpg": ""})
    cli("ingest", tmp_path / "lake", tmp_path / "in", "--rejected", tmp_path / "bad.csv", "--strict", code=1)
    assert list(csv.DictReader((tmp_path / "bad.csv").read_text().splitlines())) == [
        {"name": str(tmp_path / "in/b.jpg"), "reason": "the file is empty"}
    ]
