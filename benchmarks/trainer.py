"""What loading costs a training step that is mostly Python, as a step of many small kernel launches is."""

import time
from functools import partial
from itertools import islice, repeat

import torch
from common import arguments, interleaved, photo_lake, print_table, real_photos

import packlake


def step(value, launches):
    for _ in range(launches):
        value = value * 1.0001 + 0.5  # each call lets go of the GIL, and has to get it back


def milliseconds(batches, launches, steps=12):
    value, batches = torch.ones(8), iter(batches)
    for _ in islice(batches, 4):  # until the loader is as far ahead as it goes
        step(value, launches)
    started = time.perf_counter()
    for _ in islice(batches, steps):
        step(value, launches)
    return (time.perf_counter() - started) / steps * 1000


def main():
    options = arguments(__doc__, launches=15_000, batch_size=8, rounds=5)
    torch.set_num_threads(1)
    _, lake = photo_lake(options.work, "web", real_photos(options.data, "web"), 384)
    dataset = packlake.Dataset(packlake.open(lake).select(), batch_size=options.batch_size, size=256)
    sources = {
        "no loader": repeat(None),
        "Loader(threads=1)": packlake.Loader(dataset, epochs=None, threads=1),
        "Loader()": packlake.Loader(dataset, epochs=None),
        "Loader(processes=1, threads=1)": packlake.Loader(dataset, epochs=None, processes=1, threads=1),
        "DataLoader(num_workers=1)": torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1),
    }
    found = interleaved(
        {name: partial(milliseconds, one, options.launches) for name, one in sources.items()}, options.rounds
    )
    print_table(["", "ms a step", "÷ no loader"], ([name, ms, ms / found["no loader"]] for name, ms in found.items()))


if __name__ == "__main__":
    main()
