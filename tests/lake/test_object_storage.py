import itertools
import json
import logging
import os
import pickle
import shutil
import threading
import traceback
from pathlib import Path

import pytest
import torch
from fixtures import AWKWARD, ROOT, column, counts, photo_folder, run_python, write
from lake import servers

import packlake
from packlake import PacklakeError
from packlake._derive.shrink import shrink
from packlake._lake.local import retry
from packlake._lake.store import blobs
from packlake._lake.store.storage import Storage


@pytest.fixture(scope="module")
def stored(s3_port, tmp_path_factory):
    """The URL of a lake of 24 photos, and the same lake in a folder."""
    folder = tmp_path_factory.mktemp("stored")
    photo_folder(folder / "in", 24)
    packlake.ingest("s3://bucket/stored", folder / "in", storage_options=servers.options_for(s3_port))
    packlake.ingest(folder / "lake", folder / "in")
    return "s3://bucket/stored", packlake.open(folder / "lake")


def loader(lake, **options):
    return packlake.Loader(packlake.Dataset(lake.select(), **{"batch_size": 4, "size": 32} | options))


def epoch(lake, **options):
    return [
        (b["id"], b["caption"], b["failed"].tolist(), b["pixels"].numpy().tobytes()) for b in loader(lake, **options)
    ]


def test_every_command_with_the_usual_variables(cli, s3_url, s3_options, tmp_path, monkeypatch):
    for name, option in (("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret"), ("ENDPOINT_URL", "endpoint_url")):
        monkeypatch.setenv(f"AWS_{name}", s3_options[option])
    cli("ingest", s3_url, photo_folder(tmp_path / "a", 3))
    cli("ingest", s3_url, photo_folder(tmp_path / "b", 2, first=3))
    cli("tag", s3_url, "all")
    cli("annotate", s3_url, "--set", "twice=2 * n")
    cli("delete", s3_url, "--where", "twice = 2", "--yes")
    assert "1 removed, 4 changed" in cli("diff", s3_url, "all").stdout
    assert "2 packs became 1" in cli("compact", s3_url).stdout
    cli("restore", s3_url, "all")
    assert json.loads(cli("query", s3_url, "SELECT sum(n) AS n FROM samples", "--format", "json").stdout) == [{"n": 10}]
    assert "Removed" in cli("vacuum", s3_url, "--keep-days", 0, "--yes").stdout
    assert len(Storage.at(s3_url).files("packs")) == 2 and "all are sound" in cli("verify", s3_url).stdout
    assert "vacuum" in cli("history", s3_url).stdout and "5 samples" in cli("info", s3_url, "--version", "all").stdout
    assert packlake.open(s3_url).read("a/001.jpg") == (tmp_path / "a/001.jpg").read_bytes()


def test_linked_shards_copies_and_exports_in_a_bucket(s3_url, s3_options, tmp_path):
    local = packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "in", 4, sizes=[(400, 300)]))
    packlake.export(packlake.open(tmp_path / "lake"), f"{s3_url}-shards", to="webdataset", storage_options=s3_options)
    report = packlake.ingest(s3_url, f"{s3_url}-shards/in", link=True, storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options)
    assert (report.added, report.rejected) == (local.added, []) and not lake._storage.files("packs")
    assert sorted(map(lake.read, column(lake, "id").values())) == sorted(
        map(Path.read_bytes, tmp_path.glob("in/*.jpg"))
    )
    assert shrink(lake._storage, size=64, name="small", quality=90, threads=1).made == 4
    assert [failed for _, _, failed, _ in epoch(lake, media="small")] == [[False] * 4]


def test_a_break_ends_the_fetching_threads(stored, s3_options):
    for _ in loader(packlake.open(stored[0], storage_options=s3_options)):
        fetching = [thread for thread in threading.enumerate() if thread.name.startswith("packlake-fetch")]
        break
    for thread in fetching:
        thread.join(60)
    assert fetching and not any(thread.is_alive() for thread in fetching)


def test_neighbours_are_fetched_together(stored, s3_proxy, s3_options):
    s3_proxy.delay_seconds = 0.01
    lake = packlake.open(stored[0], storage_options=s3_options)
    assert epoch(lake) == epoch(stored[1]) and 0 < s3_proxy.media_gets() <= 6 * len(lake._storage.files("packs"))


@pytest.mark.parametrize("fault", [*servers.FAULTS, "garbled"])
def test_failing_requests_change_no_batch(stored, s3_proxy, s3_options, fault):
    lake, turns = packlake.open(stored[0], storage_options=s3_options), itertools.count()
    failing = 1 if fault == "garbled" else 3  # a blob that is wrong time after time counts as damaged
    s3_proxy.fault = lambda method, path: fault if "/packs/" in path and next(turns) < failing else None
    assert epoch(lake) == epoch(stored[1]) and next(turns) > failing


def test_an_outage_is_an_error_and_no_stand_in(stored, s3_proxy, s3_options, monkeypatch):
    lake = packlake.open(stored[0], storage_options=s3_options)
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0.1)
    s3_proxy.fault = lambda method, path: "short" if "/packs/" in path else None
    with pytest.raises(PacklakeError, match="bytes came for a range"):
        epoch(lake, batch_size=24)


def test_a_commit_whose_reply_is_lost_counts_once(s3_url, s3_proxy, s3_options, tmp_path):
    seen = set()

    def once(method, path):
        first = method == "PUT" and path not in seen
        seen.add(path)
        return "reset" if first else None

    s3_proxy.fault = once
    assert counts(packlake.ingest(s3_url, photo_folder(tmp_path / "in", 2), storage_options=s3_options)) == (2, 0, 0)
    lake = packlake.open(s3_url, storage_options=s3_options)
    lake.annotate(set={"n": "n + 10"})
    assert sorted(column(lake, "n").values()) == [10, 11]


def test_a_server_without_conditional_writes_is_refused(s3_url, s3_proxy, s3_options, tmp_path):
    s3_proxy.fault = lambda method, path: "unconditional"
    with pytest.raises(PacklakeError, match=r"cannot commit safely.*If-None-Match"):
        packlake.ingest(s3_url, write(tmp_path / "in", {"a.jpg": 1}), storage_options=s3_options)
    assert not Storage.at(s3_url, s3_options).files("")


def test_missing_short_and_overwritten_packs_are_healed(s3_url, s3_options, tmp_path):
    storage, sources = (
        Storage.at(s3_url, s3_options),
        [write(tmp_path / f"s{n}", {"a.jpg": n, "a.txt": "x"}) for n in range(3)],
    )
    for source in sources:
        packlake.ingest(s3_url, source, storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options, cache_size="1MB")
    epoch(lake)  # the cache has sound copies, which must not hide the damage
    gone, short, wrong = lake.sql("SELECT media.pack FROM samples ORDER BY id")["pack"]
    storage.delete(gone)
    storage.filesystem.pipe_file(storage.path(short), b"PAR1")
    storage.filesystem.pipe_file(storage.path(wrong), storage.read(wrong)[::-1])
    assert [one.reason.split()[-1] for one in lake.verify().damaged] == ["missing", "says", "checksum"]
    assert counts(packlake.ingest(s3_url, sources, storage_options=s3_options)) == (0, 3, 0)
    assert not lake.verify().damaged


def test_a_second_epoch_comes_from_the_cache(stored, s3_proxy, s3_options):
    lake = packlake.open(stored[0], storage_options=s3_options, cache_size="1MB")
    assert epoch(lake) == epoch(stored[1]) and s3_proxy.media_gets()
    s3_proxy.requests.clear()
    assert epoch(lake, seed=1) == epoch(stored[1], seed=1) and not s3_proxy.media_gets()


def test_a_cache_smaller_than_a_pack(stored, s3_options, tmp_path):
    lake = packlake.open(stored[0], storage_options=s3_options, cache_size=8000)
    assert epoch(lake) == epoch(lake) == epoch(stored[1])
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.range")) <= 8000


@pytest.mark.parametrize(("cache_size", "block"), [(None, 1 << 20), ("1MB", 1 << 20), ("1MB", 1000)])
def test_video(s3_url, s3_proxy, s3_options, tmp_path, monkeypatch, cache_size, block):
    monkeypatch.setattr(blobs, "_BLOCK_BYTES", block)
    write(tmp_path / "in", {"exactly_89_frames.txt": "clip"})
    shutil.copy(AWKWARD / "videos/exactly_89_frames.mp4", tmp_path / "in")
    for lake in (s3_url, tmp_path / "lake"):
        packlake.ingest(lake, tmp_path / "in", storage_options=s3_options)
    remote = packlake.open(s3_url, storage_options=s3_options, cache_size=cache_size)
    for _ in range(2):
        s3_proxy.requests.clear()
        assert epoch(remote, clips=packlake.Clips(9)) == epoch(
            packlake.open(tmp_path / "lake"), clips=packlake.Clips(9)
        )
    assert bool(s3_proxy.media_gets()) == (cache_size is None)


def test_forked_and_spawned_workers(stored, s3_options, tmp_path):
    script = """
import json, multiprocessing, sys, packlake
from packlake._lake.store.blobs import read_blob, will_read

def read(lake, locators):
    will_read(lake._storage, locators)
    print(sum(len(read_blob(lake._storage, one)) for one in locators), flush=True)

if __name__ == "__main__":
    lake = packlake.open(sys.argv[1], storage_options=json.loads(sys.argv[2]))
    locators = lake._query("SELECT media FROM samples")["media"].to_pylist()
    read(lake, locators)
    for method in ("fork", "spawn"):
        will_read(lake._storage, locators)
        child = multiprocessing.get_context(method).Process(target=read, args=(lake, locators))
        child.start()
        child.join()
"""
    path = write(tmp_path, {"workers.py": script}) / "workers.py"
    output = run_python(path, stored[0], json.dumps(s3_options), env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert output.split() == 3 * [str(stored[1].sql("SELECT sum(bytes)::BIGINT FROM samples").item())]


def test_secrets_stay_out_of_everything(s3_url, s3_proxy, s3_options, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    report = packlake.ingest(s3_url, photo_folder(tmp_path / "in", 4), storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options, cache_size="1MB")
    running = loader(lake)
    batch = next(iter(running))
    torch.save((running.state_dict(), batch["position"]), tmp_path / "cache/checkpoint")
    storage = lake._storage
    texts = [repr(one) for one in (report, lake, lake.select(), lake._snapshot, storage, running.dataset)]
    texts += [storage.read(name).decode("latin-1") for name in storage.files("")]
    texts += [f"{path} {path.read_bytes()}" for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    uncached = packlake.open(s3_url, storage_options=s3_options)
    for denied, action in (
        ("/packs/", lambda: uncached.read("in/000.jpg")),
        ("/_delta_log/", lambda: packlake.open(s3_url, storage_options=s3_options)),
        ("_last_checkpoint", lambda: packlake.open(s3_url, storage_options=s3_options)),
        ("/part-", lambda: lake.delete("n = 1")),
        ("", lambda: packlake.open(f"s3://{servers.KEY}:{servers.SECRET}@bucket/lake")),
    ):
        s3_proxy.fault = lambda method, path, denied=denied: "403" if denied in path else None
        with pytest.raises(PacklakeError) as caught:
            action()
        texts.append("".join(traceback.format_exception(caught.value)))
    assert not [text for text in (*texts, caplog.text) if servers.SECRET in text or servers.KEY in text]
    s3_proxy.fault = lambda method, path: None
    assert pickle.loads(pickle.dumps(uncached)).read("in/000.jpg") == (tmp_path / "in/000.jpg").read_bytes()


def test_the_debug_log_of_a_users_own_requests_is_left_alone(s3_options, caplog):
    caplog.set_level(logging.DEBUG)
    Storage.at("s3://bucket/lake", s3_options).filesystem.client.ls("bucket")
    assert servers.KEY in caplog.text


def test_unfinished_uploads_are_aborted_if_they_are_ours(s3_url, s3_proxy, s3_options, tmp_path):
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 1), storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options)
    client, top, pack = lake._storage.filesystem.client, s3_url.split("/", 3)[3], f"packs/aa/{32 * 'a'}.parquet"
    others = {f"{top}/packs/notes.zip", f"{top}2/{pack}", f"{top}-out/big.zip"}
    ours = {f"{top}/{pack}", f"{top}-out/.packlake-drafts/killed/0.tar"}
    for key in others | ours:
        client.call_s3("create_multipart_upload", Bucket="bucket", Key=key)

    def unfinished():
        return {upload["Key"] for upload in client.list_multipart_uploads("bucket") if top in upload["Key"]}

    lake.vacuum(keep_days=0, dry_run=True)
    lake.vacuum(keep_days=30_000)  # the test server dates every upload to 2010
    s3_proxy.fault = lambda method, path: "403" if "uploads" in path else None
    lake.vacuum(keep_days=0)
    s3_proxy.reset()
    assert unfinished() == others | ours
    lake.vacuum(keep_days=0)
    packlake.export(lake, f"{s3_url}-out", to="webdataset", storage_options=s3_options)
    assert unfinished() == others


def test_credentials_that_a_server_quotes_are_cut_out():
    reply = "GET https://me:pw@host/a?X-Amz-Signature=abc failed: <Code>Expired</Code><Token-0>from a role</Token-0>"
    assert Storage("s3://bucket").redact(reply) == "GET https://host/a failed: <Code>Expired</Code>"


def test_either_spelling_of_the_options(stored, s3_options):
    endpoint = s3_options["endpoint_url"]
    for spelled in (
        {"AWS_ACCESS_KEY_ID": "a", "aws_secret_access_key": "b", "aws_endpoint": endpoint, "aws_allow_http": "true"},
        {"key": "a", "secret": "b", "client_kwargs": {"endpoint_url": endpoint, "region_name": "us-east-1"}},
    ):
        assert len(packlake.open(stored[0], storage_options=spelled).select()) == 24
    with pytest.raises(PacklakeError, match='Did you mean "secret"'):
        packlake.open(stored[0], storage_options=s3_options | {"secrets": "x"})
    with pytest.raises(PacklakeError, match="no lake"):
        packlake.open("s3://bucket/none", storage_options=s3_options)


@pytest.mark.parametrize("bad", ["s3://bucket/a b", "s3://bucket/a%20b", "s3://bucket//a", "s3://", "ftp://host/a"])
def test_urls_that_cannot_be_a_lake(bad):
    with pytest.raises(PacklakeError, match=r"misreads|cannot be kept"):
        Storage.at(bad)
