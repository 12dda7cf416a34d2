"""Train a tiny text-to-image model by flow matching. It takes about a minute on a CPU.

    make demo
    python examples/text_to_image.py demo/lake demo/run

Stop it at any time: run again, and it goes on from its last checkpoint with the very batch that was next.
"""

import argparse
import re
import zlib
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.utils import save_image

import packlake

SIDE, WORDS, WIDTH, CONDITION = 32, 2048, 32, 96
CAPTION_WEIGHTS = {"caption_long": 0.7, "caption": 0.3, "captions": 0.3}


class Block(nn.Module):
    """The condition, and a look at the whole picture, scale and shift each channel."""

    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(8, channels)
        self.modulate = nn.Linear(CONDITION + channels, 2 * channels)
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x, condition):
        scale, shift = self.modulate(torch.cat([condition, x.mean((2, 3))], 1))[:, :, None, None].chunk(2, 1)
        return x + self.second(F.silu(self.first(F.silu(self.norm(x))) * (1 + scale) + shift))


class Model(nn.Module):
    """A U-Net that guesses the clean picture. It is convolutional, so it takes every bucket's shape."""

    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(WORDS, CONDITION, mode="sum")
        nn.init.normal_(self.words.weight, std=0.1)
        self.time = nn.Sequential(nn.Linear(1, CONDITION), nn.SiLU(), nn.Linear(CONDITION, CONDITION))
        self.enter, self.leave = nn.Conv2d(5, WIDTH, 2, stride=2), nn.ConvTranspose2d(WIDTH, 3, 2, stride=2)
        self.down, self.up = nn.Conv2d(WIDTH, WIDTH, 2, stride=2), nn.ConvTranspose2d(WIDTH, WIDTH, 2, stride=2)
        self.blocks = nn.ModuleList(Block(WIDTH) for _ in range(4))

    def forward(self, noisy, time, captions):
        condition = F.silu(self.words(*tokens(captions, noisy.device)) + self.time(time[:, None]))
        axes = [torch.linspace(-1, 1, length, device=noisy.device) for length in noisy.shape[2:]]
        places = torch.stack(torch.meshgrid(axes, indexing="ij")).expand(len(noisy), -1, -1, -1)
        fine = self.blocks[0](self.enter(torch.cat([noisy, places], 1)), condition)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), condition), condition)
        return self.leave(self.blocks[3](fine + self.up(coarse), condition))


def tokens(captions, device):
    """Hashed words stand in for a text encoder: all words' numbers, and where each caption's begin."""
    numbers, starts = [], []
    for caption in captions:
        starts.append(len(numbers))
        numbers += [zlib.crc32(word.encode()) % WORDS for word in re.findall(r"\w+", caption.lower())]
    return torch.tensor(numbers, dtype=torch.long, device=device), torch.tensor(starts, device=device)


def velocity(model, noisy, time, captions):
    """Along the straight path from noise (time 0) to the picture (time 1)."""
    return (model(noisy, time, captions) - noisy) / (1 - time)[:, None, None, None]


def flow_loss(model, batch, step):
    pixels = batch["pixels"]
    draws = torch.Generator(pixels.device).manual_seed(step)
    noise = torch.randn(pixels.shape, generator=draws, device=pixels.device)
    time = 0.8 * torch.rand(len(pixels), generator=draws, device=pixels.device)
    noisy = torch.lerp(noise, pixels, time[:, None, None, None])
    return F.mse_loss(velocity(model, noisy, time, batch["caption"]), pixels - noise)


@torch.no_grad()
def draw(model, captions, device, steps=8, guidance=2.0):
    """Caption dropout has taught the model the empty caption, which the guidance steers away from."""
    x = torch.randn(len(captions), 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0)).to(device)
    for step in range(steps):
        time = torch.full((len(x),), step / steps, device=device)
        plain, told = (velocity(model, x, time, texts) for texts in ([""] * len(x), captions))
        x = x + torch.lerp(plain, told, guidance) / steps
    return x


def make_dataset(path):
    lake = packlake.open(path)
    present = lake.sql("FROM samples LIMIT 0").columns
    return packlake.Dataset(
        lake.select("kind = 'image'"),
        batch_size=16,
        size=packlake.Buckets(SIDE, step=4),
        crop="random",
        flip=True,
        captions=packlake.Captions({c: weight for c, weight in CAPTION_WEIGHTS.items() if c in present}, dropout=0.1),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lake")
    parser.add_argument("out", type=Path, help="a folder for the checkpoint and the drawn pictures")
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
    dataset = make_dataset(options.lake)
    loader = packlake.Loader(dataset, device=device, epochs=None)

    parts = {"model": model, "optimizer": optimizer, "decay": decay, "loader": loader}
    checkpoint, done = options.out / "last.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"resumed after step {(done := saved['step'])}")

    losses = []
    for step, batch in enumerate(islice(loader, max(0, options.steps - done)), done + 1):
        loss = flow_loss(model, batch, step)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        decay.step()
        losses.append(loss.detach())
        if step % options.save_every == 0 or step == options.steps:
            print(f"step {step} epoch {batch['position']['epoch']} loss {torch.stack(losses).mean():.6f}", flush=True)
            losses.clear()
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"step": step}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)

    captions = [caption for batch in islice(dataset, 4) for caption in batch["caption"][:2] if caption]
    pictures = F.interpolate(draw(model, captions, device), scale_factor=4)
    save_image(pictures, options.out / "drawn.png", normalize=True, value_range=(-1, 1))
    print(f"{options.out / 'drawn.png'} shows:", *captions, sep="\n  ")


if __name__ == "__main__":
    main()
