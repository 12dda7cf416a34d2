"""A lake to edit, and a viewer with --edit that is asked the way its page asks."""

import http.client
import json
import secrets
import shutil
from contextlib import closing

import pytest
from fixtures import column, encoded, picture, write
from view.client import HOSTILE, HOSTILE_NAME, viewing

import packlake

COUNT = 104
"""The samples in/000.jpg, …, which fill more than a page. 001 and 002 are copies of 000, and 011 of 010."""
HOSTILE_ID = f"in/~{HOSTILE_NAME}.jpg"


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("to-edit"), {}
    for n in range(COUNT):
        image = picture({1: 0, 2: 0, 11: 10}.get(n, n), *((48, 36) if n in (1, 2, 11) else (64, 48)))
        caption = f"n{n}, {'watermark' if n % 2 else 'natural light'}"
        files |= {f"{n:03}.jpg": encoded(image), f"{n:03}.txt": caption, f"{n:03}.json": {"n": n, "tags": ["a", "b"]}}
    files |= {f"~{HOSTILE_NAME}.jpg": 500, f"~{HOSTILE_NAME}.txt": HOSTILE}
    packlake.ingest(folder / "lake", write(folder / "in", files))
    packlake.open(folder / "lake").dedupe()
    return folder / "lake"


@pytest.fixture
def editable(original, tmp_path):
    return packlake.open(shutil.copytree(original, tmp_path / "lake"))


@pytest.fixture
def editor(editable):
    with viewing(editable, edit=True) as client:
        yield client


def sample(n):
    return f"in/{n:03}.jpg"


def captions(lake):
    return column(lake, "caption", by="id")


def rejected(lake):
    present = captions(lake)
    return [n for n in range(COUNT) if sample(n) not in present]


class Tab:
    """Posts what a page would."""

    def __init__(self, port, token, lake):
        self.port, self.token, self.version, self.lake = port, token, lake.version, lake._snapshot.table_id

    def post(self, path, headers=None, raw=None, **body):
        own = {"Origin": f"http://127.0.0.1:{self.port}", "X-Packlake-Token": self.token} | (headers or {})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            fields = {"lake": self.lake, "version": self.version, "ids": [], **body}
            text = raw or json.dumps({name: value for name, value in fields.items() if value is not None})
            connection.request("POST", f"/edit/{path}", text, {k: v for k, v in own.items() if v is not None})
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def edit(self, *actions):
        versions = {"version": self.version, "since": self.version}
        return {"name": secrets.token_hex(5), "title": "An edit", "actions": list(actions), **versions}

    def reject(self, n):
        return self.edit({"kind": "reject", "ids": [sample(n)]})

    def sync(self, *edits, **body):
        status, answer = self.post("sync", edits=list(edits), **body)
        assert status == 200, answer
        return answer

    def save(self, *edits):
        """Return the edits' outcomes, once the viewer calls them saved."""
        self.sync(*edits)
        assert self.post("history", count=0)[0] == 200
        outcomes = self.sync(*edits)["outcomes"]
        return [outcomes[edit["name"]] for edit in edits]
