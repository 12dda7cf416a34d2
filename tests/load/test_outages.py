"""A store that fails under a training run: one warning, one error, the same batches afterwards, and Ctrl-C at once."""

import shutil
import threading

import pytest
from fixtures import AWKWARD, photo_folder, run_python, write
from lake import servers

import packlake
from packlake._errors import StorageFailure
from packlake._lake.local import retry

KINDS = {
    "images": lambda lake: packlake.Loader(images(lake)),
    "processes": lambda lake: packlake.Loader(images(lake), processes=2),
    "resized later": lambda lake: packlake.Loader(images(lake), device="cpu", resize="gpu"),
    "videos": lambda lake: packlake.Loader(
        packlake.Dataset(lake.select("key LIKE '%.mp4'"), batch_size=1, size=32, clips=packlake.Clips(9))
    ),
}


def images(lake):
    return packlake.Dataset(lake.select("key LIKE '%.jpg'"), batch_size=2, size=32)


@pytest.fixture(scope="module")
def stored(s3_port, tmp_path_factory):
    """Two packs: one of two photos, and one of a photo and a video."""
    top = tmp_path_factory.mktemp("outages")
    write(photo_folder(top / "b", 1, first=2), {"clip.txt": "clip"})
    shutil.copy(AWKWARD / "videos/exactly_89_frames.mp4", top / "b/clip.mp4")
    for folder in (photo_folder(top / "a", 2), top / "b"):
        packlake.ingest("s3://bucket/outages", folder, storage_options=servers.options_for(s3_port))
    return "s3://bucket/outages"


@pytest.fixture
def lake(stored, s3_options):
    """Without boto's own repeat, whose pause is up to a second."""
    return packlake.open(stored, storage_options=s3_options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}})


def contents(batches):
    return [(batch["id"], batch["failed"].tolist(), batch["pixels"].numpy().tobytes()) for batch in batches]


@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_is_logged_once_ends_in_one_error_and_loses_no_batch(kind, lake, s3_proxy, monkeypatch, caplog):
    expected, loader = contents(KINDS[kind](lake)), KINDS[kind](lake)
    first = kind == "videos"  # its frame index comes, and its packets do not
    s3_proxy.reset()
    s3_proxy.fault = lambda method, path: "503" if s3_proxy.media_gets() > first else None
    with monkeypatch.context() as patch, pytest.raises(StorageFailure, match="s3://bucket have failed for"):
        patch.setattr(retry, "PATIENCE_SECONDS", 0.5)
        patch.setattr(retry, "WARN_AFTER_SECONDS", 0)
        next(iter(loader))
    assert kind == "processes" or [record.getMessage()[:35] for record in caplog.records] == [
        "Requests to s3://bucket are failing"
    ]
    s3_proxy.reset()
    assert contents(loader) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_ends_a_loop_that_waits_for_a_silent_store(kind, lake, s3_proxy, monkeypatch, ctrl_c):
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 1e6)
    loader, once, threads_before = KINDS[kind](lake), threading.Lock(), set(threading.enumerate())

    def interrupt(method, path):
        if once.acquire(blocking=False):
            ctrl_c()
        return "silence"

    s3_proxy.fault = interrupt
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    for thread in set(threading.enumerate()) - threads_before:
        if thread.name.startswith("packlake"):
            thread.join(60)
            assert not thread.is_alive()


LEFT_RUNNING = """
import logging, sys, threading
import packlake
from packlake._lake.local import retry

retry.PATIENCE_SECONDS, retry.WARN_AFTER_SECONDS, failing = 1e6, 0, threading.Event()
logging.getLogger("packlake").addFilter(lambda record: failing.set())
selection = packlake.open(sys.argv[1]).select("key LIKE '%.jpg'")
batches = iter(packlake.Loader(packlake.Dataset(selection, batch_size=2, size=32, shuffle=False)))
print(*next(batches)["id"])
failing.wait()
"""


def test_a_program_ends_though_its_loader_is_left_in_an_outage(stored, lake, s3_proxy, s3_options, monkeypatch):
    """As after Ctrl-C in the training step, when nothing closes an iterator that a variable holds."""
    for name, option in (("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret"), ("ENDPOINT_URL", "endpoint_url")):
        monkeypatch.setenv(f"AWS_{name}", s3_options[option])
    ((second_pack,),) = lake.sql("SELECT media.pack FROM samples WHERE id = 'b/002.jpg'").rows()
    s3_proxy.fault = lambda method, path: "503" if second_pack in path else None
    assert run_python(LEFT_RUNNING, stored) == "a/000.jpg a/001.jpg\n"
