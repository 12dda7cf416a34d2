"""Parquet files as others write them, and looking at lakes that link to them."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from batches import plain
from deltalake import DeltaTable
from layout_fixtures import jpeg

import packlake

PICTURES = [jpeg(n) for n in range(6)]
TABLE = pa.table({"image": [{"bytes": data, "path": None} for data in PICTURES], "n": range(6)}).cast(
    pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "n": pa.int64()})
)
TABLE = TABLE.append_column("caption", [[f"picture {n}" for n in range(6)]])


def parquet(table=TABLE, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def assert_holds(lake, numbers=range(6)):
    """The samples are these rows of `TABLE`."""
    rows = lake.sql("SELECT n, id FROM samples ORDER BY n").rows()
    assert [(n, lake.read(name)) for n, name in rows] == [(n, PICTURES[n]) for n in numbers]


def contents(dataset):
    """An epoch's batches, without the lake's version."""
    return [plain(batch) | {"position": batch["position"]["digest"]} for batch in packlake.Loader(dataset)]


def formats(lake, version=None):
    """The formats that a reader and a writer must know, as another engine sees them."""
    properties = DeltaTable(f"{lake._storage.root}/index", version).metadata().configuration
    return properties["packlake.minReaderVersion"] + properties["packlake.minWriterVersion"]


def packs_of(lake):
    return list(Path(lake._storage.root).glob("packs/*/*"))


def is_copied(locator):
    return locator["pack"].startswith("packs/")
