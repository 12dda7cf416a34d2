"""How soon each command answers: its --help, and some real runs on a small lake, beside a Python that does nothing."""

import subprocess
import sys
import time
from functools import partial

from common import arguments, interleaved, photo_lake, print_table, real_photos

from packlake._cli import main as commands


def seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    options = arguments(__doc__, rounds=3)
    folder, lake = photo_lake(options.work, "web", real_photos(options.data, "web"), 300)
    packlake = partial(partial, seconds, "-m", "packlake")
    helps = interleaved({name: packlake(name, "--help") for name in commands.commands}, options.rounds)
    runs = {
        "python alone": partial(seconds, "-c", "pass"),
        "info": packlake("info", lake),
        "query": packlake("query", lake, "SELECT count(*) FROM samples"),
        "ingest, with nothing new": packlake("ingest", lake, folder),
        "explain": packlake("explain", lake),
    }
    found = {"the slowest --help": max(helps.values())} | interleaved(runs, options.rounds)
    print_table(["", "seconds"], list(found.items()))


if __name__ == "__main__":
    main()
