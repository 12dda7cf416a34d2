"""Links to Parquet and zips on a web server, on a stand-in for the Hugging Face Hub, and in a bucket."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from fixtures import run_python, write
from lake.servers import web_folder
from layout_fixtures import archive, jpeg, take
from linked_fixtures import PICTURES, TABLE, assert_holds, packs_of, parquet

import packlake
from packlake import PacklakeError
from packlake._lake.store.storage import locate

FILES = {"data/0.parquet": parquet(TABLE[:3]), "data/1.parquet": parquet(TABLE[3:], compression="none")}


class Files(BaseHTTPRequestHandler):
    """Serves ranges of `server.files`, at the top and as the Hub's dataset me/set, which redirects as the Hub does."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        if found := re.fullmatch(r"/api/datasets/me/set/tree/\w+(/data)?", path):
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(listing if found[1] else [{"type": "directory", "path": "data", "oid": "0"}]))
        elif re.fullmatch(r"/api/datasets/me/set(/revision/\w+)?", path):
            self.reply(200, json.dumps({"id": "me/set"}))
        elif found := re.fullmatch(r"/datasets/me/set/resolve/\w+(/.*)", path):
            self.reply(302, "", Location=found[1])
        elif (data := files.get(path[1:])) is None:
            self.reply(404, "", **{"X-Error-Code": "EntryNotFound"})
        elif found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = data[int(found[1]) : int(found[2]) + 1]
            self.server.ranges.append(len(part))
            self.reply(206 if part else 416, part)
        else:
            self.reply(200, data, ETag=hashlib.sha1(data).hexdigest())

    do_HEAD = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode() if isinstance(body, str) else body)

    def log_message(self, *message):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.ranges, server.url = dict(FILES), [], f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_web_server(tmp_path, server):
    lake, _ = take(tmp_path, server.url + "/data/{0..1}.parquet", link=True)
    server.ranges.clear()
    assert_holds(lake)
    assert server.ranges[1:] == list(map(len, PICTURES[3:])) and not packs_of(lake)  # the first three share a block
    cached = packlake.open(tmp_path / "lake", cache_size="1MB")
    for _ in range(2):
        server.ranges.clear()
        assert len(list(packlake.Loader(packlake.Dataset(cached.select(), batch_size=3, size=16)))) == 2
    assert not server.ranges
    server.files = {"data/0.parquet": parquet(TABLE.take([2, 0, 1]))}
    reasons = {one.reason.rpartition("/data/")[2] for one in lake.verify().damaged}
    assert {reason[:21] for reason in reasons} == {"0.parquet has changed", "1.parquet has changed"}
    server.files = FILES | server.files
    assert take(tmp_path, server.url + "/data/{0..1}.parquet", link=True)[1].updated == 3
    assert lake.compact(adopt=True).files_adopted == 2
    server.files = {}
    assert_holds(lake)


def test_a_server_without_ranges_is_refused_before_anything_is_linked(tmp_path):
    with web_folder(write(tmp_path / "in", FILES)) as port:
        with pytest.raises(PacklakeError, match="cannot send parts of a file"):
            take(tmp_path, f"http://127.0.0.1:{port}/data/0.parquet", link=True)
        assert take(tmp_path, f"http://127.0.0.1:{port}/data/0.parquet")[1].added == 3


ON_THE_HUB = """
import sys, urllib.request, packlake
path, source = sys.argv[1:]
print(packlake.ingest(path, source, link=True).added)
lake = packlake.open(path)
print(*(lake.read(name).hex() for name in lake.sql("SELECT id FROM samples ORDER BY n")["id"]))
urllib.request.urlopen(sys.stdin.read()).close()
print(sorted({one.id for one in lake.verify().damaged}))
print(packlake.ingest(path, source, link=True).updated, len(lake.verify().damaged))
"""


@pytest.mark.parametrize("source", ["me/set/data/*.parquet", "me/set@0123abc/data/{0,1}.parquet"])
def test_the_hub(tmp_path, server, source, monkeypatch):
    """In a process of its own, since the Hub's address is read as its client is imported."""

    def push_when_asked(handler, serve=Files.do_GET):
        if handler.path != "/push":
            return serve(handler)
        server.files["data/1.parquet"] = parquet(TABLE[3:], compression="zstd")
        server.ranges_before_push = server.ranges[-3:]
        return handler.reply(200, "")

    monkeypatch.setattr(Files, "do_GET", push_when_asked)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    arguments = tmp_path / "lake", f"hf://datasets/{source}"
    lines = run_python(ON_THE_HUB, *arguments, env=environment, input=f"{server.url}/push").splitlines()
    damaged = str([f"data/1/00000{n}" for n in range(3)])
    assert lines == ["6", " ".join(data.hex() for data in PICTURES), damaged, "3 0"]
    assert server.ranges_before_push == list(map(len, PICTURES[3:])) and not (tmp_path / "lake/packs").exists()


def test_a_bucket(tmp_path, s3_url, s3_proxy, s3_options):
    filesystem, top = locate(s3_url, s3_options)
    for name, data in (FILES | {"data/2.zip": archive({"z.jpg": jpeg(9), "z.txt": b"zipped"}, "zip")}).items():
        filesystem.pipe_file(f"{top}/{name}", data)
    assert packlake.ingest(tmp_path / "lake", f"{s3_url}/data", link=True, storage_options=s3_options).added == 7
    lake = packlake.open(tmp_path / "lake", storage_options=s3_options)
    assert lake.read("data/z") == jpeg(9) and not packs_of(lake)
    s3_proxy.reset()
    (batch,) = packlake.Loader(packlake.Dataset(lake.select(), batch_size=7, size=16))
    assert not batch["failed"].any() and len(s3_proxy.requests) == 3  # neighbours come by one request
