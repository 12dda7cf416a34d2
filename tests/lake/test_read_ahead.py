"""The parts of remote reading that need no server."""

import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packlake import PacklakeError
from packlake._lake.local.threads import RequestThreads, SizedCall
from packlake._lake.remote import ahead, held
from packlake._lake.remote.disk_cache import DiskCache, checked_size
from packlake._lake.store import byte_ranges
from packlake._lake.store.byte_ranges import ByteRange


@given(st.lists(st.builds(ByteRange, st.sampled_from("ab"), st.integers(0, 20 << 20), st.integers(0, 9 << 20))))
def test_spans_cover_each_range_once(wanted):
    spans = list(byte_ranges.merge_into_spans(wanted))
    assert sorted(one for _, inside in spans for one in inside) == sorted(set(wanted))
    for span, inside in spans:
        assert {one.pack for one in inside} == {span.pack} and (span.size <= 8 << 20 or len(inside) == 1)
        assert (span.offset, span.offset + span.size) == (inside[0].offset, max(o.offset + o.size for o in inside))


def test_requests_run_together_before_anyone_reads():
    reader, together = ahead.ReadAhead(), threading.Barrier(21, timeout=120)
    for n in range(20):
        reader.expect([n], 10, lambda n=n: (together.wait(), [bytes([n])])[1])
    together.wait()
    assert [reader.take(n) for n in range(20)] == [bytes([n]) for n in range(20)] and reader.held_bytes == 0


def test_abandoned_requests_are_bounded_and_make_way():
    reader, size = ahead.ReadAhead(), ahead.HELD_BYTES // 8
    for n in range(100):
        reader.expect([n], size, lambda n=n: [bytes([n])])
        assert reader.held_bytes <= ahead.HELD_BYTES
    assert [reader.take(n) for n in range(90, 100)] == [bytes([n]) for n in range(90, 100)]
    assert reader.held_bytes <= ahead.HELD_BYTES // 2 and reader.take(50) is None


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path))
    return tmp_path / "packlake-media"


def used(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.range") if len(path.stem) == 32)


def test_the_cache_evicts_only_its_own_files(folder):
    cache = DiskCache(5000)
    strangers = [folder / "notes.txt", *(folder / f"{shard:02x}/mine.range" for shard in range(256))]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(100))
    for n in range(30):
        cache.put(n, bytes([n]) * 900)
        assert cache.get(n) == bytes([n]) * 900 and used(folder) <= 5000
    cache.put("too large", bytes(5000))
    assert cache.get("too large") is None and all(path.exists() for path in strangers)


def test_a_half_written_entry_is_a_miss(folder):
    cache = DiskCache(5000)
    cache.put("a", b"x" * 100)
    (path,) = folder.glob("*/*.range")
    path.write_bytes(path.read_bytes()[:50] + bytes(58))
    assert cache.get("a") is None
    cache.put("a", b"x" * 100)
    assert cache.get("a") == b"x" * 100


def test_ranks_share_one_limit_and_may_be_killed(folder):
    script = """
import itertools, sys
from packlake._lake.remote.disk_cache import DiskCache
for n in itertools.count():
    DiskCache(200_000).put(n % 250, bytes([n % 250]) * 10_000)
    if n == 60: print(flush=True)
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    began = [rank.stdout.readline() for rank in ranks]
    for rank in ranks:
        rank.kill()
        rank.communicate()
    cache = DiskCache(200_000)
    found = {n: data for n in range(250) if (data := cache.get(n))}
    assert all(began) and found and all(data == bytes([n]) * 10_000 for n, data in found.items())
    cache.put("after", bytes(10_000))
    assert used(folder) <= 200_000 and cache.get("after") == bytes(10_000)


def test_sizes():
    assert [checked_size(size) for size in (1000, "1.5 GB", "2GiB", "3m")] == [1000, 15 * 10**8, 2 << 30, 3 * 10**6]
    with pytest.raises(PacklakeError, match="200GB"):
        checked_size(-1)


def test_a_blob_that_a_request_holds_twice_gives_its_room_back():
    """Two pages of a linked file may have equal blobs at one offset."""
    reader, holder = ahead.ReadAhead(), held.HeldBlobs()
    reader.expect(["a", "a"], 10, lambda: [b"x", b"x"])
    holder.hold([held.HeldBlob("a", 1, 1), held.HeldBlob("a", 1, 1)], lambda: [b"x", b"x"])
    assert reader.take("a") == holder.take("a") == holder.take("a") == b"x"
    assert reader.held_bytes == holder.held_bytes == 0


@given(st.lists(st.integers(0, 12), max_size=20), st.integers(1, 5))
def test_calls_run_in_order_and_only_a_bounded_way_ahead(sizes, most_items):
    started, results = [], []
    with RequestThreads(3) as pool:
        calls = (SizedCall(lambda n=n: (started.append(n), n)[1], size) for n, size in enumerate(sizes))
        for result in pool.run_in_order(calls, most_items=most_items, most_bytes=10):
            untaken = [sizes[n] for n in list(started) if n >= result]
            assert len(untaken) <= most_items and (sum(untaken) <= 10 or len(untaken) == 1)
            results.append(result)
    assert results == list(range(len(sizes)))
