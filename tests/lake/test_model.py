"""Any sequence of commands, against a dict."""

import copy
import tempfile
from pathlib import Path

from fixtures import encoded, picture, write
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import packlake

KEYS = st.sampled_from(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
FILES = st.dictionaries(KEYS, st.tuples(st.integers(0, 2), st.sampled_from(["x", "y"])), min_size=1)
PICTURES = [encoded(picture(seed, 16, 16)) for seed in range(3)]


class LakeAgainstDict(RuleBasedStateMachine):
    """`rows` maps a key to its picture, caption, score and last input, or to None for a tombstone."""

    @initialize(files=FILES)
    def create(self, files):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder, self.files, self.rows, self.versions, self.tags = Path(self.scratch.name), {}, {}, {}, {}
        self.ingest(files, False, False)
        self.lake = packlake.open(self.folder / "lake")

    def teardown(self):
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

    @rule(files=FILES, prune=st.booleans(), undelete=st.booleans())
    def ingest(self, files, prune, undelete):
        for key in self.files.keys() - files.keys():
            for path in (self.folder / "in").glob(key[0] + ".*"):
                path.unlink()
        self.files = files
        for key, (seed, caption) in files.items():
            write(self.folder / "in", {key: PICTURES[seed], key[0] + ".txt": caption})
            old = self.rows.get(key) or {"score": None, "input": None}
            if (undelete or self.rows.get(key, True)) and old["input"] != (seed, caption):
                self.rows[key] = old | {"picture": seed, "caption": caption, "input": (seed, caption)}
        if prune:
            self.rows = {key: row for key, row in self.rows.items() if key in files or row is None}
        packlake.ingest(self.folder / "lake", self.folder / "in", prune=prune, undelete=undelete)

    @rule(key=KEYS, change=st.sampled_from([("score", 1), ("score", 2.5), ("caption", "edited")]))
    def annotate(self, key, change):
        self.lake.annotate(set={change[0]: repr(change[1])}, where=f"key = '{key}'")
        if self.rows.get(key):
            self.rows[key][change[0]] = change[1]

    @rule()
    def drop(self):
        if "score" in self.lake._snapshot.schema.names:
            self.lake.annotate(drop="score")
            self.rows = {key: row and row | {"score": None} for key, row in self.rows.items()}

    @rule(key=KEYS)
    def delete(self, key):
        assert self.lake.delete(f"key = '{key}'").deleted == bool(self.rows.get(key))
        if key in self.rows:
            self.rows[key] = None

    @rule()
    def tag(self):
        name = f"t{len(self.tags)}"
        self.tags[name] = self.lake.tag(name)

    @rule(choice=st.integers(0, 100))
    def restore(self, choice):
        version = sorted(self.versions)[choice % len(self.versions)]
        self.lake.restore(version)
        self.rows = copy.deepcopy(self.versions[version])

    @rule(rewrite_all=st.booleans())
    def compact(self, rewrite_all):
        self.lake.compact(rewrite_all=rewrite_all)

    @rule()
    def vacuum(self):
        kept = {*self.tags.values(), self.lake.version}
        if self.lake.vacuum(keep_days=0).files:
            self.versions = {version: self.versions[version] for version in kept}
        for version in kept:
            self.compare(packlake.open(self.folder / "lake", version=version), self.versions[version])

    @invariant()
    def agrees(self):
        self.compare(self.lake, self.rows)
        self.versions[self.lake.version] = copy.deepcopy(self.rows)

    def compare(self, lake, rows):
        found = []
        for row in lake._query("FROM samples ORDER BY id").to_pylist():
            data = (self.folder / "lake" / row["media"]["pack"]).read_bytes()[row["media"]["offset"] :]
            found.append((row["key"], data[: row["media"]["size"]], row["caption"], row.get("score")))
        assert found == sorted((k, PICTURES[r["picture"]], r["caption"], r["score"]) for k, r in rows.items() if r)


TestLakeAgainstDict = LakeAgainstDict.TestCase
TestLakeAgainstDict.settings = settings(max_examples=4, stateful_step_count=18)
