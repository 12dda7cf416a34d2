"""An S3 server on loopback, and a proxy that makes it slow or unreliable. The benchmarks use them too."""

import http.client
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET = "dummy-access-key-id", "dummy-secret-access-key"
FAULTS = ("503", "reset", "cut off", "short")
# The faults that are a reply of the proxy's own: its status, and S3's code for it.
ERRORS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "409": (409, "ConditionalRequestConflict"),
    "403": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
}


def quiet_environment():
    """No credentials or settings of this machine, and no call to a metadata address. None unsets."""
    return {name: None for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "BOTO_CONFIG": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def options_for(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}


def upload(folder, url, options):
    """Copy a folder into a bucket."""
    from packlake._lake.store.storage import locate

    filesystem, root = locate(url, options)
    for path in (path for path in folder.rglob("*") if path.is_file()):
        filesystem.pipe_file(f"{root}/{path.relative_to(folder).as_posix()}", path.read_bytes())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            give_up = time.monotonic() + 180
            while True:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert process.poll() is None and time.monotonic() < give_up, f"{command} did not start"
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


def moto():
    port = free_port()
    return serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


@contextmanager
def web_folder(folder):
    """Serves a folder as `python -m http.server` does, which ignores ranges. Yields its port."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *message):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` names what happens to a request, or is None.

    `requests` lists them all, `headers` holds the headers of each, and `sent_bytes` counts by path what came back.
    """

    request_queue_size = 256

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.closing = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.delay_seconds, self.fault = 0, lambda method, path: None
        self.requests, self.headers, self.sent_bytes = [], [], Counter()

    def media_gets(self):
        return sum(method == "GET" and "/packs/" in path.partition("?")[0] for method, path in self.requests)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients hang up
            super().handle_error(request, client_address)

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        self.server.headers.append((self.command, self.path, self.headers))
        fault = self.server.fault(self.command, self.path)
        time.sleep(self.server.delay_seconds)
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>{KEY} with {SECRET} may not</Message></Error>"
            return self.reply(status, {}, text.encode())
        if fault == "silence":
            self.close_connection = self.server.closing.wait()
            return None
        dropped = ("expect", "if-none-match") if fault == "unconditional" else ("expect",)
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            data = answer.read()
        if fault == "reset":  # after the server has acted, which is the harder case
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
            return None
        if answer.status == 412:  # as servers other than Amazon's word it
            data = b"<Error><Code>PreconditionFailed</Code><Message>It did not hold</Message></Error>"
        if answer.status == 206 and fault == "short":
            data = data[: len(data) // 2]
        if answer.status == 206 and fault == "garbled":
            data = data[::-1]
        self.server.sent_bytes[self.path] += len(data)
        return self.reply(answer.status, dict(answer.getheaders()), data, cut_off=fault == "cut off")

    def reply(self, status, headers, data, cut_off=False):
        headers = {name.lower(): value for name, value in headers.items()}
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = len(data)
        self.send_response_only(status)
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut_off else data)
        self.close_connection = cut_off

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *message):
        pass
