"""Long videos, with the limits turned down: they are read in parts, and a window reads only its own."""

import tracemalloc
from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from batches import plain
from deltalake import DeltaTable
from fixtures import write
from lake import servers
from layout_fixtures import archive
from video_fixtures import Video, copy_stream, encode_video, grey_frames, grey_number, moving_frames, repeated

import packlake
from packlake import Clips, Dataset, Loader
from packlake._errors import BadSample
from packlake._ingest.commit import packer
from packlake._ingest.find import files
from packlake._lake.index import edit
from packlake._lake.store import blobs, checked_reads, pack_file, videos
from packlake._media import file_bytes
from packlake._media.video import FrameIndex, coded_clip, planned_reads, probe_video
from packlake._media.video.containers import transport
from packlake._media.video.index import build_index, read_head

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")

SHORT = encode_video(grey_frames(120, 32, 16), gop=30)
LONG = repeated(SHORT, 60)


@pytest.fixture
def small_limits(monkeypatch):
    """Files of over 20 KB are read in parts, and those of over 100 KB are too large for a Parquet value."""
    for module in (files, blobs, checked_reads):
        monkeypatch.setattr(module, "HELD_BYTES", 20_000)
    for module in (pack_file, edit):
        monkeypatch.setattr(module, "MAX_BLOB_BYTES", 100_000)


def reader(data, reads=None):
    return lambda offset, size: (reads is not None and reads.append(size), data[offset : offset + size])[1]


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts", "avi"])
def test_a_file_read_in_parts_gets_the_same_index(container, monkeypatch):
    data = encode_video(moving_frames(30), container=container, sound=container != "avi")
    expected, reads = probe_video(data), []
    monkeypatch.setattr(file_bytes, "_BUFFER_BYTES", 512)
    monkeypatch.setattr(transport, "_CELLS_AT_ONCE", 3)
    assert probe_video(file_bytes.FileBytes(reader(data, reads), len(data))) == expected and len(reads) > 10


def test_a_lost_cell_is_found_wherever_the_parts_end(monkeypatch):
    data, layout = copy_stream(encode_video(moving_frames(3)), "ts"), transport.CellLayout(188, 0)
    cuts = [data[: 188 * cell] + data[188 * (cell + 1) :] for cell in range(4, 12)]
    expected = [transport.first_break(cut, layout, 256) for cut in cuts]
    monkeypatch.setattr(transport, "_CELLS_AT_ONCE", 3)
    assert all(expected) and [transport.first_break(cut, layout, 256) for cut in cuts] == expected


def test_an_index_read_in_pages_gives_what_the_whole_does():
    random = np.random.default_rng(0)
    seconds, other = random.uniform(0.01, 0.1, 9000).cumsum(), random.integers(0, 1 << 40, 1234)
    blob = build_index({"kind": "stream"}, seconds - seconds[0], {"other": other, "literals": other % 256})
    for first, count in [(0, 9000), (255, 2), (256, 700), (8999, 1)]:
        index = FrameIndex(read_head(reader(blob), len(blob)), reader(blob)).of_range(first, count)
        expected = (seconds - seconds[0])[first : first + count] - (seconds - seconds[0])[first]
        for moment in [-1, *random.uniform(0, 60, 20), 1e9]:
            assert index.times.searchsorted(moment, "right") == expected.searchsorted(moment, "right")
        assert np.array_equal(index.seconds, expected)
        assert index.take("other", [1233, 0, 35]) == other[[1233, 0, 35]].tolist()
        assert index.literal(30, 50) == bytes((other % 256)[30:80].tolist())
    whole = FrameIndex(read_head(reader(blob), len(blob)), reader(blob))
    for side in ("left", "right"):
        assert np.array_equal(whole.times.searchsorted(whole.seconds, side), np.arange(9000) + (side == "right"))


def test_damage_to_a_page_or_the_head_is_noticed():
    video = Video(LONG)
    blob = video.info.frame_index
    paged = FrameIndex(read_head(reader(blob), len(blob)), reader(blob))
    for numbers in ([0, 5], [7190, 7199], [250, 260]):
        assert planned_reads(paged, numbers) == planned_reads(video.index, numbers)
        assert coded_clip(video.read, paged, numbers) == coded_clip(video.read, video.index, numbers) is not None
    assert not any(
        read_head(reader(blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :]), len(blob)) for at in range(0, 800, 7)
    )
    broken = blob[:-100] + bytes([blob[-100] ^ 1]) + blob[-99:]
    paged = FrameIndex(read_head(reader(broken), len(blob)), reader(broken))
    assert planned_reads(paged, [100])
    with pytest.raises(BadSample, match="frame index is damaged"):
        planned_reads(paged, [7199])


def last_frames(lake, where="true"):
    dataset = Dataset(lake.select(where), clips=Clips(3), size=16, dtype=torch.uint8, shuffle=False)
    return [[grey_number(frame.numpy()) for frame in batch["pixels"][0].unbind(1)] for batch in dataset]


@pytest.mark.parametrize("link", [False, True])
def test_a_file_too_large_for_a_parquet_value(tmp_path, small_limits, link):
    write(tmp_path, {"a.jpg": 1, "z.jpg": 2, "sub/t.tar": archive({"long.mp4": LONG}), "mid.mp4": repeated(SHORT, 10)})
    assert len(LONG) > 100_000 > (tmp_path / "mid.mp4").stat().st_size > 20_000
    rows = "path,a,b\na.jpg,,\nz.jpg,,\nmid.mp4,47,48\nsub/long.mp4,287,288\nsub/long.mp4,1,2\n"
    write(tmp_path, {"l.csv": rows})
    assert packlake.ingest(tmp_path / "lake", tmp_path / "l.csv", start="a", end="b", link=link).added == 5
    lake, expected = packlake.open(tmp_path / "lake"), [[95, 96, 97], [25, 26, 27], [95, 96, 97]]
    assert last_frames(lake, "kind = 'video'") == expected
    lake.compact(rewrite_all=True, adopt=True)
    lake.vacuum(keep_days=0)
    (tmp_path / "sub/t.tar").unlink()
    assert last_frames(lake, "kind = 'video'") == expected and not lake.verify().damaged
    (pack,) = (tmp_path / "lake/packs").rglob("*.parquet")
    sizes = sorted(len(data) for data in pq.read_table(pack)["media"].to_pylist())
    assert (tmp_path / "mid.mp4").read_bytes() in pq.read_table(pack)["media"].to_pylist()
    assert sizes[0] == 0 and sizes == sorted(pl.read_parquet(pack)["media"].bin.size())
    assert sizes == [size for (size,) in duckdb.sql(f"SELECT octet_length(media) FROM '{pack}' ORDER BY 1").fetchall()]
    (media,) = lake.sql("SELECT media FROM samples WHERE key LIKE '%#1-2'")["media"]
    assert pack.read_bytes()[media["offset"] :][: media["size"]] == LONG
    with pack.open("r+b") as file:
        file.seek(media["offset"] + 50_000)
        file.write(b"damage")
    assert len(lake.verify().damaged) == 2


def test_a_whole_long_file_needs_format_3_and_must_not_change_while_it_is_copied(tmp_path, small_limits, monkeypatch):
    write(tmp_path / "in", {"long.mp4": LONG})
    with monkeypatch.context() as patch:
        add = packer.Packer.add
        change = lambda: (tmp_path / "in/long.mp4").write_bytes(LONG[:-1] + b"?")  # noqa: E731
        patch.setattr(packer.Packer, "add", lambda *arguments: (change(), add(*arguments))[1])
        patch.setattr(file_bytes, "_BUFFER_BYTES", 512)
        report = packlake.ingest(tmp_path / "lake", tmp_path / "in")
    assert not report.added and "changed while it was being copied" in report.rejected[0].reason
    packlake.ingest(tmp_path / "lake", write(tmp_path / "in", {"long.mp4": LONG}))
    assert DeltaTable(tmp_path / "lake/index").metadata().configuration["packlake.minReaderVersion"] == "3"
    assert packlake.open(tmp_path / "lake").read("in/long.mp4") == LONG


def test_memory_does_not_grow_with_a_files_bytes(tmp_path):
    with (write(tmp_path, {"a.mp4": SHORT}) / "a.mp4").open("ab") as file:
        file.write((100 << 20).to_bytes(4) + b"free")
        file.truncate(len(SHORT) + (100 << 20))
    packlake.ingest(tmp_path / "warm", write(tmp_path, {"b.mp4": SHORT}) / "b.mp4")
    first_frames = partial(packlake.preprocess, size=16, clips=Clips(3))
    expected = plain(first_frames(SHORT))
    tracemalloc.start()
    try:
        assert packlake.ingest(tmp_path / "lake", tmp_path / "a.mp4").added == 1
        assert not packlake.open(tmp_path / "lake").verify().damaged
        assert plain(first_frames(tmp_path / "a.mp4")) == expected
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def test_on_s3_a_window_from_the_end_reads_its_packets_and_a_few_pages(
    tmp_path, s3_options, s3_url, small_limits, monkeypatch
):
    servers.upload(write(tmp_path / "in", {"long.mp4": LONG}), f"{s3_url}-in", s3_options)
    rows = [{"video": f"{s3_url}-in/long.mp4", "clips": [[283, 285]]}]
    packlake.ingest(s3_url, rows, source="s", storage_options=s3_options)
    lake, fetched, fetch = packlake.open(s3_url, storage_options=s3_options), [], blobs.fetch
    monkeypatch.setattr(
        blobs, "fetch", lambda storage, wanted: (fetched.append(wanted.size), fetch(storage, wanted))[1]
    )
    videos._head.cache_clear()
    dataset = Dataset(lake.select(), clips=Clips(9, window="middle", fps=25), size=16, dtype=torch.uint8)
    (batch,) = Loader(dataset, threads=1)
    assert [grey_number(frame.numpy()) for frame in batch["pixels"][0].unbind(1)] == list(range(15, 24))
    assert batch["geometry"]["start_frame"].item() == 7095
    head, pages, packets = fetched
    assert head + pages < 30_000 < len(probe_video(LONG).frame_index) / 8 and packets < len(LONG) / 200
    assert plain(list(Loader(dataset, threads=1))) == plain([batch]) and fetched[3:] == [pages, packets]
