import os
import signal
from importlib.util import find_spec

import pytest
import ray_cluster


@pytest.fixture(scope="package", autouse=True)
def loopback_only():
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ray_cluster.ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        from ray._private import ray_constants

        # Ray reads the environment when it is imported, which another test may have done.
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        yield


@pytest.fixture(scope="package")
def cluster(loopback_only):
    with ray_cluster.running() as running:
        yield running


@pytest.fixture
def address(cluster):
    return cluster.address


@pytest.fixture
def kill_at_task(monkeypatch):
    """Kills the worker that has just been given the task of this number. Returns a list that gets its process id."""
    import ray

    from packlake._ray.pool import WorkerPool

    def arrange(number):
        real, given, killed = WorkerPool._submit, [], []

        def submit(pool, call, *reason):
            given.append(call)
            if len(given) == number:
                asked = [actor.handle.__ray_call__.remote(lambda _: os.getpid()) for actor in pool._actors]
                ids = dict(zip(pool._actors, ray.get(asked), strict=True))
            real(pool, call, *reason)
            if len(given) == number:
                killed.extend(ids[actor] for one, actor in pool._running.values() if one is call)
                os.kill(killed[0], signal.SIGKILL)

        monkeypatch.setattr(WorkerPool, "_submit", submit)
        return killed

    return arrange
