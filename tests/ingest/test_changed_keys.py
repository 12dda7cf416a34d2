"""Annotations and deletions stay with their pictures when keys change, and prune removes only what is surely gone."""

import hashlib
import io
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import as_first_released, column, counts, encoded, lake_of, picture, write

import packlake

PICTURES = [encoded(picture(seed, 16, 16)) for seed in range(8)]
NUMBER_OF = {hashlib.sha256(data).hexdigest(): number for number, data in enumerate(PICTURES)}
AGES = ["today", "first release", "first release, vacuumed"]


def write_rows(path, numbers):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": [PICTURES[n] for n in numbers], "text": [f"text {n}" for n in numbers]}), path)


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, number in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(PICTURES[number])
            archive.addfile(info, io.BytesIO(PICTURES[number]))


def curated(tmp_path, age, *, deleted):
    """Open the lake, give each sample its picture's number as `mark`, and delete one picture."""
    lake = packlake.open(tmp_path / "lake")
    lake.annotate({"hash": list(NUMBER_OF), "mark": list(NUMBER_OF.values())}, on="hash")
    lake.delete(f"mark = {deleted}")
    if age != "today":
        as_first_released(tmp_path / "lake")
    if age != "first release":
        lake.vacuum(keep_days=0)
    return lake


def marks(lake):
    """Return each sample's picture and mark."""
    rows = lake.sql("SELECT hash, mark FROM samples").rows()
    return sorted(((NUMBER_OF[digest], mark) for digest, mark in rows), key=str)


@pytest.mark.parametrize("age", AGES[:2])
def test_rows_keep_their_ids_when_their_numbers_move(tmp_path, age):
    write_rows(tmp_path / "in/a.parquet", [0, 1, 2, 3, 4])
    lake_of(tmp_path, {})
    lake = curated(tmp_path, age, deleted=2)
    ids = column(lake, "id", by="hash")
    write_rows(tmp_path / "in/a.parquet", [1, 2, 5, 4, 3])
    _, report = lake_of(tmp_path, {}, prune=True)
    assert (*counts(report), report.deleted, report.pruned) == (1, 0, 3, 1, 1)
    assert marks(lake) == [(1, 1), (3, 3), (4, 4), (5, None)]
    assert all(ids.get(digest, now) == now for digest, now in column(lake, "id", by="hash").items())
    version = lake.version
    assert counts(lake_of(tmp_path, {}, prune=True)[1]) == (0, 0, 4) and lake.version == version


def test_a_moved_row_that_may_be_a_deleted_one_is_rejected(tmp_path):
    write_rows(tmp_path / "in/a.parquet", [0, 1, 2, 3])
    lake_of(tmp_path, {})
    lake = curated(tmp_path, AGES[2], deleted=2)
    write_rows(tmp_path / "in/a.parquet", [0, 1, 2, 3, 4])
    assert lake_of(tmp_path, {})[1].rejected == []
    write_rows(tmp_path / "in/a.parquet", [1, 2, 3, 4])
    (rejection,) = lake_of(tmp_path, {})[1].rejected
    assert "in/a/000002" in rejection.reason and marks(lake) == [(0, 0), (1, 1), (3, 3), (4, None)]
    assert lake_of(tmp_path, {}, undelete=True)[1].added == 1 and (2, None) in marks(lake)


def test_rows_are_found_in_other_files(tmp_path):
    write_rows(tmp_path / "in/0-of-1.parquet", [0, 1, 2, 3])
    lake_of(tmp_path, {})
    lake = curated(tmp_path, "today", deleted=2)
    (tmp_path / "in/0-of-1.parquet").unlink()
    write_rows(tmp_path / "in/0-of-2.parquet", [1, 2])
    write_rows(tmp_path / "in/1-of-2.parquet", [3, 4])
    assert lake_of(tmp_path, {})[1].missing == 1
    assert marks(lake) == [(0, 0), (1, 1), (3, 3), (4, None)]
    assert column(lake, "shard")["1-of-2/000000"] == "1-of-2.parquet"


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize("given", ["in", "in/*.tar"])
def test_following_the_advice_on_repeated_keys(tmp_path, monkeypatch, age, given):
    monkeypatch.setattr("packlake._ingest.run._KEPT_ITEMS", 1)
    write_tar(tmp_path / "in/a.tar", {"0.jpg": 0, "1.jpg": 1})
    write_tar(tmp_path / "in/b.tar", {"0.jpg": 2, "1.jpg": 3, "2.jpg": 4})
    report = packlake.ingest(tmp_path / "lake", tmp_path / given)
    assert '--key "{shard}/{key}"' in report.rejected[0].reason
    lake = curated(tmp_path, age, deleted=1)
    for dry_run in (True, False):
        report = packlake.ingest(tmp_path / "lake", tmp_path / given, key="{shard}/{key}", prune=True, dry_run=dry_run)
        assert (*counts(report), report.deleted, report.missing) == (2, 2, 0, 1, 0)
    assert marks(lake) == [(0, 0), (2, None), (3, None), (4, 4)]
    assert sorted(column(lake, "id")) == ["a.tar/0", "b.tar/0", "b.tar/1", "b.tar/2"]
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / given, key="{shard}/{key}")) == (0, 0, 4)


@pytest.mark.parametrize("age", AGES)
def test_a_deleted_row_stays_out_when_ids_turn_out_to_restart_in_each_split(tmp_path, age):
    (tmp_path / "in/data").mkdir(parents=True)
    for split, numbers in {"test": [0, 1], "train": [2, 3]}.items():
        rows = pa.table({"id": [0, 1], "image": [PICTURES[number] for number in numbers]})
        pq.write_table(rows, tmp_path / f"in/data/{split}-00000-of-00001.parquet")
    assert len(lake_of(tmp_path, {}, key="id")[1].rejected) == 2
    lake = curated(tmp_path, age, deleted=0)
    lake_of(tmp_path, {}, prune=True)
    assert marks(lake) == [(1, 1), (2, None), (3, None)]


def test_every_picture_that_an_unrecorded_deletion_may_have_been_stays_out(tmp_path):
    write_tar(tmp_path / "in/a.tar", {"photo.jpg": 1, "other.jpg": 2})
    lake_of(tmp_path, {})
    lake = curated(tmp_path, AGES[2], deleted=1)
    write_tar(tmp_path / "in/a.tar", {"photo.v1.jpg": 0, "photo.v2.jpg": 1, "other.jpg": 2, "photos.jpg": 3})
    _, report = lake_of(tmp_path, {})
    assert marks(lake) == [(2, 2), (3, None)] and any("in/photo.v1, in/photo.v2" in note for note in report.notes)


def test_samples_that_have_become_masks_are_pruned_though_their_folder_has_no_other(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "other/a.png": 2})
    assert lake_of(tmp_path, {}, attach={"mask": "other"}, prune=True)[1].pruned == 1
    assert lake.sql("SELECT key, mask IS NULL FROM samples").rows() == [("a.jpg", False)]


def test_a_renamed_file_keeps_its_sample_and_a_copy_gets_a_new_one(tmp_path):
    lake_of(tmp_path, {"x/b.jpg": PICTURES[0], "x/c.jpg": PICTURES[1], "z.jpg": PICTURES[2]})
    lake = curated(tmp_path, "today", deleted=1)
    (tmp_path / "in/x").rename(tmp_path / "in/y")
    _, report = lake_of(tmp_path, {"a.jpg": PICTURES[2], "y/b.txt": "new"}, prune=True)
    assert (*counts(report), report.deleted, report.missing) == (1, 1, 1, 1, 0)
    assert column(lake, "mark") == {"a.jpg": None, "y/b.jpg": 0, "z.jpg": 2}
    assert column(lake, "caption")["y/b.jpg"] == "new"


def write_numbered(folder, container, pictures):
    """Write these pictures as 0.jpg, 1.jpg and so on, in place of whatever was there."""
    shutil.rmtree(folder, ignore_errors=True)
    if container == "tar":
        write_tar(folder / "s.tar", {f"{place}.jpg": number for place, number in enumerate(pictures)})
    else:
        write(folder, {f"{place}.jpg": PICTURES[number] for place, number in enumerate(pictures)})


@pytest.mark.parametrize("container", ["folder", "tar"])
@pytest.mark.parametrize("pictures", [[7, 0, 1, 2, 3], [1, 2, 3], [0, 1, 3, 2], [3, 2, 1, 0], [0, 1, 3]], ids=str)
def test_renumbered_files_keep_their_annotations_and_deletions(tmp_path, container, pictures):
    write_numbered(tmp_path / "in", container, range(4))
    packlake.ingest(tmp_path / "lake", tmp_path / "in")
    lake = curated(tmp_path, "today", deleted=2)
    write_numbered(tmp_path / "in", container, pictures)
    foreseen = packlake.ingest(tmp_path / "lake", tmp_path / "in", dry_run=True)
    report = packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True)
    assert (*counts(foreseen), foreseen.deleted) == (*counts(report), report.deleted)
    found = lake.sql("SELECT key, hash, mark FROM samples ORDER BY key").rows()
    assert [(int(key[0]), NUMBER_OF[digest], mark) for key, digest, mark in found] == [
        (place, number, None if number == 7 else number) for place, number in enumerate(pictures) if number != 2
    ]
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True).version == report.version


def test_a_sample_whose_id_goes_to_a_renumbered_file_stays_as_missing(tmp_path):
    lake_of(tmp_path, {f"{number}.jpg": PICTURES[number] for number in range(4)})
    lake = curated(tmp_path, "today", deleted=3)
    write_numbered(tmp_path / "in", "folder", [1, 2])
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in").missing == 1
    assert column(lake, "mark") == {f"0.jpg-{hashlib.sha256(PICTURES[0]).hexdigest()[:8]}": 0, "0.jpg": 1, "1.jpg": 2}


def test_a_file_that_is_moved_over_another_replaces_its_media(tmp_path):
    lake_of(tmp_path, {"a.jpg": PICTURES[0], "upscaled.jpg": PICTURES[1], "deleted.jpg": PICTURES[2]})
    lake = curated(tmp_path, "today", deleted=2)
    (tmp_path / "in/upscaled.jpg").replace(tmp_path / "in/a.jpg")
    _, report = lake_of(tmp_path, {"deleted.jpg": PICTURES[3]}, prune=True)
    assert marks(lake) == [(1, 0)] and (report.deleted, report.pruned) == (1, 1)


def test_a_copy_in_a_further_shard_takes_nothing_over(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"in/{name}.tar", {f"{name}.jpg": 0})
        assert packlake.ingest(tmp_path / "lake", tmp_path / f"in/{name}.tar").added == 1
    assert sorted(column(packlake.open(tmp_path / "lake"), "id")) == ["a", "b"]


def test_a_sample_whose_file_is_rejected_under_a_new_key_is_not_pruned(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    (tmp_path / "in/a.jpg").rename(tmp_path / "in/c.jpg")
    _, report = lake_of(tmp_path, {"c.json": "{broken"}, prune=True)
    assert (len(report.rejected), report.pruned, len(lake.select())) == (1, 0, 2)


@pytest.mark.parametrize("gone", ["everything", "a linked folder", "the files of a folder", "a shard"])
def test_what_is_wholly_gone_is_not_pruned(tmp_path, gone):
    write(tmp_path, {"in/a.jpg": 1, "in/b.jpg": 2, "in/mount/c.jpg": 3, "disk/d.jpg": 4})
    (tmp_path / "in/linked").symlink_to(tmp_path / "disk")
    for number in (0, 1):
        write_tar(tmp_path / f"in/shards/{number}.tar", {f"{number}.jpg": number})
    lake, _ = lake_of(tmp_path, {})
    (tmp_path / "in/a.jpg").unlink()
    if gone == "a shard":
        (tmp_path / "in/shards/1.tar").unlink()
    else:
        folder = {"everything": "in", "a linked folder": "disk", "the files of a folder": "in/mount"}[gone]
        shutil.rmtree(tmp_path / folder)
        if gone != "a linked folder":
            (tmp_path / folder).mkdir()
    report = packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True)
    assert report.pruned == (gone != "everything") and len(lake.select()) == 6 - report.pruned
    assert any("packlake delete" in note for note in report.notes)


def test_a_copy_of_one_of_its_files_does_not_get_an_empty_folder_pruned(tmp_path):
    lake, _ = lake_of(tmp_path, {"mount/a.jpg": 1, "mount/b.jpg": 2})
    shutil.rmtree(tmp_path / "in/mount")
    assert lake_of(tmp_path, {"copy.jpg": 1}, prune=True)[1].pruned == 0 and len(lake.select()) == 2


def test_a_manifest_may_drop_a_whole_folder(tmp_path):
    write(tmp_path, {"x/a.jpg": 1, "y/b.jpg": 2})
    for rows in ("x/a.jpg\ny/b.jpg", "x/a.jpg"):
        manifest = write(tmp_path, {"list.csv": f"file_name\n{rows}\n"}) / "list.csv"
        report = packlake.ingest(tmp_path / "lake", manifest, prune=True)
    assert report.pruned == 1
