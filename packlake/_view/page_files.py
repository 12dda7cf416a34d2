"""Serving the files that the viewer's page is made of."""

from __future__ import annotations

import re
from importlib import resources

from packlake._view.messages import KEPT_BY_BROWSER, Reply

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ICON = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><rect width="16" height="16" rx="4" fill="#0b7a8a"/>'
    b'<path d="M3 6.5q2.5-3 5 0t5 0M3 10.5q2.5-3 5 0t5 0" fill="none" stroke="#fff" stroke-width="1.5"/></svg>'
)


def page_file(path: str) -> Reply | None:
    """Return the page's file at a path, or None if there is none. The files are the same for every lake."""
    if path == "/icon.svg":
        return Reply.of("image/svg+xml", _ICON, KEPT_BY_BROWSER)
    match = re.fullmatch(r"/((?:edit/|sample/)?[a-z]{1,20}\.(html|css|js))", "/index.html" if path == "/" else path)
    if not match or not (file := resources.files(__package__) / "page" / match[1]).is_file():
        return None
    return Reply.of(f"{_PAGE_TYPES[match[2]]}; charset=utf-8", file.read_bytes())
