import os
import signal
import subprocess
import sys

import pytest
from deltalake import DeltaTable
from fixtures import AWKWARD, column, counts, damage, lake_of, photo_folder, write

import packlake
from packlake._ingest.check import checking
from packlake._ingest.commit import writer
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store import checked_reads
from packlake._lake.store.pack_file import PackFile
from packlake._lake.store.storage import Storage


def packs(tmp_path):
    return sorted((tmp_path / "lake/packs").rglob("*.parquet"))


def test_a_rerun_writes_nothing_and_keeps_annotations(tmp_path):
    files = {"a.jpg": 1, "a.txt": "old"}
    lake, _ = lake_of(tmp_path, files)
    lake.annotate({"key": ["a.jpg"], "caption": ["edited"]}, on="key")
    version = lake.version
    _, report = lake_of(tmp_path, files)  # the same content with new file times
    assert counts(report) == (0, 0, 1) and lake.version == version
    assert column(lake, "caption") == {"a.jpg": "edited"}


def test_a_rerun_does_not_open_untouched_files(tmp_path, monkeypatch):
    lake_of(tmp_path, {"a.jpg": 1, "a.txt": "x"})
    monkeypatch.setattr(checking, "read_sample", None)
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "in")) == (0, 0, 1)


def test_a_changed_caption_sets_only_what_ingest_supplies(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "old", "b.jpg": 2})
    lake.annotate({"key": ["a.jpg"], "score": [7]}, on="key")
    before = packs(tmp_path)
    _, report = lake_of(tmp_path, {"a.txt": "new"})
    assert counts(report) == (0, 1, 1) and packs(tmp_path) == before
    assert lake.sql("SELECT caption, score FROM samples WHERE key = 'a.jpg'").rows() == [("new", 7)]


def test_an_annotation_that_equals_a_caption_long_gone_is_not_cleared(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "old"})
    lake.annotate({"key": ["a.jpg"], "caption": ["edited"]}, on="key")
    (tmp_path / "in/a.txt").unlink()
    lake_of(tmp_path, {})
    lake.annotate({"key": ["a.jpg"], "caption": ["old"]}, on="key")
    _, report = lake_of(tmp_path, {"a.json": {"score": 1}})
    assert counts(report) == (0, 1, 0) and column(lake, "caption") == {"a.jpg": "old"}


def test_changed_media_empties_computed_columns_only(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    lake.annotate({"key": ["a.jpg", "b.jpg"], "own": [1, 2], "sharp": [3, 4]}, on="key")
    DeltaTable(tmp_path / "lake/index").alter.set_column_metadata("sharp", {"packlake.computed": "true"})
    lake_of(tmp_path, {"a.jpg": 3, "b.txt": "only a caption"})
    assert lake.sql("SELECT own, sharp FROM samples ORDER BY key").rows() == [(1, None), (2, 4)]
    assert lake.read("in/a.jpg") == (tmp_path / "in/a.jpg").read_bytes()


def test_files_that_are_gone_are_counted_and_kept(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    (tmp_path / "in/a.jpg").unlink()
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in").missing == 1
    assert len(lake.select()) == 2


def test_a_tombstone_hides_a_sample_and_keeps_it_out(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    DeltaTable(tmp_path / "lake/index").update({"_deleted": "true"}, predicate="key = 'a.jpg'")
    _, report = lake_of(tmp_path, {"a.jpg": 5})
    assert report.deleted == 1 and list(column(lake, "id")) == ["b.jpg"]


def test_equal_bytes_are_stored_once(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 1})
    packlake.ingest(tmp_path / "lake", write(tmp_path / "more", {"c.jpg": 1}))
    assert lake.sql("SELECT count(DISTINCT media), count(*) FROM samples").rows() == [(1, 3)]
    assert len(packs(tmp_path)) == 1


def test_a_killed_run_continues(tmp_path):
    photo_folder(tmp_path / "in", 30)
    script = (
        "import os, sys, packlake; from packlake._ingest.commit import writer\n"
        "from packlake._lake.index.commits import IndexWriter\n"
        "writer._GROUP_ROWS = 8; real, calls = IndexWriter.transact, []\n"
        "def transact(*a):\n"
        "    calls.append(1)\n"
        "    if len(calls) == 3: os.kill(os.getpid(), 9)\n"
        "    real(*a)\n"
        "IndexWriter.transact = transact; packlake.ingest(*sys.argv[1:])"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "lake", tmp_path / "in"]).returncode == -signal.SIGKILL
    )
    done = len(packlake.open(tmp_path / "lake").select())
    assert 0 < done < 30
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "in")) == (30 - done, 0, done)
    assert sorted(column(packlake.open(tmp_path / "lake"), "n").values()) == list(range(30))


def before_first_commit(monkeypatch, interfere):
    """Run `interfere` after a writer has prepared its edit and before it commits."""
    real = IndexWriter._try_commit

    def commit(*arguments):
        monkeypatch.setattr(IndexWriter, "_try_commit", real)
        interfere()
        return real(*arguments)

    monkeypatch.setattr(IndexWriter, "_try_commit", commit)


def test_a_writer_that_loses_the_race_matches_again(tmp_path, monkeypatch):
    folder = photo_folder(tmp_path / "in", 6)
    before_first_commit(
        monkeypatch, lambda: packlake.ingest(tmp_path / "lake", [folder / "001.jpg", folder / "004.jpg"])
    )
    assert counts(packlake.ingest(tmp_path / "lake", folder)) == (4, 0, 2)
    assert sorted(packlake.open(tmp_path / "lake").sql("SELECT n FROM samples")["n"]) == list(range(6))


def test_packs_older_than_a_vacuum_cutoff_are_written_again(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    kept = packs(tmp_path)

    def vacuum():
        (pack,) = set(packs(tmp_path)) - set(kept)
        cutoff = {"packlake.vacuumCutoff": str(int(pack.stat().st_mtime * 1000) + 10)}
        DeltaTable(tmp_path / "lake/index").alter.set_table_properties(cutoff, raise_if_not_exists=False)
        pack.unlink()

    before_first_commit(monkeypatch, vacuum)
    assert counts(lake_of(tmp_path, {"b.jpg": 2})[1]) == (1, 0, 1)
    assert lake.read("in/b.jpg") == (tmp_path / "in/b.jpg").read_bytes()


def test_packs_and_index_files_are_synced_before_the_commit(tmp_path, monkeypatch):
    order, real = [], Storage.sync
    monkeypatch.setattr(Storage, "sync", lambda storage, name: (order.append(name), real(storage, name)))
    lake_of(tmp_path, {"a.jpg": 1})
    assert [name.split("/")[0] if "_delta_log" not in name else "log" for name in order] == [
        "log",
        "packs",
        "index",
        "log",
        "sources",
    ]


def test_a_full_disk_leaves_a_whole_lake(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    kept = packs(tmp_path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(packlake.PacklakeError, match="No space left"):
        patch.setattr(os, "fsync", full)
        lake_of(tmp_path, {"b.jpg": 2})
    assert packs(tmp_path) == kept and len(lake.select()) == 1


def test_a_failed_write_that_only_an_early_sync_hears_of_is_not_committed(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    kept, real = packs(tmp_path), os.fsync

    def fails_once(descriptor):
        monkeypatch.setattr(os, "fsync", real)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("packlake._lake.store.pack_file._ROW_GROUP_ROWS", 1)
    monkeypatch.setattr(os, "fsync", fails_once)
    with pytest.raises(packlake.PacklakeError, match="Input/output error"):
        lake_of(tmp_path, {"b.jpg": 2, "c.jpg": 3})
    assert packs(tmp_path) == kept and len(lake.select()) == 1


def test_packs_are_cut_by_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PACK_BYTES", 8000)
    sealed, real = [], PackFile.seal
    monkeypatch.setattr(PackFile, "seal", lambda pack: (sealed.append(pack.size), real(pack))[1])
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "in", 20))
    assert len(sealed) > 2 and max(sealed) < 8000 + 4000


def test_prune_removes_what_is_gone_and_lets_it_return(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    packlake.ingest(tmp_path / "lake", write(tmp_path / "more", {"c.jpg": 3}))
    before = packs(tmp_path)
    (tmp_path / "in/a.jpg").unlink()
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in/b.jpg", prune=True).missing == 0
    assert packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True).missing == 1
    assert sorted(column(lake, "id")) == ["b.jpg", "c.jpg"] and packs(tmp_path) == before
    assert counts(lake_of(tmp_path, {"a.jpg": 1})[1]) == (1, 0, 1)


def test_prune_spares_what_another_writer_adds_meanwhile(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})
    (tmp_path / "in/a.jpg").unlink()
    before_first_commit(monkeypatch, lambda: lake_of(tmp_path, {"new.jpg": 3}))
    packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True)
    assert sorted(column(lake, "id")) == ["b.jpg", "new.jpg"]


def test_undelete(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "back", "b.jpg": 2})
    lake.delete("key = 'a.jpg'")
    lake.compact()
    lake.vacuum(keep_days=0)
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "in", undelete=True)) == (0, 1, 1)
    assert column(lake, "caption")["a.jpg"] == "back" and lake.read("in/a.jpg") == (tmp_path / "in/a.jpg").read_bytes()


@pytest.mark.parametrize("harm", ["flipped", "cut off", "missing"])
def test_a_rerun_heals_and_keeps_annotations(tmp_path, harm):
    video = (AWKWARD / "videos/bt709.mp4").read_bytes()
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "old", "v.mp4": video})
    lake.annotate(set={"caption": "'edited'", "score": "7"})
    for pack in packs(tmp_path) if harm != "flipped" else ():
        pack.unlink() if harm == "missing" else os.truncate(pack, 100)
    if harm == "flipped":
        damage(tmp_path / "lake", "in/a.jpg")
    report = packlake.ingest(tmp_path / "lake", tmp_path / "in")
    assert counts(report) == ((0, 1, 1) if harm == "flipped" else (0, 2, 0)) and not lake.verify().damaged
    assert lake.sql("SELECT DISTINCT caption, score FROM samples").rows() == [("edited", 7)]


def test_damage_that_a_rerun_cannot_heal_is_reported(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1}, attach={"mask": write(tmp_path / "masks", {"a.png": 2})})
    packs(tmp_path)[0].unlink()
    assert "mask of in/a.jpg" in packlake.ingest(tmp_path / "lake", tmp_path / "in").notes[-1]
    packlake.ingest(tmp_path / "lake", tmp_path / "in", attach={"mask": tmp_path / "masks"})
    assert not lake.verify().damaged


def test_a_rerun_reads_the_packs_of_a_copy_once_and_then_no_more(tmp_path, monkeypatch):
    lake_of(tmp_path, {"a.jpg": 1})
    reads, real = [], checked_reads.fetch
    monkeypatch.setattr(checked_reads, "fetch", lambda *arguments: (reads.append(1), real(*arguments))[1])
    lake_of(tmp_path, {})
    assert not reads
    os.utime(packs(tmp_path)[0], ns=(0, 123_456_700))
    assert [counts(lake_of(tmp_path, {})[1]) for _ in range(2)] == [(0, 0, 1)] * 2 and len(reads) == 1
