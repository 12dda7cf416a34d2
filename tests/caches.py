"""Functions to derive with, whose results can be checked against the pixels and captions themselves."""

import shutil

import torch
from batches import plain

import packlake
from packlake import Dataset


def encode(batch):
    return {"latents": batch["pixels"][..., ::2, ::2].bfloat16()}


def embed(batch):
    return {"codes": [torch.tensor(list(text.encode()), dtype=torch.int16) for text in batch["caption"]]}


def texts_in(batch):
    codes, mask = batch["text"]["codes"], batch["text"]["codes_mask"]
    assert not codes[~mask].any()
    return [bytes(row[real].tolist()).decode() for row, real in zip(codes, mask, strict=True)]


class Counting:
    """Notes the ids of each batch."""

    def __init__(self, function):
        self.function, self.batches = function, []

    def __call__(self, batch):
        self.batches.append(list(batch["id"]))
        return self.function(batch)

    @property
    def ids(self):
        return sorted(name for batch in self.batches for name in batch)


def fill(dataset, on="pixels", function=None, revision="v1", **options):
    name, default = {"pixels": ("vae", encode), "caption": ("text", embed)}[on]
    return packlake.derive(dataset, function or default, name=name, revision=revision, on=on, **options)


def cached(selection, *names, **settings):
    derived = dict.fromkeys(names or ["vae"], "v1")
    return Dataset(selection, **{"media": None, "derived": derived} | settings)


def check_cached(selection, *names, epochs=(0,), **settings):
    """Each batch from the caches is the live one, with the functions applied. Returns them."""
    ours, live, batches = cached(selection, *names, **settings), Dataset(selection, **settings), []
    for epoch in epochs:
        ours.set_epoch(epoch), live.set_epoch(epoch)
        for batch, expected in zip(ours, live, strict=True):
            batches.append(dict(batch))
            if "text" in batch:
                assert texts_in(batch) == expected["caption"]
                del batch["text"]
            if "vae" in batch:
                expected["vae"] = encode(expected)
            del expected["pixels"]
            assert plain(batch) == plain(expected)
    return batches


def copy_of(lake, folder):
    shutil.copytree(lake._storage.root, folder / "lake")
    return packlake.open(folder / "lake")
