"""Reading the viewer's recipe again whenever it or its lake has changed."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from packlake._errors import PacklakeError
from packlake._lake.store.storage import PathLike
from packlake._load.dataset import Dataset
from packlake._load.recipes.toml import read_toml
from packlake._view.recipe.plan import RecipePlan
from packlake._view.versions import Versions


class WatchedRecipe:
    """A recipe's file, and the plan that a run that started now would have. Threads may share it."""

    def __init__(self, path: PathLike, versions: Versions) -> None:
        self._path, self._versions, self._lock = Path(path).expanduser(), versions, threading.Lock()
        self.name = self._path.name
        self._read_at: object = None
        self.plan: RecipePlan | None = None
        """None while the recipe cannot be used."""
        self.refresh()

    def refresh(self) -> None:
        """Read the recipe again if that could give another result. An error leaves no plan."""
        with self._lock:
            newest = self._versions.newest()
            state = self._versions.generation, newest.version, self.stamp()
            if state != self._read_at or not self.plan or self.plan.reads_other_lakes:
                plan = None
                try:  # people look at the crops before they fill a cache with them
                    plan = RecipePlan(Dataset.from_config(self._path, derived=None), newest)
                finally:
                    self.plan = plan
                self._read_at = state

    def stamp(self) -> str:
        """Return text that changes with the recipe's file and with the files that it names, such as SQL and tables."""
        paths, marks = [self._path], []
        with suppress(PacklakeError):
            paths += [self._path.parent / text for text in _texts(read_toml(self._path).values)]
        for path in paths:
            with suppress(OSError, ValueError):  # most texts are no paths
                if path.is_file():
                    marks.append(f"{path.stat().st_size}-{path.stat().st_mtime_ns}")
        return " ".join(marks)


def _texts(value: object) -> Iterator[str]:
    """Yield every text in a TOML value. A path may have been written on Windows, or start at the home folder."""
    if isinstance(value, str):
        yield os.path.expanduser(value.replace("\\", "/"))
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child)
