"""The methods of `Lake` that keep a lake small and sound."""

from __future__ import annotations

from typing import TYPE_CHECKING

from packlake._errors import check_flag, check_number
from packlake._lake.lake import BaseLake

if TYPE_CHECKING:
    from packlake._lake.upkeep.compact import CompactReport
    from packlake._lake.upkeep.reindex import ReindexReport
    from packlake._lake.upkeep.vacuum import VacuumReport
    from packlake._lake.upkeep.verify import VerifyReport


class UpkeepMethods(BaseLake):
    """The part of `Lake` that can keep a lake small and sound."""

    def compact(self, *, rewrite_all: bool = False, adopt: bool = False) -> CompactReport:
        """Merge small packs and index files, and rewrite the packs that hold what the lake no longer has.

        Args:
            rewrite_all: rewrite every pack, so that each also holds the captions and columns that were added since.
            adopt: copy linked media into the lake, which then no longer needs the linked files.
        """
        from packlake._lake.upkeep.compact import compact

        return compact(self._writable(), check_flag("rewrite_all", rewrite_all), check_flag("adopt", adopt))

    def vacuum(self, *, keep_days: float = 30, dry_run: bool = False) -> VacuumReport:
        """Remove, for good, the files that no kept version needs.

        Args:
            keep_days: keep every version that was current in this time, besides the latest and the tagged.
            dry_run: only report what would be removed.
        """
        from packlake._lake.upkeep.vacuum import vacuum

        return vacuum(self._writable(), check_number("keep_days", keep_days), check_flag("dry_run", dry_run))

    def reindex(self, *, progress: bool | None = None) -> ReindexReport:
        """Index the sound of the videos that an earlier release has ingested, and fill their `has_audio`.

        Args:
            progress: show a progress bar; by default only on a terminal.
        """
        from packlake._lake.upkeep.reindex import reindex

        return reindex(self._writable(), progress)

    def verify(self, *, progress: bool | None = None) -> VerifyReport:
        """Read every blob and compare it with its checksum. The report's `damaged` names the samples that fail.

        The files of subsets and of the records of edits are checked too, and `damaged_files` names those that fail.

        Args:
            progress: show a progress bar; by default only on a terminal.
        """
        from packlake._lake.upkeep.verify import verify

        return verify(self._snapshot, progress)
