"""`packlake.open`, and the methods of `Lake` that compute. Each imports its room when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packlake._lake.lake import BaseLake
from packlake._lake.store.storage import PathLike

if TYPE_CHECKING:
    from packlake._derive.dedupe import DedupeReport
    from packlake._derive.measure import MeasureReport
    from packlake._derive.shrink import ShrinkReport
    from packlake._plan.buckets import Size


def open(
    lake: PathLike,
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_size: int | str | None = None,
) -> Lake:
    """Open a lake: at `version` for good, or else following its latest version.

    Args:
        lake: a folder, or a URL such as "s3://bucket/lake".
        version: a number or a tag.
        storage_options: endpoint and credentials; by default from the usual environment variables and files.
        cache_size: keep up to this much remote media on this machine's disk, as in "200GB". By default none.
    """
    return Lake(lake, version=version, storage_options=storage_options, cache_size=cache_size)


class Lake(BaseLake):
    """An opened lake, made by `packlake.open`. It holds no connection, so it can be pickled and can cross a fork."""

    def measure(self, *, prefix: str = "", threads: int | None = None, ray: str | None = None) -> MeasureReport:
        """Fill the columns `sharpness`, `brightness`, `phash` and `border_left`, `_top`, `_right` and `_bottom`.

        A video also gets `motion`, `stills`, `longest_still` and `still_share`. What is done is skipped.
        The report's `failed` names the samples that could not be read.

        Args:
            prefix: goes before the new columns' names, if yours have the same.
            threads: how many samples are decoded at once; by default one per core.
            ray: the address of a Ray cluster to spread the work over, such as "auto".
        """
        from packlake._derive.measure import measure
        from packlake._spread import Cluster

        return measure(self._writable(), prefix=prefix, threads=threads, cluster=None if ray is None else Cluster(ray))

    def shrink(
        self, size: Size, *, name: str = "small", quality: int = 90, threads: int | None = None, ray: str | None = None
    ) -> ShrinkReport:
        """Store smaller copies beside the originals, for `Dataset(media=name)`. What is done is skipped.

        The report's `failed` names the samples that could not be read.

        Args:
            size: each copy just covers this: 512, or "832x480".
            name: of the column of the copies.
            quality: of the JPEG copies, from 1 to 100.
            threads: how many samples are copied at once; by default one per core.
            ray: the address of a Ray cluster to spread the work over, such as "auto".
        """
        from packlake._derive.shrink import shrink
        from packlake._spread import Cluster

        cluster = None if ray is None else Cluster(ray)
        return shrink(self._writable(), size=size, name=name, quality=quality, threads=threads, cluster=cluster)

    def dedupe(self, *, prefix: str = "", threads: int | None = None) -> DedupeReport:
        """Fill the columns `duplicate_group` and `duplicate_best`. Nothing is deleted.

        Args:
            prefix: goes before the new columns' names, if yours have the same.
            threads: for measuring the samples that `measure` has not; by default one per core.
        """
        from packlake._derive.dedupe import dedupe

        return dedupe(self._writable(), prefix=prefix, threads=threads)
