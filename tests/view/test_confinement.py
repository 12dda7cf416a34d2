import multiprocessing
import socket
import sys
import time
from pathlib import Path
from urllib.parse import urlencode

import pyarrow as pa
import pytest
from fixtures import encoded, photo_folder, picture, write
from view.client import HOSTILE_NAME, TOGETHER, viewing

import packlake
from packlake._lake.browse.bounded import QueryLimits
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.blobs import checksum

pytestmark = TOGETHER
ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000_000)"


def test_only_its_own_names_and_page_are_answered(client):
    assert client.url.startswith("http://127.0.0.1:")
    for host in ("localhost:9000", f"127.0.0.1:{client.port}", "[::1]:80", "LOCALHOST"):
        assert client.get("/lake", {"Host": host}).status == 200
    for host in (f"site.test:{client.port}", "localhost.site.test", "127.0.0.1.site.test", "x@localhost", ""):
        assert client.get("/", {"Host": host}).status == client.get("/lake", {"Host": host}).status == 403
    for site in ("cross-site", "same-site"):
        assert client.get("/lake", {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "document"}).status == 403
        assert client.get("/", {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "iframe"}).status == 403
        assert client.get("/", {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "document"}).status == 200  # a link


def test_nothing_of_the_lake_is_served_without_the_token(client):
    assert client.url.endswith(f"/?token={client.server.token}")
    for token in ("", "é", client.server.token[:-1]):
        for path in ("/newest", "/lake", "/page", "/histograms", "/sample", "/picture", "/blob"):
            assert client.get(path, id="photos/000.jpg", token=token).status == 403
    for reply in (client.get("/", token=""), client.get("/", {"Host": "site.test"}, token="")):
        assert client.server.token.encode() not in reply.body
    ticket = client.server.url_for_one_visit().partition("ticket=")[2]
    first, second = (client.get("/", token="", ticket=ticket).headers["Location"] for _ in range(2))
    assert client.url.endswith(first) and second is None


def test_only_the_pages_files_are_served(client):
    assert "default-src 'none'; script-src 'self';" in client.get("/").headers["Content-Security-Policy"]
    for path in ("/../server.py", "/%2e%2e/server.py", "/page/main.js", "/absent.js", "/index/_delta_log"):
        assert client.get(path).status == 404
    assert {client.get("/page", method=method).status for method in ("POST", "PUT", "DELETE")} == {403, 501}


def test_stored_bytes_are_never_a_page(client, lake):
    id = f"odd/{HOSTILE_NAME}.jpg"
    reply = client.get("/blob", id=id)
    assert reply.body == lake.read(id) and b"<script>" in reply.body
    assert reply.headers["Content-Type"] == "application/octet-stream"
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert reply.headers["Content-Disposition"].startswith("attachment;")
    assert reply.headers["Content-Security-Policy"].endswith("sandbox")
    assert b"<script>" not in client.get("/picture", id=id).body


@pytest.mark.parametrize(
    "sql",
    [
        "FROM read_text('{secret}')",
        "FROM '{secret}'",
        "id IN (FROM '{secret}')",
        "FROM glob('{folder}/*')",
        "FROM query('FROM read_csv(''{secret}'')')",
        "COPY samples TO '{folder}/out.csv'",
        "WITH a AS (COPY samples TO '{index}') SELECT 1",
        "true; SET enable_external_access = true",
        "true) TO '{index}' --",
        "ATTACH '{folder}/out.db'",
    ],
)
def test_sql_reads_and_writes_no_file(client, lake, tmp_path, sql):
    secret, index = write(tmp_path, {"secret.csv": "id\nhush"}) / "secret.csv", Path(lake._snapshot.paths[0])
    before = index.read_bytes()
    for path in ("/page", "/histograms") if "{secret}" in sql else ("/page",):
        assert "hush" not in client.error(path, sql=sql.format(secret=secret, folder=tmp_path, index=index))
    assert list(tmp_path.iterdir()) == [secret] and index.read_bytes() == before


def test_a_locator_made_up_in_sql_is_not_used(client, tmp_path):
    forged = f"struct_update(media, pack := 'file://{tmp_path}/secret.jpg', frames := 7)"
    (sample,) = client.samples(sql=f"SELECT * REPLACE ({forged} AS media) FROM samples WHERE n = 0")
    real = client.samples(sql="n = 0")[0]
    assert sample | {"computed": []} == real and real["frames"] == 1


def test_files_outside_the_lake_are_read_only_on_request(tmp_path):
    photos, root = photo_folder(tmp_path / "photos", 4), tmp_path / "lake"
    packlake.ingest(root, photos, link=True)
    secret = encoded(picture(9))
    write(tmp_path, {"secret.jpg": secret})
    (root / "packs").mkdir(exist_ok=True)
    (root / "packs/door").symlink_to(tmp_path)
    packs = {
        "001.jpg": "packs/door/secret.jpg",
        "002.jpg": "packs/../../secret.jpg",
        "003.jpg": f"{tmp_path}/secret.jpg",
    }

    def forge(edit):
        (name,) = edit.snapshot.files
        table, place = edit.read(name), {"offset": 0, "size": len(secret), "checksum": checksum(secret)}
        rows = [table["key"].to_pylist().index(key) for key in packs]
        media = [
            table["media"][row].as_py() | place | {"pack": pack} for row, pack in zip(rows, packs.values(), strict=True)
        ]
        edit.replace(name, patch(table, rows, pa.table({"media": pa.array(media, table["media"].type)})))

    IndexWriter(packlake.open(root)._storage).transact("forge", forge)
    for linked, shown in ((False, []), (True, [0, 1])):
        with viewing(packlake.open(root), linked=linked) as client:
            for path in ("/picture", "/blob"):
                replies = [client.get(path, id=f"photos/00{n}.jpg") for n in range(4)]
                assert [n for n, reply in enumerate(replies) if reply.status == 200] == shown
                assert (b"--linked" in replies[0].body) != linked


def test_time_and_memory_are_bounded(lake):
    with viewing(lake, limits=QueryLimits(seconds=0.3)) as client:
        assert "stopped after 0.3 s" in client.error("/page", sql=ENDLESS)
    with viewing(lake, limits=QueryLimits(megabytes=300)) as client:
        assert "more than 300 MB" in client.error("/page", sql="SELECT len(list(range)) FROM range(1_000_000_000)")
        if sys.platform == "linux":  # DuckDB's own limit does not count this
            assert "more than 300 MB" in client.error("/page", sql="SELECT md5(repeat('x', 2_000_000_000))")


def test_a_query_that_nobody_waits_for_is_ended(client):
    client.json("/page", sql="n = 77")
    workers = multiprocessing.active_children()
    with socket.create_connection(("127.0.0.1", client.port)) as connection:
        fields = urlencode({"version": 1, "sql": ENDLESS, "token": client.server.token})
        connection.sendall(f"GET /page?{fields} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        time.sleep(0.5)
    assert multiprocessing.connection.wait([worker.sentinel for worker in workers], timeout=20)
    assert client.json("/page", sql="n = 78")["count"] == 1


def test_the_command_fails_in_a_sentence(cli, client, lake, tmp_path):
    root = lake._storage.root
    assert "There is no lake" in cli("view", tmp_path, code=1).output
    assert "another --port" in cli("view", root, "--port", client.port, code=1).output
    assert "absent.toml" in cli("view", root, "--port", 0, "--recipe", tmp_path / "absent.toml", code=1).output
