"""What loading costs a training step that is mostly Python, as a step of many small kernel launches is."""

import statistics
import time
from itertools import islice, repeat

import torch
from common import arguments, photo_lake, print_table, real_photos

import packlake


def step(value, launches):
    for _ in range(launches):
        value = value * 1.0001 + 0.5  # each call lets go of the GIL, and has to get it back


def milliseconds(batches, launches, steps=6):
    """A step's time on the clock, and the part of it in which the training thread was running."""
    value, batches = torch.ones(8), iter(batches)
    for _ in islice(batches, 4):  # until the loader is as far ahead as it goes
        step(value, launches)
    started, running = time.perf_counter(), time.thread_time()
    for _ in islice(batches, steps):
        step(value, launches)
    return (time.perf_counter() - started) / steps * 1000, (time.thread_time() - running) / steps * 1000


def main():
    options = arguments(__doc__, launches=15_000, batch_size=8, rounds=15)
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
    figures = {name: [] for name in sources}
    for _ in range(options.rounds):  # each ratio is taken within a round, so that a slow minute hits both of its sides
        found = {name: milliseconds(one, options.launches) for name, one in sources.items()}
        for name, (clock, running) in found.items():
            figures[name].append((clock, clock / found["no loader"][0], clock / running))
    print_table(
        ["", "ms a step", "÷ no loader", "÷ the training thread's CPU time"],
        ([name, *map(statistics.median, zip(*rounds, strict=True))] for name, rounds in figures.items()),
    )


if __name__ == "__main__":
    main()
