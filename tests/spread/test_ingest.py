"""Ingest on a cluster against the same ingest in one process."""

import pickle
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import AWKWARD, counts, damage, photo_folder, write
from layout_fixtures import archive, blob, jpeg, npy, png

import packlake
from packlake._ingest import ingest as ingest_module
from packlake._ingest import on_ray
from packlake._ingest.commit.writer import LakeWriter
from packlake._lake.store.storage import locate

pytestmark = pytest.mark.xdist_group("ray")


def members(first, caption="shard"):
    found = {
        f"{n}.{ending}": data for n in range(first, first + 5) for ending, data in (("jpg", jpeg(n)), ("txt", caption))
    }
    extra = {"mask.png": png(first), "refs.0.png": png(first + 1), "refs.1.png": png(first + 2)}
    extra |= {"latent.npy": npy(np.arange(first)), "json": {"seed": first}, "pkl": b"never opened"}
    return found | {f"{first}.{ending}": data for ending, data in extra.items()} | {f"bad{first}.jpg": b"<html>"}


def every_layout(folder):
    """With bad files, repeated ids and equal bytes."""
    photo_folder(folder / "loose", 24)
    video = (AWKWARD / "videos/bt709.mp4").read_bytes()
    write(folder / "loose", {"twin.jpg": (folder / "loose/000.jpg").read_bytes(), "clip.mp4": video, "cut.jpg": b""})
    write(folder / "loose", {"alone.txt": "no picture", "000.json": {"exif": {"iso": 100}}, "001.txt": b"caf\xe9 noir"})
    shards = {f"{n}.{kind}": archive(members(n), kind) for n, kind in ((100, "tar"), (110, "tar.gz"), (120, "zip"))}
    again = {"twice.zip": archive({"100.jpg": jpeg(99), "copy.jpg": jpeg(110), "lone.txt": "no picture"}, "zip")}
    write(folder / "shards", shards | again)
    write(folder / "damaged", {"cut.tar": archive(members(130))[:9000], "not.parquet": b"no table"})
    rows = [{"image": jpeg(n), "refs": [png(n), png(n + 1)], "text": f"row {n}", "id": n} for n in range(140, 146)]
    (folder / "tables").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "tables/train-00000-of-00001.parquet")
    write(folder, {"listed/a.jpg": 150, "listed.csv": "path,caption\nlisted/a.jpg,listed\nlisted/gone.jpg,gone\n"})
    ranges = {"path": "long.mp4", "clips": [[0, 1], [1, 2.5], [2, 99]], "caption": ["one", "two", "outside"]}
    write(folder, {"cuts.jsonl": ranges, "long.mp4": (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()})
    write(folder / "depth", {"003.png": 160, "111.png": 161})
    return [folder / name for name in ("loose", "shards", "damaged", "tables", "listed.csv", "cuts.jsonl")]


def content(path):
    """All of each row, with the bytes in place of the locators; and how many blobs are stored."""
    lake, places = packlake.open(path), set()

    def resolved(value):
        if isinstance(value, dict) and "pack" in value:
            places.add((value["pack"], value["offset"]))
            return value | {"pack": None, "offset": None, "bytes": blob(lake, value)}
        return list(map(resolved, value)) if isinstance(value, list) else value

    table = lake.sql("SELECT * FROM samples ORDER BY id")
    return (
        dict(table.schema),  # the order of the columns follows that of the commits
        [{name: resolved(value) for name, value in row.items()} for row in table.to_dicts()],
        len(places),
    )


def both(folder, sources, ray, **options):
    """The report of the cluster, once it has been compared."""
    reports = [packlake.ingest(folder / "here", sources, **options)]
    reports.append(packlake.ingest(folder / "there", sources, ray=ray, **options))
    here, there = ({k: sorted(v) if isinstance(v, list) else v for k, v in asdict(one).items()} for one in reports)
    assert here | {"version": 0} == there | {"version": 0}
    assert content(folder / "here") == content(folder / "there")
    assert not packlake.open(folder / "there").verify().damaged
    return reports[1]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(on_ray, "_FIRST_TASK_BYTES", 4 * on_ray._LEAST_ITEM_BYTES)


@pytest.fixture
def wire(monkeypatch):
    """In place of a cluster: one worker in this process, three tasks ahead. Holds all that was sent either way."""
    sent = []

    def across(value):
        sent.append(pickle.dumps(value))
        return pickle.loads(sent[-1])

    @contextmanager
    def workers(start, *_):
        def run(tasks):
            tasks = iter(tasks)
            while some := [across(task) for task in islice(tasks, 3)]:
                yield from [across(work(task)) for task in some]

        work = across(start)()
        yield run

    monkeypatch.setattr(ingest_module, "workers", workers)
    return sent


def test_every_layout_on_two_nodes_with_a_worker_killed(tmp_path, address, kill_at_task):
    killed = kill_at_task(6)
    report = both(tmp_path, every_layout(tmp_path), address, attach={"depth": tmp_path / "depth"})
    assert killed and report.added > 45 and len(report.rejected) > 5
    assert len(list((tmp_path / "there/packs").rglob("*.parquet"))) > 4


def test_a_source_that_the_workers_do_not_see_is_an_error(tmp_path, address, monkeypatch, cli):
    monkeypatch.chdir(photo_folder(tmp_path / "in", 3))
    result = cli("ingest", tmp_path / "lake", "/proc/self/cwd", "--ray", address, code=1)
    assert f"A Ray worker does not find {tmp_path}/in/000.jpg as this machine does" in result.output
    assert len(packlake.open(tmp_path / "lake").select()) == 0


def test_reruns_follow_changes_and_store_nothing_twice(tmp_path, wire):
    sources = every_layout(tmp_path)
    first = both(tmp_path, sources, "auto")
    assert counts(both(tmp_path, sources, "auto")) == (0, 0, first.added)
    packs = set((tmp_path / "there/packs").rglob("*.parquet"))
    write(tmp_path, {"loose/002.txt": "edited", "shards/120.zip": archive(members(120, "edited"), "zip")})
    for gone in ("loose/005.jpg", "damaged/cut.tar"):
        (tmp_path / gone).unlink()
    for lake in ("here", "there"):
        packlake.open(tmp_path / lake).delete("id = 'shards/111'")
    report = both(tmp_path, sources, "auto", prune=True)
    assert (report.updated, report.pruned, report.deleted) == (6, 1, 1) and report.missing > 1
    assert set((tmp_path / "there/packs").rglob("*.parquet")) == packs
    for lake in ("here", "there"):
        damage(tmp_path / lake, "tables/141")
    assert "Healed 1 damaged sample." in both(tmp_path, sources, "auto").notes


def test_the_media_of_files_and_shards_does_not_pass_through_the_driver(tmp_path, wire, monkeypatch):
    monkeypatch.setattr(on_ray, "_PIECE_BYTES", 1)
    assert both(tmp_path, every_layout(tmp_path), "auto").added == 52
    assert not any(signature in message for message in wire for signature in (b"JFIF", b"IHDR"))


def test_shards_in_a_bucket(tmp_path, wire, s3_url, s3_options):
    filesystem, top = locate(s3_url, s3_options)
    for first, kind in ((100, "tar"), (110, "tar.gz"), (120, "zip")):
        filesystem.pipe_file(f"{top}/{first}.{kind}", archive(members(first), kind))
    assert both(tmp_path, s3_url, "auto", storage_options=s3_options).added == 15
    assert not any(b"JFIF" in message for message in wire)


def test_samples_from_python_and_linked_files(tmp_path, wire):
    rows = [{"image": jpeg(n % 7), "key": n, "latent": np.full(3, n)} for n in range(20)]
    assert both(tmp_path, rows, "auto", source="rows").added == 20
    assert both(tmp_path, every_layout(tmp_path), "auto", link=True).added > 30


def test_packs_that_a_vacuum_takes_are_written_again(tmp_path, wire, monkeypatch):
    real, removed = LakeWriter.adopt, []

    def adopt(writer, part):
        if not removed and part.rows[0].item.source.name == "shards":
            removed.extend(packlake.open(tmp_path / "there").vacuum(keep_days=0).files)
        real(writer, part)

    monkeypatch.setattr(LakeWriter, "adopt", adopt)
    sources = every_layout(tmp_path)
    both(tmp_path, sources, "auto")
    assert len(removed) > 3


def test_a_shard_that_changes_between_listing_and_packing_is_rejected(tmp_path, wire, monkeypatch):
    real = on_ray._tasks

    def tasks(wanted):
        found = list(real(wanted))
        write(tmp_path, {"in/a.zip": archive({"1.npy": npy(np.ones(3)), "1.txt": "all ones"}, "zip")})
        return found

    write(tmp_path, {"in/a.zip": archive({"1.npy": npy(np.zeros(3)), "1.txt": "zeros"}, "zip")})
    monkeypatch.setattr(on_ray, "_tasks", tasks)
    report = packlake.ingest(tmp_path / "lake", tmp_path / "in", ray="auto")
    assert not report.added and "changed during the ingest" in report.rejected[0].reason


def test_workers_get_the_secrets_for_a_lake_and_its_sources(s3_url, s3_options, address):
    filesystem, top = locate(f"{s3_url}-in", s3_options)
    filesystem.pipe_file(f"{top}/a/a.jpg", jpeg(1))
    filesystem.pipe_file(f"{top}/b/b.tar", archive({"b.jpg": jpeg(2)}))
    report = packlake.ingest(s3_url, f"{s3_url}-in", source="in", storage_options=s3_options, ray=address)
    lake = packlake.open(s3_url, storage_options=s3_options)
    assert counts(report) == (2, 0, 0) and [lake.read("in/a/a.jpg"), lake.read("in/b/b")] == [jpeg(1), jpeg(2)]
