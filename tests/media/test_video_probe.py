"""What is refused, what is read, and what the stored index promises."""

import contextlib
import json
import struct
import subprocess
import sys
import tracemalloc
from functools import cache

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from video_fixtures import Video, encode_animation, encode_sound, encode_video, grey_frames, moving_frames

from packlake._errors import BadSample, PacklakeError
from packlake._media.video import FrameIndex, decode_clip, info, is_video, probe_video
from packlake._media.video.decode import reading

FRAMES = moving_frames(36)
FILES = {
    "mp4": {},
    "mp4, index first": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "mov": {"container": "mov"},
    "mkv": {"container": "mkv"},
    "webm": {"container": "webm", "codec": "vp9"},
    "webm, live": {"container": "webm", "codec": "vp8", "container_options": {"live": "1"}},
    "avi": {"container": "avi", "codec": "mpeg4"},
    "ts": {"container": "ts"},
}


@cache
def file(name):
    return encode_video(FRAMES, **FILES[name])


@pytest.mark.parametrize("name", FILES)
def test_is_video(name):
    assert is_video(file(name)[:1024])
    assert is_video(file(name))


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"G" * 100,
        b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf",
        b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        b"\0\0\0\x18ftypxxxx\0\0\0\0mif1heic",
        b"RIFF\x10\0\0\0WEBPVP8 ",
        b"the free software",
        b"GIF89a" + b"G" * 1000,
    ],
)
def test_is_not_video(head):
    assert not is_video(head)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not a video in a known container"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a video in a known container"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n", "not a video in a known container"),
    ],
)
def test_other_files_are_refused(data, reason):
    with pytest.raises(BadSample, match=reason):
        probe_video(data)


def test_sound_alone_is_refused():
    with pytest.raises(BadSample, match="sound but no video"):
        probe_video(encode_sound())


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("name", FILES)
def test_truncated_files_are_refused(name, share):
    with pytest.raises(BadSample, match="truncated"):
        probe_video(file(name)[: int(len(file(name)) * share) | 1])


def test_an_unfinished_recording_is_refused():
    with pytest.raises(BadSample, match="unfinished"):
        probe_video(file("mp4")[: file("mp4").rindex(b"moov") - 4])


def overwritten(name, packets, skip=0, byte=0):
    index, data = Video(file(name)).index, bytearray(file(name))
    for offset, size in zip(index.take("offset", packets), index.take("size", packets), strict=True):
        data[offset + skip : offset + size] = bytes([byte]) * (size - skip)
    return bytes(data)


@pytest.mark.parametrize("name", ["mp4", "mkv", "webm", "avi"])
def test_a_hole_left_by_a_download_is_refused(name):
    with pytest.raises(BadSample, match="damaged"):
        probe_video(overwritten(name, range(15, 20)))


def test_decode_all_finds_damage_inside_a_picture():
    data = overwritten("mp4", [12], skip=40)
    assert probe_video(data).frames == 36
    with pytest.raises(BadSample, match="damaged"):
        probe_video(data, decode_all=True)


@pytest.mark.parametrize("make", [lambda: file("mp4"), lambda: file("ts"), lambda: encode_animation(FRAMES[:2], "gif")])
def test_the_pixel_limit(make, monkeypatch):
    monkeypatch.setattr(info, "MAX_PIXELS", 6000)
    with pytest.raises(BadSample, match="96x64, more than the limit of 6,000 pixels"):
        probe_video(make())


def test_a_huge_picture_is_refused_by_its_header():
    data = bytearray(file("webm, live"))
    at = data.index(b"\x9d\x01\x2a") + 3
    data[at : at + 4] = struct.pack("<HH", 16000, 16000)
    with pytest.raises(BadSample, match="limit"):
        probe_video(bytes(data))


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=30)
@given(changes=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=6))
def test_damage_raises_nothing_but_bad_sample(name, changes):
    data = bytearray(file(name))
    for where, byte in changes:
        data[int(where**3 * (len(data) - 1)) * (1 if byte % 2 else -1)] = byte  # mostly near the ends, in the headers
    with contextlib.suppress(BadSample):
        video = Video(bytes(data))
        video.clip(
            [0, video.info.frames - 1], video.whole._replace(resized_width=32, resized_height=32, width=32, height=32)
        )


@pytest.mark.parametrize("name", FILES)
def test_a_changed_byte_fails_its_windows_and_no_others(name):
    video = Video(file(name))
    before = video.clip([0, 1])
    (at,) = video.index.take("offset", video.index.take("packet", [30]))
    video.data = video.data[: at + 5] + bytes([video.data[at + 5] ^ 1]) + video.data[at + 6 :]
    with pytest.raises(BadSample, match="do not match their checksum"):
        video.clip([30])
    assert np.array_equal(video.clip([0, 1]), before)


def test_a_short_read_is_noticed():
    video = Video(file("mp4"))
    video.data = video.data[:100]
    with pytest.raises(BadSample, match="checksum"):
        video.clip([0])


@pytest.mark.parametrize("error", [OSError("gone"), ValueError("odd"), EOFError()])
@pytest.mark.parametrize("make", [lambda: file("ts"), lambda: encode_animation(FRAMES[:2], "gif")])
def test_the_callers_exceptions_pass_through(make, error):
    def fail(*_):
        raise error

    video = Video(make())
    for read, emit in ((fail, print), (video.read, fail)):
        with pytest.raises(type(error)) as caught:
            decode_clip(read, video.index, [0, 1], video.whole, emit)
        assert caught.value is error


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts"])
def test_cost_follows_the_window_not_the_file(container):
    costs = []
    for repeats in (3, 30):
        video = Video(encode_video(FRAMES * repeats, container=container, sound=True))
        tracemalloc.start()
        index = FrameIndex(video.info.frame_index)
        decode_clip(video.read, index, range(index.frames - 30, index.frames - 13), video.whole, lambda *_: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ((_, size),) = video.reads
        assert size < len(video.data) / repeats
        costs.append(peak)
    assert costs[1] < 1.2 * costs[0]


def test_far_frames_are_read_apart_and_long_windows_in_pieces(monkeypatch):
    video = Video(encode_video(FRAMES * 10))
    expected = video.clip(range(360))
    monkeypatch.setattr(reading, "MAX_GAP_BYTES", 2000)
    monkeypatch.setattr(reading, "MAX_READ_BYTES", 10_000)
    video.reads.clear()
    assert np.array_equal(video.clip([2, 170, 350]), expected[[2, 170, 350]])
    assert len(video.reads) == 3
    assert np.array_equal(video.clip(range(360)), expected)
    assert max(size for _, size in video.reads) <= 10_000


def test_the_index_can_be_read_from_its_description():
    video = Video(file("mp4"))
    blob = video.info.frame_index
    magic, version, length = struct.unpack_from("<4sII", blob)
    header, at, columns = json.loads(blob[12 : 12 + length]), 12 + length, {}
    for name, dtype, count in header["columns"]:
        at += -at % 8
        columns[name] = np.frombuffer(blob, dtype, count, at).tolist()
        at += count * np.dtype(dtype).itemsize
    assert (magic, version, at, header["kind"], header["codec"]) == (b"PLFI", 1, len(blob), "stream", "h264")
    assert list(columns) == ["seconds", "packet", "start", "flags", "offset", "size", "checksum"]
    assert columns["start"] == [0] * 12 + [12] * 12 + [24] * 12
    for offset, size, checksum in zip(columns["offset"], columns["size"], columns["checksum"], strict=True):
        assert xxhash.xxh3_64_intdigest(video.data[offset : offset + size]) == checksum
    assert len(blob) - length < 30 * 36


def test_a_damaged_or_newer_index_is_refused():
    blob = probe_video(file("mp4")).frame_index
    for damaged in (b"", blob[:40], blob[:-9], b"XXXX" + blob[4:]):
        with pytest.raises(BadSample, match="frame index is damaged"):
            FrameIndex(damaged)
    with pytest.raises(PacklakeError, match=r"version 3.*Upgrade packlake") as caught:
        FrameIndex(blob[:4] + b"\3" + blob[5:])
    assert not isinstance(caught.value, BadSample), "a run must stop, not skip every video"


def test_probing_neither_copies_the_file_nor_imports_torch():
    data = encode_video(grey_frames(3)) + struct.pack(">I4s", 8 + 20_000_000, b"free") + bytes(20_000_000)
    script = (
        "import sys, tracemalloc; from packlake._media.video import probe_video; data = sys.stdin.buffer.read();"
        "tracemalloc.start(); probe_video(data);"
        "print(tracemalloc.get_traced_memory()[1] < 5e6, 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True)
    assert result.stdout.split() == [b"True", b"False"]
