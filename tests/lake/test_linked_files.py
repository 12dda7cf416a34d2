"""The life of a lake that links into Parquet files: changes to them, upkeep, adopting them, and stored format 2."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import xxhash
from fixtures import AWKWARD, column, counts, lake_of, write
from layout_fixtures import jpeg, png, take
from linked_fixtures import PICTURES, TABLE, assert_holds, contents, formats, packs_of, parquet
from view.client import viewing

import packlake
from packlake import PacklakeError
from packlake._lake.index import snapshot
from packlake._lake.upkeep import compact

CODECS = ["none", "snappy", "zstd"]


def linked(folder, codec="snappy"):
    files = {"a.parquet": parquet(TABLE[:3], compression=codec), "b.parquet": parquet(TABLE[3:], compression=codec)}
    return lake_of(folder, files, link=True)[0]


def state_of(folder):
    return {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in Path(folder).iterdir()}


def epoch(lake):
    return contents(packlake.Dataset(lake.select(), batch_size=2, size=16))


def test_the_manuals_recipe_reads_a_compressed_range(tmp_path):
    files = {"a.parquet": parquet(use_dictionary=False, column_encoding={"image.bytes": "DELTA_BYTE_ARRAY"})}
    for n, media in lake_of(tmp_path, files, link=True)[0].sql("SELECT n, media FROM samples").rows():
        uri, description = media["pack"].split("::")
        start, length, codec, expanded, *head = description.split(":")
        stored = Path(uri.removeprefix("file://")).read_bytes()[int(start) :][: int(length)]
        prefix = bytes([int(expanded) & 127 | 128, int(expanded) >> 7])
        data = pa.decompress(prefix + stored, int(expanded), codec, asbytes=True)
        data = (bytes.fromhex("".join(head)) + data[media["offset"] :])[: media["size"]]
        assert (
            data == PICTURES[n]
            and xxhash.xxh3_64_intdigest(data) == media["checksum"] % 2**64
            and bool(head) == (n > 0)
        )


def test_only_versions_with_compressed_ranges_have_format_2(tmp_path, monkeypatch):
    lake, first = lake_of(tmp_path, {"loose/a.jpg": 9}, link=True)
    linked(tmp_path)
    second = lake.tag("linked")
    assert (formats(lake, first.version), formats(lake)) == ("11", "22")
    lake.compact()
    assert formats(lake) == "22"
    lake.compact(adopt=True)
    assert (formats(lake, second), formats(lake)) == ("22", "11")
    lake.restore("linked")
    assert formats(lake) == "22"
    for version in range(lake.version):
        packs = packlake.open(tmp_path / "lake", version=version).sql("SELECT media.pack FROM samples").rows()
        assert formats(lake, version) == "22" or "::" not in str(packs)
    monkeypatch.setattr(snapshot, "FORMAT_VERSION", 1)  # as the first release has it
    with pytest.raises(PacklakeError, match="needs stored format 2"):
        packlake.open(tmp_path / "lake")


@pytest.mark.parametrize(
    ("codec", "fault"), [*((codec, "rewritten") for codec in CODECS), ("zstd", "cut off"), ("snappy", "missing")]
)
def test_a_changed_file_is_named_and_a_rerun_follows_it(tmp_path, codec, fault):
    lake, path = linked(tmp_path, codec), tmp_path / "in/a.parquet"
    lake.annotate(set={"mine": "n * 2"})
    before, moved = column(lake, "mine", "id"), parquet(TABLE.take([2, 0, 1]), compression=codec)
    assert lake.read("in/a/000002") == PICTURES[2]
    path.unlink() if fault == "missing" else path.write_bytes(moved if fault == "rewritten" else moved[:99])
    for read in (lambda: lake.read("in/a/000002"), lambda: epoch(lake)):
        with pytest.raises(PacklakeError, match=r"linked file file://\S+/in/a\.parquet has changed"):
            read()
    assert sorted(one.id for one in lake.verify().damaged) == [f"in/a/00000{n}" for n in range(3)]
    assert counts(lake_of(tmp_path, {"a.parquet": moved}, link=True)[1]) == (0, 3, 3)
    assert column(lake, "mine", "id") == before and not lake.verify().damaged and not packs_of(lake)
    assert_holds(lake)


def test_a_rerun_changes_nothing_and_follows_moved_files(tmp_path):
    lake = linked(tmp_path)
    lake.delete("n = 1")
    version = lake.version
    os.utime(tmp_path / "in/a.parquet")
    report = lake_of(tmp_path, {}, link=True, prune=True)[1]
    assert (counts(report), report.deleted, report.version) == ((0, 0, 5), 1, version)
    report = take(tmp_path, (tmp_path / "in").rename(tmp_path / "there"), link=True, source="in")[1]
    assert (counts(report), report.deleted) == ((0, 5, 0), 1)
    assert_holds(lake, [0, 2, 3, 4, 5])


def test_rows_that_a_file_has_lost_are_named_and_pruned(tmp_path):
    lake = linked(tmp_path)
    write(tmp_path / "in", {"a.parquet": parquet(TABLE[1:3])})
    (note,) = take(tmp_path, tmp_path / "in/a.parquet", link=True)[1].notes[-1:]
    assert "No longer in their linked shards, so training may stop at them: in/a/000000." in note
    (tmp_path / "in/b.parquet").rename(tmp_path / "away")
    report = lake_of(tmp_path, {}, link=True, prune=True)[1]
    assert (report.missing, report.pruned) == (4, 1) and "No longer" not in str(report.notes)
    (tmp_path / "away").rename(tmp_path / "in/b.parquet")
    assert_holds(lake, range(1, 6))


def test_no_command_touches_a_linked_file(tmp_path, cli):
    """Not even in the lake's own folder."""
    lake, _ = lake_of(tmp_path, {"a.jpg": 9})
    lake.delete("true")
    folder = write(tmp_path / "lake/packs/ours", {"a.parquet": parquet(TABLE[:3]), "b.parquet": parquet(TABLE[3:])})
    take(tmp_path, folder, link=True)
    outside = write(tmp_path / "outside", {"c.parquet": parquet(pa.table({"image": [jpeg(7)], "n": [7]}))})
    take(tmp_path, outside, link=True)
    before, path = state_of(folder) | state_of(outside), tmp_path / "lake"
    lake.delete("n IN (0, 7)")
    for command in (["compact", "--rewrite-all"], ["vacuum", "--keep-days", 0, "--yes"], ["verify"]):
        cli(command[0], path, *command[1:])
    assert_holds(lake, range(1, 6))
    lake.compact(adopt=True)
    lake.vacuum(keep_days=0)
    assert state_of(folder) | state_of(outside) == before


def test_the_viewer_reads_compressed_ranges_only_on_request(tmp_path):
    video = (AWKWARD / "videos/bt709.mp4").read_bytes()
    lake, _ = lake_of(tmp_path, {"a.parquet": parquet(pa.table({"media": [jpeg(0), video]}))}, link=True)
    with viewing(lake) as client:
        assert b"--linked" in client.get("/blob", id="in/a/000000").body
    with viewing(lake, linked=True) as client:
        assert client.get("/blob", id="in/a/000000").body == jpeg(0)
        assert client.get("/blob", {"Range": "bytes=10-99"}, id="in/a/000001").body == video[10:100]
        assert client.picture("in/a/000000").any() and client.picture("in/a/000001").any()


def test_vacuum_keeps_a_pack_that_is_reached_only_by_a_link(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    assert take(tmp_path, packs_of(lake), link=True, source="again")[1].added == 1
    lake.delete("source = 'in'")
    lake.compact()
    lake.vacuum(keep_days=0)
    assert lake.verify().blobs == 1 and not lake.verify().damaged


def test_exports_stand_alone_and_never_replace_linked_files(tmp_path, cli):
    lake_of(tmp_path / "first", {f"{n}.jpg": n for n in range(3)})
    cli("export", tmp_path / "first/lake", tmp_path / "out", "--to", "parquet")
    (shard,) = (tmp_path / "out").rglob("*.parquet")
    shard.write_bytes(parquet())
    take(tmp_path, shard, link=True)
    said = cli("export", tmp_path / "lake", tmp_path / "out", "--to", "parquet", "--overwrite", code=1).output
    assert shard.name in said and shard.read_bytes() == parquet()
    cli("export", tmp_path / "lake", tmp_path / "copy", "--to", "lake")
    shard.unlink()
    assert_holds(packlake.open(tmp_path / "copy"))
    assert formats(packlake.open(tmp_path / "copy")) == "11"


@pytest.mark.parametrize("codec", CODECS[:2])
def test_adopting_frees_the_lake_from_its_files(tmp_path, codec, cli, monkeypatch):
    monkeypatch.setattr(compact, "_ROUND_BLOBS", 4)
    table = TABLE.append_column("refs", [[[png(n), png(0)] for n in range(6)]])
    files = {"a.parquet": parquet(table[:3], compression=codec), "b.parquet": parquet(table[3:], compression=codec)}
    lake, report = lake_of(tmp_path, files, link=True)
    batches = epoch(lake)
    assert json.loads(cli("compact", tmp_path / "lake", "--adopt", "--json").stdout)["files_adopted"] == 2
    assert lake.diff(report.version).is_empty() and formats(lake) == "11"
    assert counts(lake_of(tmp_path, {}, link=True)[1]) == (0, 0, 6)
    packs = packs_of(lake)
    assert lake_of(tmp_path, {})[1].added == 0 and packs_of(lake) == packs
    shutil.rmtree(tmp_path / "in")
    lake.vacuum(keep_days=0)
    assert epoch(lake) == batches and not lake.verify().damaged and not lake.compact(adopt=True).files_adopted
    assert_holds(lake)


def test_adopting_leaves_what_it_cannot_read_linked(tmp_path, cli):
    lake = linked(tmp_path)
    (tmp_path / "in/b.parquet").rename(tmp_path / "away")
    said = cli("compact", tmp_path / "lake", "--adopt", code=1).output
    assert "1 linked file became 1 pack" in said and "in/b/000000" in said and formats(lake) == "22"
    (tmp_path / "away").rename(tmp_path / "in/b.parquet")
    assert lake.compact(adopt=True).files_adopted == 1 and formats(lake) == "11"
    shutil.rmtree(tmp_path / "in")
    assert_holds(lake)


def test_a_file_that_is_linked_anew_during_adoption_keeps_its_new_pictures(tmp_path, monkeypatch):
    """The new picture lies at the very place of the old."""
    lake, _ = lake_of(tmp_path, {"a.jpg": 1}, link=True)
    copy = compact._copy

    def copy_and_change(*arguments):
        moved = copy(*arguments)
        lake_of(tmp_path, {"a.jpg": 2}, link=True)
        return moved

    monkeypatch.setattr(compact, "_copy", copy_and_change)
    lake.compact(adopt=True)
    assert lake.read("in/a.jpg") == jpeg(2)
