"""Damage to the index and its log is named before anything is read or removed."""

import math
import os
import random
import shutil
import struct
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from fixtures import ROOT, column, lake_of

import packlake
from packlake import PacklakeError
from packlake._lake.index import checksums
from packlake._lake.index.log import log_name


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    for number, name in enumerate("abc"):
        lake_of(folder, {f"{name}.jpg": number, f"{name}.txt": f"of {name}"})
    return folder / "lake"


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "lake")


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests/data/format1/lake", tmp_path / "released")


def packs(path):
    return sorted((path / "packs").rglob("*.parquet"))


def flipped(content, bit):
    return content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


@pytest.mark.parametrize("which", ["path", "released"])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda file: file.write_bytes(b""), "is empty"),
        (lambda file: file.write_bytes(file.read_bytes().splitlines()[0]), "is cut off"),
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), "is damaged"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
def test_a_damaged_commit_is_named(which, harm, words, request):
    path = request.getfixturevalue(which)
    lake, before = packlake.open(path), packs(path)
    name = log_name(
        max(version for version in range(lake.version) if b'"add"' in (path / log_name(version)).read_bytes())
    )
    harm(path / name)
    for command in (lambda: packlake.open(path), lake.verify, lambda: lake.vacuum(keep_days=0)):
        with pytest.raises(PacklakeError, match=f"{name} {words}"):
            command()
    assert packs(path) == before


def test_an_empty_last_commit_can_be_given_up(path):
    last = path / log_name(packlake.open(path).version)
    last.write_bytes(b"")
    with pytest.raises(PacklakeError, match=r"is empty.*deleting it"):
        packlake.open(path)
    last.unlink()
    assert sorted(column(packlake.open(path), "id")) == ["a.jpg", "b.jpg"]


def test_a_commit_that_still_parses_but_has_lost_its_file(path):
    (path / log_name(2)).write_text((path / log_name(2)).read_text().replace('{"add"', '{"ade"'))
    with pytest.raises(PacklakeError, match="log no longer gives"):
        packlake.open(path)


def test_vacuum_and_verify_see_an_empty_commit_under_a_checkpoint(released):
    DeltaTable(released / "index").create_checkpoint()
    (released / log_name(1)).write_bytes(b"")
    lake = packlake.open(released)
    for command in (lake.verify, lambda: lake.vacuum(keep_days=0)):
        with pytest.raises(PacklakeError, match="is empty"):
            command()


@pytest.mark.parametrize("harm", ["cut", "empty", "missing", "pointer"])
def test_the_commits_stand_in_for_a_damaged_checkpoint(path, harm):
    expected = column(packlake.open(path), "caption")
    DeltaTable(path / "index").create_checkpoint()
    (checkpoint,) = path.glob("index/_delta_log/*.parquet")
    if harm == "missing":
        checkpoint.unlink()
    elif harm == "pointer":
        (path / "index/_delta_log/_last_checkpoint").write_bytes(b'{"vers')
    else:
        checkpoint.write_bytes(checkpoint.read_bytes()[: 500 if harm == "cut" else 0])
    lake = packlake.open(path)
    assert column(lake, "caption") == expected
    lake.tag("mended")
    assert DeltaTable(path / "index").version() == lake.version and column(lake, "caption") == expected


def test_a_damaged_checkpoint_that_is_needed_is_named_and_kept(path):
    lake = packlake.open(path)
    DeltaTable(path / "index").create_checkpoint()
    (checkpoint,) = path.glob("index/_delta_log/*.parquet")
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    (path / log_name(0)).unlink()
    for command in (lambda: packlake.open(path), lambda: lake.delete("true")):
        with pytest.raises(PacklakeError, match=checkpoint.name):
            command()
    assert checkpoint.exists()


@pytest.mark.parametrize("which", ["path", "released"])
def test_a_flipped_bit_in_an_index_file_never_gives_other_values(which, request):
    lake = packlake.open(request.getfixturevalue(which))
    expected, file = lake.sql("FROM samples ORDER BY id"), lake._snapshot.paths[0]
    with open(file, "rb") as stored:
        content = stored.read()
    refused = 0
    for bit in random.Random(0).sample(range(8 * len(content)), 24):
        with open(file, "wb") as stored:
            stored.write(flipped(content, bit))
        os.utime(file, ns=(bit, bit))
        try:
            assert lake.sql("FROM samples ORDER BY id").equals(expected)
        except PacklakeError as error:
            refused += os.path.basename(file) in str(error)
    assert refused == 24 if which == "path" else refused > 8


def test_a_released_file_whose_statistics_would_hide_rows(tmp_path):
    moment = datetime(2020, 1, 1, tzinfo=UTC)
    columns = {"score": [1.5, math.nan, 7.25], "text": ["é" * 3000, "", None], "none": pa.nulls(3, pa.int64())}
    columns |= {"at": [moment] * 3, "day": [moment.date()] * 3, "flag": [True, False, None], "list": [[1], [], None]}
    file = tmp_path / f"part-{'0' * 32}.parquet"
    pq.write_table(pa.table(columns | {"nan": [math.nan] * 3}), file, compression="zstd", write_page_checksum=True)
    checksums.check(str(file), file.name, 0, 3)
    content = file.read_bytes()
    footer = len(content) - 8 - pq.read_metadata(file).serialized_size
    file.write_bytes(content[:footer] + content[footer:].replace(struct.pack("<d", 7.25), struct.pack("<d", 3.625)))
    with pytest.raises(checksums.DamagedFile, match="statistics"):
        checksums.check(str(file), file.name, 0, 3)


def test_a_large_index_file_is_read_once_for_its_checksum_but_always_by_verify(path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 1000)
    real, read = checksums._checksum_of, []
    monkeypatch.setattr(checksums, "_checksum_of", lambda file: read.append(file) or real(file))
    lake = packlake.open(path)
    assert column(lake, "id") == column(packlake.open(path), "id") and len(read) == 3
    assert not lake.verify().damaged and len(read) == 6


def test_compact_gives_released_index_files_a_checksum(released):
    lake = packlake.open(released)
    lake.compact()
    assert all(map(checksums.checksum_in, lake._snapshot.files))


@pytest.mark.parametrize("harm", [os.unlink, lambda pack: os.truncate(pack, 100)])
def test_vacuum_keeps_the_old_packs_while_their_copy_is_lost(path, harm):
    lake, old = packlake.open(path), packs(path)
    version = lake.version
    lake.compact()
    (new,) = set(packs(path)) - set(old)
    harm(new)
    with pytest.raises(PacklakeError, match=f"{new.name}, which is missing or cut off"):
        lake.vacuum(keep_days=0)
    lake.restore(version)
    assert lake.vacuum(keep_days=0).files and not lake.verify().damaged


def test_vacuum_removes_no_pack_that_a_copy_of_the_lake_may_share(path, tmp_path):
    (path / "packs").rename(tmp_path / "disk")
    (path / "packs").symlink_to(tmp_path / "disk")
    copy = packlake.open(shutil.copytree(path, tmp_path / "copy", symlinks=True))
    copy.delete("key = 'a.jpg'")
    with pytest.raises(PacklakeError, match="through a link"):
        copy.vacuum(keep_days=0)
    assert not packlake.open(path).verify().damaged


def test_vacuum_through_a_link_to_the_whole_lake(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    lake = packlake.open(tmp_path / "link")
    lake.delete("true")
    assert lake.vacuum(keep_days=0).files and not packs(path)
