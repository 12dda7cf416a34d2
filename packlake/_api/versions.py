"""The methods of `Lake` that list, name and restore versions, and keep the named subsets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from packlake._errors import check_flag, check_whole
from packlake._lake.frames import to_frame
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.lake import BaseLake

if TYPE_CHECKING:
    import polars as pl


class VersionMethods(BaseLake):
    """The part of `Lake` that can list, name and restore versions, and keep the named subsets."""

    def subsets(self) -> pl.DataFrame:
        """List each named subset's `name`, `rows` and `version`, when it was `saved`, and its `sql`."""
        from packlake._lake.index.subsets import list_subsets

        return to_frame(list_subsets(self._snapshot))

    def remove_subset(self, name: str) -> None:
        """Forget a named subset, so that a vacuum may remove its version. No sample is deleted.

        Args:
            name: the name that it was saved under.
        """
        from packlake._lake.index.subsets import remove_subset

        remove_subset(self._writable(), name)

    def history(self, *, limit: int | None = None) -> pl.DataFrame:
        """List this version and earlier ones: `version`, `time`, `command`, `changes`, `tags`, and if it is `kept`.

        Args:
            limit: list only so many of the newest.
        """
        from packlake._lake.upkeep.versions import history

        return to_frame(history(self._snapshot, None if limit is None else check_whole("limit", limit)))

    def diff(self, since: int | str) -> pl.DataFrame:
        """List the samples that differ from an earlier version: `id`, `change` and the changed `columns`.

        Args:
            since: that version's number or tag.
        """
        from packlake._lake.upkeep.versions import diff

        return to_frame(diff(read_snapshot(self._storage, since), self._snapshot))

    def tag(self, name: str, *, remove: bool = False) -> int:
        """Name this version, so that it opens by that name and no vacuum removes it. Returns its number.

        Args:
            name: the tag, as in "before-cleanup".
            remove: take the tag away from whichever version has it.
        """
        from packlake._lake.upkeep.versions import tag

        return tag(self._storage, name, self.version, check_flag("remove", remove))

    def restore(self, version: int | str) -> int:
        """Make a new version with the samples and columns of an earlier one. Returns its number.

        Args:
            version: the earlier one's number or tag.
        """
        from packlake._lake.upkeep.versions import restore

        return restore(self._writable(), version)
