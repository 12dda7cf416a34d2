import os
import signal
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from batches import plain, rows
from fixtures import damage, encoded, lake_of, photo_lake, picture

from packlake import Buckets, Dataset, Loader, PacklakeError
from packlake._lake.local import retry
from packlake._load.stages.faults import FailedSample, FaultCount, FaultPolicy


def test_a_corrupt_sample_is_replaced_marked_and_logged_once(tmp_path, caplog):
    lake = photo_lake(tmp_path, 15)
    options = {"size": Buckets(32), "batch_size": 2}
    sound = list(Loader(Dataset(lake.select(), **options), epochs=2))
    pixels = {batch["id"][place]: batch["pixels"][place] for batch, place in rows(sound)}
    damage(tmp_path / "lake", "photos/003.jpg")
    batches = list(Loader(Dataset(lake.select(), **options), epochs=2))
    for (before, _), (batch, place) in zip(rows(sound), rows(batches), strict=True):
        name = batch["id"][place]
        assert batch["failed"][place] == (before["id"][place] == "photos/003.jpg") == (name != before["id"][place])
        assert (
            torch.equal(batch["pixels"][place], pixels[name]) and batch["caption"][place] == f"short {int(name[7:10])}"
        )
    (record,) = caplog.records
    assert "photos/003.jpg" in record.message and "checksum" in record.message
    assert plain(list(Dataset(lake.select(), **options))) == plain(batches[: len(batches) // 2])


def test_a_sample_alone_in_its_bucket_borrows_from_another(tmp_path):
    lake = photo_lake(tmp_path, 2)
    damage(tmp_path / "lake", "photos/001.jpg")
    (failed,) = [batch for batch in Dataset(lake.select(), size=Buckets(32)) if batch["failed"].any()]
    assert failed["id"] == ["photos/000.jpg"] and failed["pixels"].shape == (1, 3, 40, 24)


def test_too_many_in_a_row_raise(tmp_path):
    lake = photo_lake(tmp_path, 30)
    for n in range(4):
        damage(tmp_path / "lake", f"photos/00{n}.jpg")
    assert len(list(Dataset(lake.select(), size=8, max_failed_share=0.2))) == 30
    for selection, most in ((lake.select("n < 5"), 1), (lake.select("n >= 3"), 0), (lake.select("n < 4"), 20)):
        with pytest.raises(PacklakeError, match=r"in a row.*photos/00"):
            list(Loader(Dataset(selection, size=8, max_failures=most, max_failed_share=1)))


@pytest.mark.parametrize("run", [iter, Loader])
def test_more_than_a_small_share_of_unreadable_rows_stops_the_run(tmp_path, run):
    lake = photo_lake(tmp_path, 30)
    for n in (0, 2):
        damage(tmp_path / "lake", f"photos/00{n}.jpg")
    with pytest.raises(PacklakeError, match=r"2 samples so far.*of its 30 .*photos/00.*packlake verify"):
        list(run(Dataset(lake.select(), size=8)))
    assert len(list(run(Dataset(lake.select("n > 0").repeat(3), size=8)))) == 87  # one row, however often it comes


def test_one_rank_of_many_stops_after_a_few_of_its_own_failures():
    plan = SimpleNamespace(settings=SimpleNamespace(mix=SimpleNamespace(parts=[range(100_000_000)])))

    def samples_read(every):
        count = FaultCount(FaultPolicy(20, 0.01), plan)
        for n in range(1, 5001):
            try:
                count.add(1, {} if n % every else {0: [FailedSample(str(n), "it is damaged")]})
            except PacklakeError:
                break
        return n

    assert [samples_read(every) for every in (2, 10, 200)] == [22, 120, 5000]


def test_nothing_stands_in_without_shuffle(tmp_path):
    lake = photo_lake(tmp_path, 4)
    damage(tmp_path / "lake", "photos/002.jpg")
    with pytest.raises(PacklakeError, match=r"shuffle=False.*photos/002"):
        list(Loader(Dataset(lake.select(), size=8, shuffle=False)))


@pytest.mark.parametrize("changed", ["1.jpg", "1.mask.png"])
def test_nothing_stands_in_for_a_changed_linked_file(tmp_path, changed):
    masks = {f"{n}.mask.png": encoded(picture(n, 16, 16), "png") for n in range(4)}
    lake, _ = lake_of(tmp_path, {f"{n}.jpg": encoded(picture(n, 16, 16)) for n in range(4)} | masks, link=True)
    content = bytearray((tmp_path / "in" / changed).read_bytes())
    content[-20] ^= 1
    (tmp_path / "in" / changed).write_bytes(content)
    with pytest.raises(PacklakeError, match=rf"{changed} has changed.*Ingest its source again"):
        list(Loader(Dataset(lake.select(), size=8, columns=["mask"], captions="key")))


def test_a_missing_or_short_pack_raises_and_the_position_stays(tmp_path):
    loader = Loader(Dataset(photo_lake(tmp_path, 4).select(), size=8))
    (pack,) = (tmp_path / "lake/packs").rglob("*.parquet")
    content = pack.read_bytes()
    pack.write_bytes(b"")
    with pytest.raises(PacklakeError, match="shorter"):
        list(loader)
    pack.unlink()
    with pytest.raises(PacklakeError, match="missing"):
        list(loader)
    pack.write_bytes(content)
    assert len(list(loader)) == 4


def test_a_passing_io_error_is_retried_and_a_lasting_one_raises(photos, monkeypatch):
    faults = [OSError(5, "Input/output error")] * 4

    def flaky(real, *arguments):
        if faults:
            raise faults.pop()
        return real(*arguments)

    dataset = Dataset(photos.select("n < 2"), size=8, batch_size=2)
    for name in ("pread", "preadv"):
        monkeypatch.setattr(os, name, partial(flaky, getattr(os, name)))
    monkeypatch.setattr(retry, "_outages", {})
    assert not next(iter(dataset))["failed"].any()
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    faults += [OSError(5, "Input/output error")] * 100
    with pytest.raises(PacklakeError, match="Input/output error"):
        next(iter(dataset))


@pytest.mark.parametrize("how", ["break", "error", "interrupt"])
def test_leaving_the_loop_leaves_no_thread(photos, how):
    def interrupt(sample, rng):
        if sample["id"] == "photos/009.jpg":
            os.kill(os.getpid(), signal.SIGINT)
        return sample

    before = set(threading.enumerate())
    loader = Loader(
        Dataset(photos.select(), size=8, shuffle=False, transform=interrupt if how == "interrupt" else None), threads=3
    )
    with pytest.raises((KeyError, KeyboardInterrupt)):
        for _ in loader:
            assert set(threading.enumerate()) > before
            if how == "break":
                break
            if how == "error":
                raise KeyError
        raise KeyError
    assert set(threading.enumerate()) <= before
