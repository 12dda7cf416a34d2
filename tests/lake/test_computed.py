from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from fixtures import column, encoded, lake_of, picture

from packlake import PacklakeError
from packlake._lake.edit.computations import writer as results_module
from packlake._lake.edit.computations.columns import finished_rows, unfinished
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.packs import SealedPack

KEYS = [f"{n}.jpg" for n in range(6)]


@pytest.fixture
def lake(tmp_path):
    """Three index files of two samples."""
    for first in (0, 2, 4):
        made, _ = lake_of(tmp_path, {f"{n}.jpg": n for n in (first, first + 1)})
    return made


def not_done(lake, revision="v1"):
    """Both ways of asking must agree."""
    snapshot, selection = IndexWriter(lake._storage).snapshot, lake.select()
    table = pa.concat_tables(table for table, _ in unfinished(snapshot, "job", revision)).sort_by("id")
    done = {n for places, _ in finished_rows(selection._rows, snapshot, "job", revision) for n in places.tolist()}
    assert [name for n, name in enumerate(selection.to_polars()["id"]) if n not in done] == table["id"].to_pylist()
    return table


def left(lake, revision="v1"):
    return [int(name[3]) for name in not_done(lake, revision)["id"].to_pylist()]


def job(lake, revision="v1", name="job"):
    return ComputedWriter(IndexWriter(lake._storage), "derive", name, revision)


def test_null_counts_as_done_until_the_media_the_revision_or_the_value_changes(lake, tmp_path):
    with job(lake) as results:
        results.add(not_done(lake)[:5], {"score": pa.array([0, None, 2, 3, 4]), "never": pa.nulls(5)})
    assert (results.stored, results.columns, left(lake)) == (5, ["score"], [5])
    assert len(left(lake, "v2")) == 6
    lake_of(tmp_path, {"1.jpg": encoded(picture(9))})
    assert 'computed by "job"' in lake.annotate(set={"score": "NULL"}, where="key = '2.jpg'").notes[0]
    lake.compact()
    assert left(lake) == [1, 2, 5]
    lake.annotate(drop="score")
    with job(lake) as results:
        results.add(not_done(lake)[:1], {"score": pa.array(["text now"])})
    assert left(lake) == [1, 2, 3, 4, 5]


def test_types_settle_and_widen_and_a_new_revision_leaves_nothing_of_the_old(lake, monkeypatch):
    monkeypatch.setattr(results_module, "COMMIT_SECONDS", 0)
    monkeypatch.setattr("packlake._lake.edit.computations.pending._PIECE_TABLES", 1)
    rows = not_done(lake)
    with job(lake) as results:
        results.add(rows[:1], {"a": pa.array([1], pa.uint8()), "boxes": pa.array([[]])})
        results.add(rows[1:3], {"A": pa.array([2, 3]), "boxes": pa.array([[1], []])})
        results.add(rows[3:], {"a": pa.array([0.5, None, 2]), "more": pa.array([{"x": 1}] * 3)})
        with pytest.raises(PacklakeError, match="holds number, and the new values are text"):
            results.add(rows[:1], {"a": pa.array(["x"])})
    assert [column(lake, "a")[key] for key in KEYS] == [1, 2, 3, 0.5, None, 2]
    assert [column(lake, "boxes")[key] for key in KEYS] == [[], [1], [], None, None, None]
    with job(lake, "v2") as results:
        results.add(not_done(lake, "v2")[1:2], {"a": pa.array([7])})
    assert (column(lake, "a")["1.jpg"], column(lake, "boxes")["1.jpg"], left(lake)) == (7, None, [1])


@pytest.mark.parametrize("name", ["width", "Caption", "captions", "_x", "", " x", "a`b", "MINE", "theirs", 3])
def test_no_other_column_is_overwritten(lake, name):
    lake.annotate(set={"mine": "1"})
    with job(lake, name="other") as results:
        results.add(not_done(lake), {"theirs": pa.array([1] * 6)})
    version = lake.version
    with pytest.raises(PacklakeError, match="another name"), job(lake) as results:
        results.add(not_done(lake), {name: pa.array([2] * 6)})
    assert lake.version == version


def test_an_error_loses_nothing_finished_and_changed_samples_are_passed_over(lake, tmp_path):
    with pytest.raises(ZeroDivisionError), job(lake) as results:
        results.add(not_done(lake)[:5], {"score": pa.array(range(5))})
        lake_of(tmp_path, {"1.jpg": encoded(picture(9))})
        lake.delete("key = '2.jpg'")
        raise ZeroDivisionError
    assert (results.stored, results.passed_over, left(lake)) == (3, 2, [1, 5])
    assert column(lake, "score") == {"0.jpg": 0, "1.jpg": None, "3.jpg": 3, "4.jpg": 4, "5.jpg": None}


def test_a_pack_that_a_vacuum_took_is_not_committed(lake):
    with pytest.raises(PacklakeError, match="vacuum"), job(lake) as results:
        results.add(not_done(lake), {"score": pa.array(range(6))}, SealedPack("packs/gone", 1, 0))
    assert len(left(lake)) == 6


def test_ranks_on_different_machines_commit_at_once(lake, monkeypatch):
    monkeypatch.setattr(results_module, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(results_module, "FileLock", lambda path: pa.BufferOutputStream())
    rows = not_done(lake)

    def rank(number):
        with job(lake) as results:
            for row in range(number, 6, 3):
                results.add(rows[row : row + 1], {"score": pa.array([row])})
        return results.stored

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [2, 2, 2]
    assert column(lake, "score") == {key: n for n, key in enumerate(KEYS)}


def test_a_commit_opens_only_the_files_of_its_samples(lake, monkeypatch):
    monkeypatch.setattr(results_module, "COMMIT_SECONDS", 0)
    rows, seen, real = not_done(lake), [], results_module.connect

    def connect(snapshot, *arguments, **options):
        seen.append(len(snapshot.files))
        return real(snapshot, *arguments, **options)

    monkeypatch.setattr(results_module, "connect", connect)
    with job(lake) as results:
        for row in (0, 1, 0, 2, 3):
            results.add(rows[row : row + 1], {"score": pa.array([len(seen)])})
    assert seen == [1] * 5 and left(lake) == [4, 5]
