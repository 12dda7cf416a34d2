"""Searches among vectors that the tests set themselves, against plain NumPy."""

import json

import numpy as np
import pytest
from fixtures import AWKWARD, column, encoded, lake_of, picture, write
from hypothesis import given, settings
from hypothesis import strategies as st

import packlake
from packlake import PacklakeError
from packlake._errors import PacklakeWarning
from packlake._search import neighbours
from packlake._search.vectors import unit_rows


def unit(matrix):
    return unit_rows(np.array(matrix, np.float32))


def turned(vectors, cosine, random):
    """Vectors that have exactly this cosine with the given ones."""
    noise = random.normal(size=vectors.shape)
    noise = unit(noise - (noise * vectors).sum(1, keepdims=True) * vectors)
    return unit(cosine * vectors + np.sqrt(1 - cosine**2) * noise)


def vector_lake(folder, vectors, model=None):
    """The samples in/000.png, …, each with its vector or None, and its number `n`."""
    lake, _ = lake_of(folder, {f"{n:03}.png": n for n in range(len(vectors))})
    rows = [
        {"id": f"in/{n:03}.png", "n": n, "embedding": None if one is None else list(map(float, one))}
        | ({"embedding_model": model} if model else {})
        for n, one in enumerate(vectors)
    ]
    lake.annotate(rows)
    return lake


class InMemory:
    def __init__(self, matrix):
        self.matrix, self.length = matrix, matrix.shape[1]

    def __len__(self):
        return len(self.matrix)

    def take(self, numbers):
        return self.matrix[numbers]


@pytest.mark.parametrize("length", [8, 96], ids=["in the index", "in packs"])
def test_similar_ranks_by_cosine(tmp_path, cli, length):
    raw = np.random.default_rng(0).normal(size=(20, length)) * np.arange(1, 21)[:, None]
    lake, cosines = vector_lake(tmp_path, [*raw, None, np.zeros(length)]), unit(raw) @ unit(raw)[3]
    ranked = np.argsort(-cosines).tolist()
    for query in ("in/003.png", raw[3], raw[3].tolist()):
        found = lake.similar(query, k=5).to_polars()
        assert found["n"].to_list() == ranked[:5]
        np.testing.assert_allclose(found["similarity"], cosines[ranked[:5]], atol=1e-3)
    assert lake.similar(raw[3], k=99, where="n % 2 = 0").to_polars()["n"].to_list() == [n for n in ranked if n % 2 == 0]
    printed = cli("similar", tmp_path / "lake", json.dumps(raw[3].tolist()), "-k", 3, "--format", "json").stdout
    assert [row["id"] for row in json.loads(printed)] == [f"in/{n:03}.png" for n in ranked[:3]]

    before = packlake.open(tmp_path / "lake", version=lake.version)
    lake.annotate([{"id": "in/020.png", "embedding": raw[3].tolist(), "similarity": 7}])
    lake.delete("n = 3")
    assert lake.similar(raw[3], k=1).to_polars()["n", "similarity"].row(0) == (20, 7)
    assert before.similar(raw[3], k=2).to_polars()["n"].to_list() == ranked[:2]


def test_what_cannot_be_searched_is_named(tmp_path):
    lake = vector_lake(tmp_path, [[1, 0], [0, 1], None])
    for query, options, message in [
        ("in/002.png", {}, "has no vector"),
        ("in/missing.png", {}, "has no sample"),
        ("a dog", {}, "needs the model"),
        ([1, 2, 3], {}, "has 2 finite numbers"),
        ([0, 0], {}, "not all zero"),
        ({}, {}, "id, a text or a vector"),
        ([1, 0], {"by": "embeding"}, 'Did you mean "embedding"'),
        ([1, 0], {"k": 0}, "at least 1"),
    ]:
        with pytest.raises(PacklakeError, match=message):
            lake.similar(query, **options)
    with pytest.raises(PacklakeError, match="goes with by="):
        lake.dedupe(threshold=0.8)
    with pytest.raises(PacklakeError, match="2 vectors cannot form 3 clusters"):
        lake.cluster(k=3)
    with pytest.raises(PacklakeError, match='"n" holds values that were not computed here'):
        lake.cluster(name="n")
    lake.annotate(set={"embedding_model": "CASE n WHEN 0 THEN 'one' ELSE 'other' END"})
    for search in (lambda: lake.similar([1, 0]), lake.cluster, lambda: lake.dedupe(by="embedding")):
        with pytest.raises(PacklakeError, match="one, other, which cannot be compared"):
            search()
    lake.annotate(set={"embedding_model": "NULL::VARCHAR", "embedding": "CASE n WHEN 0 THEN [1.0] ELSE embedding END"})
    with pytest.raises(PacklakeError, match=r"vectors of 1 numbers, and one of 2 for \"in/001.png"):
        lake.cluster()


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_vectors_of_two_revisions_of_derive_are_not_compared(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.png": 0, "b.png": 1})
    for revision, sql in (("v1", None), ("v2", "key = 'a.png'")):
        dataset = packlake.Dataset(lake.select(sql), size=8)
        packlake.derive(dataset, lambda batch: batch["pixels"].flatten(1), name="embedding", revision=revision)
    with pytest.raises(PacklakeError, match="revisions v1, v2"):
        lake.similar("in/a.png")


def test_dedupe_by_vectors_groups_without_chaining(tmp_path, cli):
    angles = {"large.png": 0, "near.png": 20, "further.png": 40, "apart.png": 120, "clip.mp4": 0}
    files = {"large.png": encoded(picture(0, 90, 90), "png"), "near.png": encoded(picture(1, 80, 80), "png")}
    files |= {"further.png": 2, "apart.png": 3, "again.png": 3, "new.png": 4}
    lake, _ = lake_of(tmp_path, files | {"clip.mp4": (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()})
    turns = np.radians(list(angles.values()))
    lake.annotate({"key": list(angles), "embedding": np.stack([np.cos(turns), np.sin(turns)], 1).tolist()}, on="key")
    with pytest.warns(PacklakeWarning, match="1 sample without a vector"):
        report = lake.dedupe(by="embedding")
    assert (report.samples, report.groups, report.duplicates) == (7, 2, 2)
    alone = {key: f"in/{key}" for key in [*files, "clip.mp4"]} | {"apart.png": "in/again.png"}
    assert column(lake, "duplicate_group") == alone | {"near.png": "in/large.png"}
    lake.delete("key = 'new.png'")
    assert (
        "3 duplicates in 2 groups" in cli("dedupe", tmp_path / "lake", "--by", "embedding", "--threshold", 0.7).stdout
    )
    lake.delete("key = 'large.png'")
    assert column(lake, "duplicate_best")["near.png"] and not column(lake, "duplicate_best")["further.png"]


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 60), st.sampled_from([0.5, 0.9, 1]), st.sampled_from([1, 7, 64]))
def test_grouping_is_that_of_a_naive_loop(seed, count, threshold, block):
    random = np.random.default_rng(seed)
    matrix, order = unit(random.normal(size=(30, 3)))[random.integers(0, 30, count)], random.permutation(count)
    expected, leaders = [], []
    for place, vector in enumerate(matrix[order]):
        cosine, leader = max(((vector @ matrix[order[other]], other) for other in leaders), default=(-1, None))
        leaders += [place] * int(cosine < threshold - 1e-5)
        expected.append(place if cosine < threshold - 1e-5 else leader)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_BLOCK_ROWS", block)
        assert neighbours.vector_leaders(InMemory(matrix), order, threshold).tolist() == expected


@pytest.mark.parametrize("length", [51, 288])
def test_the_approximate_search_finds_planted_pairs_and_no_others(monkeypatch, length):
    monkeypatch.setattr(neighbours, "EXACT_MEMBERS", 0)
    monkeypatch.setattr(neighbours, "_CELL_ROWS", 32)
    random = np.random.default_rng(0)
    originals = turned(unit(random.normal(size=(40, length)))[random.integers(0, 40, 2700)], 0.7, random)
    matrix = np.concatenate([originals, turned(originals[:300], 0.91, random)])
    leader = neighbours.vector_leaders(InMemory(matrix), np.arange(3000), 0.9)
    assert (leader[:2700] == np.arange(2700)).all() and (leader[2700:] == np.arange(300)).mean() >= 0.98


def test_nearest_in_this_lake_and_in_another(tmp_path, cli):
    ours, theirs = np.split(unit(np.random.default_rng(0).normal(size=(18, 64))), [12])
    lake, other = vector_lake(tmp_path / "a", [*ours, None], "m@1"), vector_lake(tmp_path / "b", theirs, "moved@1")

    def check(cosines):
        rows = lake.sql("SELECT eval_id, eval_similarity FROM samples ORDER BY n")
        assert rows["eval_id"].to_list() == [*(f"in/{n:03}.png" for n in cosines.argmax(1)), None]
        np.testing.assert_allclose(rows["eval_similarity"][:-1], cosines.max(1), atol=1e-3)

    report = lake.nearest(to=lake.select("n < 4"), name="eval")
    assert (report.samples, report.targets, report.without_vector) == (12, 4, 1)
    check(ours @ ours[:4].T)
    cli("nearest", tmp_path / "a/lake", "--to-lake", tmp_path / "b/lake", "--name", "eval")
    check(ours @ theirs.T)
    with pytest.raises(PacklakeError, match=r'1 sample without a vector .* "in/012.png"'):
        other.nearest(lake)
    for label, message in (("'m@2'", "of m@1 .* here and of m@2"), ("NULL::VARCHAR", "an unknown model")):
        other.annotate(set={"embedding_model": label})
        with pytest.raises(PacklakeError, match=message):
            lake.nearest(other)


def test_cluster_finds_planted_clusters_and_numbers_them_by_size(tmp_path, cli):
    random, planted = np.random.default_rng(0), np.repeat([2, 0, 1], [3, 12, 7])
    vectors = turned(unit(random.normal(size=(3, 64)))[planted], 0.97, random)
    lake = vector_lake(tmp_path, [*vectors, None])
    report = lake.cluster("embedding", k=3, name="concept")
    rows = lake.sql("SELECT concept, concept_similarity FROM samples ORDER BY n")
    assert report.sizes == [12, 7, 3] and rows["concept"].to_list() == [*planted, None]
    centres = unit([vectors[planted == number].mean(0) for number in range(3)])
    np.testing.assert_allclose(rows["concept_similarity"][:-1], (vectors * centres[planted]).sum(1), atol=1e-3)
    packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"000.png": 99}))
    assert column(lake, "concept")["000.png"] is None
    lake.annotate(set={"embedding": "[1.0, 0.0]"})
    assert "23 samples in 1 cluster" in cli("cluster", tmp_path / "lake", "-k", 4, "--name", "concept").stdout


def test_searches_on_object_storage(tmp_path, s3_url, s3_options):
    packlake.ingest(s3_url, write(tmp_path / "in", {"a.png": 0, "b.png": 1}), storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options)
    lake.annotate({"id": ["in/a.png", "in/b.png"], "embedding": [[1.0] * 64, [1.0] * 63 + [2.0]]})
    assert lake.dedupe(by="embedding").duplicates == 1
    assert lake.similar("in/b.png").to_polars()["key"].to_list() == ["b.png", "a.png"]
