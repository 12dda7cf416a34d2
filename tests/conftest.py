import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "packlake", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("packlake")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKLAKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
