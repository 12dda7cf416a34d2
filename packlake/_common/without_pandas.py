"""Keeping pandas out of a process that has no use for it.

Where pandas is installed, pyarrow imports it at the first `pa.array`, merely to ask whether the values are a Series.
That adds more than half to the time of a short command, as benchmarks/commands.py shows. pyarrow has no setting
for it, and it crashes on Python's own way to block an import, `sys.modules["pandas"] = None`.
"""

from __future__ import annotations

import sys


def go_without_pandas() -> None:
    """Make pandas look uninstalled. This is only for a process of ours that imports neither torch nor users' code."""
    sys.meta_path.insert(0, _PandasRefuser())


class _PandasRefuser:
    """An import finder that finds nothing, and ends the search for pandas."""

    def find_spec(self, name: str, *_: object) -> None:
        """Raise for pandas, and leave every other module to the next finder."""
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
