import multiprocessing
import os
import threading
import time
from itertools import islice

import pytest
import torch
from batches import plain
from fixtures import run_python

from packlake import Buckets, Dataset, Loader, PacklakeError
from packlake._common import cores as _cores
from packlake._load.run.cores import ranks_on_this_machine

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.mark.parametrize(("processes", "options"), [(1, {}), (3, {}), (2, {"device": "cpu", "resize": "gpu"})])
def test_processes_give_the_same_batches_and_resume(photos, processes, options):
    columns = {"n": "n", "again": "media"}
    dataset = Dataset(
        photos.select(), batch_size=3, size=Buckets(96), crop="random", dtype=torch.bfloat16, columns=columns
    )
    loader = Loader(dataset, processes=processes, epochs=2, **options)
    kept = [*islice(loader, 5), *loader]
    assert plain(kept) == plain(list(Loader(dataset, epochs=2, **options)))
    assert loader.stats()["samples"] == 80


def test_tensors_of_any_layout_come_from_a_process(photos):
    def transform(sample, rng):
        boxes = torch.rand(3, 4)
        return sample | {"slices": [boxes[1:2, 2], boxes[:, 1], boxes[1:], boxes.T, boxes[2, 3], boxes[:0]]}

    dataset = Dataset(photos.select("n < 2"), size=8, batch_size=2, transform=transform)
    assert plain(list(Loader(dataset, processes=1))) == plain(list(dataset))


def test_spawned_processes(photos):
    script = """
import multiprocessing, sys, packlake
multiprocessing.set_start_method("spawn")
dataset = packlake.Dataset(packlake.open(sys.argv[1]).select(), size=64, batch_size=lambda bucket: 8)
print(all(a["pixels"].equal(b["pixels"]) for a, b in zip(dataset, packlake.Loader(dataset, processes=1), strict=True)))
"""
    assert run_python(script, photos._storage.root) == "True\n"


class TooDark(Exception):
    def __init__(self, sample, level):
        super().__init__(f"{sample} is below {level}")


def refuse(sample, rng):
    raise TooDark(sample["id"], 3) from KeyError("cause")


def test_an_error_arrives_with_its_class_its_cause_and_its_traceback(photos):
    with pytest.raises(TooDark, match="is below 3") as raised:
        list(Loader(Dataset(photos.select(), size=8, transform=refuse), processes=1))
    assert type(raised.value.__cause__) is KeyError and "in refuse" in raised.value.__notes__[-1]


@pytest.mark.parametrize("how", ["break", "raise", "die"])
def test_nothing_is_left_behind(photos, how):
    def transform(sample, rng):
        if sample["id"] == "photos/009.jpg" and how != "break":
            os._exit(3) if how == "die" else [][0]
        return sample

    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())
    loader = Loader(Dataset(photos.select(), size=8, shuffle=False, transform=transform), processes=2)
    error, message = {"break": (KeyError, None), "raise": (IndexError, "009"), "die": (PacklakeError, "code 3")}[how]
    with pytest.raises(error, match=message):
        for _ in loader:
            if how == "break":
                break
        raise KeyError
    assert set(threading.enumerate()) <= threads and set(multiprocessing.active_children()) <= children


def test_processes_end_when_their_parent_is_killed(photos):
    script = """
import os, sys, packlake
fills_the_pipe = {"big": packlake.Column(default="x" * 10**6)}
dataset = packlake.Dataset(packlake.open(sys.argv[1]).select(), size=8, columns=fills_the_pipe)
if os.fork() == 0:
    for batch in packlake.Loader(dataset, processes=2, epochs=None):
        print("running", flush=True)
        os.kill(os.getpid(), 9)
"""
    assert run_python(script, photos._storage.root) == "running\n"  # the output ends only when all its writers have


@pytest.mark.parametrize("processes", [0, 1])
def test_a_script_may_end_with_a_live_iterator(photos, processes):
    script = """
import os, sys, packlake
os.dup2(1, 2)
dataset = packlake.Dataset(packlake.open(sys.argv[1]).select(), size=8)
batches = iter(packlake.Loader(dataset, processes=int(sys.argv[2])))
def keeps_the_globals_alive_to_the_end(): pass
next(batches)
"""
    assert run_python(script, photos._storage.root, processes) == ""


def test_the_users_torch_threads_are_left_alone(photos):
    seen, before = set(), torch.get_num_threads()
    dataset = Dataset(photos.select(), size=8, transform=lambda sample, _: seen.add(torch.get_num_threads()) or sample)
    list(Loader(dataset))
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert seen == {1} and torch.get_num_threads() == before and later == [before]


def test_stats_name_the_stage_that_is_waited_for(photos, monkeypatch):
    now = threading.local()  # each thread's clock moves only when that thread is told to be slow

    def spend(seconds):
        now.value = getattr(now, "value", 0) + seconds

    monkeypatch.setattr(time, "perf_counter", lambda: spend(0.001) or now.value)
    selection = photos.select("n < 8")
    dataset = Dataset(selection, size=8, batch_size=2, transform=lambda sample, rng: spend(1) or sample)
    hungry, fed = Loader(dataset), Loader(dataset)
    assert hungry.stats()["waiting_on"] is None
    list(hungry)
    for _ in fed:
        spend(100)
    assert (hungry.stats()["waiting_on"], fed.stats()["waiting_on"]) == ("transform", None)
    assert (fed.stats()["batches"], fed.stats()["bytes_read"]) == (4, selection.to_polars()["bytes"].sum())


def test_default_threads_follow_affinity_quota_and_local_ranks(tmp_path, monkeypatch):
    (tmp_path / "jobs/one").mkdir(parents=True)
    (tmp_path / "jobs/cpu.max").write_text("2400000 100000")
    (tmp_path / "jobs/one/cpu.max").write_text("max 100000")
    (tmp_path / "membership").write_text("0::/jobs/one\n")
    assert _cores._quota(tmp_path, tmp_path / "membership") == 24
    monkeypatch.setattr(_cores, "_quota", lambda *paths: 24)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for affinity, ranks, expected in ((64, 1, 24), (64, 8, 3), (2, 8, 2), (8, 1, 8)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, affinity=affinity: range(affinity), raising=False)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        assert _cores.cores_per_rank(ranks_on_this_machine()) == expected
