"""`shuffle="blocks"` on lakes, in a folder and in a bucket. Blocks and windows are made small, to fit a small lake."""

import gc
import json
import shutil
import threading
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
import torch
from batches import all_ids, ids, plain
from caches import cached, fill
from fixtures import damage, photo_folder, write
from lake import servers
from layout_fixtures import jpeg
from linked_fixtures import parquet
from torch.utils.data import DataLoader

import packlake
from packlake import Buckets, Column, Dataset, Loader, PacklakeError
from packlake._errors import StorageFailure
from packlake._lake.local import cache_folder, retry
from packlake._lake.remote import held
from packlake._lake.store import byte_ranges, neighbours
from packlake._load.explain import requests
from packlake._plan.order.blocks import route

COUNT, PER_BLOCK = 192, 8
SETTINGS = {"batch_size": 8, "size": Buckets(32), "crop": "random", "dtype": torch.uint8, "shuffle": "blocks"}


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """A window is 8 blocks of 8 samples, and only blobs that nearly touch share a request."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route, "MOST_BLOCK_CANDIDATES", PER_BLOCK)
        patch.setattr(route, "STRETCH_VISITS", 2)
        patch.setattr(byte_ranges.merge_into_spans, "__defaults__", (100,))
        patch.setattr(neighbours, "_WIDE_GAP_BYTES", 100)
        yield


@pytest.fixture(scope="module")
def stored(s3_port, tmp_path_factory):
    """The URL of a lake of photos and their latents, and the folder of its copy."""
    top, options = tmp_path_factory.mktemp("blocks"), servers.options_for(s3_port)
    packlake.ingest(top / "lake", photo_folder(top / "in", COUNT))
    fill(Dataset(packlake.open(top / "lake").select(), batch_size=32, size=16))
    servers.upload(top / "lake", "s3://bucket/blocks", options)
    return "s3://bucket/blocks", top / "lake"


@pytest.fixture(scope="module")
def local(stored):
    return packlake.open(stored[1])


@pytest.fixture
def remote(stored, s3_options):
    return packlake.open(stored[0], storage_options=s3_options)


def dataset(lake, sql=None, **options):
    return Dataset(lake.select(sql), **SETTINGS | options)


def media_bytes(proxy):
    return sum(size for path, size in proxy.sent_bytes.items() if "/packs/" in path)


def test_the_batches_are_the_same_on_every_store_and_take_a_request_for_each_block(local, remote, s3_proxy):
    batches = list(Loader(dataset(remote)))
    assert plain(batches) == plain(list(Loader(dataset(local))))
    assert sorted(ids(batches)) == sorted(all_ids(local.select()))
    assert s3_proxy.media_gets() <= COUNT / PER_BLOCK
    assert media_bytes(s3_proxy) < 1.1 * local.sql("SELECT sum(bytes)::BIGINT FROM samples").item()


def test_a_sample_has_the_pixels_and_caption_of_the_default_order(local):
    def by_id(**options):
        batches = list(dataset(local, "n < 40", **options))
        return {name: plain([b["pixels"][n], b["caption"][n]]) for b in batches for n, name in enumerate(b["id"])}

    assert by_id() == by_id(shuffle=True)


def test_ranks_read_their_own_blocks_and_find_them_in_their_disk_cache(stored, s3_proxy, s3_options):
    lake = packlake.open(stored[0], storage_options=s3_options, cache_size="10MB")
    loader = Loader(dataset(lake, size=16, rank=1, world_size=2))
    first = ids(loader)
    assert 0 < s3_proxy.media_gets() <= COUNT / PER_BLOCK / 2
    s3_proxy.reset()
    second = ids(loader)
    assert first != second and sorted(first) == sorted(second) and not s3_proxy.media_gets()


@pytest.mark.parametrize("kind", ["bare", "processes", "workers"])
def test_the_processes_of_a_rank_share_each_request(local, remote, s3_proxy, kind):
    made = dataset(remote)
    batches = {"bare": made, "processes": Loader(made, processes=2)}.get(kind)
    batches = batches or DataLoader(made, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert plain(list(batches)) == plain(list(dataset(local)))
    assert s3_proxy.media_gets() <= COUNT / PER_BLOCK and not list(cache_folder.scratch_folder().glob("relayed/*"))


def test_cached_tensors_come_in_blocks_too(local, remote, s3_proxy):
    found, expected = (list(cached(lake.select(), batch_size=8, size=16, shuffle="blocks")) for lake in (remote, local))
    assert plain(found) == plain(expected) and 0 < s3_proxy.media_gets() <= COUNT / PER_BLOCK


def test_masks_come_with_their_pictures(s3_url, s3_proxy, s3_options, tmp_path):
    write(photo_folder(tmp_path / "in", 16, sizes=[(64, 48)]), {f"mask/{n:03}.png": 100 + n for n in range(12)})
    packlake.ingest(s3_url, tmp_path / "in", attach={"mask": "mask"}, storage_options=s3_options)
    lake, columns = packlake.open(s3_url, storage_options=s3_options), [Column("mask", mode="L", default=1)]
    s3_proxy.reset()
    assert len(ids(Loader(dataset(lake, size=16, batch_size=2, columns=columns)))) == 16
    assert s3_proxy.media_gets() <= 2


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
@pytest.mark.filterwarnings("ignore:There is no caption")
def test_linked_parquet_comes_in_blocks(s3_url, s3_proxy, s3_options, tmp_path, compression):
    table = pa.table({"image": [jpeg(n) for n in range(24)]})
    write(tmp_path / "in", {"a.parquet": parquet(table, compression=compression)})
    servers.upload(tmp_path / "in", f"{s3_url}/packs", s3_options)  # where the proxy counts
    packlake.ingest(tmp_path / "lake", f"{s3_url}/packs/a.parquet", link=True, storage_options=s3_options)
    lake = packlake.open(tmp_path / "lake", storage_options=s3_options)
    s3_proxy.reset()
    assert sorted(ids(Loader(dataset(lake, size=16, batch_size=2)))) == sorted(all_ids(lake.select()))
    assert 0 < s3_proxy.media_gets() <= 3 and dataset(lake).explain().requests_in_blocks == 3


def test_a_mix_keeps_its_shares_and_repeats(local, remote, s3_proxy):
    def mixed(lake, **options):
        parts = [(lake.select("n < 16"), 3), (lake.select("n >= 16").options(size=16), 1)]
        return Dataset(packlake.mix(parts, epoch_size=176), **SETTINGS | options)

    assert mixed(remote).explain().parts == mixed(local, shuffle=True).explain().parts == [132, 44]
    batches = list(Loader(mixed(remote), epochs=4))
    uses = Counter(ids(batches))
    assert len(uses) == COUNT and s3_proxy.media_gets() < uses.total() / 6
    assert Counter(uses.values()) == Counter(Counter(ids(Loader(mixed(local, shuffle=True), epochs=4))).values())


@pytest.mark.filterwarnings("ignore:Each epoch leaves out")
def test_explain_names_the_rows_that_are_dropped(local):
    from packlake._load.explain.left_out import left_out

    made = [dataset(local, media=None, remainder="drop", rank=rank, world_size=2) for rank in range(2)]
    dropped = [name for _, _, some in left_out(made[0]._plan, made[0]._schedule(), 0) for name in some.to_pylist()]
    assert dropped and sorted(dropped + ids(made[0]) + ids(made[1])) == sorted(all_ids(local.select()))


def test_a_resume_goes_on_bit_for_bit_and_batch_at_brings_a_batch_back(local, remote):
    loader = Loader(dataset(local), epochs=2)
    pairs = [(batch, json.loads(json.dumps(loader.state_dict()))) for batch in loader]
    for done in (3, len(pairs) // 2, len(pairs) - 5):
        resumed = Loader(dataset(remote), epochs=2)
        resumed.load_state_dict(pairs[done - 1][1])
        assert plain(list(islice(resumed, 6))) == plain([batch for batch, _ in pairs[done : done + 6]])
    position = json.loads(json.dumps(pairs[-3][0]["position"]))
    assert plain(dataset(local, rank=1, world_size=3).batch_at(position)) == plain(pairs[-3][0])


def test_resumes_on_other_ranks_repeat_and_miss_nothing(local):
    state, seen = None, []
    for world_size, batch_size, same_bucket, steps in [
        (2, 8, False, 3),
        (3, 5, True, 2),
        (1, 7, False, 4),
        (4, 3, False, None),
    ]:
        states = []
        for rank in range(world_size):
            layout = {"rank": rank, "world_size": world_size, "batch_size": batch_size, "same_bucket": same_bucket}
            loader = Loader(dataset(local, **layout))
            if state:
                loader.load_state_dict(state)
            seen += ids(islice(loader, steps))
            states.append(json.dumps(loader.state_dict()))
        (state,) = map(json.loads, set(states))
    assert sorted(seen) == sorted(all_ids(local.select()))


def test_a_resume_after_compacting_stays_on_the_saved_version(tmp_path, cli):
    for name, first in (("b", 0), ("a", 12)):
        packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / name, 12, first=first))
    lake = packlake.open(tmp_path / "lake")
    last = lake.sql("SELECT arg_max(source, media.pack) FROM samples").item()
    sql = f"FROM samples ORDER BY source != '{last}', id"  # compact joins packs in the order of their random names
    loader = Loader(dataset(lake, sql, batch_size=4))
    next(iter(loader))
    cli("compact", tmp_path / "lake")
    resumed = Loader(dataset(packlake.open(tmp_path / "lake"), sql, batch_size=4))
    with pytest.warns(UserWarning, match="continues on version"):
        resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(loader)


def test_what_does_not_fit_is_refused(local):
    with pytest.raises(PacklakeError, match='True, False or "blocks", not'):
        dataset(local, shuffle="block")
    loader = Loader(dataset(local))
    next(iter(loader))
    state, (leg,) = loader.state_dict(), loader.state_dict()["legs"]
    with pytest.raises(PacklakeError, match="shuffle is True here and 'blocks' in the saved state"):
        Loader(dataset(local, shuffle=True)).load_state_dict(state)
    with pytest.raises(PacklakeError, match="form other blocks"):
        Loader(dataset(local, media=None)).load_state_dict(state)
    for wrong in ({"legs": [leg | {"world_size": 0}]}, {"legs": [leg | {"batch_sizes": [8]}]}, {"legs": [3]}):
        with pytest.raises(PacklakeError, match="what state_dict"):
            loader.load_state_dict(state | wrong)
    other = Loader(dataset(local, seed=1), epochs=2, on_change="next_epoch")
    with pytest.warns(UserWarning, match="starts epoch 1 afresh"):
        other.load_state_dict(state)
    assert {batch["position"]["epoch"] for batch in other} == {1}


def test_a_damaged_sample_gets_a_stand_in(stored, s3_url, s3_options, tmp_path):
    damage(shutil.copytree(stored[1], tmp_path / "lake"), "in/007.jpg")
    servers.upload(tmp_path / "lake", s3_url, s3_options)
    batches = list(Loader(dataset(packlake.open(s3_url, storage_options=s3_options), "n < 40")))
    assert sum(batch["failed"].sum() for batch in batches) == 1 and "in/007.jpg" not in ids(batches)


def test_an_outage_is_an_error_and_the_pass_goes_on_after_it(local, remote, s3_proxy, monkeypatch):
    loader = Loader(dataset(remote))
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0.1)
    s3_proxy.fault = lambda method, path: "short" if "/packs/" in path else None
    with pytest.raises(StorageFailure) as kept:  # its traceback keeps the failed requests alive
        next(iter(loader))
    s3_proxy.reset()
    assert plain(list(loader)) == plain(list(dataset(local))) and kept


def test_what_is_held_is_bounded_and_goes_with_the_pass(local, remote, monkeypatch):
    def held_bytes():
        holders = (reference() for alive in held._alive.values() for reference in list(alive.values()))
        return sum(holder.held_bytes for holder in holders if holder)

    gc.collect()
    threads_before, whole = set(threading.enumerate()), local.sql("SELECT sum(bytes)::BIGINT FROM samples").item()
    amounts = [held_bytes() for _ in Loader(dataset(remote))]
    assert 0 < max(amounts) < 0.75 * whole and not amounts[-1]
    for _ in Loader(dataset(remote)):
        break
    assert not held_bytes()
    for thread in set(threading.enumerate()) - threads_before:
        if thread.name.startswith("packlake"):
            thread.join(60)
            assert not thread.is_alive()
    monkeypatch.setattr(held, "MOST_HELD_BYTES", whole // 10)
    assert max(held_bytes() for _ in islice(Loader(dataset(remote)), 3)) <= whole // 10


def test_explain_and_stats_say_when_blocks_would_pay(local, remote, s3_proxy, monkeypatch):
    monkeypatch.setattr(requests, "_LEAST_REQUESTS", 20)
    found = dataset(remote, shuffle=True).explain()
    assert (found.requests, found.requests_in_blocks) == (COUNT, COUNT / PER_BLOCK) and not s3_proxy.media_gets()
    assert 'shuffle="blocks" would pay' in found.advice and found.advice in repr(found)
    assert cached(remote.select(), size=16).explain().advice
    for made in (dataset(remote, "n % 3 = 0", shuffle=True), dataset(remote), dataset(remote, shuffle=False)):
        assert made.explain().advice is None and "Requests to object storage" in repr(made.explain())
    assert "equests" not in repr(dataset(local, shuffle=True).explain())
    for lake in (local, remote):
        loader = Loader(dataset(lake, "n < 40", shuffle=True))
        assert loader.stats()["advice"] is None
        list(loader)
        assert loader.stats()["waiting_on"] and bool(loader.stats()["advice"]) == (lake is remote)
