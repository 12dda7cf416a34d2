"""What on_change="continue" costs on a large index: CPU time, memory and the size of the state.

Half way through an epoch a run takes a larger size; later it drops a tenth of its rows. Each figure runs from
`load_state_dict` to the first batch, in a new process whose dataset is already built.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import warnings
from itertools import islice

from common import arguments, memory_mb, print_table, synthetic_lake
from startup import watch_memory

STAGES = {"the start": ("score >= 0", 64), "a larger size": ("score >= 0", 96), "fewer rows": ("score >= 1", 96)}


def rank(lake, shuffle, stage, state):
    """One process's figures, and its state half way through what was left."""
    import packlake

    warnings.simplefilter("ignore")
    where, size = STAGES[stage]
    dataset = packlake.Dataset(
        packlake.open(lake).select(where),
        batch_size=32,
        size=packlake.Buckets(size),
        shuffle=shuffle == "true" or shuffle,
        rank=3,
        world_size=64,
    )
    loader = packlake.Loader(dataset, on_change="continue", threads=1)
    before, worked, peak = memory_mb(), time.process_time(), [0]
    threading.Thread(target=watch_memory, args=[peak], daemon=True).start()
    if saved := json.loads(state):
        loader.load_state_dict(saved)
    next(batches := iter(loader))
    found = {"cpu": time.process_time() - worked, "peak": max(0, peak[0] - before), "kept": memory_mb() - before}
    worked = time.process_time()
    count = sum(len(batch["id"]) for batch in islice(batches, 100))
    found["each"] = (time.process_time() - worked) / count * 1e6
    epochs, position = loader._run_epochs(), loader._position
    step = next(islice(epochs[0].steps(position), epochs.steps_left(position) // 2, None))
    return found | {"state": epochs.state(step.after)}


def main():
    options = arguments(__doc__, rows=10_000_000, shuffle=["true", "blocks"])
    lake, cache = synthetic_lake(options.work / f"index-{options.rows}", options.rows), options.work / "changes-cache"
    shutil.rmtree(cache, ignore_errors=True)
    lines = []
    for shuffle in options.shuffle:
        state = None
        for stage in STAGES:
            command = [sys.executable, __file__, "rank", lake, shuffle, stage, json.dumps(state)]
            environment = os.environ | {"PACKLAKE_CACHE": str(cache)}
            first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
            state = first["state"]
            figures = first["cpu"], second["cpu"], first["peak"], second["kept"], second["each"], len(json.dumps(state))
            lines.append([f"{stage}, shuffle={shuffle}", *figures])
    shutil.rmtree(cache)
    names = "first rank, s of CPU", "other ranks, s of CPU", "first rank's peak, MB", "kept by a rank, MB"
    print_table(["", *names, "µs of CPU a sample", "state, bytes"], lines)


if __name__ == "__main__":
    print(json.dumps(rank(*sys.argv[2:]))) if sys.argv[1:2] == ["rank"] else main()
