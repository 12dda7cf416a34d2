"""A store or a disk that fails: every request is repeated until one deadline, and then nothing blames a file."""

import errno
import gzip
import os
import threading
from collections import Counter
from concurrent.futures import wait
from unittest.mock import Mock

import pytest
from fixtures import column, counts, photo_folder, write
from hypothesis import given
from hypothesis import strategies as st
from lake import servers

import packlake
from packlake._errors import StorageFailure
from packlake._lake.local import retry
from packlake._lake.local.retry import TryAgain, retrying
from packlake._lake.local.threads import Abandoned, RequestThreads
from packlake._lake.remote import ahead, streams
from packlake._lake.store import byte_ranges
from packlake._lake.store.storage import Storage, locate


class Clock:
    """Stands in for the time module and for sleeping."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "sleep", clock.sleep)
    monkeypatch.setattr(retry, "_outages", {})
    return clock


@pytest.fixture
def bare_options(s3_options):
    """Without boto's own repeat, whose pause is up to a second."""
    return s3_options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def failing_at_first(fault, times, applies=lambda method, path: True):
    """Fails each distinct request `times` in a row, and then lets one through."""
    seen = Counter()

    def choose(method, path):
        seen[method, path] += 1
        return fault if applies(method, path) and seen[method, path] <= times else None

    return choose


def down():
    raise TryAgain("it is down")


def test_an_outage_costs_the_patience_once_and_is_logged(clock, caplog):
    for _ in range(100):
        with pytest.raises(StorageFailure, match="s3://a have failed for 60 seconds: it is down"):
            retrying("s3://a", down)
    assert clock.now == pytest.approx(60) and caplog.text.count("s3://a are failing: it is down") == 1
    with pytest.raises(StorageFailure):
        retrying("s3://another", down)
    with pytest.raises(StorageFailure):
        retrying("s3://a", down)  # a minute later, it gets a new chance
    assert clock.now == pytest.approx(180)


def test_the_deadline_counts_the_wait_for_a_silent_server_but_not_a_long_upload(clock):
    with pytest.raises(StorageFailure, match="for 60 seconds"):
        retrying("s3://a", lambda: (clock.sleep(30), down()))
    assert clock.now == pytest.approx(60, abs=0.1)
    uploads = iter([lambda: (clock.sleep(500), down()), lambda: "done"])
    assert retrying("s3://b", lambda: next(uploads)()) == "done"


def test_a_request_that_always_fails_ends_though_others_succeed(clock):
    with pytest.raises(StorageFailure):
        retrying("s3://a", lambda: (retrying("s3://a", int), down()))
    assert clock.now == pytest.approx(60)


@pytest.mark.parametrize("fault", ["503", "silence"])
def test_threads_that_are_called_off_leave_an_outage(s3_proxy, bare_options, fault):
    filesystem, asked = locate("s3://bucket", bare_options)[0], threading.Event()
    s3_proxy.fault = lambda method, path: asked.set() or fault
    with pytest.raises(KeyboardInterrupt), RequestThreads(1) as pool:
        reading = pool.submit(filesystem.cat_file, "bucket/a")
        asked.wait()
        raise KeyboardInterrupt
    assert isinstance(reading.exception(), Abandoned)


@pytest.mark.parametrize(
    "collect", [lambda pool, task: pool.submit(task, 0).result(), lambda pool, task: [*pool.map(task, [0])]]
)
def test_ctrl_c_ends_the_wait_for_a_task(collect, ctrl_c):
    may_end, has_ended = threading.Event(), threading.Event()
    with RequestThreads(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
            collect(pool, lambda _: (may_end.wait(10), has_ended.set()))
        assert not has_ended.is_set()
        may_end.set()


def test_reading_ahead_passes_an_outage_on_and_leaves_it_when_released(clock):
    reader = ahead.ReadAhead()
    reader.expect(["a"], 1, lambda: retrying("s3://a", down))
    with pytest.raises(StorageFailure, match="it is down"):
        reader.take("a")
    began, released, ended = threading.Event(), threading.Event(), []
    reader.expect(["b"], 1, lambda: retrying("s3://b", lambda: (began.set(), released.wait(), down())))
    ended += [request.future for request in reader._started]
    began.wait()
    reader.release()
    released.set()
    assert isinstance(wait(ended).done.pop().exception(), Abandoned) and reader.take("b") is None


@pytest.mark.parametrize("fault", ["500", "cut off"])
def test_a_lake_is_written_and_read_though_every_request_fails_at_first(
    s3_url, s3_proxy, bare_options, tmp_path, clock, fault
):
    s3_proxy.fault = failing_at_first(fault, 2, lambda method, path: fault == "500" or method == "GET")
    assert counts(packlake.ingest(s3_url, photo_folder(tmp_path / "in", 2), storage_options=bare_options)) == (2, 0, 0)
    s3_proxy.fault = failing_at_first(fault, 2, lambda method, path: fault == "500" or method == "GET")
    lake = packlake.open(s3_url, storage_options=bare_options)
    lake.annotate(set={"n": "n + 10"})
    assert sorted(column(lake, "n").values()) == [10, 11]
    assert lake.read("in/001.jpg") == (tmp_path / "in/001.jpg").read_bytes()


def test_conflicts_without_a_rival_end_no_commit(s3_url, s3_proxy, s3_options, tmp_path, clock):
    s3_proxy.fault = failing_at_first("409", 3, lambda method, path: method == "PUT" and "_delta_log" in path)
    assert counts(packlake.ingest(s3_url, photo_folder(tmp_path / "in", 2), storage_options=s3_options)) == (2, 0, 0)
    lake = packlake.open(s3_url, storage_options=s3_options)
    lake.annotate(set={"n": "n + 10"})
    assert sorted(column(lake, "n").values()) == [10, 11]


def test_an_outage_of_the_log_is_no_damage(s3_url, s3_proxy, bare_options, tmp_path, monkeypatch):
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 1), storage_options=bare_options)
    lake = packlake.open(s3_url, storage_options=bare_options)
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    for fault, words in (("503", "have failed for"), ("403", "was refused"), ("expired", "was refused")):
        s3_proxy.fault = lambda method, path, fault=fault: fault if method == "GET" and "_delta_log" in path else None
        with pytest.raises(StorageFailure, match=words):
            packlake.open(s3_url, storage_options=bare_options)
        s3_proxy.fault = lambda method, path, fault=fault: fault if method == "PUT" and "_delta_log" in path else None
        with pytest.raises(StorageFailure, match=words):
            lake.annotate(set={"n": "n + 1"})
    assert list(column(lake, "n").values()) == [0]


@pytest.fixture
def web(tmp_path):
    """A proxy before a web server for the folder "in"."""
    with servers.web_folder(tmp_path / "in") as port, servers.Proxy(port) as proxy:
        proxy.url = f"http://127.0.0.1:{proxy.port}"
        yield proxy


@pytest.mark.parametrize("kind", ["s3", "web"])
def test_a_failing_server_never_says_that_a_file_is_missing(kind, s3_url, s3_proxy, bare_options, web, tmp_path, clock):
    proxy, url = (s3_proxy, s3_url) if kind == "s3" else (web, web.url)
    filesystem, top = locate(url, bare_options)
    write(tmp_path / "in", {"d/a.txt": "text"})
    if kind == "s3":
        filesystem.pipe_file(f"{top}/d/a.txt", b"text")
    questions = [
        (lambda: filesystem.isfile(f"{top}/d/a.txt"), True),
        (lambda: filesystem.exists(f"{top}/d/b.txt"), False),
        (lambda: filesystem.isdir(f"{top}/d/"), True),
        (lambda: filesystem.cat_file(f"{top}/d/a.txt", 0, 100), b"text"),
        (lambda: filesystem.open(f"{top}/d/a.txt").read(), b"text"),
        (lambda: filesystem.glob(f"{top}/*/*.txt"), [f"{top}/d/a.txt"]),
    ]
    for ask, answer in questions:
        proxy.fault = failing_at_first("500", 2)
        assert ask() == answer
        for fault in ("500", "403"):
            proxy.fault = lambda method, path, fault=fault: fault
            with pytest.raises(StorageFailure):
                ask()
        proxy.reset()
        assert ask() == answer


def test_a_missing_bucket_is_named(s3_options):
    with pytest.raises(StorageFailure, match="bucket does not exist"):
        packlake.open("s3://no-such-bucket/lake", storage_options=s3_options)


def test_a_stream_is_uploaded_whole_or_not_at_all(s3_url, s3_proxy, bare_options, tmp_path, clock):
    filesystem, top = locate(s3_url, bare_options)
    s3_proxy.fault = failing_at_first("500", 2)
    with filesystem.open(f"{top}/whole.gz", "wb") as file:
        file.write(gzip.compress(b"text"))
    with pytest.raises(KeyError), filesystem.open(f"{top}/broken", "wb") as file:
        file.write(b"half")
        raise KeyError
    filesystem.open(f"{top}/dropped", "wb").write(b"half")
    assert filesystem.find(top) == [f"{top}/whole.gz"] and not list(tmp_path.glob("cache/*scratch/*"))
    assert filesystem.open(f"{top}/whole.gz", compression="gzip").read() == b"text"


@given(
    st.binary(max_size=200),
    st.lists(st.tuples(st.integers(0, 220), st.integers(0, 220)), max_size=12),
    st.sampled_from([8, 32, 1000]),
    st.booleans(),
)
def test_a_download_gives_any_range_and_fetches_no_byte_twice(data, reads, room, ignores_ranges):
    fetched = []

    def fetch(start, end):
        start, end = (0, len(data)) if ignores_ranges else (start, end)
        fetched.extend(range(start, end))
        return data[start:end]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", 8)
        patch.setattr(streams, "MOST_KEPT_BYTES", room)
        download = streams.Download(fetch, len(data))
        assert [download.read_between(start, end) for start, end in reads] == [data[start:end] for start, end in reads]
        assert download.open().read() == data
    assert room < len(data) or sorted(fetched) == list(range(len(data)))


def test_a_failing_disk_is_waited_for_and_never_called_damage(tmp_path, monkeypatch, clock):
    storage, real = Storage.at(write(tmp_path, {"pack": "text"})), byte_ranges.read_local

    def read_local(*arguments):
        if clock.now < mended_at:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*arguments)

    monkeypatch.setattr(byte_ranges, "read_local", read_local)
    mended_at = 30
    assert byte_ranges.fetch(storage, byte_ranges.ByteRange("pack", 1, 2)) == b"ex"
    mended_at = 1000
    with pytest.raises(StorageFailure, match=r"pack: Stale"):
        byte_ranges.fetch(storage, byte_ranges.ByteRange("pack", 1, 2))


def test_a_block_that_cannot_be_kept_spoils_no_other(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1)
    monkeypatch.setattr(streams, "MOST_KEPT_BYTES", 2)
    download = streams.Download.of_bytes(b"abcdefgh")
    assert download.read_between(1, 2) + download.read_between(3, 4) == b"bd"
    with monkeypatch.context() as patch, pytest.raises(StorageFailure, match="temporary file"):
        patch.setattr(download, "_file", Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space")}))
        download.read_between(5, 6)
    assert download.read_between(7, 8) + download.read_between(3, 4) == b"hd"
