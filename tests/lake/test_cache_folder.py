import errno
import os
import stat
import time

import pytest
from fixtures import lake_of, write

import packlake
from packlake import PacklakeError
from packlake._lake.local import cache_folder, eviction
from packlake._lake.sql import selecting


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def selections(folder):
    return [path.parent for path in folder.glob("*/*-*/picked")]


def age(path, days):
    for inner in (*path.rglob("*"), path):
        os.utime(inner, (time.time() - days * 86400,) * 2)


def filled(key, size=10, series=None):
    path = cache_folder.result_path(key, series=series)
    cache_folder.fill(path, lambda draft: {"size": (draft / "file").write_bytes(bytes(size))})
    return path


def test_only_its_user_can_read_it(photos, folder):
    for part in ("entries", "media"):
        (folder / f"packlake-{part}").mkdir(parents=True)
        (folder / f"packlake-{part}").chmod(0o755)
    folder.chmod(0o777)
    photos.select()
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o700] * 3
    assert stat.S_IMODE(folder.stat().st_mode) == 0o777  # it is not ours


@pytest.mark.parametrize("counts_as_large", [False, True])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
@pytest.mark.parametrize("name", ["0.data", "column.data", "record"])
def test_a_damaged_selection_is_made_again(photos, folder, monkeypatch, name, harm, counts_as_large):
    monkeypatch.setattr(cache_folder, "_ALWAYS_CHECKED_BYTES", 0 if counts_as_large else 1 << 20)

    def captions():
        batches = packlake.Dataset(photos.select("n < 9"), batch_size=9, size=8, shuffle=False)
        return [(batch["id"], batch["caption"]) for batch in batches]

    expected, path = captions(), selections(folder)[0] / name
    if name == "column.data":
        (path,) = (one for one in folder.rglob(name) if b"short 3" in one.read_bytes())
    data, before = path.read_bytes(), path.stat()
    path.write_bytes(data[:-20] if harm == "cut" else data.replace(b"3", b"2").replace(b" 9]", b" 8]"))
    assert path.read_bytes() != data
    path.unlink() if harm == "remove" else os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert captions() == expected and len(expected[0][0]) == 9


def test_a_large_entry_is_read_in_full_once_an_hour(monkeypatch):
    path, read, checksum = filled("large", 2 << 20), [], cache_folder._checksum
    monkeypatch.setattr(cache_folder, "_checksum", lambda file: read.append(file) or checksum(file))
    assert cache_folder.fill(path, None) == {"size": 2 << 20} and not read
    age(path / "checked", 0.1)
    assert cache_folder.fill(path, None) == cache_folder.fill(path, None) and read == [path / "file"]


def test_a_selection_replaces_those_of_earlier_versions_unless_they_are_in_use(tmp_path, folder):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    in_use = lake.select()
    for number in range(3):
        lake.annotate(set={"n": str(number)})
        lake.select()
    assert len(selections(folder)) == 2 and in_use._result_path.exists()


def test_the_least_recently_used_entries_go_when_there_are_too_many(folder, monkeypatch):
    mapped, old, new = (filled(name, 100_000, series=name) for name in ("mapped", "old", "new"))
    read_by_path, held = filled("fresh", 100_000), eviction.map_file(mapped / "file")
    for path, days in ((mapped, 9), (read_by_path, 0.03), (old, 0.02), (new, 0.01)):
        age(path, days)
    monkeypatch.setattr(eviction, "ROOM_BYTES", 450_000)
    monkeypatch.setattr(eviction, "_BYTES_PER_SWEEP", 1)
    last = filled("last", 100_000)
    assert [path.exists() for path in (mapped, read_by_path, old, new, last)] == [True, True, False, True, True]
    assert len(held) == 100_000


def test_a_sweep_removes_only_what_the_cache_made_and_nobody_uses(folder):
    stale, scratch = filled("stale"), cache_folder.scratch_folder()
    kept = {"packlake-entries/notes.txt": "x", "packlake-scratch/mine/a": "x", "packlake-scratch/tmpin_use_1/a/b": "x"}
    write(folder, kept | {"packlake-scratch/tmpleftover/a": "x", f"packlake-scratch/packs-{'0' * 32}.parquet": "x"})
    age(folder, 8)
    (scratch / "tmpin_use_1/a/b").touch()
    eviction.sweep(stale.parent, scratch, room_bytes=10**9)
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} == set(kept)


def test_a_full_disk_is_cleared_and_then_named(photos, folder, monkeypatch):
    write_rows = selecting.write_rows

    def write_if_alone(*arguments):
        if len(selections(folder)) > 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_rows(*arguments)

    photos.select("n < 3")
    monkeypatch.setattr(selecting, "write_rows", write_if_alone)
    in_use = photos.select("n < 4")
    with pytest.raises(PacklakeError, match=f"cache folder {folder}.*No space.*PACKLAKE_CACHE"):
        photos.select("n < 5")
    assert len(in_use) == 4


def test_the_folder_may_be_removed_while_it_is_being_made(folder, monkeypatch):
    mkdir, removals = os.mkdir, [folder]

    def after_a_removal(path, *mode):
        if removals and path != folder:
            removals.pop().rmdir()
        mkdir(path, *mode)

    monkeypatch.setattr(os, "mkdir", after_a_removal)
    assert cache_folder.media_folder().is_dir() and not removals
