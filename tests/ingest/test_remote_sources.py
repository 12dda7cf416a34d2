"""Sources on a server or a failing disk: few requests, and never a sample blamed for an outage."""

import errno
import io
import json
import os
import random
from contextlib import closing
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import counts, write
from lake import servers
from layout_fixtures import archive, jpeg, png, samples_of

import packlake
from packlake._errors import BadSample, StorageFailure
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File
from packlake._lake.local import retry
from packlake._lake.remote import streams
from packlake._lake.store.storage import locate

SAMPLES = {f"{n:03}.{kind}": data for n in range(30) for kind, data in (("jpg", jpeg(n)), ("txt", f"caption {n}"))}


def parquet(count):
    file = io.BytesIO()
    rows = [{"key": f"k{n}", "image": jpeg(n), "caption": f"caption {n}"} for n in range(count)]
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


def few(count):
    return dict(list(SAMPLES.items())[: 2 * count])


LAYOUTS = {
    "folder": lambda: {"sub/000.jpg": jpeg(0), "sub/000.txt": b"caption"},
    "manifest": lambda: {"000.jpg": jpeg(0), "metadata.csv": b"file_name,text\n000.jpg,caption\n"},
    "tar": lambda: {"0.tar": archive(few(2))},
    "zip": lambda: {"0.zip": archive(few(2), "zip")},
    "parquet": lambda: {"0.parquet": parquet(2)},
}


@pytest.fixture
def options(s3_options):
    """Without boto's own repeat, whose pause is up to a second."""
    return s3_options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


@pytest.fixture
def upload(s3_url, s3_proxy, options):
    """Puts files in a folder of the bucket, and returns its URL."""

    def upload(files, folder="in"):
        filesystem, top = locate(f"{s3_url}/{folder}", options)
        for name, data in files.items():
            filesystem.pipe_file(f"{top}/{name}", data.encode() if isinstance(data, str) else data)
        s3_proxy.reset()
        return f"{s3_url}/{folder}"

    return upload


def downloads(proxy):
    """The number of requests that were no listings, and the bytes that they brought."""
    paths = [path for _, path in proxy.requests if "list-type" not in path]
    return len(paths), sum(proxy.sent_bytes[path] for path in set(paths))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whichever_request_fails_no_sample_is_blamed(layout, upload, s3_proxy, options, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(retry, "sleep", lambda seconds: None)
    files, runs = LAYOUTS[layout](), count()
    expected, url = samples_of(write(tmp_path / "in", files))[0], upload(files)

    def read(fault, is_due):
        turns = count()
        s3_proxy.reset()
        s3_proxy.fault = lambda method, path: fault if is_due(next(turns)) else None
        monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / f"cache-{next(runs)}"))
        found, report = samples_of(url, storage_options=options)
        assert (found, report.rejected) == (expected, [])

    read("500", lambda turn: s3_proxy.requests.count(s3_proxy.requests[turn]) <= 2)
    read(None, bool)
    for turn, (_, path) in enumerate(s3_proxy.requests):
        if layout == "folder" or path.endswith(tuple(files)):  # the requests before those are the same for all
            with pytest.raises(StorageFailure, match="refused"):
                read("403", turn.__eq__)


def test_expired_credentials_end_an_ingest_and_prune_nothing(upload, s3_proxy, options, tmp_path):
    url, lake = upload(few(2)), tmp_path / "lake"
    packlake.ingest(lake, url, storage_options=options)
    upload(few(4))
    s3_proxy.fault = lambda method, path: "expired" if path.endswith("002.jpg") else None
    with pytest.raises(StorageFailure, match=r"002\.jpg was refused"):
        packlake.ingest(lake, url, storage_options=options, prune=True)
    assert len(packlake.open(lake).select()) == 2


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_an_archive_is_downloaded_once(kind, upload, s3_proxy, options, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 4096)
    data, lake = archive(SAMPLES, kind), tmp_path / "lake"
    url = upload({f"0.{kind}": data})
    assert counts(packlake.ingest(lake, url, storage_options=options)) == (30, 0, 0)
    requests, size = downloads(s3_proxy)
    assert requests <= 12 and len(data) <= size <= len(data) + 1000
    assert packlake.open(lake).read("in/017") == SAMPLES["017.jpg"]

    s3_proxy.reset()
    assert counts(packlake.ingest(lake, url, storage_options=options)) == (0, 0, 30)
    assert downloads(s3_proxy)[1] <= (4 * 4096 if kind == "zip" else 1000)  # a zip's table of contents is read

    upload({f"0.{kind}": archive({"000.jpg": jpeg(99)} | dict(list(SAMPLES.items())[1:]), kind)})
    assert counts(packlake.ingest(lake, url, storage_options=options)) == (0, 1, 29)
    assert packlake.open(lake).read("in/000") == jpeg(99)


def test_a_remembered_listing_gives_the_same_samples_and_damage(upload, options):
    cut = archive({f"{name}.jpg": jpeg(7) for name in "abc"})
    url = upload({"0.tar.gz": archive(few(2), "tar.gz"), "1.tar": cut[: cut.index(b"c.jpg") + 100]})
    first, second = (samples_of(url, storage_options=options) for _ in range(2))
    assert first[0] == second[0] and first[0]["001"]["media"] == jpeg(1) and first[0]["a"]["media"] == jpeg(7)
    assert first[1].rejected == second[1].rejected != []


def test_a_manifest_beside_a_tar_reads_it_in_few_requests(upload, s3_proxy, options):
    names = random.Random(0).sample([name for name in SAMPLES if name.endswith("jpg")], 30)
    rows = "".join(json.dumps({"path": name, "caption": name}) + "\n" for name in names)
    url = upload({"0.tar": archive({name: SAMPLES[name] for name in sorted(names)}), "list.jsonl": rows})
    found, _ = samples_of(f"{url}/list.jsonl", storage_options=options)
    assert {key: sample["media"] for key, sample in found.items()} == {name: SAMPLES[name] for name in names}
    assert sum(path.endswith("0.tar") for method, path in s3_proxy.requests if method == "GET") <= 2


def test_a_manifest_is_downloaded_to_be_examined_and_to_be_read(upload, s3_proxy, options):
    url = upload(LAYOUTS["manifest"]())
    assert list(samples_of(url, storage_options=options)[0]) == ["000.jpg"]
    assert sum(path.endswith(".csv") for method, path in s3_proxy.requests if method == "GET") == 2


def test_a_tar_that_is_replaced_during_a_run_is_never_read_at_its_old_offsets(upload, options):
    tars = [archive(members) for members in ({"a.txt": "one", "b.txt": "two"}, {"b.txt": "two", "a.txt": "one"})]
    file = File.at(*locate(upload({"0.tar": tars[0]}) + "/0.tar", options))
    with closing(Archive(file)) as before:
        member = before.find(f"{file.path}/a.txt")
    upload({"0.tar": tars[1]})
    with pytest.raises(BadSample, match="was replaced"):
        member.read(100)
    with closing(Archive(file)) as after:
        assert after.find(member.path).read(100) == b"one"


def test_a_loose_file_takes_one_request_and_a_rerun_none(upload, s3_proxy, options, tmp_path):
    masks = upload({f"{n:03}.png": png(n) for n in range(3)}, "masks")
    url = upload(few(3))
    for expected, requests in (((3, 0, 0), 9), ((0, 0, 3), 0)):
        s3_proxy.reset()
        report = packlake.ingest(tmp_path / "lake", url, attach={"mask": masks}, storage_options=options)
        assert counts(report) == expected
        assert sum(path.endswith((".jpg", ".txt", ".png")) for _, path in s3_proxy.requests) == requests


@pytest.mark.parametrize("call", ["stat", "open", "scandir"])
@pytest.mark.parametrize("source", ["in", "i*/mo*/*"])
def test_a_failing_mount_is_waited_for_and_then_ends_the_run(call, source, tmp_path, monkeypatch):
    write(tmp_path / "in/mount", {"a.jpg": 1, "a.txt": "caption"})
    expected, real, turns = samples_of(tmp_path / source)[0], getattr(os, call), count()

    def failing(path, *arguments, **options):
        if "in/mount" in str(path) and is_down():
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, call, failing)
    monkeypatch.setattr(retry, "sleep", lambda seconds: None)
    monkeypatch.setattr(retry, "_outages", {})
    is_down = lambda: next(turns) % 3 == 0  # noqa: E731
    found, report = samples_of(tmp_path / source)
    assert (found, report.rejected) == (expected, []) and next(turns)
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    is_down = lambda: True  # noqa: E731
    with pytest.raises(StorageFailure, match="Stale"):
        samples_of(tmp_path / source)
    is_down = lambda: False  # noqa: E731


@pytest.mark.parametrize("is_on_the_web", [False, True])
def test_a_token_in_an_address_reaches_neither_the_report_nor_the_lake(tmp_path, cli, is_on_the_web):
    query = "?token=hunter2.a/hunter2.b"
    with servers.web_folder(tmp_path) as port:
        site = f"http://me:hunter2@127.0.0.1:{port}"
        rows = "".join(json.dumps({"path": f"{site}/{name}.jpg{query}"}) + "\n" for name in ("sound", "bad", "gone"))
        write(tmp_path, {"sound.jpg": 1, "bad.jpg": b"junk", "list.jsonl": rows})
        source = f"{site}/list.jsonl{query}" if is_on_the_web else tmp_path / "list.jsonl"
        said = cli("ingest", tmp_path / "lake", source, "--json").stdout
        refusal = cli("ingest", tmp_path / "lake", f"{site}/sound.jpg{query}", code=1).output
    assert len(json.loads(said)["rejected"]) == 2 and "bad.jpg" in said and "has a query" in refusal
    (row,) = pq.read_table(tmp_path / "lake/index").to_pylist()
    assert row["source"] == "list" and row["key"].endswith("sound.jpg")
    assert "hunter2" not in f"{said} {refusal} {row}".lower()
