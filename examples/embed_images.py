"""Store a DINOv2 embedding of each image as a column, and list the images that are most like the first.

    pip install transformers
    python examples/embed_images.py LAKE

Run it again after an ingest: only new and changed images are computed.
"""

import sys

import torch
from transformers import AutoModel

import packlake

MODEL = "facebook/dinov2-small"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dinov2:
    """A class, so that each rank or Ray worker loads the model once, and only if there is work."""

    def __init__(self):
        self.model = AutoModel.from_pretrained(MODEL).eval()

    def __call__(self, batch):
        pixels = batch["pixels"]
        return {"embedding": self.model.to(pixels.device)(pixels).pooler_output}


def main(path):
    lake = packlake.open(path)
    images = packlake.Dataset(lake.select("kind = 'image'"), batch_size=16, size=224, normalize=IMAGENET)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    report = packlake.derive(images, Dinov2, name="dinov2", revision=MODEL, inputs=["pixels"], device=device)
    print(f"{report.computed} computed, {report.done_before} done before")
    alike = lake.sql("""
        SELECT id, list_cosine_similarity(embedding, (SELECT arg_min(embedding, id) FROM samples)) AS similarity
        FROM samples WHERE embedding IS NOT NULL ORDER BY similarity DESC LIMIT 5
    """)
    for sample, similarity in alike.rows():
        print(f"{similarity:.3f} {sample}")


if __name__ == "__main__":
    main(sys.argv[1])
