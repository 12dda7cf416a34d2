"""The methods of `Lake` that compute columns, shots and copies from the media."""

from __future__ import annotations

from typing import TYPE_CHECKING

from packlake._lake.lake import BaseLake
from packlake._lake.sql.ready_made import spelled_out

if TYPE_CHECKING:
    from packlake._derive.copies.settings import ShrinkReport
    from packlake._derive.dedupe import DedupeReport
    from packlake._derive.measure import MeasureReport
    from packlake._derive.shots import ShotsReport
    from packlake._plan.buckets import Size


class ComputingMethods(BaseLake):
    """The part of `Lake` that can compute columns, shots and copies from the media."""

    def measure(self, *, prefix: str = "", threads: int | None = None, ray: str | None = None) -> MeasureReport:
        """Measure sharpness, brightness, motion and black borders, without a model. What is done is skipped.

        The report's `failed` names the samples that could not be read.

        Args:
            prefix: goes before the new columns' names, if yours have the same.
            threads: how many samples are decoded at once; by default one per core.
            ray: the address of a Ray cluster to spread the work over, such as "auto".

        Columns:
            sharpness: the root mean square of the Laplacian, in grey levels, at the area of 256 × 256. Photos have
                about 11 to 47, and 0 is flat.
            brightness: the mean grey, from 0 to 1.
            phash: a perceptual hash as hexadecimal text: 256 bits, one for each of the 16 × 16 lowest frequencies. It
                is NULL for a blank picture. Copies differ in up to about 20 bits, and other photos in 100 or more.
            border_left: the width of the black bar on the left, in pixels of the picture as it is displayed.
            border_top: the same at the top.
            border_right: the same on the right.
            border_bottom: the same at the bottom.
            motion: a video's mean change of grey in 0.2 s, at 64 × 64. A still has 0, and real clips about 0.5 to 14.
                It is NULL for an image.
            stills: a video's still stretches: a list of `{start, stop}`, in seconds from the sample's start.
            longest_still: the seconds of the longest of those.
            still_share: the share of the duration that they take together.
        """
        from packlake._derive.measure import measure
        from packlake._ray.spread import Cluster

        return measure(self._writable(), prefix=prefix, threads=threads, cluster=None if ray is None else Cluster(ray))

    def shrink(
        self,
        size: Size,
        *,
        name: str = "small",
        quality: int = 90,
        where: str | None = None,
        trim_borders: bool = False,
        threads: int | None = None,
        ray: str | None = None,
    ) -> ShrinkReport:
        """Store smaller copies of images and videos, for `Dataset(media=name)`. What is done is skipped.

        The report's `failed` names the samples that could not be read.

        Args:
            size: each copy just covers this: 512, or "832x480".
            name: the column that gets the copies.
            quality: the JPEG quality of the copies, from 1 to 100. For a video, 90 is x264's CRF 18.
            where: SQL that keeps the samples to copy, such as "kind = 'image'"; by default all.
            trim_borders: make the part inside the black borders cover `size`, for `Dataset(trim_borders=True)`.
            threads: how many samples are copied at once; by default one per core.
            ray: the address of a Ray cluster to spread the work over, such as "auto".

        Columns:
            NAME: the locator of the sample's copy, or NULL if it has none. By default it is called `small`.
        """
        from packlake._derive.shrink import shrink
        from packlake._ray.spread import Cluster

        return shrink(
            self._writable(),
            size=size,
            name=name,
            quality=quality,
            where=spelled_out(where),
            trim_borders=trim_borders,
            threads=threads,
            cluster=None if ray is None else Cluster(ray),
        )

    def shots(
        self,
        *,
        min_seconds: float = 1.0,
        max_seconds: float | None = None,
        where: str | None = None,
        redo: bool = False,
        threads: int | None = None,
        ray: str | None = None,
    ) -> ShotsReport:
        """Find the cuts in videos, and add a sample for each shot. Videos that have been cut are skipped.

        A shot is a range of its video's frames, with that video's captions and fields, and its id as `parent`. The
        video gets the column `shots`, and a selection then leaves it out unless its SQL names that column.

        Args:
            min_seconds: shorter shots are left out.
            max_seconds: longer shots are split into equal pieces. By default none is.
            where: SQL that keeps the videos to cut; by default all.
            redo: also cut again the videos that were cut with other lengths. Shots that are not found again are
                removed, with their captions and scores.
            threads: how many threads decode; by default one per core.
            ray: the address of a Ray cluster to spread the work over, such as "auto".

        Columns:
            parent: in a shot, the id of its video.
            shots: in a video that has been cut, the number of shots that were found.
        """
        from packlake._derive.shots import shots
        from packlake._ray.spread import Cluster

        return shots(
            self._writable(),
            min_seconds=min_seconds,
            max_seconds=max_seconds,
            where=spelled_out(where),
            redo=redo,
            threads=threads,
            cluster=None if ray is None else Cluster(ray),
        )

    def dedupe(
        self, *, by: str | None = None, threshold: float | None = None, prefix: str = "", threads: int | None = None
    ) -> DedupeReport:
        """Group near-duplicates, and mark the best of each group. Nothing is deleted.

        Args:
            by: a column of vectors, such as "embedding", which also finds cropped, mirrored and watermarked copies.
                By default perceptual hashes are compared, which find resized and recompressed ones.
            threshold: with `by`: the least cosine similarity of a sample to its group's best; by default 0.9.
            prefix: goes before the new columns' names, if yours have the same.
            threads: how many cores to use; by default all.

        Columns:
            duplicate_group: the id of the group's best. A sample without a duplicate has its own.
            duplicate_best: true for one sample of each group: the one with the most pixels, then the most bytes; of
                identical files, the first id that has a caption.
        """
        from packlake._derive.dedupe import dedupe

        return dedupe(self._writable(), by=by, threshold=threshold, prefix=prefix, threads=threads)
