"""Where pandas is installed, pyarrow imports it for nothing, which doubles the time to a short command's answer."""

from __future__ import annotations

import sys


def go_without_pandas() -> None:
    """Only for a process of our own that imports neither torch nor the user's code."""
    sys.meta_path.insert(0, _Refusal())


class _Refusal:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
