"""The viewer's HTTP server: on loopback, and only for its own page, with its token. Only `--edit` lets it write."""

from __future__ import annotations

import json
import re
import secrets
import select
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from packlake._errors import PacklakeError
from packlake._lake.browse.bounded import QueryLimits
from packlake._lake.store.storage import PathLike, Storage
from packlake._view.edit.editing import Editing
from packlake._view.messages import Reply, Request
from packlake._view.page_files import page_file
from packlake._view.routes import answer
from packlake._view.text import error_sentence
from packlake._view.viewer import Viewer

_ADDRESS, _USUAL_PORT = "127.0.0.1", 8642
# Any port, since SSH may forward from another. A name that merely resolves to loopback is some site's, and is refused.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_DATA_POLICY = "default-src 'none'; frame-ancestors 'none'; sandbox"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_USE_PRINTED_ADDRESS = "Open the address that `packlake view` printed."
_CHUNK_BYTES, _MOST_POSTED_BYTES = 4 << 20, 32 << 20


@contextmanager
def serving(
    lake: PathLike,
    *,
    port: int | None = None,
    recipe: PathLike | None = None,
    linked: bool = False,
    edit: bool = False,
    limits: QueryLimits = QueryLimits(),  # noqa: B008
) -> Iterator[Server]:
    """Yield a server that listens, and answers once its `serve_forever` runs.

    Edits that are still waiting are saved when the block ends. Without a `port` it takes the usual one, or else any
    that is free.
    """
    with ExitStack() as stack:
        viewer = Viewer(Storage.at(lake), limits, recipe=recipe, linked=linked, edit=edit)
        stack.callback(viewer.close)
        editing = stack.enter_context(closing(Editing(viewer))) if edit else None
        server = stack.enter_context(_listen(viewer, port))
        server.editing = editing
        yield server


def _listen(viewer: Viewer, port: int | None) -> Server:
    try:
        return Server(viewer, _USUAL_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return Server(viewer, 0)
        raise PacklakeError(f"Port {port} cannot be used: {error.strerror}. Choose another --port.") from None


class Server(ThreadingHTTPServer):
    """An HTTP server on loopback for one viewer, with a token that is new for each run."""

    request_queue_size = 128
    editing: Editing | None = None

    def __init__(self, viewer: Viewer, port: int) -> None:
        self.viewer, self.token = viewer, secrets.token_urlsafe(24)
        self.tickets: set[str] = set()
        super().__init__((_ADDRESS, port), _Handler)

    @property
    def url(self) -> str:
        """The address to print, which holds the token."""
        return f"http://{_ADDRESS}:{self.server_address[1]}/?token={self.token}"

    def url_for_one_visit(self) -> str:
        """Return an address to start a browser with. Other users can read its command line, so it has no token."""
        self.tickets.add(ticket := secrets.token_urlsafe(24))
        return f"http://{_ADDRESS}:{self.server_address[1]}/?ticket={ticket}"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own also asks DNS for this machine's name

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # browsers hang up on what they no longer need
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """Checks who is asking, and sends the replies of one connection."""

    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    error_content_type, error_message_format = "text/plain; charset=utf-8", "%(code)d %(explain)s\n"

    def do_GET(self) -> None:
        """Answer the page, which is all that may ask. Another site may only link to it."""
        address = urlsplit(self.path)
        fields = dict(parse_qsl(address.query))
        foreign = self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if not self._names_loopback():
            self._fail(HTTPStatus.FORBIDDEN, f"This viewer answers only as localhost. {_USE_PRINTED_ADDRESS}")
        elif foreign and (address.path != "/" or self.headers.get("Sec-Fetch-Dest") != "document"):
            self._fail(HTTPStatus.FORBIDDEN, "This viewer answers only its own page.")
        elif self._takes_ticket(fields.get("ticket", "")):
            self._begin(HTTPStatus.SEE_OTHER, "text/plain", 0, {"Location": f"/?token={self.server.token}"})
        else:
            has_token = self._is_token(fields.get("token", ""))
            self._answer(Request(address.path, fields, self._hung_up), has_token=has_token)

    def do_POST(self) -> None:
        """Take an edit. Its token is in a header, which no form can send, and no other site's script unasked."""
        size = self.headers.get("Content-Length", "")
        if refusal := self._why_not_allowed_to_edit():
            self.close_connection = True
            self._fail(HTTPStatus.FORBIDDEN, refusal)
        elif not re.fullmatch(r"[0-9]{1,9}", size) or int(size) > _MOST_POSTED_BYTES:
            self.close_connection = True
            self._fail(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The viewer takes {_MOST_POSTED_BYTES >> 20} MB at once.")
        else:
            self._send(partial(self._edit, self.rfile.read(int(size))), has_token=True)

    def _names_loopback(self) -> bool:
        hosts = self.headers.get_all("Host") or ()
        return len(hosts) == 1 and bool(_LOOPBACK_HOST.fullmatch(hosts[0]))

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(), self.server.token.encode())

    def _why_not_allowed_to_edit(self) -> str | None:
        if (
            not self._names_loopback()
            or self.headers.get_all("Origin") != [f"http://{self.headers['Host']}"]
            or self.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
        ):
            return "This viewer takes edits only from its own page."
        if not self._is_token(self.headers.get("X-Packlake-Token", "")):
            return f"This viewer needs its token. {_USE_PRINTED_ADDRESS}"
        return None if self.server.editing else "This viewer is read-only. To edit, start it with --edit."

    def _edit(self, posted: bytes) -> Reply | None:
        try:
            body = json.loads(posted)
        except (ValueError, RecursionError):
            raise PacklakeError("The page has sent something that is not JSON. Reload it.") from None
        result = self.server.editing.answer(self.path, body, self._hung_up) if self.server.editing else None
        return None if result is None else Reply.of_json(result)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def _takes_ticket(self, ticket: str) -> bool:
        """Tell whether this is a ticket of `url_for_one_visit`, and use it up."""
        try:
            self.server.tickets.remove(ticket)
        except KeyError:
            return False
        return True

    def _answer(self, request: Request, *, has_token: bool) -> None:
        """Send a file of the page, or data. The files say nothing of the lake, so a bookmark needs no token."""
        self._send(
            lambda: page_file(request.path) or (answer(self.server.viewer, request) if has_token else None),
            has_token=has_token,
        )

    def _send(self, find_reply: Callable[[], Reply | None], *, has_token: bool) -> None:
        """Send a reply, or the byte range of it that was asked for, or the error that finding it raises."""
        try:
            reply = find_reply()
            if reply is None and has_token:
                self._fail(HTTPStatus.NOT_FOUND, "There is nothing at this address.")
                return
            if reply is None:
                self._fail(HTTPStatus.FORBIDDEN, f"This viewer needs its token. {_USE_PRINTED_ADDRESS}")
                return
            wanted = _wanted_byte_range(self.headers.get("Range"), reply.size)
            start, stop = wanted or (0, reply.size)
            first = reply.read(start, min(stop - start, _CHUNK_BYTES)) if start < stop else b""
        except PacklakeError as error:
            self._fail(HTTPStatus.BAD_REQUEST, error_sentence(error))
            return
        except ConnectionError:
            raise
        except Exception as error:
            self._fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"The viewer failed ({error!r}). Its terminal has more.")
            raise
        headers = {"Accept-Ranges": "bytes", **reply.headers}
        if wanted is None:
            self._begin(HTTPStatus.OK, reply.type, stop, headers)
        elif start < stop:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{reply.size}"
            self._begin(HTTPStatus.PARTIAL_CONTENT, reply.type, stop - start, headers)
        else:
            self._begin(
                HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, reply.type, 0, {"Content-Range": f"bytes */{reply.size}"}
            )
        self.wfile.write(first)
        try:
            for at in range(start + len(first), stop, _CHUNK_BYTES):
                self.wfile.write(reply.read(at, min(stop - at, _CHUNK_BYTES)))
        except PacklakeError:
            self.close_connection = True  # the reply ends short, which is all that can still be said

    def _fail(self, status: HTTPStatus, message: str) -> None:
        body = json.dumps({"error": message}).encode()
        self._begin(status, "application/json", len(body), {})
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, kind: str, size: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        policy = _PAGE_POLICY if kind.startswith("text/html") else _DATA_POLICY
        of_body = {"Content-Type": kind, "Content-Length": str(size), "Content-Security-Policy": policy}
        for name, value in (_HEADERS | of_body | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def _hung_up(self) -> bool:
        try:
            return bool(select.select([self.connection], [], [], 0)[0]) and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True


def _wanted_byte_range(header: str | None, size: int) -> tuple[int, int] | None:
    """Return the start and stop that a Range header asks for.

    Anything but a single byte range gives None, which stands for the whole, as HTTP allows.
    """
    match = re.fullmatch(r"bytes=(\d{0,20})-(\d{0,20})", header or "")
    if not match or not (match[1] or match[2]):
        return None
    if not match[1]:
        return max(0, size - int(match[2])), size
    return int(match[1]), min(size, int(match[2]) + 1) if match[2] else size
