"""What `view --edit` writes, when, and for whom."""

import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from fixtures import photo_lake
from view.client import TOGETHER, viewing
from view.editing import Tab, captions, rejected, sample

from packlake._errors import StorageFailure
from packlake._lake.index.commits import IndexWriter
from packlake._view.edit import unsaved

pytestmark = TOGETHER


@pytest.fixture
def tab(editor, editable):
    return Tab(editor.port, editor.server.token, editable)


def test_nothing_is_written_without_edit(editable):
    with viewing(editable) as client:
        tab = Tab(client.port, client.server.token, editable)
        for path, body in (("sync", {"edits": [tab.reject(0)], "hurry": True}), ("subset", {"name": "a", "query": {}})):
            assert tab.post(path, **body) == (
                403,
                {"error": "This viewer is read-only. To edit, start it with --edit."},
            )
        assert not client.json("/lake")["edit"]
    assert editable.version == tab.version


def test_only_the_page_with_the_token_can_write(tab, editor, editable):
    for headers in (
        {"X-Packlake-Token": None},
        {"X-Packlake-Token": "é" + tab.token},
        {"Origin": None},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{tab.port + 1}"},
        {"Origin": "http://site.invalid", "Host": "site.invalid"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert tab.post("sync", headers, edits=[tab.reject(0)])[0] == 403
    assert tab.post(f"sync?token={tab.token}", {"X-Packlake-Token": None}, edits=[tab.reject(0)])[0] == 403
    assert editor.get("/edit/sync").status == 404 and editor.get("/edit/sync", method="OPTIONS").status == 501
    assert tab.sync()["unsaved"] == 0 and editable.version == tab.version


def test_a_bad_edit_is_refused_alone(tab, editable):
    def setting(column, value):
        return tab.edit({"kind": "set", "id": sample(1), "column": column, "seen": ["1"], "value": value})

    bad = [setting("n", ["one"]), setting("width", ["1"]), setting("caption", ["\ud800"]), tab.edit(), tab.reject(999)]
    bad += [tab.edit({"kind": "reject", "query": {"sql": "nonsense"}, "runs": []}), tab.edit({"kind": 3})]
    *refused, good = tab.save(*bad, setting("n", [" 7"]))
    assert all(outcome["refusal"] for outcome in refused) and "integer" in refused[0]["refusal"]
    assert good["changed"] == 1 and editable.diff(tab.version).rows() == [(sample(1), "changed", ["n"])]
    assert {tab.post("sync", raw=text)[0] for text in ("{", "[]", "[" * 100_000)} == {400}
    assert tab.post("sync", {"Content-Length": str(1 << 29)})[0] == 413


def test_a_hundred_edits_show_at_once_and_are_saved_together(editable, monkeypatch):
    monkeypatch.setattr(unsaved, "_PAUSE_SECONDS", 600)
    monkeypatch.setattr(unsaved, "_LONGEST_WAIT_SECONDS", 600)
    with viewing(editable, edit=True) as client:
        tab = Tab(client.port, client.server.token, editable)
        for n in range(100):
            answer = tab.sync(tab.reject(n), ids=[sample(n), sample(n + 1)] if n % 33 == 0 else [])
        assert (answer["unsaved"], answer["outcomes"], editable.version) == (100, {}, tab.version)
        assert [cells and cells[0] for _, cells in answer["samples"]] == [None, ["n100, natural light"]]
    assert rejected(editable) == list(range(100)) and len(editable.edits()) == 100
    assert editable.edits()["version"].n_unique() == 1


def test_edits_wait_while_the_lake_cannot_be_written(tab, editable, monkeypatch):
    def fail(*_):
        raise StorageFailure("The disk is full.")

    monkeypatch.setattr(IndexWriter, "_try_commit", fail)
    tab.sync(edit := tab.reject(3))
    assert tab.post("history", count=1) == (400, {"error": "1 edit could not be saved. The disk is full."})
    answer = tab.sync(edit)
    assert (answer["outcomes"], answer["failure"]) == ({}, "The disk is full.")
    monkeypatch.undo()
    assert tab.save(edit)[0]["changed"] == 1 and rejected(editable) == [3] and not tab.sync()["failure"]


def test_edits_never_go_to_a_lake_that_has_taken_the_place(tab, tmp_path):
    tab.sync(tab.reject(1))
    shutil.rmtree(tmp_path / "lake")
    other = photo_lake(tmp_path, 3, name="in")
    assert "another lake" in tab.post("sync", edits=[tab.reject(0)])[1]["error"]
    fresh = Tab(tab.port, tab.token, other)
    assert fresh.save(fresh.reject(2))[0]["changed"] == 1 and list(captions(other)) == [sample(0), sample(1)]


@contextmanager
def command(lake):
    arguments = [sys.executable, "-m", "packlake", "view", lake._storage.root, "--edit", "--port", "0", "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            port, token = re.search(r":(\d+)/\?token=(\S+)", process.stdout.readline()).groups()
            yield process, int(port), token
        finally:
            process.kill()


def test_a_killed_viewer_has_what_it_called_saved_and_a_stopped_one_all(editable):
    with command(editable) as (process, port, token):
        tab = Tab(port, token, editable)
        first, second = (
            tab.edit({"kind": "retag", "ids": [sample(5)], "replace": {"n": "nn"}, "text": True}),
            tab.reject(1),
        )
        while not tab.sync(first)["outcomes"]:  # saved without being asked to
            time.sleep(0.05)
        assert not tab.sync(second)["outcomes"]
        process.kill()
    assert captions(editable)[sample(5)] == "nn5, watermark"
    with command(editable) as (process, tab.port, tab.token):
        tab.sync(first, second)  # as from a tab that had not heard of either
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert captions(editable)[sample(5)] == "nn5, watermark" and rejected(editable) == [1]
