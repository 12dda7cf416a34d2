"""After each writing operation of deltalake and Polars, every command works rightly or is refused by name.

Each operation meets the commands that could lose data. All commands take seconds, so they follow one operation of each
kind, or with PACKLAKE_ALL_OPERATIONS=1 each of them.
"""

import json
import os
import shutil
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from caches import check_cached, fill
from deltalake import DeltaTable, Schema, TableFeatures, write_deltalake
from fixtures import column, write

import packlake
from packlake import Dataset, PacklakeError
from packlake._derive.measure import measure
from packlake._lake.schema import COMPUTED

SMALL = {"size": 16, "batch_size": 4}
CAPTIONS = {"a.jpg": "of a", "b.jpg": "of b", "c.jpg": "of c"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two index files, a tombstone, a column of masks, computed columns, a cache and the tag "whole"."""
    folder = tmp_path_factory.mktemp("engines")
    for number, name in enumerate("abcx"):
        write(folder, {f"in/{name}.jpg": number, f"in/{name}.txt": f"of {name}", f"masks/{name}.png": 10 + number})
        if name in "bx":
            packlake.ingest(folder / "lake", folder / "in", attach={"mask": folder / "masks"})
    lake = packlake.open(folder / "lake")
    measure(lake._storage, prefix="", threads=1)
    lake.tag("whole")
    lake.delete("key = 'x.jpg'")
    fill(Dataset(lake.select(), **SMALL))
    return folder


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copytree(original / "lake", tmp_path / "lake"))


def frame(table):
    return pl.read_delta(table.table_uri)


def overwrite(table, rows, **options):
    rows.write_delta(table, mode="overwrite", delta_write_options=options or None)


def with_column(values):
    return lambda table: overwrite(table, frame(table).with_columns(values), schema_mode="overwrite")


def add_columns(**types):
    return lambda table: table.alter.add_columns(Schema.from_arrow(pa.schema(types)).fields)


def replace_where(table):
    edits = frame(table).filter(key="a.jpg").with_columns(caption=pl.lit("edited"))
    write_deltalake(table, edits, mode="overwrite", predicate="key = 'a.jpg'")


def change_no_row(table):
    table.alter.set_table_name("photos")
    table.alter.set_table_description("of all kinds")
    table.alter.set_column_metadata("mask", {"comment": "by hand"})
    table.alter.drop_column_not_null("id")
    table.alter.add_constraint({"named": "id != ''"})
    table.alter.drop_constraint("named")
    table.generate()
    table.repair()


def merge(table):
    edits = pa.table({"id": ["in/a.jpg"], "caption": ["edited"]})
    merger = table.merge(edits, "new.id = old.id", source_alias="new", target_alias="old")
    merger.when_matched_update({"caption": "new.caption"}).execute()


def polars_merge(table):
    options = {"predicate": "new.id = old.id", "source_alias": "new", "target_alias": "old"}
    edits = frame(table).filter(key="a.jpg").with_columns(caption=pl.lit("edited"))
    edits.write_delta(table, mode="merge", delta_merge_options=options).when_matched_update_all().execute()


def polars_new_schema(table):
    """Add columns in types that packlake never stores."""
    values = {"z": pl.lit(1, pl.Int8), "price": Decimal("1.5"), "seen": datetime(2020, 1, 1)}
    edits = frame(table).filter(key="a.jpg").with_columns(caption=pl.lit("edited"), **values)
    rows = pl.concat([edits, frame(table).filter(pl.col("key") != "a.jpg")], how="diagonal")
    overwrite(table, rows, schema_mode="overwrite")


def twin(table):
    return (
        frame(table)
        .filter(key="a.jpg")
        .with_columns(id=pl.lit("copies/d.jpg"), source=pl.lit("copies"), key=pl.lit("d.jpg"))
    )


def setting(**properties):
    return lambda table: table.alter.set_table_properties({f"delta.{key}": text for key, text in properties.items()})


def feature(*features):
    return lambda table: table.alter.add_feature(list(features), allow_protocol_versions_increase=True)


def commit_by_hand(table, *actions):
    """For what deltalake reads but does not write, as Spark does."""
    log = Path(table.table_uri.removeprefix("file://")) / "_delta_log" / f"{table.version() + 1:020}.json"
    log.write_text("\n".join(map(json.dumps, [{"commitInfo": {"timestamp": 1, "operation": "OTHER"}}, *actions])))


def add_deletion_vector(table):
    setting(enableDeletionVectors="true")(table)
    added = pa.table(table.get_add_actions()).to_pylist()[0]
    file = {"path": added["path"], "size": added["size_bytes"], "partitionValues": {}, "dataChange": True}
    inline = "wi5b=000010000siXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 40, "cardinality": 1}
    stats = json.dumps({"numRecords": added["num_records"]})
    commit_by_hand(
        table, {"remove": file}, {"add": file | {"modificationTime": 1, "deletionVector": vector, "stats": stats}}
    )


EDITED = CAPTIONS | {"a.jpg": "edited"}
# The operation, and the captions that the lake has after it.
WORKING = {
    "compact": (lambda table: table.optimize.compact(), CAPTIONS),
    "z_order": (lambda table: table.optimize.z_order(["hash"]), CAPTIONS),
    "update": (lambda table: table.update({"caption": "'edited'"}, predicate="key = 'a.jpg'"), EDITED),
    "delete": (lambda table: table.delete("key = 'a.jpg'"), {"b.jpg": "of b", "c.jpg": "of c"}),
    "merge": (merge, EDITED),
    "append": (lambda table: write_deltalake(table, twin(table), mode="append"), CAPTIONS | {"d.jpg": "of a"}),
    "overwrite": (lambda table: write_deltalake(table, frame(table), mode="overwrite"), CAPTIONS),
    "overwrite by predicate": (replace_where, EDITED),
    "restore to before the tag": (lambda table: table.restore(table.version() - 2), CAPTIONS | {"x.jpg": "of x"}),
    "checkpoint and compacted log": (lambda table: (table.compact_logs(0, 3), table.create_checkpoint()), CAPTIONS),
    "add_columns": (add_columns(stars=pa.int32(), votes=pa.map_(pa.string(), pa.float64())), CAPTIONS),
    "names, comments, manifests and repair": (change_no_row, CAPTIONS),
    "features that are not in use": (
        feature(TableFeatures.DeletionVectors, TableFeatures.AppendOnly, TableFeatures.TimestampWithoutTimezone),
        CAPTIONS,
    ),
    "polars append": (lambda table: twin(table).write_delta(table, mode="append"), CAPTIONS | {"d.jpg": "of a"}),
    "polars merge": (polars_merge, EDITED),
    "polars overwrite": (lambda table: overwrite(table, frame(table)), CAPTIONS),
    "polars sink": (lambda table: twin(table).lazy().sink_delta(table, mode="append"), CAPTIONS | {"d.jpg": "of a"}),
    "polars new schema": (polars_new_schema, EDITED),
}
ONE_OF_EACH_KIND = ["merge", "restore to before the tag", "polars new schema"]
# The operation, and the words of the refusal.
UNREADABLE = {
    "append of known ids": (lambda table: frame(table).write_delta(table, mode="append"), "several rows for one id"),
    "append without media": (
        lambda table: write_deltalake(table, pa.table({"id": ["bare"]}), mode="append", schema_mode="merge"),
        "without media, such as bare",
    ),
    "dropped column": (
        lambda table: overwrite(table, frame(table).drop("_deleted"), schema_mode="overwrite"),
        'lost its column "_deleted"',
    ),
    "other type": (with_column(pl.col("width").cast(pl.String)), '"width" in another type'),
    "locators with a further field": (
        with_column(pl.col("mask").struct.with_fields(checked=pl.lit(True))),
        'altered the locators in its column "mask"',
    ),
    "column with a reserved name": (add_columns(File_Row_Number=pa.int64()), '"File_Row_Number", a name that'),
    "partitions": (
        lambda table: overwrite(table, frame(table), schema_mode="overwrite", partition_by=["source"]),
        "partitioned by source",
    ),
    "deletion vectors": (add_deletion_vector, "deletion vectors"),
    "column mapping": (setting(**{"columnMapping.mode": "name"}), "column mapping"),
}
UNWRITABLE = {
    "append only": (setting(appendOnly="true"), "delta.appendOnly"),
    "change data feed": (setting(enableChangeDataFeed="true"), "delta.enableChangeDataFeed"),
    "constraint": (lambda table: table.alter.add_constraint({"named": "id != ''"}), "constraint named"),
}


def writing_commands(lake, original):
    path = lake._storage.root
    return [
        lambda: packlake.ingest(path, original / "masks"),
        lambda: lake.annotate({"id": ["in/b.jpg"], "stars": [5]}),
        lambda: lake.delete("true"),
        lambda: measure(lake._storage, prefix="", threads=1),
        lambda: lake.tag("late"),
        lambda: lake.restore("whole"),
        lake.compact,
        lambda: lake.vacuum(keep_days=0),
    ]


def every_file(path):
    return {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", WORKING)
def test_vacuum_and_a_write_lose_nothing_after(name, path):
    operation, captions = WORKING[name]
    lake, packs = packlake.open(path), every_file(path / "packs")
    operation(DeltaTable(path / "index"))
    assert not lake.vacuum().files
    lake.vacuum(keep_days=0)
    assert every_file(path / "packs") == packs
    assert lake.annotate({"id": ["in/b.jpg"], "caption": ["ours"], "stars": [5]}).changed == 1
    assert column(lake, "caption") == captions | {"b.jpg": "ours"}
    # deltalake sees the same, and the tags and marks that it dropped are back.
    table = DeltaTable(path / "index")
    assert sorted(frame(table)["caption"].drop_nulls()) == sorted((captions | {"b.jpg": "ours"}).values())
    assert "whole" in table.metadata().configuration["packlake.tags"]
    assert COMPUTED in pa.schema(table.schema().to_arrow()).field("phash").metadata


@pytest.mark.parametrize("name", WORKING if os.environ.get("PACKLAKE_ALL_OPERATIONS") else ONE_OF_EACH_KIND)
def test_every_command_works_after(name, path, original, tmp_path, cli):
    operation, captions = WORKING[name]
    lake = packlake.open(path)
    operation(DeltaTable(path / "index"))
    # Each kind of write meets the other engine's files, in a lake of its own.
    copies = [packlake.open(shutil.copytree(path, tmp_path / str(number))) for number in range(2)]
    lake.vacuum(keep_days=0)
    assert column(lake, "caption") == captions and not lake.verify().damaged
    assert json.loads(cli("info", path, "--json").stdout)["samples"] == len(captions)
    assert not packlake.open(path, version="whole").verify().damaged
    assert lake.history().filter(pl.col("tags").list.contains("whole"))["kept"].item()
    changed = {
        key
        for key in {*captions, *CAPTIONS, "x.jpg"}
        if captions.get(key) != CAPTIONS.get(key, key == "x.jpg" and "of x")
    }
    assert {id.split("/")[1] for id in lake.diff("whole")["id"]} == changed
    check_cached(lake.select("key != 'x.jpg'"), **SMALL)
    assert packlake.export(lake, tmp_path / "out", to="parquet").samples == len(captions)
    assert measure(lake._storage, prefix="", threads=1).measured == 0
    cli("dedupe", path)
    cli("shrink", path, "--size", 16)
    dataset = Dataset(lake.select(), **SMALL)
    packlake.derive(dataset, lambda batch: list(batch["caption"]), name="echo", revision="1", on="sample")
    cli("drop", path, "vae", "--yes")
    rows = lake.sql("SELECT key, echo, small.size > 0, duplicate_best IS NOT NULL FROM samples").rows()
    assert sorted(rows) == [(key, text, True, True) for key, text in sorted(captions.items())]

    write(tmp_path / "in", {"b.jpg": 50, "b.txt": "new b", "e.jpg": 51, "e.txt": "of e"})
    packlake.ingest(copies[0]._storage.root, tmp_path / "in", source="in")
    assert column(copies[0], "caption") == captions | {"b.jpg": "new b", "e.jpg": "of e"}
    assert column(copies[0], "phash")["b.jpg"] is None
    copies[0].restore("whole")
    assert column(copies[0], "caption") == CAPTIONS | {"x.jpg": "of x"}

    lake = copies[1]
    lake.tag("whole", remove=True)
    assert lake.compact().packs_written and lake.delete("key = 'c.jpg'").deleted == 1
    lake.vacuum(keep_days=0)
    assert not lake.verify().damaged and lake.read("in/b.jpg") == (original / "in/b.jpg").read_bytes()
    stored = [file for file in (tmp_path / "1/index").rglob("*.parquet") if file.parent.name != "_delta_log"]
    assert sorted(map(str, stored)) == sorted(lake._snapshot.paths)


@pytest.mark.parametrize("name", UNREADABLE)
def test_every_command_is_refused_after(name, path, original):
    operation, words = UNREADABLE[name]
    lake = packlake.open(path)
    version, _ = lake.version, lake.select()  # a cached selection must not be used either
    operation(DeltaTable(path / "index"))
    before = every_file(path)
    for command in (lambda: packlake.open(path), lake.select, lake.verify, *writing_commands(lake, original)):
        with pytest.raises(PacklakeError, match=rf"{words}.*restore\({version}\)"):
            command()
    assert every_file(path) == before
    assert column(packlake.open(path, version=version), "caption") == CAPTIONS
    assert len(packlake.open(path, version="whole").select()) == 4
    DeltaTable(path / "index").restore(version)
    lake.vacuum(keep_days=0)
    assert column(lake, "caption") == CAPTIONS and not lake.verify().damaged


@pytest.mark.parametrize("name", UNWRITABLE)
def test_only_writing_is_refused_after(name, path, original):
    operation, words = UNWRITABLE[name]
    operation(DeltaTable(path / "index"))
    lake, before = packlake.open(path), every_file(path)
    for command in writing_commands(lake, original):
        with pytest.raises(PacklakeError, match=words):
            command()
    assert every_file(path) == before and column(lake, "caption") == CAPTIONS and not lake.verify().damaged


def test_a_table_that_was_made_anew_in_place_of_the_index_is_refused(path, original):
    lake, table = packlake.open(path), DeltaTable(path / "index")
    DeltaTable.create(path / "index", table.schema(), mode="overwrite")
    before = every_file(path)
    for command in (lambda: packlake.open(path), *writing_commands(lake, original)):
        with pytest.raises(PacklakeError, match="not a packlake index"):
            command()
    assert every_file(path) == before


def clean_up_log(table):
    setting(logRetentionDuration="interval 0 seconds")(table)
    table.create_checkpoint()
    table.cleanup_metadata()


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        (clean_up_log, "log clean-up"),
        (lambda table: table.vacuum(0, dry_run=False, enforce_retention_duration=False), "it is missing"),
    ],
)
def test_what_takes_old_versions_stops_only_what_needs_them(operation, words, path):
    lake = packlake.open(path)
    lake.annotate({"id": ["in/a.jpg"], "caption": ["edited"]})
    table = DeltaTable(path / "index")
    table.optimize.compact()
    operation(table)
    before = every_file(path)
    for command in (
        lake.vacuum,
        lambda: lake.vacuum(keep_days=0),
        lambda: lake.restore("whole"),
        lambda: lake.diff("whole"),
    ):
        with pytest.raises(PacklakeError, match=words):
            command()
    assert every_file(path) == before and column(lake, "caption") == EDITED and len(lake.history())
    lake.tag("whole", remove=True)
    lake.compact()
    assert lake.vacuum(keep_days=0).files and not lake.verify().damaged and column(lake, "caption") == EDITED


@pytest.mark.parametrize("name", ["z_order", "polars overwrite"])
def test_a_cache_that_another_engine_has_rewritten(name, path):
    WORKING[name][0](DeltaTable(path / "derived/vae"))
    lake = packlake.open(path)
    lake.vacuum(keep_days=0)
    check_cached(lake.select(), **SMALL)
    lake.delete("key = 'a.jpg'")
    lake.tag("whole", remove=True)
    assert lake.compact().cache_entries_dropped == 1 and lake.vacuum(keep_days=0).files
    check_cached(lake.select(), **SMALL)


def test_vacuum_leaves_a_file_that_another_engine_is_about_to_commit(path):
    (file,) = write(path, {"index/part-00000-new-c000.snappy.parquet": b"PAR1"}).glob("index/part-00000-*")
    assert packlake.open(path).vacuum(keep_days=0).files and file.exists()
