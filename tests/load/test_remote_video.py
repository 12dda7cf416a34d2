"""Clips from a bucket: the same as from a folder, and fetched before their decoders ask."""

import threading

import pytest
import torch
from batches import plain
from fixtures import damage, write
from lake import servers
from video_fixtures import encode_animation, encode_video, moving_frames

import packlake
from packlake import Clips, Column, Dataset, Loader
from packlake._lake.store import blobs
from packlake._load.stages import batch

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


@pytest.fixture(scope="module")
def stored(s3_port, tmp_path_factory):
    """The URL of a lake of several kinds of video, and the folder of its copy, in which one video is damaged."""
    top, frames = tmp_path_factory.mktemp("clips"), moving_frames(20, 48, 32)
    files = {
        "a.mp4": encode_video(frames, gop=6),
        "control/a.mkv": encode_video(frames[::-1], container="mkv", gop=7),
        "b.ts": encode_video(frames[1:], container="ts", gop=6),
        "c.gif": encode_animation(frames[:10], "gif"),
        "damaged.mp4": encode_video(moving_frames(5, 96, 64, seed=1)),
        "still.png": 1,
        **{f"frames/{n}.png": n + 2 for n in range(10)},
    }
    write(top / "in", {name: content for name, content in files.items() if not name.startswith("frames/")})
    write(top / "more", {name: content for name, content in files.items() if name.startswith("frames/")})
    packlake.ingest(top / "lake", top / "in", attach={"control": "control"}, animations=True)
    packlake.ingest(top / "lake", top / "more", frame_folders_fps=25)
    damage(top / "lake", "in/damaged.mp4")
    servers.upload(top / "lake", "s3://bucket/clips", servers.options_for(s3_port))
    return "s3://bucket/clips", top / "lake"


@pytest.fixture
def fetchers(monkeypatch):
    """The name of the thread of each read of media that is not straight from a local file."""
    names, fetch = [], blobs.fetch
    monkeypatch.setattr(blobs, "fetch", lambda *what: (names.append(threading.current_thread().name), fetch(*what))[1])
    return names


def epoch(lake, where="key != 'damaged.mp4'", **options):
    settings = {"clips": Clips([1, 5], window="chunk"), "batch_size": 3, "size": 16, "dtype": torch.uint8}
    return plain(list(Loader(Dataset(lake.select(where), **settings | options), threads=1)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": [Column("control", default=0)]},
        {"columns": [Column("control", default=0)], "media": None},
        {"clips": Clips(3, fps=10, window="random")},
        {"clips": Clips(3, fps=10, window="random"), "media": None},
    ],
)
@pytest.mark.filterwarnings("ignore:Each epoch leaves out")
def test_no_decoder_makes_a_request(stored, s3_options, fetchers, options):
    expected = epoch(packlake.open(stored[1]), **options)
    fetchers.clear()
    assert epoch(packlake.open(stored[0], storage_options=s3_options), **options) == expected
    assert {name.partition("_")[0] for name in fetchers} == {"packlake-fetch"}


def test_packets_without_room_are_left_to_the_decoder_and_fetched_once(stored, s3_proxy, s3_options, monkeypatch):
    lake = packlake.open(stored[0], storage_options=s3_options)
    expected, requests = epoch(lake), s3_proxy.media_gets()
    monkeypatch.setattr(batch, "_PACKETS_AHEAD_BYTES", 0)
    assert epoch(lake) == expected and s3_proxy.media_gets() == 2 * requests


def test_a_damaged_clip_gets_the_same_stand_in(stored, s3_options):
    options = {"where": "kind = 'video'", "clips": Clips(5, window="chunk")}
    found = epoch(packlake.open(stored[0], storage_options=s3_options), **options)
    assert found == epoch(packlake.open(stored[1]), **options)
    assert sum(sum(made["failed"][2]) for made in found) == 1
