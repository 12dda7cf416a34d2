import importlib
import os
import pickle
import signal
import socket
import sys
import threading
from functools import partial

import pytest
from fixtures import write

from packlake import PacklakeError
from packlake._lake.store.storage import Storage
from packlake._ray.spread import Cluster, workers

pytestmark = pytest.mark.xdist_group("ray")

MODEL = """
import os, signal, time, uuid
from pathlib import Path

class Odd(Exception):
    def __init__(self, task, why):
        super().__init__(f"{task} is {why}")
        self.task = task

class Model:
    def __init__(self):
        self.load = uuid.uuid4().hex

    def __call__(self, task):
        import ray
        import beside_the_model
        from packlake._common.cores import usable_cores

        if task == "odd":
            raise Odd(task, "odd") from KeyError("cause")
        if task == "deadly":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.3 if task == 0 else 0.02)
        node = ray.get_runtime_context().get_node_id()
        return dict(task=task, pid=os.getpid(), load=self.load, node=node, cores=usable_cores(),
                    gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), word=beside_the_model.WORD)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A user's module at a path that means another folder to the workers, as on another machine."""
    monkeypatch.chdir(write(tmp_path, {"users_model.py": MODEL, "beside_the_model.py": "WORD = 'here'"}))
    monkeypatch.syspath_prepend("/proc/self/cwd")
    yield importlib.import_module("users_model")
    del sys.modules["users_model"]


def spread(start, tasks, cluster, lake=None):
    with workers(start, cluster, lake) as run:
        yield from run(tasks)


def test_without_a_cluster_the_tasks_run_here():
    assert list(spread(lambda: str, range(3), None)) == ["0", "1", "2"]


def test_workers_load_once_keep_the_order_and_outlive_a_kill(address, model):
    taken, results = [], []
    tasks = (taken.append(n) or n for n in range(60))
    with workers(model.Model, Cluster(address, gpus=1)) as run:
        for result in run(tasks):
            results.append(result)
            assert len(taken) - len(results) <= 8
            if len(results) == 20:
                os.kill(result["pid"], signal.SIGKILL)
        before = []
        with pytest.raises(model.Odd, match="odd is odd") as raised:
            before.extend(run([1, 2, "odd", 3]))
        with pytest.raises(ZeroDivisionError):
            before.extend(run(6 // n for n in (2, 1, 0)))
        nested = [result["task"] for result in run(2 * result["task"] for result in run(range(1, 21)))]
    assert [result["task"] for result in results] == list(range(60))
    loads = {(result["pid"], result["load"]) for result in results}
    assert len(loads) == len({pid for pid, _ in loads}) == 3
    assert len({result["node"] for result in results}) == 2
    assert {(result["cores"], result["gpus"], result["word"]) for result in results} == {(1, "0", "here")}
    assert [result["task"] for result in before] == [1, 2, 3, 6]
    assert nested == list(range(2, 42, 2))
    error = raised.value
    assert type(error) is model.Odd and error.task == "odd" and type(error.__cause__) is KeyError
    assert "users_model.py" in error.__notes__[0]


def test_the_other_machine_takes_over_from_one_that_is_lost(cluster, model):
    results = []
    try:
        for result in spread(model.Model, range(40), Cluster(cluster.address)):
            results.append(result)
            if len(results) == 10:
                cluster.tell("lose a node")
    finally:
        cluster.tell("add a node")
    assert [result["task"] for result in results] == list(range(40))
    assert len({result["node"] for result in results}) == 2
    assert len({result["node"] for result in results[-10:]}) == 1


def test_a_task_that_kills_every_worker_ends_in_a_sentence(address, model, monkeypatch):
    from packlake._ray import pool

    monkeypatch.setattr(pool, "_RETRIES", 0)
    with pytest.raises(PacklakeError, match=r"workers keep dying .* out of memory"):
        list(spread(model.Model, ["deadly"], Cluster(address)))


def test_a_lake_that_the_workers_cannot_see_is_refused_before_any_task(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lake = Storage.at("/proc/self/cwd/lake")
    with pytest.raises(PacklakeError, match=r"worker on 127\.0\.0\.1 cannot see the lake .* object storage"):
        list(spread(lambda: os.mkdir, [tmp_path / "ran"], Cluster(address), lake))
    assert not (tmp_path / "ran").exists()
    assert not lake.files("")


def test_what_cannot_run_is_refused_and_the_users_own_connection_stays_open(address):
    import ray

    with pytest.raises(PacklakeError, match=r"2 GPUs, but .* has 1 GPU\."):
        list(spread(lambda: str, [1], Cluster(address, gpus=2)))
    assert not ray.is_initialized()
    ray.init(address)
    try:
        with pytest.raises(PacklakeError, match=r"cannot be sent over Ray: .*lock"):
            list(spread(partial(id, threading.Lock()), [1], Cluster("auto")))
        assert ray.is_initialized()
    finally:
        ray.shutdown()


@pytest.mark.parametrize(
    ("machines", "gpus", "cpus"),
    [
        ([(0, 0), (1, 0), (10, 0)], 0, [1, 3, 3, 4]),
        ([(16, 0), (9, 2)], 1, [4, 5]),
        ([(2, 1)], 0.3, [0, 1, 1]),
        ([(8, 1), (8, 5)], 2, [4, 4]),
    ],
)
def test_workers_fill_each_machine(machines, gpus, cpus):
    from packlake._ray.pool import plan_placements

    nodes = [
        {"NodeID": "", "NodeManagerAddress": "", "Alive": alive, "Resources": {"CPU": float(c), "GPU": float(g)}}
        for c, g in machines
        for alive in (True, False)
    ]
    assert [place.cpus for place in plan_placements(nodes, gpus)] == cpus
    for wrong in (1.5, -1, "1"):
        with pytest.raises(PacklakeError, match=r"(?i)gpus"):
            plan_placements(nodes, wrong)


def test_an_error_that_cannot_be_pickled_arrives_as_its_words():
    from packlake._ray.pickling import pickled

    error = ValueError("it holds a lock")
    error.lock = threading.Lock()
    (arrived,) = pickle.loads(pickled([error], "A result"))
    assert isinstance(arrived, PacklakeError) and str(arrived) == "ValueError: it holds a lock"


def test_a_wrong_address_fails_in_a_sentence():
    def fails(address, reason):
        with pytest.raises(PacklakeError, match=reason):
            list(spread(lambda: str, [1], Cluster(address)))

    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        fails(address, f"No Ray cluster answers at {address} .*refused")
        server.listen()
        (thread := threading.Thread(target=answer)).start()
        fails(address, "something else listens there")
        thread.join()
    for wrong in ("", "local", "127.0.0.1", f"http://{address}", "127.0.0.1:99999", True):
        fails(wrong, "is not the address of a Ray cluster")


def test_a_machine_outside_the_cluster_is_told_how_to_join(address, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda _: [])
    with pytest.raises(PacklakeError, match="No Ray cluster runs on this machine"):
        list(spread(lambda: str, [1], Cluster("auto")))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(PacklakeError, match=f"not part of the Ray cluster at {address}"):
        list(spread(lambda: str, [1], Cluster("auto")))


def test_what_ray_says_of_a_dead_worker_stays_off_standard_output(address, model, capsys):
    for result in spread(model.Model, range(1, 30), Cluster(address)):
        if result["task"] == 3:
            os.kill(result["pid"], signal.SIGKILL)
    printed = capsys.readouterr()
    assert not printed.out and "worker died" in printed.err


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(PacklakeError, match=r"pip install 'packlake\[ray\]'"):
        list(spread(lambda: str, [1], Cluster("auto")))
