"""A running viewer, asked the way its page asks."""

import http.client
import io
import json
import threading
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image

from packlake._view.server import serving

# The lake, the servers and the browser are made once per process, so all these tests go to one.
TOGETHER = pytest.mark.xdist_group("view")
HOSTILE = "<img src=x onerror=\"document.title='ran'\"></p><script>document.title='ran'</script> $a$ & 'b'"
HOSTILE_NAME = "<i id=injected> #?&%41 'é"
HOSTILE_COLUMN = '<b id=injected>"it\'s"'


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Client:
    def __init__(self, server, version):
        self.url, self.port, self.version = server.url, server.server_address[1], version
        self.server = server

    def get(self, path, headers=None, method="GET", **fields):
        fields = {"version": self.version, "token": self.server.token} | {
            k: json.dumps(v) if k == "filters" else v for k, v in fields.items()
        }
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, f"{path}?{urlencode(fields)}", headers=headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def json(self, path, **fields):
        reply = self.get(path, **fields)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    def error(self, path, **fields):
        reply = self.get(path, **fields)
        assert reply.status == 400, reply.body[:500]
        return json.loads(reply.body)["error"]

    def picture(self, id, **fields):
        reply = self.get("/picture", id=id, **fields)
        assert reply.headers["Content-Type"] in ("image/jpeg", "image/png"), reply.body
        return np.asarray(Image.open(io.BytesIO(reply.body)))

    def samples(self, **fields):
        """Of all pages."""
        pages = self.json("/page", **fields)["pages"]
        return [one for page in range(pages) for one in self.json("/page", page=page + 1, **fields)["samples"]]


@contextmanager
def viewing(lake, **options):
    with serving(lake._storage.root, port=0, **options) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield Client(server, lake.version)
        finally:
            server.shutdown()


def run_copied(code):
    names = {}
    exec(code, names)
    return names["frame"] if "frame" in names else names["selection"].to_polars()
