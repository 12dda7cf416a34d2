"""Training from a cache against one safetensors file per item, and `derive` against the loader alone.

The files hold the same tensors as the cache, with an item's latents and text states together in one file. They are
read by safetensors' own loader inside a shuffling DataLoader, with whichever number of workers is fastest. Both sides
read from the page cache, and only packlake checks checksums.
"""

import multiprocessing
import shutil
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from common import arguments, cores, interleaved, memory_mb, photo_lake, print_table, real_photos, synthetic_lake
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import packlake

# Name → items, batch size, the shape of the latents, and the width of the text states (20 to 120 tokens).
CASES = {
    "256 px latents": (3000, 64, (4, 32, 32), None),
    "512 px latents and text": (800, 32, (16, 64, 64), 768),
    "480p video latents and text": (80, 2, (16, 9, 60, 104), 4096),
}


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, folder.iterdir()))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return load_file(self.paths[number])


def collate(items):
    batch = {"latents": torch.utils.data.default_collate([item["latents"] for item in items])}
    if "states" in items[0]:
        batch["states"] = pad_sequence([item["states"] for item in items], batch_first=True)
        lengths = torch.tensor([len(item["states"]) for item in items])
        batch["mask"] = torch.arange(batch["states"].shape[1]) < lengths[:, None]
    return batch


def rate(batches, items, seconds=0.7):
    started, passes = time.perf_counter(), 0
    while time.perf_counter() < started + seconds:
        passes += 1
        for _ in batches:
            pass
    return passes * items / (time.perf_counter() - started)


def reading(work, rounds):
    for name, (items, batch_size, shape, width) in CASES.items():
        folder = work / "derived"
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "files").mkdir(parents=True)
        selection = packlake.open(synthetic_lake(folder / "lake", items + 64)).select("source = 'web'")
        settings = {"size": 32, "batch_size": batch_size, "captions": "caption_long"}
        source, derived = packlake.Dataset(selection, **settings), {"vae": "1"} | ({"t5": "1"} if width else {})
        latents, states = torch.randn(batch_size, *shape).bfloat16(), torch.randn(120, width or 1).bfloat16()

        def encode(batch, latents=latents):
            return {"latents": latents[: len(batch["id"])]}

        def embed(batch, states=states):
            return {"states": [states[: 20 + sum(text.encode()) % 101] for text in batch["caption"]]}

        packlake.derive(source, encode, name="vae", revision="1", on="pixels")
        if width:
            packlake.derive(source, embed, name="t5", revision="1", on="caption")
        cached = packlake.Dataset(selection, media=None, derived=derived, **settings)
        for batch in cached:
            for at, sample in enumerate(batch["id"]):
                own = {"states": batch["t5"]["states"][at][batch["t5"]["states_mask"][at]]} if width else {}
                save_file(own | {"latents": batch["vae"]["latents"][at]}, folder / "files" / Path(sample).stem)
        files = partial(DataLoader, Files(folder / "files"), batch_size, shuffle=True, collate_fn=collate)
        loaders = {n: files(num_workers=n, persistent_workers=bool(n)) for n in sorted({0, cores() // 2, cores()})}
        loaders["packlake"] = packlake.Loader(cached)
        for loader in loaders.values():
            rate(loader, items, 0.01)
        rates = interleaved({key: partial(rate, loader, items) for key, loader in loaders.items()}, rounds)
        ours, workers = rates.pop("packlake"), max(rates, key=rates.get)
        size = sum(path.stat().st_size for path in (folder / "files").iterdir()) / items / 1000
        yield name, f"{size:,.0f} KB", batch_size, rates[workers], workers, ours, f"{ours / rates[workers]:.1f} ×"
    shutil.rmtree(folder)


def trivial(batch):
    return {"small": batch["pixels"][:, :, ::8, ::8].bfloat16()}


def deriving(path, rounds):
    dataset = packlake.Dataset(packlake.open(path).select(), size=256, batch_size=32)
    count = len(dataset._plan.parts[0].catalog.candidates)

    def derive(on):
        function = trivial if on == "pixels" else lambda batch: {"red": batch["pixels"][:, 0, 0, 0]}
        started = time.perf_counter()
        report = packlake.derive(dataset, function, name=f"on_{on}", revision=str(time.time()), on=on)
        return report.computed / (time.perf_counter() - started)

    contenders = {"loader": partial(rate, packlake.Loader(dataset), count, 0.01)}
    rates = interleaved(contenders | {on: partial(derive, on) for on in ("pixels", "sample")}, rounds)
    return [
        (f'on="{on}"', count, rates["loader"], rates[on], f"{rates[on] / rates['loader']:.0%}")
        for on in ("pixels", "sample")
    ]


def peak_memory(path, rows):
    """Private memory, in a process of its own. Each entry has 6 KB."""
    dataset = packlake.Dataset(
        packlake.open(path).select(f"source = 'web' ORDER BY id LIMIT {rows}"), size=32, batch_size=64
    )
    peak, over = [0.0], threading.Event()

    def watch():
        while not over.wait(0.02):
            peak[0] = max(peak[0], memory_mb())

    threading.Thread(target=watch).start()
    packlake.derive(dataset, lambda batch: batch["pixels"].bfloat16(), name=f"rows{rows}", revision="1", on="pixels")
    over.set()
    return rows, f"{rows * 6144 / 1e6:,.0f} MB", f"{peak[0]:,.0f} MB"


def main():
    given = arguments(__doc__, rounds=3, photos=2000, rows=[25_000, 125_000], only=["reading", "deriving", "memory"])
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if "reading" in given.only:
        header = ["Items", "Size", "Batch", "Files, items/s", "Best workers", "packlake, items/s", "Ratio"]
        print_table(header, list(reading(given.work, given.rounds)))
    copy = given.work / "derived.lake"
    shutil.rmtree(copy, ignore_errors=True)
    if "deriving" in given.only:
        shutil.copytree(photo_lake(given.work, "web", real_photos(given.data, "web"), given.photos)[1], copy)
        print_table(["derive", "Photos", "Loader, images/s", "derive, images/s", "Share"], deriving(copy, given.rounds))
        shutil.rmtree(copy)
    if "memory" in given.only:
        synthetic_lake(copy, max(given.rows) + 64)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            print_table(["Entries", "Written", "Peak memory"], list(pool.map(partial(peak_memory, copy), given.rows)))
        shutil.rmtree(copy)


if __name__ == "__main__":
    main()
