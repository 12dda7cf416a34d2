"""What the index's files hold, how they are changed, and that they do not pile up."""

import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from fixtures import AWKWARD, column, lake_of, write
from hypothesis import given
from hypothesis import strategies as st

import packlake
from packlake._lake.index import arrays, files, small_files
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql import engine

NAN = math.nan
SCORES = {
    "id": ["in/a.jpg", "in/b.jpg", "in/c.jpg"],
    "score": [NAN, 7.0, 1.0],
    "parts": [[NAN, 1.0], None, [6.0]],
    "face": [{"size": NAN, "at": [[NAN]], "name": "x"}, {"size": 9.0, "at": [], "name": "y"}, None],
}


def check_that_nan_is_null(lake):
    assert lake.sql("SELECT score, parts, face FROM samples ORDER BY id").rows() == [
        (None, [None, 1.0], {"size": None, "at": [[None]], "name": "x"}),
        (7.0, None, {"size": 9.0, "at": [], "name": "y"}),
        (1.0, [6.0], None),
    ]
    assert lake.select("score >= 5.5").to_polars()["key"].to_list() == ["b.jpg"]
    assert lake.sql("SELECT key FROM samples ORDER BY score DESC LIMIT 1").item() == "b.jpg"
    assert lake.delete("score BETWEEN 25 AND 100 OR parts[1] > 25 OR face.size > 25").deleted == 0


def test_nan_is_null_whoever_stored_it(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3})
    lake.annotate(pa.table(SCORES))
    check_that_nan_is_null(lake)
    (file,) = lake._snapshot.paths
    stored = pq.read_table(file).sort_by("id")
    assert stored["score"].to_pylist() == [None, 7.0, 1.0]
    for name in ("score", "parts", "face"):
        stored = stored.set_column(stored.schema.get_field_index(name), name, pa.array(SCORES[name]))
    write_deltalake(tmp_path / "lake/index", stored, mode="overwrite")
    check_that_nan_is_null(lake)
    lake.annotate({"id": ["in/a.jpg"], "caption": ["written again"]})
    check_that_nan_is_null(lake)


def test_a_derived_nan_is_null_and_counts_as_done(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "text"})
    dataset = packlake.Dataset(lake.select(), size=16, batch_size=1)
    for computed in (1, 0):
        assert (
            packlake.derive(dataset, lambda batch: [NAN], name="score", revision="1", on="sample").computed == computed
        )
    assert column(lake, "score") == {"a.jpg": None}


def test_an_image_is_not_hdr(tmp_path):
    lake, report = lake_of(tmp_path, {"a.jpg": 1})
    lake_of(tmp_path, {"v.mp4": (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()})
    assert lake.select("NOT hdr").to_polars()["key"].to_list() == ["a.jpg", "v.mp4"]
    assert lake.diff(report.version)["id"].to_list() == ["in/v.mp4"]


@pytest.mark.parametrize(("name", "other"), [("g[1]", "g1"), ("g*", "g1"), ("é?", "é1")])
def test_a_lake_whose_path_is_a_pattern_for_another(tmp_path, name, other):
    lake_of(tmp_path / name, {"a.jpg": 1})
    shutil.copytree(tmp_path / name, tmp_path / other)
    lake = packlake.open(tmp_path / name / "lake")
    assert len(lake.sql("FROM samples")) == 1 and lake.delete("true").deleted == 1


@given(
    chunks=st.lists(st.lists(st.none() | st.text("ab", max_size=9), max_size=6), min_size=1, max_size=6), data=st.data()
)
def test_rows_are_taken_and_patched_without_joining_a_large_column(chunks, data):
    values = [text for chunk in chunks for text in chunk]
    table = pa.table({"text": pa.chunked_array(chunks, pa.string())})
    rows = data.draw(st.permutations(range(len(values))))[: data.draw(st.integers(0, len(values)))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_JOINED_BYTES", 40)
        taken = arrays.take_rows(table, rows)["text"]
        patched = arrays.patch(table, rows, pa.table({"text": pa.array(map(str, rows), pa.string())}))["text"]
    assert taken.to_pylist() == [values[row] for row in rows]
    assert patched.to_pylist() == [str(row) if row in rows else text for row, text in enumerate(values)]
    assert max((chunk.nbytes for chunk in taken.chunks), default=0) <= max(
        44, *(one.nbytes for one in table["text"].chunks)
    )


def test_writes_get_more_memory_when_their_texts_need_it(tmp_path, monkeypatch):
    packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {f"{number}.jpg": number for number in range(8)}))
    lake = packlake.open(tmp_path / "lake")
    monkeypatch.setattr(engine, "usable_cores", lambda: 1)
    monkeypatch.setattr(engine, "_FRUGAL_MB", -85)  # which leaves 15 MB
    captions = {f"in/{number}.jpg": str(number) * 3_000_000 for number in range(8)}
    assert lake.annotate({"id": list(captions), "caption": list(captions.values())}).changed == 8
    assert lake.annotate(set={"caption": "caption || 'x'"}).changed == 8
    assert lake.delete("SELECT id FROM samples ORDER BY caption LIMIT 1").deleted == 1
    assert lake.compact().packs_written == 1
    pack = tmp_path / "lake" / column(lake, "media")["1.jpg"]["pack"]
    assert pq.read_metadata(pack).num_row_groups == 4  # or a page of captions could pass Parquet's 2 GiB
    assert column(lake, "caption") == {f"{number}.jpg": str(number) * 3_000_000 + "x" for number in range(1, 8)}


def test_row_groups_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(files, "_ROW_GROUP_BYTES", 1040)
    assert pq.read_metadata(pa.BufferReader(files.encode(pa.table({"text": ["x" * 100] * 100})))).num_row_groups == 10


def test_small_writes_merge_index_files_in_their_own_versions(tmp_path, monkeypatch):
    monkeypatch.setattr(small_files, "_TOLERATED_FILES", 3)
    for number in range(8):
        report = packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {f"{number}.jpg": number}))
        lake = packlake.open(tmp_path / "lake")
        assert (report.added, report.unchanged, report.version) == (1, number, number + 1)
        assert len(lake._snapshot.files) <= 4
    assert lake.diff(2)["id"].to_list() == [f"in/{number}.jpg" for number in range(2, 8)]
    lake.restore(2)
    assert sorted(column(lake, "id")) == ["0.jpg", "1.jpg"]


@pytest.mark.parametrize("most", [1, 20, 2000])
def test_merging_keeps_the_files_few_and_copies_each_row_a_few_times(most):
    random, rows, written, copied = np.random.default_rng(most), {}, 0, 0
    for number in range(1000):
        if crowd := small_files.due_for_merging(Snapshot(None, "", 0, None, rows, {}, rows), ()):
            rows[f"merged {number}"] = sum(map(rows.pop, crowd))
            copied += rows[f"merged {number}"]
        rows[f"new {number}"] = int(random.integers(1, most + 1))
        written += rows[f"new {number}"]
        assert len(rows) <= 17 + written // 32_000
    assert copied <= 8 * written
