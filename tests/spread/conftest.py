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
