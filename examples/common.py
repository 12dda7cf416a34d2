"""What the train_ examples share: their arguments, a dataset, and a model small enough for a CPU."""

import argparse
import os
from pathlib import Path

import torch

import packlake


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("lake")
    parser.add_argument("checkpoints", type=Path, help="a folder; the run resumes if it holds a checkpoint")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=3, metavar="STEPS")
    return parser.parse_args()


def make_dataset(lake):
    selection = packlake.open(lake).select()
    return packlake.Dataset(selection, batch_size=2, size=packlake.Buckets(32), crop="random", flip=True)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.SiLU(), torch.nn.Conv2d(8, 3, 3, padding=1)
    )


def loss_of(model, batch):
    """Rows that only fill a step count for nothing."""
    errors = (model(batch["pixels"]) - batch["pixels"]).square().mean((1, 2, 3))
    return (errors * ~batch["padding"]).mean()


def log(rank, batch, loss):
    ids = [name for name, padding in zip(batch["id"], batch["padding"].tolist(), strict=True) if not padding]
    # One write per line, so that the ranks' lines do not run into each other.
    os.write(1, f"rank {rank} epoch {batch['position']['epoch']} loss {loss.item():.6f} {' '.join(ids)}\n".encode())
