"""Long lists of floats lie in packs. They are read and written only where they are named."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from fixtures import lake_of, photo_lake, write

import packlake
from packlake import PacklakeError
from packlake._lake.index import vectors
from packlake._lake.index.commits import IndexWriter

VECTORS = np.random.default_rng(0).normal(size=(12, 64)).astype(np.float32)
IDS = [f"photos/{n:03}.jpg" for n in range(12)]


def as_table(ids, lists, kind=pa.float32()):  # noqa: B008
    return pa.table({"id": ids, "embedding": pa.array(lists, pa.list_(kind))})


def embeddings(lake):
    return lake.sql("SELECT embedding FROM samples ORDER BY id")["embedding"].to_list()


def packs(lake):
    return set(Path(lake._storage.root).glob("packs/*/*"))


def is_in_packs(lake, name="embedding"):
    return pl.read_delta(lake._storage.path("index")).schema[name] == pl.Struct


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    lake = photo_lake(tmp_path_factory.mktemp("vectors"), 12)
    assert lake.annotate(as_table(IDS, list(VECTORS))).changed == 12
    return lake


@pytest.fixture
def lake(original, tmp_path):
    return packlake.open(shutil.copytree(original._storage.root, tmp_path / "lake"))


@pytest.fixture
def reads(monkeypatch):
    counts, read = [], vectors.read_blobs
    monkeypatch.setattr(vectors, "read_blobs", lambda found, into: counts.append(len(found)) or read(found, into))
    return counts


def test_sql_selections_and_batches_see_lists(original):
    assert embeddings(original) == original.select().to_polars()["embedding"].to_list() == VECTORS.tolist()
    unit = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    nearest = np.argsort(-unit @ unit[3])[:4]
    selection = original.select(
        "SELECT * FROM samples ORDER BY list_cosine_similarity(embedding, "
        "(SELECT embedding FROM samples WHERE n = 3)) DESC LIMIT 4"
    )
    (batch,) = packlake.Dataset(selection, batch_size=4, size=8, columns=["embedding"], shuffle=False)
    assert batch["id"] == [IDS[n] for n in nearest] and torch.equal(batch["embedding"], torch.tensor(VECTORS[nearest]))


def test_other_programs_find_tensors_in_format_1(original, cli):
    index = pl.read_delta(original._storage.path("index")).sort("id")
    for locator, expected in zip(index["embedding"], VECTORS, strict=True):
        data = Path(original._storage.path(locator["pack"])).read_bytes()[locator["offset"] :][: locator["size"]]
        assert (safetensors.numpy.load(data)["value"] == expected).all() and locator["kind"] == "tensor"
    info = json.loads(cli("info", original._storage.root, "--json").stdout)
    assert info["format"] == 1
    assert {"name": "embedding", "type": "list of number", "filled": 12, "built_in": False} in info["columns"]


def test_what_does_not_name_them_neither_reads_nor_writes_them(lake, reads, cli):
    before, version = packs(lake), lake.version
    lake.annotate({"id": IDS, "stars": list(range(12))})
    lake.annotate(set={"stars": "stars + 1"}, where="SELECT * FROM samples ORDER BY n LIMIT 3")
    lake.delete("n = 11")
    lake.annotate(drop="score")
    assert lake.sql("SELECT count(*), max(stars) FROM samples").row(0) == (11, 10)
    for sql in ("n > 2", "FROM samples QUALIFY row_number() OVER (PARTITION BY width ORDER BY n) = 1"):
        assert list(packlake.Dataset(lake.select(sql), batch_size=4, size=8))
    cli("info", lake._storage.root)
    assert not any("embedding" in changed for changed in lake.diff(version)["columns"].to_list())
    assert (packs(lake), reads) == (before, [])
    assert lake.sql("SELECT embedding FROM samples WHERE n = 2").item().to_list() == VECTORS[2].tolist()
    assert reads == [1]


def test_changing_widening_and_restoring(lake):
    first, before = lake.version, packs(lake)
    assert lake.annotate(as_table(IDS, list(VECTORS))).changed == 0 and (lake.version, packs(lake)) == (first, before)
    odd = [None, [], [1.0, None, float("nan"), float("inf")], VECTORS[3]]
    assert lake.annotate(as_table(IDS[:4], odd)).changed == 3
    lake.annotate({"id": [IDS[4]], "embedding": [[0.1] * 70]})
    expected = [None, [], [1.0, None, None, float("inf")], VECTORS[3].tolist(), [0.1] * 70, *VECTORS[5:].tolist()]
    assert embeddings(lake) == lake.select().to_polars()["embedding"].to_list() == expected
    with pytest.raises(PacklakeError, match="list of number in the lake and text"):
        lake.annotate(set={"embedding": "'x'"})
    lake.restore(first)
    assert embeddings(lake) == VECTORS.tolist()
    assert lake.select().to_polars().schema["embedding"] == pl.List(pl.Float32)


def test_only_new_columns_of_long_lists_go_to_packs(lake):
    lake.annotate(set={"box": "embedding[:4]", "twice": "[2 * x FOR x IN embedding]", "tokens": "range(100)"})
    lake.annotate(set={"box": "embedding"})
    assert [is_in_packs(lake, name) for name in ("box", "twice", "tokens")] == [False, True, False]
    assert lake.sql("SELECT twice, box FROM samples ORDER BY id").rows() == [
        ((2 * vector).tolist(), vector.tolist()) for vector in VECTORS
    ]


def test_derive_stores_them_once_and_they_are_no_copies_of_the_media(lake):
    def embed(batch):
        return {"look": batch["pixels"].flatten(1).float()}

    def dataset(**options):
        return packlake.Dataset(lake.select(), batch_size=12, size=8, shuffle=False, **options)

    assert packlake.derive(dataset(), embed, name="look", revision="1").computed == 12
    lake = packlake.open(lake._storage.root)
    assert packlake.derive(dataset(), embed, name="look", revision="1").done_before == 12 and is_in_packs(lake, "look")
    (batch,) = dataset(columns=["look"])
    assert np.array_equal(batch["look"], embed(batch)["look"])
    with pytest.raises(PacklakeError, match="names no copies"):
        dataset(media="look")


def test_upkeep_keeps_them_and_forgets_those_of_deleted_samples(lake):
    lake.delete("n = 0")
    lake.compact()
    lake.vacuum(keep_days=0)
    assert embeddings(lake) == VECTORS[1:].tolist() and not lake.verify().damaged
    assert not any(VECTORS[0].tobytes() in pack.read_bytes() for pack in packs(lake))


def test_an_edit_that_loses_a_race_leaves_no_pack(lake, monkeypatch):
    before, commit, lost = packs(lake), IndexWriter._try_commit, []
    monkeypatch.setattr(IndexWriter, "_try_commit", lambda *given: commit(*given) if lost else lost.append(1))
    lake.annotate(as_table(IDS, list(-VECTORS)))
    assert embeddings(lake) == (-VECTORS).tolist() and len(packs(lake) - before) == 1


def test_a_damaged_one_is_an_error_and_can_be_replaced(lake):
    (pack,) = (path for path in packs(lake) if VECTORS[5].tobytes() in path.read_bytes())
    pack.write_bytes(pack.read_bytes().replace(VECTORS[5].tobytes(), VECTORS[6].tobytes()))
    for read in (embeddings, lambda lake: lake.select().to_polars()):
        with pytest.raises(PacklakeError, match=r'^A vector in the column "embedding" .* checksum'):
            read(lake)
    assert len(lake.verify().damaged) == 1
    lake.annotate(set={"embedding": "NULL"}, where="n = 5")
    lake.annotate(as_table(IDS, list(VECTORS)))
    assert embeddings(lake) == VECTORS.tolist()


@pytest.mark.parametrize("pack", ["../outside", "file://{}/outside"])
def test_sql_reaches_no_other_file_by_their_function(lake, tmp_path, reads, pack):
    write(tmp_path, {"outside": "x" * 9000})
    with pytest.raises(PacklakeError, match="does not lie in one of the lake's packs"):
        lake.sql(
            f"SELECT __stored_samples_vectors_0(struct_update(media, pack := '{pack.format(tmp_path)}')) FROM samples"
        )
    assert not reads


def test_ingest_supplies_changes_and_clears_them(tmp_path):
    lists = dict(zip("abcd", VECTORS.astype(float).tolist(), strict=False))
    files = {f"{name}.jpg": seed for seed, name in enumerate(lists)}
    lake, _ = lake_of(tmp_path, files | {f"{name}.json": {"embedding": one} for name, one in lists.items()})
    assert is_in_packs(lake) and embeddings(lake) == list(lists.values())
    assert not any(
        "embedding" in (text or "") for pack in packs(lake) for text in pq.read_table(pack)["metadata"].to_pylist()
    )
    lake.annotate({"id": ["in/d.jpg"], "embedding": [[0.5] * 64]})
    changes = {"a.json": {"embedding": lists["b"]}, "b.json": {"other": 1}, "c.txt": "new", "d.json": {"other": 1}}
    before = pl.read_delta(lake._storage.path("index")).sort("id")["embedding"][2]
    lake, report = lake_of(tmp_path, changes)
    assert embeddings(lake) == [lists["b"], None, lists["c"], [0.5] * 64] and (report.updated, report.notes) == (4, [])
    assert pl.read_delta(lake._storage.path("index")).sort("id")["embedding"][2] == before


def test_exports_hold_the_lists(original, tmp_path):
    selection = original.select("SELECT *, [-x FOR x IN embedding] AS minus FROM samples")
    packlake.export(selection, tmp_path / "lake", to="lake")
    copy = packlake.open(tmp_path / "lake")
    assert copy.sql("SELECT embedding, minus FROM samples ORDER BY id").rows() == [
        (vector.tolist(), (-vector).tolist()) for vector in VECTORS
    ]
    assert is_in_packs(copy) and is_in_packs(copy, "minus")
    packlake.export(selection, tmp_path / "parquet", to="parquet")
    (file,) = (tmp_path / "parquet").rglob("*.parquet")
    assert pq.read_table(file)["embedding"].to_pylist() == VECTORS.tolist()


def test_on_object_storage(tmp_path, s3_url, s3_options):
    packlake.ingest(
        s3_url, write(tmp_path / "photos", {f"{n:03}.jpg": n for n in range(12)}), storage_options=s3_options
    )
    lake = packlake.open(s3_url, storage_options=s3_options)
    lake.annotate(as_table(IDS, list(VECTORS)))
    assert embeddings(lake) == VECTORS.tolist()


@pytest.mark.parametrize("matrix", [VECTORS, np.asfortranarray(VECTORS), torch.tensor(VECTORS)])
def test_a_matrix_gives_each_sample_a_row(lake, matrix):
    lake.annotate({"id": IDS, "again": matrix})
    assert lake.sql("SELECT again FROM samples ORDER BY id")["again"].to_list() == VECTORS.tolist()


def test_a_number_as_default_fills_a_whole_vector(lake):
    lake.annotate(as_table(IDS[:6], [None] * 6))
    settings = {"batch_size": 4, "size": 8, "shuffle": False}
    batches = packlake.Dataset(lake.select(), columns=[packlake.Column("embedding", default=0)], **settings)
    expected = torch.cat([torch.zeros(6, 64), torch.tensor(VECTORS[6:])])
    assert torch.equal(torch.cat([batch["embedding"] for batch in batches]), expected)
    padded = packlake.Column("embedding", default=0, collate="pad")
    _, mixed, _ = packlake.Dataset(lake.select(), columns=[padded], **settings)
    assert torch.equal(mixed["embedding"], expected[4:8]) and mixed["embedding_mask"].sum(1).tolist() == [1, 1, 64, 64]
