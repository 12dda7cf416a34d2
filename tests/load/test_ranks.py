import json

import pytest
from batches import all_ids, ids, plain
from fixtures import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

from packlake import Buckets, Dataset


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 7, 23]),
    st.integers(1, 9),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from(["short", "pad"]),
)
def test_equal_steps_and_each_row_once(photos, count, world_size, batch_size, same_bucket, remainder):
    selection = photos.select(f"n < {count}")
    options = {"size": Buckets(32), "batch_size": batch_size, "same_bucket": same_bucket, "remainder": remainder}
    datasets = [Dataset(selection, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    steps = list(zip(*datasets, strict=True))
    batches = [batch for step in steps for batch in step]
    assert sorted(ids(batches)) == all_ids(selection) and all(batch["id"] for batch in batches)
    assert {len(dataset) for dataset in datasets} == {len(steps)}
    assert datasets[0].explain().padding == sum(batch["padding"].sum() for batch in batches)
    assert not same_bucket or all(len({batch["pixels"].shape[1:] for batch in step}) == 1 for step in steps)


def test_a_batch_size_per_bucket(photos):
    dataset = Dataset(
        photos.select(), size=Buckets(32), batch_size=lambda b: 4 if b.width > b.height else 2, remainder="pad"
    )
    assert {(len(b["id"]), b["pixels"].shape[3] > b["pixels"].shape[2]) for b in dataset} == {(4, True), (2, False)}


def test_torchrun_sets_the_defaults_and_arguments_override_them(photos, monkeypatch):
    expected, alone = (Dataset(photos.select(), size=8, rank=r, world_size=w) for r, w in ((2, 3), (0, 1)))
    built_before_the_launcher_spoke = Dataset(photos.select(), size=8)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert plain(list(built_before_the_launcher_spoke)) == plain(list(expected))
    assert len(alone) == 40


RANKS = """
import json, os, sys, multiprocessing
import torch, torch.distributed as dist
import packlake
from accelerate import Accelerator
from torch.utils.data import DataLoader

def attempt(make):
    try:
        return sum(len(batch["id"]) for batch in make())
    except packlake.PacklakeError as error:
        return str(error)

def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
    lake = packlake.open(sys.argv[1])
    def dataset(sql=None, **options):
        return packlake.Dataset(lake.select(sql), size=8, **{"batch_size": 4} | options)
    def resumed_on_one_rank():
        loader = packlake.Loader(dataset())
        loader.dataset.set_epoch(0)
        loader.set_epoch(rank)
        return loader
    def prepared(dispatch):
        accelerator = Accelerator(cpu=True)
        accelerator.dataloader_config.dispatch_batches = dispatch
        return accelerator.prepare(DataLoader(dataset(), batch_size=None))
    found = {
        "alone": attempt(lambda: dataset(world_size=1)) if rank == 0 else 40,
        "equal": attempt(lambda: packlake.Loader(dataset())),
        "rows": attempt(lambda: packlake.Loader(dataset(f"n < {30 + rank}"))),
        "seed": attempt(lambda: dataset(seed=rank)),
        "batch": attempt(lambda: dataset(batch_size=2 + rank)),
        "position": attempt(resumed_on_one_rank),
        "dispatched": attempt(lambda: prepared(True)),
        "sharded": attempt(lambda: prepared(False)),
    }
    print(json.dumps(found), flush=True)
    dist.barrier()

ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank], daemon=True) for rank in range(2)]
for rank in ranks: rank.start()
for rank in ranks: rank.join(200)
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""


@pytest.fixture(scope="module")
def outcomes(photos, tmp_path_factory):
    output = run_python(RANKS, photos._storage.root, tmp_path_factory.mktemp("ranks"))
    found = [json.loads(line) for line in output.replace("}{", "}\n{").splitlines() if line.startswith("{")]
    assert len(found) == 2
    return found


@pytest.mark.xdist_group("ranks")
def test_ranks_that_agree_or_read_alone_go_on(outcomes):
    assert [(found["alone"], found["equal"]) for found in outcomes] == [(40, 20)] * 2


@pytest.mark.xdist_group("ranks")
def test_ranks_that_differ_all_fail_with_the_difference(outcomes):
    for found in outcomes:
        assert "30 rows" in found["rows"] and "31 rows" in found["rows"]
        assert "seed is" in found["seed"] and "batch_size is" in found["batch"] and "of epoch 1" in found["position"]


@pytest.mark.xdist_group("ranks")
def test_accelerate_cannot_shard_a_second_time(outcomes):
    assert all("accelerator.prepare()" in found[how] for found in outcomes for how in ("dispatched", "sharded"))
