"""dedupe by vectors on ten times the rows: time, memory and planted pairs found. And faiss beside usearch.

The vectors are made up, but shaped like a model's: topics of very unequal sizes, scenes within each, and a falling
spectrum. Two of one scene have a cosine of about 0.75. A tenth of the rows are copies of another, at a cosine from
0.905 to 0.99, and a fiftieth show one picture. Times are of the CPU, on one thread.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import arguments, memory_mb, print_table
from environments import python_of

LENGTH, FILE_ROWS, THRESHOLD, BLOCK = 768, 50_000, 0.9, 1024


def unit(matrix):
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def made_up(rows, shape):
    """Yield blocks of vectors, with the number of the picture that each row shows. "noise" has no structure at all."""
    random = np.random.default_rng(0)
    spectrum = np.arange(1, LENGTH + 1, dtype=np.float32) ** (-0.4 if shape == "clustered" else 0)
    axes = np.linalg.qr(random.normal(size=(LENGTH, LENGTH)))[0].astype(np.float32)

    def directions(count):
        return unit(random.standard_normal((count, LENGTH), np.float32) * spectrum)

    def drawn(count, among):
        return (among * random.random(count) ** 3).astype(int)

    common, topics = directions(1), directions(300)
    scenes = 0.3 * common + 0.6 * topics[drawn(rows // 50, 300)] + 0.55 * directions(rows // 50)
    for first in range(0, rows, FILE_ROWS):
        count = min(FILE_ROWS, rows - first)
        vectors, shown = directions(count), np.arange(first, first + count)
        if shape == "clustered":
            vectors = unit(scenes[drawn(count, len(scenes))] + 0.5 * vectors)
        copies, same = np.split(np.arange(count * 12 // 100), [count // 10])
        cosines, away = random.uniform(0.905, 0.99, (len(copies), 1)), directions(len(copies))
        away = unit(away - (away * vectors[~copies]).sum(1, keepdims=True) * vectors[~copies])
        vectors[copies], shown[copies] = cosines * vectors[~copies] + np.sqrt(1 - cosines**2) * away, shown[~copies]
        vectors[same], shown[same] = unit(common + 0.1 * directions(len(same))), -1
        yield vectors @ axes, shown


def vector_lake(path, rows, shape):
    import pyarrow as pa

    from packlake._lake.index.commits import IndexWriter
    from packlake._lake.index.new_table import create_lake
    from packlake._lake.store.storage import Storage

    shutil.rmtree(path, ignore_errors=True)
    create_lake(Storage.at(path))
    random = np.random.default_rng(1)

    def add(edit):
        edit.schema = pa.schema([*edit.schema, ("shown", pa.int64()), ("embedding", pa.list_(pa.float32()))])
        edit.settle_lists("embedding", LENGTH)
        for vectors, shown in made_up(rows, shape):
            digests, sides = [random.bytes(32).hex() for _ in shown], random.integers(200, 2000, len(shown))
            table = pa.table(
                {"id": [f"web/{digest[:24]}.jpg" for digest in digests], "hash": digests, "shown": shown}
                | {"kind": ["image"] * len(shown), "width": sides, "height": sides, "bytes": sides * 100}
                | {"embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), LENGTH)}
            )
            edit.append(edit.store_vectors(table.select(["id"]), table))

    IndexWriter(Storage.at(path)).transact("benchmark", add)


def dedupe(path):
    """The whole command, in a process of its own, with nothing in the cache folder."""
    import faiss  # noqa: F401 (not timed)

    import packlake
    from packlake._derive import dedupe  # noqa: F401

    lake, started = packlake.open(path), time.process_time()
    lake.dedupe(by="embedding", threshold=THRESHOLD, threads=1)
    seconds, peak = time.process_time() - started, memory_mb("VmHWM")
    found = lake.sql(
        "SELECT avg(same::INT) FROM (SELECT count(DISTINCT duplicate_group) = 1 AS same FROM samples "
        "WHERE shown >= 0 GROUP BY shown HAVING count(*) = 2)"
    ).item()
    strangers = (
        "SELECT id, duplicate_group FROM samples JOIN (SELECT id AS duplicate_group, shown AS best FROM samples) "
    )
    strangers = lake.sql(strangers + "USING (duplicate_group) WHERE shown != best")
    ids = list({sample for pair in strangers.rows() for sample in pair}) or [""]
    vectors = dict(lake.select("id IN (FROM ids)", tables={"ids": ids}).to_polars()["id", "embedding"].rows())
    wrong = [1 for one, best in strangers.rows() if np.dot(vectors[one], vectors[best]) < THRESHOLD - 1e-3]
    started = time.process_time()
    lake.similar(np.ones(LENGTH))
    return [seconds, peak, f"{found:.2%}", len(wrong), time.process_time() - started]


def faiss_cells(vectors):
    from types import SimpleNamespace

    from packlake._search.neighbours import NeighbourIndex

    held = SimpleNamespace(length=LENGTH, take=vectors.__getitem__)
    index = NeighbourIndex(held, np.arange(len(vectors)), is_exact=False)
    return index.add, lambda block: index.nearest(block)[0]


def faiss_graph(vectors):
    import faiss

    index = faiss.index_factory(LENGTH, "IDMap,HNSW16,SQ8")
    graph = faiss.downcast_index(index.index).hnsw
    graph.efConstruction = graph.efSearch = 64
    index.train(vectors[:20_000])
    return lambda rows: index.add_with_ids(vectors[rows], rows), lambda block: index.search(block, 1)[1][:, 0]


def usearch_graph(vectors):
    from usearch.index import Index

    index = Index(ndim=LENGTH, metric="cos", dtype="i8", connectivity=16, expansion_add=64, expansion_search=64)
    return (
        lambda rows: index.add(rows, vectors[rows], threads=1),
        lambda block: index.search(block, 1, threads=1).keys[:, 0].astype(np.int64),
    )


def library(name, rows):
    """Search the earlier leaders for each block, and then add its own, as dedupe does."""
    from threadpoolctl import threadpool_limits

    __import__(name.partition("_")[0])
    vectors, shown = map(np.concatenate, zip(*made_up(int(rows), "clustered"), strict=True))
    order = np.random.default_rng(0).permutation(len(shown))
    vectors, shown, found = vectors[order], shown[order], []
    with threadpool_limits(1):
        started = time.process_time()
        add, search = globals()[name](vectors)
        add(np.arange(BLOCK))
        for first in range(BLOCK, len(shown), BLOCK):
            own = np.arange(first, min(first + BLOCK, len(shown)))
            nearest = search(vectors[own])
            add(own[(vectors[own] * vectors[nearest]).sum(1) < THRESHOLD])
            found.append(shown[nearest] == shown[own])
    seconds, (_, firsts, picture) = time.process_time() - started, np.unique(shown, True, True)
    has_earlier = (shown >= 0) & (firsts[picture] // BLOCK < np.arange(len(shown)) // BLOCK)
    return [seconds, f"{np.concatenate(found)[has_earlier[BLOCK:]].mean():.2%}"]


def apart(python, *call):
    done = subprocess.run([python, __file__, "--call", *map(str, call)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def scaling(work, rows, shape):
    vector_lake(path := work / "vector-dedupe.lake", rows, shape)
    result = apart(sys.executable, "dedupe", path)
    shutil.rmtree(path)
    return [shape, f"{rows:,}", *result]


if __name__ == "__main__" and sys.argv[1:2] == ["--call"]:
    print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
elif __name__ == "__main__":
    given = arguments(__doc__, rows=[100_000, 1_000_000], shapes=["clustered"], library_rows=100_000)
    results = [scaling(Path(given.work), rows, shape) for shape in given.shapes for rows in given.rows]
    print_table(
        ["Vectors", "Rows", "Seconds", "Peak MB", "Pairs found", "Grouped below 0.9", "similar, seconds"], results
    )
    if given.library_rows:
        pythons = {
            name: python_of(given.work, name.partition("_")[0])
            for name in ("faiss_cells", "faiss_graph", "usearch_graph")
        }
        results = [[name, *apart(one, "library", name, given.library_rows)] for name, one in pythons.items() if one]
        print_table(["Index", "Seconds", "Pairs found"], results)
