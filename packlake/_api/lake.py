"""`packlake.open`, and the methods of `Lake` that compute. Each imports its room when it is called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packlake._lake.lake import BaseLake
from packlake._lake.sql.ready_made import spelled_out
from packlake._lake.store.storage import PathLike

if TYPE_CHECKING:
    import os

    import torch
    from numpy.typing import ArrayLike

    from packlake._derive.copies.settings import ShrinkReport
    from packlake._derive.dedupe import DedupeReport
    from packlake._derive.embed import EmbedReport
    from packlake._derive.measure import MeasureReport
    from packlake._derive.shots import ShotsReport
    from packlake._lake.selections.selection import Selection
    from packlake._plan.buckets import Size
    from packlake._search.cluster import ClusterReport
    from packlake._search.nearest import NearestReport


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
    """An opened lake, made by `packlake.open`. It holds no connection, so it can be pickled and can cross a fork.

    SQL sees it as the table `samples`, with one row for each image, video or tensor.

    Columns:
        id: `source/key`, which is unique.
        source: the name of the input that the sample came from.
        key: the sample's path or name inside that input.
        kind: "image", "video" or "tensor".
        format: "jpeg", "png", "mp4" and so on, as read from the bytes.
        width: in pixels, as the picture is displayed.
        height: in pixels, as the picture is displayed.
        aspect: width / height.
        frames: how many frames were counted; 1 for an image.
        fps: the usual frame rate, or the mean if it varies much; NULL for an image.
        duration: in seconds; NULL for an image.
        bytes: the size of the media; for a range, that of its video packets.
        hash: the SHA-256 of the media; for a range, a digest of its file and its frames.
        media: the locator, which says where the bytes lie. `media.checksum` is the file's, and `media.start_frame` the
            first frame of a range.
        caption: the sample's text.
        captions: a list of texts, for a sample that has several.
    """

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
            max_seconds: longer shots are split into equal parts. By default none is.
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

    def embed(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        name: str = "embedding",
        where: str | None = None,
        captions: str | Sequence[str] | None = None,
        media: str = "media",
        batch_size: int = 32,
        device: str | int | torch.device | None = None,
        ray: str | None = None,
        gpus: float = 0,
        progress: bool | None = None,
    ) -> EmbedReport:
        """Store a model's vector for each image and video, and for a CLIP-like model how well each caption fits.

        What is done is skipped. Under torchrun, call it on every rank. It needs `pip install 'packlake[embed]'`.

        Args:
            model: a Hugging Face vision or CLIP-like model: its name, "name@revision", or its folder. By default the
                one that the column was begun with, or else "facebook/dinov2-small".
            name: the column that gets the vectors. The names of the other columns begin with it.
            where: SQL for the samples to embed, as `select` takes it; by default all.
            captions: the columns of text that get a column of fits; by default `caption`, `captions` and those that
                have one already.
            media: a column of smaller copies to read (see `shrink`), wherever the copy is large enough.
            batch_size: how many pictures the model is given at once.
            device: where the model runs; by default on a GPU if there is one.
            ray: the address of a Ray cluster to spread the work over, such as "auto".
            gpus: how many GPUs each worker on that cluster gets; 0.5 puts two workers on each.
            progress: show a bar; by default on a terminal, on rank 0.

        Columns:
            NAME: the vector, of length 1. By default it is called `embedding`.
            NAME_model: the model and its revision, as `name@commit` or `folder@digest`.
            NAME_caption_fit: with a CLIP-like model, the cosine of the vector and `caption`; NULL without a caption.
            NAME_captions_fit: a list of such cosines, one for each of `captions`.
        """
        from packlake._derive.embed import embed

        return embed(
            self._writable(),
            None if model is None else str(model),
            name=name,
            where=spelled_out(where),
            captions=captions,
            media=media,
            batch_size=batch_size,
            device=device,
            ray=ray,
            gpus=gpus,
            progress=progress,
        )

    def similar(
        self, query: str | ArrayLike, *, by: str = "embedding", k: int = 50, where: str | None = None
    ) -> Selection:
        """Select the samples that are most like a sample, a vector or a text, best first.

        The selection has their cosines as the column `similarity`, or `query_similarity` if the lake has that name.

        Args:
            query: a sample's id, which finds that sample too; a vector; or a text, if a CLIP-like model made `by`.
            by: the column of vectors.
            k: how many samples to select at most.
            where: SQL for the samples that may be found, as `select` takes it; by default all.
        """
        from packlake._search.similar import similar

        return similar(self._snapshot, query, by, k, spelled_out(where))

    def nearest(self, to: Selection | Lake, *, by: str = "embedding", name: str = "nearest") -> NearestReport:
        """Give each sample the id of the most similar one in `to`, and their cosine: `NAME_id` and `NAME_similarity`.

        Args:
            to: a selection of this lake or another, or a whole lake. A sample in it is its own nearest.
            by: the column of vectors, which the same model must have made in both lakes.
            name: begins the names of the two columns.

        Columns:
            NAME_id: the id of the most similar sample in `to`. By default NAME is `nearest`.
            NAME_similarity: the cosine of the two vectors; NULL for a sample without a vector.
        """
        from packlake._search.nearest import nearest

        return nearest(self._writable(), to.select() if isinstance(to, Lake) else to, by, name)

    def cluster(
        self, by: str = "embedding", *, k: int | None = None, name: str = "cluster", seed: int = 0
    ) -> ClusterReport:
        """Sort the samples into clusters of like vectors, which are numbered from 0, the largest first.

        Args:
            by: the column of vectors.
            k: how many clusters; by default the square root of the number of vectors.
            name: the column that gets the clusters' numbers.
            seed: the same seed and samples give the same clusters.

        Columns:
            NAME: the number of the sample's cluster. By default it is called `cluster`.
            NAME_similarity: the cosine of the sample's vector and its cluster's centre.
        """
        from packlake._search.cluster import cluster

        return cluster(self._writable(), by, k, name, seed)
