"""Ingesting rows that name stretches of videos."""

import csv
import datetime
import io
import json

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import column, counts, damage, write
from layout_fixtures import archive
from video_fixtures import encode_video, grey_frames

import packlake
from packlake import PacklakeError
from packlake._errors import BadSample
from packlake._ingest.check import contents
from packlake._ingest.commit import writer
from packlake._ingest.layouts.rows.time_ranges import parse_time

VIDEO, OTHER = encode_video(grey_frames(100, 32, 16)), encode_video(grey_frames(50, 32, 16))
TIMES = {"start": "from", "end": "to"}


def sheet(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def ingest(folder, *rows, files=None, **options):
    write(folder / "in", {"clips.csv": sheet(*rows)})
    write(folder / "in", files or {})
    if not (folder / "in/a.mp4").exists():
        write(folder / "in", {"a.mp4": VIDEO, "b.mp4": OTHER})
    return packlake.ingest(folder / "lake", folder / "in/clips.csv", **options)


def frames(folder):
    found = packlake.open(folder / "lake").sql("SELECT key, media.start_frame, frames, caption FROM samples")
    return {key: tuple(rest) for key, *rest in found.rows()}


def packed_videos(folder):
    return [blob for pack in (folder / "lake/packs").rglob("*.parquet") for blob in pq.read_table(pack).to_pylist()
            if blob["kind"] == "video"]  # fmt: skip


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(3, 3), ("1.5", 1.5), (" 1,5 ", 1.5), ("1e-03", 0.001), ("90:00", 5400), ("0:00:16.300", 16.3), ("", None),
     ("01:02:03,250", 3723.25), (datetime.timedelta(seconds=2.5), 2.5), (datetime.time(0, 1, 2, 500000), 62.5),
     (float("nan"), None)],
)  # fmt: skip
def test_times_as_people_write_them(value, seconds):
    assert parse_time(value) == seconds


@pytest.mark.parametrize("value", ["soon", "00:00:01:12", "1:75", "1:60:00", "inf", float("inf"), True, "1e999", "٣"])
def test_what_is_no_time(value):
    with pytest.raises(BadSample, match="is no time"):
        parse_time(value)


def test_each_row_is_a_sample_and_each_file_is_read_and_stored_once(tmp_path, cli, monkeypatch):
    probed, probe = [], contents._probe
    monkeypatch.setattr(
        contents, "_probe", lambda content, *rest: (probed.append(content.name), probe(content, *rest))[1]
    )
    monkeypatch.setattr(writer, "PACK_BYTES", 1)
    rows = [("a.mp4", n / 25, f"00:00:{(n + 10) / 25:06.3f}", f"a {n}") for n in range(40)]
    rows[5:5] = [
        ("b.mp4", 1, 2, "b"),
        ("b.mp4", "", 0.1, "head"),
        ("b.mp4", 1.9, "", "tail"),
        ("c.jpg", "", "", "still"),
    ]
    write(
        tmp_path,
        {"clips.csv": sheet(("path", "from", "to", "caption"), *rows), "a.mp4": VIDEO, "b.mp4": OTHER, "c.jpg": 1},
    )
    assert (
        "44 added" in cli("ingest", tmp_path / "lake", tmp_path / "clips.csv", "--start", "from", "--end", "to").output
    )
    assert frames(tmp_path) == {f"a.mp4#{n / 25:g}-{(n + 10) / 25:g}": (n, 10, f"a {n}") for n in range(40)} | {
        "b.mp4#1-2": (25, 25, "b"),
        "b.mp4#0-0.1": (0, 3, "head"),
        "b.mp4#1.9-": (48, 2, "tail"),
        "c.jpg": (None, 1, "still"),
    }
    assert sorted(probed) == ["a.mp4", "b.mp4", "c.jpg"]
    assert [blob["media"] for blob in sorted(packed_videos(tmp_path), key=lambda b: len(b["media"]))] == [OTHER, VIDEO]
    lake = packlake.open(tmp_path / "lake")
    row = lake.sql(
        "SELECT duration, fps, media.frames, media.size, bytes, \"to\" FROM samples WHERE caption = 'a 7'"
    ).row(0)
    assert row[:4] == (0.4, 25, 10, len(VIDEO)) and 0 < row[4] < len(VIDEO) / 4 and row[5] == 0.68
    assert len(set(column(lake, "hash").values())) == 44
    stored = pl.read_delta(str(tmp_path / "lake/index")).filter(caption="b")["media"][0]
    assert (stored["start_frame"], stored["frames"]) == (25, 25)


def test_a_faulty_range_is_rejected_by_its_row(tmp_path):
    faults = {
        (3, 4.5): "lies outside its video, which lasts 4.000 s",
        (4, ""): "lies outside",
        (-1, 1): "before its video does",
        (2, 2): "not after its start",
        (1.01, 1.02): "holds no frame",
        ("soon", 1): "'soon' is no time",
    }
    rows = [*(("a.mp4", *times) for times in faults), ("c.jpg", 0, 1), ("gone.mp4", 0, 1), ("a.mp4", 3, 4.03)]
    report = ingest(tmp_path, ("path", "from", "to"), *rows, files={"c.jpg": 1}, **TIMES)
    reasons = {int(name.partition(", line ")[2].split()[0]): reason for name, reason in report.rejected}
    for line, expected in enumerate([*faults.values(), "it is no video", "gone.mp4 is not in"], 2):
        assert expected in reasons.pop(line)
    assert not reasons and frames(tmp_path) == {"a.mp4#3-4.03": (75, 25, None)}


def test_options_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(PacklakeError, match='no field "begin", which --start names; it has path, from'):
        ingest(tmp_path, ("path", "from"), ("a.mp4", 1), start="begin")
    with pytest.raises(PacklakeError, match="Give it alone"):
        ingest(tmp_path, ("path", "from"), ("a.mp4", 1), start="from", ranges="from")
    report = packlake.ingest(tmp_path / "lake", tmp_path / "in/a.mp4", **TIMES)
    assert not report.added and "no row of a manifest" in report.rejected[0].reason
    report = packlake.ingest(tmp_path / "lake", [{"video": tmp_path / "in/a.mp4", "from": 1}], source="x", **TIMES)
    assert not report.added and 'no "to"' in report.rejected[0].reason


@pytest.mark.parametrize("options", [{}, {"media": "{videoID}.mp4"}, {"start": "timestamp", "end": "timestamp"}])
def test_panda_70m(tmp_path, options):
    header = ("videoID", "url", "timestamp", "caption", "matching_score", "shot_boundary_detection")
    times = [["0:00:00.400", "0:00:01.000"], ["0:00:02.000", "0:00:03.960"], ["0:00:03.000", "0:00:09.000"]]
    rows = [
        (
            "007",
            "https://example.invalid/watch?v=007",
            times,
            ["It's a dog.", 'A "cat", asleep.', "late"],
            [0.5, 0.25, 1],
            [times[:1]] * 3,
        ),
        ("b", "https://example.invalid/watch?v=b", times[:1], ["alone"], [0.125], [times[:1]]),
        ("a", "https://example.invalid/watch?v=a", times[:2], ["too few"], [1, 1], []),
    ]
    report = ingest(tmp_path, header, *rows, files={"007.mp4": VIDEO}, **options)
    assert frames(tmp_path) == {
        "007.mp4#0.4-1": (10, 15, "It's a dog."),
        "007.mp4#2-3.96": (50, 49, 'A "cat", asleep.'),
        "b.mp4#0.4-1": (10, 15, "alone"),
    }
    assert sorted(reason[:22] for _, reason in report.rejected) == ["it has 2 ranges, and 1", "its range from 3 s to "]
    lake = packlake.open(tmp_path / "lake")
    found = lake.sql("SELECT matching_score, start_seconds, end_seconds, videoID FROM samples ORDER BY id").rows()
    assert found == [(0.5, 0.4, 1, "007"), (0.25, 2, 3.96, "007"), (0.125, 0.4, 1, "b")]


def test_video2dataset_lists_ranges_but_its_output_is_cut_already(tmp_path):
    write(tmp_path, {"a.mp4": VIDEO, "b.mp4": OTHER})
    pq.write_table(
        pa.table({"url": ["a.mp4"], "caption": ["both"], "clips": [[[0.0, 1.0], [2.0, 2.2]]]}), tmp_path / "l.parquet"
    )
    packlake.ingest(tmp_path / "lake", tmp_path / "l.parquet")
    record = {"clips": [[1.0, 3.0]], "status": "success", "error_message": None}
    write(tmp_path, {"done.jsonl": json.dumps(record | {"path": "b.mp4"}), "out/0.mp4": OTHER, "out/0.json": record})
    packlake.ingest(tmp_path / "lake", [tmp_path / "done.jsonl", tmp_path / "out"])
    whole = (None, 50, None)
    assert frames(tmp_path) == {
        "a.mp4#0-1": (0, 25, "both"),
        "a.mp4#2-2.2": (50, 5, "both"),
        "b.mp4": whole,
        "0.mp4": whole,
    }


def test_ranges_from_python_a_folder_and_an_archive(tmp_path):
    rows = [{"video": VIDEO, "id": "x", "spans": [(0, 1), (1, 2)], "caption": ["one", "two"]}]
    packlake.ingest(tmp_path / "lake", rows, source="dicts", ranges="spans")
    listing = sheet(
        ("file_name", "from", "to", "name"), ("v.mp4", 1, 2, "p"), ("v.mp4", 2, 3, "q"), ("v.mp4", 3, 4, "q")
    )
    write(
        tmp_path,
        {"set/metadata.csv": listing, "set/v.mp4": VIDEO, "t.tar": archive({"metadata.csv": listing, "v.mp4": VIDEO})},
    )
    report = packlake.ingest(tmp_path / "lake", tmp_path / "set", key="name", **TIMES)
    assert "an earlier input already has the id" in report.rejected[0].reason
    packlake.ingest(tmp_path / "lake", tmp_path / "t.tar", **TIMES)
    assert {key: found[0] for key, found in frames(tmp_path).items()} == {
        "x#0-1": 0,
        "x#1-2": 25,
        "p": 25,
        "q": 50,
        "v.mp4#1-2": 25,
        "v.mp4#2-3": 50,
        "v.mp4#3-4": 75,
    }
    assert len(packed_videos(tmp_path)) == 1


def test_reruns(tmp_path, monkeypatch):
    header, rows = ("path", "from", "to", "caption"), [("a.mp4", n, n + 1, f"c{n}") for n in range(4)]
    ingest(tmp_path, header, *rows, **TIMES)
    lake = packlake.open(tmp_path / "lake")
    lake.annotate(set={"stars": "media.start_frame"})
    lake.delete("caption = 'c0'")
    with monkeypatch.context() as patch:
        patch.setattr(contents, "_read", None)  # nothing is opened
        report = ingest(tmp_path, header, *rows[::-1], **TIMES)
    assert (counts(report), report.deleted) == ((0, 0, 3), 1)
    rows[1:] = [("a.mp4", 1, 2, "new"), ("a.mp4", 1.99, 3, "c2"), ("a.mp4", 3, 3.5, "c3")]
    report = ingest(tmp_path, header, *rows, prune=True, **TIMES)
    assert (counts(report), report.pruned) == ((1, 2, 0), 1)
    assert column(lake, "stars", "caption") == {"new": 25, "c2": 50, "c3": None}  # the same frames are the same sample
    assert len(packed_videos(tmp_path)) == 1
    report = ingest(tmp_path, header, *rows[:-1], ("a.mp4", 3, "3.5x", "c3"), prune=True, **TIMES)
    assert (report.missing, report.pruned) == (1, 0)  # a slip of the hand costs no sample
    damage(tmp_path / "lake", "clips/a.mp4#1-2")
    assert len(lake.verify().damaged) == 3
    assert "Healed 3" in " ".join(ingest(tmp_path, header, *rows, **TIMES).notes) and not lake.verify().damaged
    assert frames(tmp_path)["a.mp4#3-3.5"] == (75, 13, "c3")
    report = ingest(tmp_path, header, *rows, files={"a.mp4": encode_video(grey_frames(200, 32, 16), fps=50)}, **TIMES)
    assert counts(report) == (0, 3, 0) and frames(tmp_path)["a.mp4#3-3.5"] == (150, 25, "c3")


def test_another_lake_takes_ranges_in_as_ranges(tmp_path):
    ingest(tmp_path, ("path", "from", "to"), ("a.mp4", 1, 2), ("a.mp4", 3, 3.5), ("a.mp4", "", ""), **TIMES)
    assert packlake.ingest(tmp_path / "other/lake", tmp_path / "lake").added == 3
    query = "SELECT id, hash, frames, duration, bytes, media.start_frame FROM samples ORDER BY id"
    assert packlake.open(tmp_path / "other/lake").sql(query).equals(packlake.open(tmp_path / "lake").sql(query))
    assert len(packed_videos(tmp_path / "other")) == 1


@pytest.mark.parametrize(
    ("second", "options", "unused"),
    [
        ("a.mp4", {}, "start_time, end_time"),
        ("b.mp4", {"start": "start_time"}, "end_time"),
        ("b.mp4", {}, None),
        ("a.mp4", {"start": "start_time", "end": "end_time"}, None),
    ],
)
def test_a_forgotten_start_or_end_is_named(tmp_path, second, options, unused):
    report = ingest(tmp_path, ("path", "start_time", "end_time"), ("a.mp4", 0, 1), (second, 1, 1.5), **options)
    notes = [note.partition(".")[0] for note in report.notes if "--start start_time --end end_time" in note]
    assert notes == ([f"Not used to cut the videos: {unused}"] if unused else [])
