import json
import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import AWKWARD, column, counts, damage, lake_of, photo_folder, write

import packlake
from packlake import PacklakeError
from packlake._derive.measure import measure
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store import packs
from packlake._lake.upkeep import compact


def files(tmp_path, folder):
    return sorted((tmp_path / "lake" / folder).rglob("*.parquet"))


def everything_in(folder):
    """Raw, and with Parquet's compression undone."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    tables = [pq.read_table(path).to_pylist() for path in paths if path.suffix == ".parquet"]
    return b"".join(path.read_bytes() for path in paths) + repr(tables).encode()


def days_later(monkeypatch, days):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + days * 86400)


def test_compact_merges_and_changes_no_sample(tmp_path, cli, monkeypatch):
    for n in range(4):
        packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / f"s{n}", 3, first=3 * n))
    lake = packlake.open(tmp_path / "lake")
    before = lake.sql("SELECT * EXCLUDE (media) FROM samples ORDER BY id")
    monkeypatch.setattr(compact, "_ROUND_BLOBS", 100)
    assert "became 1" in cli("compact", tmp_path / "lake").stdout
    assert "nothing to compact" in cli("compact", tmp_path / "lake").stdout
    lake.vacuum(keep_days=0)
    assert len(files(tmp_path, "packs")) == len(files(tmp_path, "index")) == 1
    monkeypatch.setattr(packs, "PACK_BYTES", 8000)
    assert lake.compact(rewrite_all=True).packs_written > 2
    assert lake.sql("SELECT * EXCLUDE (media) FROM samples ORDER BY id").equals(before)
    assert all(lake.read(id) == (tmp_path / id).read_bytes() for id in before["id"])
    row = pq.read_table(files(tmp_path, "packs")).to_pylist()[0]
    assert row["caption"] == f"short {json.loads(row['metadata'])['n']}"


def test_compact_and_vacuum_follow_every_kind_of_locator(tmp_path):
    write(tmp_path / "in", {"v.mp4": (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes(), "a.jpg": 1, "b.jpg": 1})
    write(tmp_path, {"masks/a.png": 2, "refs/a_0.jpg": 3, "refs/a_1.jpg": 1, "in/x.jpg": 9, "in/v.txt": "clip"})
    attach = {"mask": tmp_path / "masks", "refs": f"{tmp_path}/refs/{{stem}}_{{n}}"}
    packlake.ingest(tmp_path / "lake", tmp_path / "in", attach=attach)
    lake = packlake.open(tmp_path / "lake")
    lake.delete("key = 'x.jpg'")
    old, version = files(tmp_path, "packs"), lake.version
    lake.compact()
    assert lake.diff(version).is_empty()
    lake.vacuum(keep_days=0)
    report = lake.verify()
    assert (report.samples, report.blobs, report.damaged) == (3, 5, []) and not any(path.exists() for path in old)
    (batch,) = packlake.Dataset(lake.select("kind = 'video'"), batch_size=1, size=16, clips=packlake.Clips(5))
    assert not batch["failed"].any()
    lake.annotate(drop=["mask", "refs"])
    assert lake.compact().packs_replaced == 1 and lake.verify().blobs == 3


def test_erasing_leaves_neither_bytes_nor_captions(tmp_path, cli):
    sources = {"a.jpg": 1, "a.txt": "private words", "a.json": {"name": "private name"}, "b.jpg": 2, "b.txt": "public"}
    lake, _ = lake_of(tmp_path, sources)
    lake_of(tmp_path, {"c.jpg": 3, "c.txt": "private twin", "d.jpg": 3, "d.txt": "public twin"})
    lake.annotate(set={"note": "'private note'"}, where="key = 'a.jpg'")
    path, media = tmp_path / "lake", (tmp_path / "in/a.jpg").read_bytes()
    assert media in everything_in(path) and b"private twin" in everything_in(path / "packs")
    cli("delete", path, "--where", "caption LIKE 'private%'", "--yes")
    cli("compact", path)
    cli("vacuum", path, "--keep-days", 0, "--yes")
    left = everything_in(path)
    assert media not in left and b"private" not in left and b"public twin" in left
    assert lake.read("in/d.jpg") == (tmp_path / "in/c.jpg").read_bytes()
    assert packlake.ingest(path, tmp_path / "in").deleted == 2


@pytest.mark.parametrize(
    "change",
    [{"set": {"caption": "'public'"}}, {"set": {"tags": "['x']"}}, {"set": {"name": "NULL"}}, {"drop": "name"}],
    ids=str,
)
def test_erasing_a_caption_or_column_of_samples_that_stay(tmp_path, change):
    column = change.get("drop") or next(iter(change["set"]))
    fields = {"name": "private name", "tags": ["x", "private tags"], "n": 1}
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "private caption", "a.json": fields})
    lake.annotate(**change)
    assert f"private {column}".encode() in everything_in(tmp_path / "lake/packs")
    assert lake.compact().packs_replaced == 1 and lake.compact().packs_replaced == 0
    lake.vacuum(keep_days=0)
    assert f"private {column}".encode() not in everything_in(tmp_path / "lake") and not lake.verify().damaged


def test_compact_copies_no_pack_for_what_samples_have_gained(tmp_path):
    first = {"n": 1, "mixed": True, "Tags": ["é"], "box": [1, 2], "none": None, "face": {"age": 3}, "empty": []}
    second = {"n": 0.1, "mixed": "words", "tags": "one", "box": [0.5, None], "width": 7}
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.json": first, "b.jpg": 2, "b.json": second, "b.txt": "of b"})
    lake.annotate(set={"score": "1.5", "caption": "coalesce(caption, 'new')", "day": "DATE '2020-01-01'"})
    measure(lake._storage, prefix="", threads=1)
    assert lake.compact().packs_replaced == 0
    assert lake.compact(rewrite_all=True).packs_replaced == 1
    lake.annotate(drop="phash")
    assert lake.compact().packs_replaced == 0


def test_vacuum_shows_first_and_keeps_recent_and_tagged_versions(tmp_path, cli, monkeypatch):
    path, lake = tmp_path / "lake", lake_of(tmp_path, {"a.jpg": 1})[0]
    lake.tag("kept")
    untagged = lake_of(tmp_path, {"a.jpg": 2})[1].version
    lake_of(tmp_path, {"a.jpg": 3})
    write(path, {"packs/README.txt": "not ours"})
    days_later(monkeypatch, 29)
    assert "nothing to remove" in cli("vacuum", path).stdout
    days_later(monkeypatch, 2)
    before, version = files(tmp_path, ""), lake.version
    doomed = lake.vacuum(dry_run=True).files
    assert len(doomed) == 2 and doomed[0] in cli("vacuum", path, "--dry-run").stdout
    assert doomed[1] in cli("vacuum", path, input="n\n", code=1).stdout
    assert (files(tmp_path, ""), lake.version) == (before, version)
    cli("vacuum", path, input="y\n")
    assert set(before) - set(files(tmp_path, "")) == {path / name for name in doomed}
    assert not packlake.open(path, version="kept").verify().damaged and not lake.verify().damaged
    assert (path / "packs/README.txt").exists() and "(vacuumed)" in cli("history", path).stdout
    for command in (("info", path, "--version"), ("restore", path), ("tag", path, "late", "--version")):
        assert "a vacuum removed it" in cli(*command, untagged, code=1).stderr


def test_an_old_version_that_was_current_lately_is_kept(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1})
    for log in (tmp_path / "lake/index/_delta_log").glob("*.json"):
        log.write_text(log.read_text().replace('"timestamp":1', '"timestamp":'))
    for file in files(tmp_path, ""):
        os.utime(file, (0, 0))
    lake_of(tmp_path, {"a.jpg": 2})
    assert lake.vacuum().files == []
    assert not packlake.open(tmp_path / "lake", version=report.version).verify().damaged


def test_a_writer_whose_clock_is_behind_costs_no_recent_version(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1})
    for file in files(tmp_path, ""):
        os.utime(file, (0, 0))
    lake_of(tmp_path, {"a.jpg": 2})
    log = max((tmp_path / "lake/index/_delta_log").glob("*.json"))
    log.write_text(log.read_text().replace('"timestamp":1', '"timestamp":'))
    assert lake.vacuum().files == []
    assert not packlake.open(tmp_path / "lake", version=report.version).verify().damaged


def test_vacuum_keeps_the_packs_of_derived_tables(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    (tmp_path / "lake/derived/vae").mkdir(parents=True)
    pq.write_table(lake._query("SELECT media AS latents FROM samples"), tmp_path / "lake/derived/vae/part-0.parquet")
    lake.delete("true")
    assert [name.split("/")[0] for name in lake.vacuum(keep_days=0).files] == ["index"]


def test_verify_names_the_damaged_and_ingest_heals_what_left_no_trace(tmp_path, cli):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "old", "b.jpg": 2, "twin.jpg": 1})
    lake.annotate(set={"caption": "'edited'"})
    times = {pack: pack.stat().st_mtime_ns for pack in files(tmp_path, "packs")}
    damage(tmp_path / "lake", "in/a.jpg")
    for pack, moment in times.items():
        os.utime(pack, ns=(moment, moment))
    output = cli("verify", tmp_path / "lake", code=1).output
    assert "in/a.jpg: its bytes" in output and "in/twin.jpg" in output and "in/b.jpg" not in output
    assert "Healed 2 damaged samples" in cli("ingest", tmp_path / "lake", tmp_path / "in").stdout
    assert "all are sound" in cli("verify", tmp_path / "lake").stdout
    assert set(column(lake, "caption").values()) == {"edited"}
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "in")) == (0, 0, 3)
    assert not list((tmp_path / "lake/damaged").iterdir())


def test_compact_does_not_copy_damage(tmp_path, cli):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3})
    damage(tmp_path / "lake", "in/a.jpg")
    lake.delete("key = 'c.jpg'")
    assert "in/a.jpg" in cli("compact", tmp_path / "lake", code=1).stderr
    lake.vacuum(keep_days=0)
    assert [one.id for one in lake.verify().damaged] == ["in/a.jpg"]


def test_a_damaged_index_file_stops_verify_and_vacuum(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    files(tmp_path, "index")[0].write_bytes(b"PAR1")
    for action in (lake.verify, lambda: lake.vacuum(keep_days=0)):
        with pytest.raises(PacklakeError, match=r"index file.*cannot be read"):
            action()
    assert files(tmp_path, "packs")


def test_a_linked_file_is_left_alone_and_its_change_reported(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    linked = shutil.copy(tmp_path / "in/a.jpg", tmp_path / "linked é.jpg")

    def link(edit):
        (name,) = edit.snapshot.files
        table = edit.read(name)
        media = table["media"][0].as_py() | {"pack": f"file://{linked}", "offset": 0}
        edit.replace(name, patch(table, [0], pa.table({"media": pa.array([media], table["media"].type)})))

    IndexWriter(lake._storage).transact("link", link)
    lake.compact(rewrite_all=True)
    lake.vacuum(keep_days=0)
    assert lake.read("in/a.jpg") == linked.read_bytes() and not files(tmp_path, "packs")
    for content in (linked.read_bytes()[::-1], b"short"):
        linked.write_bytes(content)
        assert "has changed" in lake.verify().damaged[0].reason
        with pytest.raises(PacklakeError, match=r"linked file.*has changed"):
            lake.read("in/a.jpg")
