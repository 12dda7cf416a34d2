"""The methods of `Lake` that make vectors and search among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from packlake._lake.lake import BaseLake
from packlake._lake.sql.ready_made import spelled_out

if TYPE_CHECKING:
    import os

    import torch
    from numpy.typing import ArrayLike

    from packlake._derive.embed import EmbedReport
    from packlake._lake.selections.selection import Selection
    from packlake._search.cluster import ClusterReport
    from packlake._search.nearest import NearestReport


class SearchingMethods(BaseLake):
    """The part of `Lake` that can make vectors and search among them."""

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

    def nearest(self, to: Selection | BaseLake, *, by: str = "embedding", name: str = "nearest") -> NearestReport:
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

        return nearest(self._writable(), to.select() if isinstance(to, BaseLake) else to, by, name)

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
