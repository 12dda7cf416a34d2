import gc
import multiprocessing
import os
import re
import signal
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings
from lake import servers

settings.register_profile(
    "packlake", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("packlake")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKLAKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_cloud_credentials():
    """No test sees this machine's credentials, and no search for some goes on to a metadata address."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.quiet_environment().items():
            patch.delenv(name) if value is None else patch.setenv(name, value)
        yield


@pytest.fixture(scope="module", autouse=True)
def no_worker_outlives_its_test_file():
    yield
    if multiprocessing.active_children():
        gc.collect()  # a DataLoader ends its workers when it is collected, which would else happen in some later test
    assert not multiprocessing.active_children()


@pytest.fixture(scope="session", autouse=True)
def no_process_or_server_outlives_the_tests():
    """The helpers of multiprocessing and torch are left out: they last as long as their parent, and end with it."""
    yield
    for thread in threading.enumerate():
        if "serve_forever" in thread.name:
            thread.join(10)
            assert not thread.is_alive()
    helpers = re.compile("resource_tracker|forkserver|torch_shm_manager|compile_worker")
    commands = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            commands.append(" ".join(child.cmdline()))
    assert not [command for command in commands if command and not helpers.search(command)]


@pytest.fixture(scope="session")
def s3_port(no_cloud_credentials):
    """The port of an S3 server on loopback, which has the bucket "bucket"."""
    from packlake._lake.store.storage import locate

    with servers.moto() as port:
        locate("s3://bucket", servers.options_for(port))[0].mkdir("bucket")
        yield port


@pytest.fixture(scope="session")
def s3_relay(s3_port):
    with servers.Proxy(s3_port) as proxy:
        yield proxy


@pytest.fixture
def s3_proxy(s3_relay, tmp_path, monkeypatch):
    """A proxy before the S3 server, as yet without faults. The test gets an empty cache folder with it."""
    from packlake._lake.local import retry

    s3_relay.reset()
    monkeypatch.setattr(retry, "_outages", {})
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))
    return s3_relay


@pytest.fixture
def s3_options(s3_proxy):
    return servers.options_for(s3_proxy.port)


@pytest.fixture
def s3_url():
    """Where a new lake can be made."""
    return f"s3://bucket/{uuid.uuid4().hex}/lake"


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C in a moment. It counts in a background job too, and breaks no wait, as once Polars is imported."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.siginterrupt(signal.SIGINT, False)
    yield lambda: threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("PACKLAKE_TEST_DATA"):
        pytest.skip("PACKLAKE_TEST_DATA does not name the folder of real files")
    return Path(os.environ["PACKLAKE_TEST_DATA"])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A lake of 40 small photos in five shapes. Tests must not change it."""
    from fixtures import photo_lake

    return photo_lake(tmp_path_factory.mktemp("photos"), 40)


@pytest.fixture
def cli():
    """Runs a command in this process, and fails on anything but a clean exit with `code`."""
    from click.testing import CliRunner

    from packlake._cli import main

    def run(*arguments, code=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    return run


def pytest_make_parametrize_id(val, argname):
    """Name bytes by their argument. Archives hold the time, and parallel workers must collect the same names."""
    return argname if isinstance(val, bytes) else None
