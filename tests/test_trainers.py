"""Each trainer runs on two ranks, is killed in the middle of an epoch, and resumes."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from fixtures import ROOT
from torch.distributed import TCPStore

from packlake import Buckets, Dataset, Loader

# Runs an example, but dies when it logs its n-th step: after that step's work, and before its checkpoint.
DYING = """
import os, runpy, sys
script, *sys.argv[1:] = sys.argv[1:]
sys.path.insert(0, os.path.dirname(script))
import common
real, steps = common.log, []
def log(*arguments):
    steps.append(1)
    if len(steps) == int(os.environ["DIE_AT"]):
        import torch.distributed
        torch.distributed.barrier()
        os.kill(os.getpid(), 9)
    real(*arguments)
common.log = log
runpy.run_path(script, run_name="__main__")
"""


def run_ranks(script, lake, folder, die_at):
    """As torchrun does it, whose own store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test", "DIE_AT": die_at}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0, "OMP_NUM_THREADS": 1}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DYING, script, lake, folder],
            env=os.environ | {name: str(value) for name, value in (shared | {"RANK": n, "LOCAL_RANK": n}).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
        del store
    assert {rank.returncode for rank in ranks} <= ({-signal.SIGKILL, 1} if die_at else {0}), outputs
    return [[line.split() for line in out.splitlines() if line.startswith("rank ")] for out, _ in outputs]


@pytest.mark.parametrize("name", ["train_ddp", "train_accelerate", "train_lightning"])
def test_killed_and_resumed(photos, tmp_path, name):
    script, lake = ROOT / f"examples/{name}.py", photos._storage.root
    killed, resumed = run_ranks(script, lake, tmp_path, 8), run_ranks(script, lake, tmp_path, 0)
    for rank, (before, after) in enumerate(zip(killed, resumed, strict=True)):
        dataset = Dataset(photos.select(), batch_size=2, size=Buckets(32), rank=rank, world_size=2)
        expected = [batch["id"][: batch["position"]["fresh"]] for batch in Loader(dataset, epochs=2)]
        assert len(before) == 7 < len(dataset)
        assert [line[6:] for line in before[:6] + after] == expected
        assert after[0] == before[6]  # the step after the checkpoint, to the last digit of its loss
