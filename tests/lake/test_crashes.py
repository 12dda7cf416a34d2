"""Writers that die, run out of room, or work side by side."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from fixtures import column, lake_of, photo_folder, run_python, write

import packlake
from packlake import PacklakeError
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.pack_file import PackFile

COMMANDS = {
    "create": "packlake.ingest(path, source)",
    "ingest": "packlake.ingest(path, source)",
    "annotate": "packlake.open(path).annotate(set={'twice': '2 * n'}, where='n < 2')",
    "compact": "packlake.open(path).compact()",
    "vacuum": "packlake.open(path).vacuum(keep_days=0)",
}

# For step 0, 1, …, a child runs the command on a copy of the lake and fails at that step, until one gets through.
FAIL_AT_EACH_STEP = """
import itertools, os, resource, shutil, sys
import pyarrow.dataset, packlake, packlake._ingest.ingest, packlake._lake.edit.deleting, packlake._lake.upkeep.compact
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.pack_file import PackFile
from packlake._lake.store.storage import Storage
packlake._ingest.run._FIRST_COMMIT_SECONDS = 1e6
pyarrow.dataset.dataset(pyarrow.table({'a': [1]}))  # what it imports, no child has to
original, source, command, how = sys.argv[1:]

def step():
    if next(steps) == fatal:
        if how == "kill":
            os.kill(os.getpid(), 9)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # from now on, files cannot grow

def create(storage, name, real=Storage.create):
    file = real(storage, name)
    if "_probe" not in name:
        step()
    return file

def after_a_step(real):
    return lambda *arguments: (step(), real(*arguments))[1]

Storage.create, IndexWriter._commit = create, after_a_step(IndexWriter._commit)
if how == "kill":
    Storage.delete, PackFile._finish = after_a_step(Storage.delete), after_a_step(PackFile._finish)
for fatal in itertools.count():
    path, steps = f"{original}-{fatal}", itertools.count()
    shutil.copytree(original, path)
    if not (child := os.fork()):
        packlake._lake.index.snapshot_reader._forked_after_delta = False  # the parent has only imported it
        try:
            exec(command)
        except packlake.PacklakeError:
            os._exit(3)
        os._exit(0 if next(steps) <= fatal else 3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9 if how == "kill" else 3), status
    if not status:
        break
    print(path)
"""


def content(path):
    """The samples, without where they lie and without empty values."""
    stored = (row for file in packlake.open(path)._snapshot.paths for row in pq.read_table(file).to_pylist())
    rows = sorted((row for row in stored if not row["_deleted"]), key=lambda row: row["id"])
    for row in rows:
        media = row.pop("media")
        row["media"] = (path / media["pack"]).read_bytes()[media["offset"] :][: media["size"]]
    return [{name: value for name, value in row.items() if value is not None and name[0] != "_"} for row in rows]


@pytest.mark.parametrize("how", ["kill", "full disk"])
@pytest.mark.parametrize("command", COMMANDS)
def test_failing_at_every_step(tmp_path, command, how):
    lake, source = tmp_path / "lake", tmp_path / "in"
    lake.mkdir()
    if command != "create":
        for first in (0, 2):
            packlake.ingest(lake, photo_folder(source, 2, first=first))
        packlake.open(lake).delete("n = 3")
    if command == "vacuum":
        packlake.open(lake).compact()
    write(source, {"000.jpg": 77, "new.jpg": 78, "new.json": {"late": 1}})
    before = [] if command == "create" else content(lake)
    failed = run_python(FAIL_AT_EACH_STEP, lake, source, COMMANDS[command], how).splitlines()
    exec(COMMANDS[command], {"packlake": packlake, "path": lake, "source": source})
    after = content(lake)
    whole_versions = [before, after]
    if command == "ingest":  # it commits the new file first, since a changed one may turn out to be a renamed one
        whole_versions.append([*before, *(row for row in after if row["key"] == "new.jpg")])
    assert len(failed) >= (3 if how == "kill" else 1)
    for path in map(type(lake), failed):
        if command != "create" or (path / "index/_delta_log" / f"{0:020}.json").exists():
            assert content(path) in whole_versions
        exec(COMMANDS[command], {"packlake": packlake, "path": path, "source": source})
        assert content(path) == after
        if command == "vacuum":
            assert len(list(path.rglob("*.parquet"))) == len(list(lake.rglob("*.parquet")))


WORKER = """
import json, os, sys, packlake
from packlake._ingest.commit import writer
writer._GROUP_ROWS = 4
path, job, done = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
print(flush=True), input()
while True:
    last = os.path.exists(done)
    try:
        exec(job) if isinstance(job, str) else print(packlake.ingest(path, job).added)
    except packlake.PacklakeError as error:
        if "keeps outrunning" not in str(error):  # a vacuum that keeps nothing may make a writer give up
            raise
        continue
    if last or isinstance(job, list):
        break
"""


def test_four_ingests_beside_annotate_compact_and_vacuum(tmp_path):
    path, names = tmp_path / "lake", sorted(map(str, photo_folder(tmp_path / "in", 41).glob("*.jpg")))
    packlake.ingest(path, names[40])
    upkeep = [
        "packlake.open(path).annotate(set={'turns': 'turns + 1'}, where='n = 40'); print(1)",
        "packlake.open(path).compact()",
        "packlake.open(path).vacuum(keep_days=0)",
    ]
    packlake.open(path).annotate(set={"turns": "0"})
    jobs = [
        names[0:20],
        names[10:30],
        names[20:40],
        names[0:40:2],
        *(f"{job}; __import__('time').sleep(0.3)" for job in upkeep),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, path, json.dumps(job), tmp_path / "done"], **pipes)
        for job in jobs
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    results = [worker.communicate() for worker in workers[:4]]
    (tmp_path / "done").touch()
    results += [worker.communicate() for worker in workers[4:]]
    assert [worker.returncode for worker in workers] == [0] * 7, results
    rows = content(path)
    assert [row["n"] for row in rows] == list(range(41)) and rows[40]["turns"] == len(results[4][0].split())
    assert all(row["media"] == (tmp_path / row["id"]).read_bytes() for row in rows)


@pytest.mark.parametrize(("owner", "moment"), [(PackFile, "seal"), (IndexWriter, "_try_commit")])
@pytest.mark.parametrize("command", ["ingest", "compact"])
def test_a_vacuum_takes_the_uncommitted_pack(tmp_path, monkeypatch, owner, moment, command):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1})
    lake_of(tmp_path, {"b.jpg": 2})
    real, removed = getattr(owner, moment), []

    def vacuum_first(*arguments):
        monkeypatch.setattr(owner, moment, real)
        removed.extend(lake.vacuum(keep_days=0).files)
        return real(*arguments)

    monkeypatch.setattr(owner, moment, vacuum_first)
    assert lake.compact().packs_written == 1 if command == "compact" else lake_of(tmp_path, {"c.jpg": 3})[1].added == 1
    assert any(name.startswith("packs/") for name in removed) and not lake.verify().damaged


def test_a_vacuum_that_loses_to_a_restore_looks_again(tmp_path, monkeypatch):
    lake, report = lake_of(tmp_path, {"a.jpg": 1})
    lake.delete("true")
    real = IndexWriter._try_commit

    def restore_first(*arguments):
        monkeypatch.setattr(IndexWriter, "_try_commit", real)
        lake.restore(report.version)
        return real(*arguments)

    monkeypatch.setattr(IndexWriter, "_try_commit", restore_first)
    lake.vacuum(keep_days=0)
    assert lake.read("in/a.jpg") == (tmp_path / "in/a.jpg").read_bytes()


def test_a_filesystem_without_hard_links_is_refused(tmp_path, monkeypatch):
    def link(*paths):
        raise OSError(95, "Operation not supported")

    lake, _ = lake_of(tmp_path / "old", {"a.jpg": 1})
    before = sorted(tmp_path.rglob("*.parquet"))
    monkeypatch.setattr(os, "link", link)
    for folder in (tmp_path / "old", tmp_path / "new"):
        with pytest.raises(PacklakeError, match=r"cannot commit safely.*no hard links"):
            lake_of(folder, {"b.jpg": 2})
    assert sorted(tmp_path.rglob("*.parquet")) == before and list(column(lake, "id")) == ["a.jpg"]


@pytest.mark.parametrize("name", ["my lake é", "100% [b]"])
def test_upkeep_of_a_copy_at_an_odd_path(tmp_path, name):
    lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2})[0].tag("both")
    lake = packlake.open(shutil.copytree(tmp_path / "lake", tmp_path / name, copy_function=shutil.copy))
    lake.delete("key = 'a.jpg'")
    lake.compact()
    assert lake.vacuum(keep_days=0).files and len(lake.select()) == 1
    lake.restore("both")
    assert content(tmp_path / name) == content(tmp_path / "lake")
