"""The folder that an export goes to. Only files that an earlier export has listed are ever deleted from it.

An export is written to a draft folder of its own, and ends with a listing of its files. From then on it is whole: the
earlier export's files are deleted, then their listing, and the draft is moved up, its listing last. If that is
interrupted, the next export completes it first, so one whole export exists at every moment.

A lock keeps a second export on this machine out. Object storage has no lock that ends with its process, so an export
also writes its name into an owner file, and one that finds another name there stops.
"""

from __future__ import annotations

import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

from filelock import FileLock, Timeout

from packlake._errors import PacklakeError, counted, listed
from packlake._export.files import ExportFolder
from packlake._lake.local import cache_folder
from packlake._lake.store.storage import PathLike, locate

_LISTING = ".packlake-export"
_DRAFTS = ".packlake-drafts"
_OWNER = "owner"
# What file managers leave in any folder that they show. These files neither stop an export nor are deleted.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@contextmanager
def draft_folder(
    destination: PathLike, storage_options: Mapping[str, Any] | None, *, overwrite: bool, keep: Iterable[str]
) -> Iterator[ExportFolder]:
    """Yield a draft folder, whose files replace the earlier export if the block ends well.

    `keep` names the lake and the files it links to, which must not be in the way.
    """
    filesystem, root = locate(destination, storage_options)
    folder = ExportFolder(filesystem, root.rstrip("/"), storage_options)
    try:
        _check_place(folder, keep)
        with FileLock(cache_folder.lock_file("export", _real(folder.url)), blocking=False):
            yield from _Destination(folder, overwrite).receive()
    except Timeout:
        raise PacklakeError(f"Another export is writing to {folder.url}. Wait for it, or choose another.") from None
    except OSError as error:
        raise PacklakeError(
            f"Cannot write to {folder.url}: {error.strerror or error}. Mend the cause and export again."
        ) from error


class _Destination:
    """One export's hold on its folder, from the first check to the last move."""

    def __init__(self, folder: ExportFolder, overwrite: bool) -> None:
        self._folder, self._drafts, self._overwrite = folder, folder.below(_DRAFTS), overwrite
        self._token = uuid.uuid4().hex

    def receive(self) -> Iterator[ExportFolder]:
        """Yield the draft once, and put it in the earlier export's place when the caller is done with it."""
        existed, draft = self._folder.filesystem.exists(self._folder.root), self._drafts.below(self._token)
        self._check_contents()
        self._drafts.delete(_OWNER)
        self._drafts.write(_OWNER, self._token.encode())
        try:
            self._clear_up()
            yield draft
            files = draft.sizes()
            self._check_contents(may_replace=True)  # writing may have taken hours
            self._check_owner()
        except BaseException:
            with suppress(OSError, PacklakeError):
                draft.delete_all()
            self._check_owner()  # a takeover deletes this draft, which makes its writer fail in many ways
            self._leave()
            self._folder.delete_if_empty([] if existed else [""])
            raise
        draft.write(_LISTING, json.dumps({"files": files}).encode())
        self._move_up(draft)
        arrived = self._folder.sizes()
        self._check_owner()
        draft.delete_all()
        self._leave()
        if lost := [name for name, size in files.items() if arrived.get(name) != size]:
            raise PacklakeError(f"{listed(lost, 3)} did not arrive whole in {self._folder.url}. Export again.")

    def _check_contents(self, *, may_replace: bool = False) -> None:
        """Refuse a folder with a file that no export has listed, or with an export that may not be replaced."""
        url, earlier = self._folder.url, _listing(self._folder)
        found = self._folder.stats()
        interrupted = [_listing(draft) or {} for draft in self._other_drafts(found, f"{_DRAFTS}/")]
        known = {pair for files in (earlier or {}, *interrupted) for pair in files.items()}
        # The listing is an export's last file, so a later one has been edited, even if it has kept its size.
        ended_ns = found[_LISTING].modified_ns if earlier and _LISTING in found else math.inf
        others = sorted(
            name
            for name, stat in found.items()
            if ((name, stat.size) not in known or stat.modified_ns > ended_ns)
            and not name.startswith(f"{_DRAFTS}/")
            and name.rpartition("/")[2] not in _LITTER
            and name != _LISTING
        )
        if others and earlier is None and _LISTING in found:
            raise PacklakeError(f"{url} holds an export with no list of its files. Delete it, or choose another.")
        if others:
            raise PacklakeError(
                f"{url} was left alone: it holds {counted(len(others), 'file')} that no export wrote, or that changed "
                f"since ({listed(others, 3)}). Move {'them' if others[1:] else 'it'} away, or choose another folder."
            )
        if earlier and not (self._overwrite or may_replace or any(interrupted)):
            raise self._occupied()

    def _clear_up(self) -> None:
        """Complete an export that was interrupted when it was whole, and delete the drafts of all others."""
        resumed = False
        for draft in self._other_drafts(self._drafts.sizes(), ""):
            resumed |= self._move_up(draft)
            self._check_owner()
            draft.delete_all()
        if not (self._overwrite or resumed) and _listing(self._folder):
            raise self._occupied()

    def _move_up(self, draft: ExportFolder) -> bool:
        """Put a draft in the earlier export's place, from wherever that stopped. Returns False if it is not whole."""
        # Read in this order, since the draft's own export may still be moving it: see the check before the first move.
        earlier, files, waiting = _listing(self._folder), _listing(draft), draft.sizes()
        if files is None or (earlier is not None and not files.items() <= waiting.items()):
            return False
        # A lake's log goes first and comes last, so that no part of a lake ever opens as a whole one.
        doomed = sorted(self._folder.sizes().keys() & earlier.keys(), key=_log_first) if earlier else []
        for name in (*doomed, _LISTING):
            self._check_owner()
            self._folder.delete(name)
        self._folder.delete_if_empty({str(parent) for name in doomed for parent in PurePosixPath(name).parents[:-1]})
        self._check_owner()  # whoever takes over from here on finds no earlier listing, and so deletes nothing moved
        for name in (*sorted(files.keys() & waiting.keys(), key=_log_first, reverse=True), _LISTING):
            draft.move(name, self._folder)
        return True

    def _other_drafts(self, files: Iterable[str], prefix: str) -> list[ExportFolder]:
        tokens = {name.removeprefix(prefix).partition("/")[0] for name in files if name.startswith(prefix)}
        return [self._drafts.below(token) for token in sorted(tokens - {_OWNER, self._token, *_LITTER})]

    def _check_owner(self) -> None:
        if self._drafts.read(_OWNER) != self._token.encode():
            self._folder.delete_if_empty([_DRAFTS])
            raise PacklakeError(
                f"Another export has taken over {self._folder.url}, so this one stopped. Choose another folder."
            ) from None

    def _leave(self) -> None:
        self._drafts.abort_uploads()
        self._drafts.delete(_OWNER)
        self._folder.delete_if_empty([_DRAFTS])

    def _occupied(self) -> PacklakeError:
        return PacklakeError(f"{self._folder.url} holds an earlier export. Choose another folder, or give --overwrite.")


def _log_first(name: str) -> tuple[bool, str]:
    return not name.startswith("index/_delta_log/"), name


def _listing(folder: ExportFolder) -> dict[str, int] | None:
    """Return the size of each file of the export in this folder, or None if it has no whole listing."""
    try:
        return dict(json.loads(folder.read(_LISTING) or b"")["files"])
    except (ValueError, KeyError, TypeError):
        return None


def _check_place(folder: ExportFolder, keep: Iterable[str]) -> None:
    if folder.filesystem.isfile(folder.root):
        raise PacklakeError(f"{folder.url} is a file. Export to a new or empty folder.")
    here = _real(folder.url)
    for kept in map(_real, keep):
        if kept.startswith(here) or here.startswith(kept):
            raise PacklakeError(
                f"{folder.url} overlaps {kept.rstrip('/')}, which the lake needs. Export to another folder."
            )


def _real(url: str) -> str:
    """Return a place's address with links resolved and a slash at the end, to compare it with others."""
    path = url.removeprefix("file://").replace("s3a://", "s3://", 1)
    return (path if "://" in path else os.path.realpath(path)).rstrip("/") + "/"
