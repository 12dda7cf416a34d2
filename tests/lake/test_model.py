"""Any sequence of commands, each of which may be killed at any of its writes, against a dict.

PACKLAKE_MODEL_STEPS and PACKLAKE_MODEL_SEED make a longer run, or another one.
"""

import copy
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from deltalake import DeltaTable
from fixtures import encoded, write
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from PIL import Image

import packlake
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.storage import Storage

# A picture is flat, and its grey level is 20 times its number. Both sources draw on the same pictures.
PICTURES = [encoded(Image.new("RGB", (16, 16), (20 * number,) * 3), "png") for number in range(10)]
NUMBER_OF = {hashlib.sha256(data).hexdigest(): number for number, data in enumerate(PICTURES)}
FIELDS = ("caption", "score", "rating")
INPUTS = st.fixed_dictionaries({"caption": st.sampled_from(["x", "y", None]), "score": st.sampled_from([1, 2.5, None])})
FILE = st.tuples(st.sampled_from("pq"), st.sampled_from([0, 0, 0, 5]), INPUTS, st.sampled_from([False] * 7 + [True]))
FILES = st.dictionaries(st.integers(0, 4), st.none() | FILE, max_size=3)
TABLE = st.lists(st.tuples(st.integers(3, 8), INPUTS), min_size=1, max_size=4, unique_by=lambda row: row[0])
CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "caption": st.sampled_from(["edited", "x", None]),
        "score": st.sampled_from([7, 2.5, None]),
        "rating": st.sampled_from([1, 3.5, float("nan"), None]),
    },
)
CHOICE = st.integers(0, 99)
KILL = st.none() | st.integers(0, 6) | st.integers(0, 40)
WRITES = [
    (IndexWriter, "_commit"),
    (Storage, "create"),
    (Storage, "sync"),
    (os, "rename"),
    (os, "replace"),
    (os, "unlink"),
]
COMMANDS = {"ingest", "annotate", "derive", "delete", "restore", "compact", "vacuum", "export", "outside"}
steps_run, kills = Counter(), Counter()


def killed_at(step, folder, command):
    """Run the command, and then put `folder` back as it was at that write, so that none of its clean-up counts.

    Returns False if the command had fewer writes.
    """
    frozen, writes, lock = folder.with_name("frozen"), itertools.count(), threading.RLock()

    def counted(real):
        def call(*arguments, **options):
            with lock:
                if (isinstance(arguments[0], IndexWriter | Storage) or str(folder) in str(arguments[0])) and (
                    next(writes) == step
                ):
                    shutil.copytree(folder, frozen)
                return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in WRITES:
            patch.setattr(owner, name, counted(getattr(owner, name)))
        command()
    if not frozen.exists():
        return False
    shutil.rmtree(folder)
    frozen.rename(folder)
    return True


def samples_of(lake, *, through_sql=False):
    """Return what the lake holds, as `visible` does for the model. The bytes are read straight from the packs."""
    snapshot, path, found = lake._seen, Path(lake._storage.root), {}
    if through_sql:  # which takes as long as most commands
        rows = lake._query("FROM samples").to_pylist()
    else:
        tables = (pq.ParquetFile(path / "index" / name).read() for name in snapshot.files)
        rows = [row for table in tables for row in table.to_pylist() if not row["_deleted"]]
    for row in rows:
        media, number = row["media"], NUMBER_OF[row["hash"]]
        assert (path / media["pack"]).read_bytes()[media["offset"] :][: media["size"]] == PICTURES[number]
        name = row["key"] if row["source"] == "files" else number
        found[name] = (number, *map(row.get, (*FIELDS, "grey")))
    assert len(found) == len({row["id"] for row in rows}) == len(rows)
    return found


def visible(rows):
    return {name: (row["picture"], *map(row.get, (*FIELDS, "grey"))) for name, row in rows.items() if "input" in row}


def take_in(row, picture, given):
    """Change a row of the model as an ingest of this input should."""
    if row["picture"] != picture:
        row.update(picture=picture, grey=None)
    before, last = row.setdefault("input", {}), row.get("last input", {})
    row["last input"] = given
    for field, value in given.items():
        if value is not None and value != before.get(field):
            row[field] = before[field] = value
        elif value is None and last.get(field) is not None and row.get(field) in (before[field], None):
            row[field] = None
            del before[field]


def grey_level(batch):
    return batch["pixels"][:, 0, 0, 0].long()


class LakeAgainstDict(RuleBasedStateMachine):
    """`rows` maps a file's key, or the picture of a table's row, to its values. A tombstone has only `picture`."""

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.path = self.folder / "work/lake"
        self.files, self.rows, self.versions, self.tags = {}, {}, {}, {}

    def teardown(self):
        self.scratch.cleanup()

    @property
    def lake(self):
        return packlake.open(self.path)

    def run(self, name, command, kill, *, again=True):
        """Run a command that `rows` already shows the effect of, and compare. A killed one is run `again`."""
        steps_run[name] += 1
        if kill is None or not self.versions:
            command()
        elif killed_at(kill, self.path.parent, command):
            kills[name] += 1
            before, after, found = visible(self.versions[max(self.versions)]), visible(self.rows), samples_of(self.lake)
            if name == "ingest":  # it commits along the way
                assert found.keys() >= before.keys() & after.keys()
                assert set(found.values()) <= {*before.values(), *after.values()}
            else:
                assert found in (before, after)
            if again:
                command()
        lake = self.lake
        assert samples_of(lake, through_sql=name in ("outside", "restore")) == visible(self.rows)
        self.versions[lake._seen.version] = copy.deepcopy(self.rows)

    def chosen(self, choice):
        """Return a sample's name in the model, and the SQL that selects it."""
        names = sorted(visible(self.rows), key=str)
        name = names[choice % len(names)]
        digest = hashlib.sha256(PICTURES[self.rows[name]["picture"]]).hexdigest()
        return name, f"key = '{name}'" if isinstance(name, str) else f"source = 'table' AND hash = '{digest}'"

    def change_sources(self, files, table):
        """A file is named after its number, and may move between two folders, get another picture or be broken."""
        (self.folder / "files").mkdir(exist_ok=True)
        for number, file in files.items():
            for path in (self.folder / "files").glob(f"*/{number}.*"):
                path.unlink()
            self.files = {key: value for key, value in self.files.items() if key[2:] != f"{number}.png"}
            if file:
                folder, other_picture, given, is_broken = file
                stem, picture = f"{folder}/{number}", number + other_picture
                fields = "{" if is_broken else given["score"] and {"score": given["score"]}
                contents = {".png": PICTURES[picture], ".txt": given["caption"], ".json": fields}
                write(self.folder / "files", {stem + end: content for end, content in contents.items() if content})
                self.files[f"{stem}.png"] = picture, None if is_broken else given
        if table:
            self.table = dict(table)
            rows = [{"image": PICTURES[picture], **given} for picture, given in table]
            layout = pa.schema({"image": pa.binary(), "caption": pa.string(), "score": pa.float64()})
            (self.folder / "table").mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows, layout), self.folder / "table/rows.parquet")

    def follow_a_move(self, name, picture, undelete):
        """A file takes over the row that has its picture under another name. A tombstone in its way steps aside."""
        here = self.rows.get(name)
        twins = sorted(key for key, row in self.rows.items() if isinstance(key, str) and row["picture"] == picture)
        if not twins or name in twins or (here and "input" in here):
            return
        if here:
            self.rows[f"{name}-{here['picture']}"] = here
        is_moved = "input" in self.rows[twins[0]] or undelete
        self.rows[name] = self.rows.pop(twins[0]) if is_moved else {"picture": picture}

    @initialize(files=FILES, table=TABLE)
    def create(self, files, table):
        self.ingest(files, table, prune=False, undelete=False, kill=None)

    @rule(files=FILES, table=st.none() | TABLE, prune=st.booleans(), undelete=st.booleans(), kill=KILL)
    def ingest(self, files, table, prune, undelete, kill):
        self.change_sources(files, table)
        inputs = self.files | {picture: (picture, given) for picture, given in self.table.items()}
        found_in = {key[0] for key in self.files}
        rejected = {
            len(PICTURES[picture]) for key, (picture, given) in inputs.items() if not (given or key in self.rows)
        }
        for name, (picture, given) in inputs.items():
            if given and isinstance(name, str):
                self.follow_a_move(name, picture, undelete)
            if given and (undelete or name not in self.rows or "input" in self.rows[name]):
                take_in(self.rows.setdefault(name, {"picture": picture}), picture, given)
        for name in visible(self.rows).keys() - inputs.keys() if prune else ():
            if isinstance(name, int) or (
                name[0] in found_in and len(PICTURES[self.rows[name]["picture"]]) not in rejected
            ):
                del self.rows[name]
        sources = [self.folder / "files", self.folder / "table"]
        self.run("ingest", lambda: packlake.ingest(self.path, sources, prune=prune, undelete=undelete), kill)

    @rule(files=FILES, table=st.none() | TABLE, kill=KILL)
    def ingest_plainly(self, files, table, kill):
        self.ingest(files, table, prune=False, undelete=False, kill=kill)

    @precondition(lambda self: visible(self.rows))
    @rule(changes=st.dictionaries(CHOICE, CHANGES, min_size=1, max_size=2), kill=KILL)
    def annotate(self, changes, kill):
        lake, rows = self.lake, []
        for (name, where), change in {self.chosen(choice): change for choice, change in changes.items()}.items():
            if isinstance(name, str):
                rows.append({"id": f"files/{name}", **change})
            else:
                rows.append({"id": lake._query(f"SELECT id FROM samples WHERE {where}")["id"][0].as_py(), **change})
            self.rows[name] |= {field: value if value == value else None for field, value in change.items()}
        rows[0]["note"] = "a column that is always given"
        self.run("annotate", lambda: self.lake.annotate(rows), kill)

    @precondition(lambda self: any(row.get("score") for row in self.rows.values()))
    @rule()
    def drop_a_column(self):
        for row in self.rows.values():
            row.pop("score", None)
        self.run("drop", lambda: self.lake.annotate(drop="score"), None)

    @precondition(lambda self: visible(self.rows))
    @rule(choice=CHOICE, kill=KILL)
    def delete(self, choice, kill):
        name, where = self.chosen(choice)
        self.rows[name] = {"picture": self.rows[name]["picture"]}
        self.run("delete", lambda: self.lake.delete(where), kill)

    @precondition(lambda self: visible(self.rows))
    @rule(kill=KILL)
    def derive_a_column(self, kill):
        for name in visible(self.rows):
            self.rows[name]["grey"] = 20 * self.rows[name]["picture"]
        dataset = packlake.Dataset(self.lake.select(), size=16, batch_size=4, dtype=torch.uint8)
        self.run("derive", lambda: packlake.derive(dataset, grey_level, name="grey", revision="1"), kill)

    @precondition(lambda self: visible(self.rows))
    @rule(kill=KILL)
    def derive_a_cache(self, kill):
        options = {"size": 16, "batch_size": 1, "dtype": torch.uint8}
        dataset = packlake.Dataset(self.lake.select(), **options)
        self.run("derive", lambda: packlake.derive(dataset, grey_level, name="level", revision="1", on="pixels"), kill)
        batches = packlake.Dataset(self.lake.select(), derived={"level": "1"}, **options)
        levels = [(int(batch["level"]), int(grey_level(batch))) for batch in batches]
        assert sorted(levels) == sorted((20 * row[0],) * 2 for row in visible(self.rows).values())

    @precondition(lambda self: len(self.tags) < 2)
    @rule()
    def tag(self):
        name = f"t{len(self.tags)}"
        self.tags[name] = max(self.versions)
        self.run("tag", lambda: self.lake.tag(name), None)

    @rule(choice=CHOICE, kill=KILL)
    def restore(self, choice, kill):
        version = sorted(self.versions)[choice % len(self.versions)]
        self.rows = copy.deepcopy(self.versions[version])
        self.run("restore", lambda: self.lake.restore(version), kill)

    @rule(rewrite_all=st.booleans(), kill=KILL)
    def compact(self, rewrite_all, kill):
        self.run("compact", lambda: self.lake.compact(rewrite_all=rewrite_all), kill, again=False)

    @rule(kill=KILL)
    def vacuum(self, kill):
        self.run("vacuum", lambda: self.lake.vacuum(keep_days=0), kill, again=False)
        keeps = self.lake._seen.keeps
        self.versions = {version: rows for version, rows in self.versions.items() if keeps(version)}
        for version in {*self.tags.values(), min(self.versions)}:
            assert samples_of(packlake.open(self.path, version=version)) == visible(self.versions[version])

    @precondition(lambda self: visible(self.rows))
    @rule(to=st.sampled_from(["lake", "folder"]), kill=KILL)
    def export(self, to, kill):
        """Each export replaces the one before."""
        place = self.path.with_name("export")
        self.run("export", lambda: packlake.export(self.lake, place, to=to, overwrite=True), kill)
        if to == "lake":
            assert samples_of(packlake.open(place)) == visible(self.rows)
            return
        found = Counter(
            (PICTURES.index((listing.parent / row["file_name"]).read_bytes()), *map(row.get, (*FIELDS, "grey")))
            for listing in place.glob("*/metadata.jsonl")
            for row in map(json.loads, listing.read_text().splitlines())
        )
        assert found == Counter(visible(self.rows).values()) and len(list(place.rglob("*.png"))) == found.total()

    @rule(how=st.sampled_from(["optimize", "z_order", "update", "polars", "checkpoint"]), choice=CHOICE)
    def rewrite_with_another_engine(self, how, choice):
        table = DeltaTable(index := self.path / "index")
        command = {
            "optimize": table.optimize.compact,
            "z_order": lambda: table.optimize.z_order(["id"]),
            "polars": lambda: pl.read_delta(str(index)).write_delta(index, mode="overwrite"),
        }.get(how, table.create_checkpoint)
        if how == "update" and visible(self.rows):
            name, where = self.chosen(choice)
            self.rows[name]["caption"] = "outside"
            command = lambda: table.update({"caption": "'outside'"}, predicate=f"{where} AND NOT _deleted")  # noqa: E731
        self.run("outside", command, None)


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_any_sequence_of_commands():
    wanted, first_seed = (int(os.environ.get(f"PACKLAKE_MODEL_{name}", 0)) for name in ("STEPS", "SEED"))
    each_run = settings(
        max_examples=8 if wanted else 3, stateful_step_count=30 if wanted else 15, phases=[Phase.generate]
    )
    seeds = itertools.count(first_seed)
    try:
        while steps_run.total() < wanted or COMMANDS - steps_run.keys():
            run_state_machine_as_test(seed(next(seeds))(lambda: LakeAgainstDict()), settings=each_run)
    finally:
        print(f"{steps_run.total()} steps, {kills.total()} of them killed: {dict(steps_run)}")
