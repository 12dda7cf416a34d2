"""What is refused, what is read, and what the stored index promises."""

import contextlib
import io
import json
import shutil
import struct
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import xxhash
from fixtures import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from video_fixtures import Video, encode_animation, encode_sound, encode_video, grey_frames, moving_frames, plain_decode

import packlake
from packlake._errors import BadSample, PacklakeError
from packlake._media.video import FrameIndex, decode_clip, extents, info, is_animated, is_video, probe_video

FAULTS = ROOT / "tests/data/faults"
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


@pytest.mark.parametrize("decode_all", [False, True])
@pytest.mark.parametrize("name", ["zeroed.mkv", "zeroed.ts"])
def test_files_that_lost_frames_to_a_hole_are_refused(name, decode_all):
    with pytest.raises(BadSample, match="damaged"):
        probe_video((FAULTS / "video_with_hole/clips" / name).read_bytes(), decode_all=decode_all)


@pytest.mark.parametrize("start", [0.3, 0.45, 0.6])
@pytest.mark.parametrize("name", FILES)
def test_zeros_over_packets_and_their_headers_are_refused(name, start):
    data = bytearray(file(name))
    start, size = int(start * len(data)), len(data) // 4
    data[start : start + size] = bytes(size)
    with pytest.raises(BadSample, match="damaged"):
        probe_video(bytes(data))


@pytest.mark.parametrize("name", ["mp4", "mkv", "ts"])
def test_zeros_within_one_picture_are_refused(name):
    index, data = Video(file(name)).index, bytearray(file(name))
    at = index.take("offset", [12])[0] + 2 * 188 + 20
    data[at : at + 100] = bytes(100)
    with pytest.raises(BadSample, match="damaged: packet 12"):
        probe_video(bytes(data))


def test_lost_cells_are_refused_and_padding_is_not():
    at = Video(file("ts")).index.take("offset", [12])[0] + 2 * 188
    with pytest.raises(BadSample, match=f"damaged.*at byte {at:,}"):
        probe_video(file("ts")[:at] + file("ts")[at + 188 :])
    for name in FILES:
        assert probe_video(file(name) + bytes(2 * 188)).frames == 36


def test_ingest_names_holes_and_gaps_but_not_a_varying_rate(tmp_path):
    clips = shutil.copytree(FAULTS / "video_with_hole/clips", tmp_path / "clips")
    clips.chmod(0o700)
    (clips / "varying.mp4").write_bytes(encode_video(grey_frames(20), stamps=[*range(10), *range(10, 50, 4)]))
    report = packlake.ingest(tmp_path / "lake", clips)
    ((name, remark),) = report.remarks
    assert name.endswith("gap.mp4")
    assert "a gap of 10.0 s between frames 19 and 20" in remark
    assert len(report.rejected) == 2
    assert probe_video((clips / "gap.mp4").read_bytes()).fps == 25


def test_a_cut_keeps_its_rate():
    cut = probe_video((FAULTS / "stream_copy_fps/cut.mp4").read_bytes())
    assert (cut.frames, cut.fps) == (32, 30)
    assert cut.duration == pytest.approx(35 / 30)


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("fps", [Fraction(30), Fraction(24000, 1001)])
def test_dropped_frames_leave_the_rate_and_the_times(container, fps):
    stamps = [number for number in range(40) if number not in (7, 20, 21, 38)]
    video = Video(encode_video(grey_frames(36), container=container, fps=fps, stamps=stamps))
    assert video.info.fps == float(fps)
    assert video.index.seconds == pytest.approx(np.array(stamps) / float(fps), abs=0.001)


def test_a_cover_that_is_not_marked_is_passed_over():
    video = Video((FAULTS / "cover_track_first/with_cover.mp4").read_bytes())
    assert (video.info.frames, video.info.width, video.info.height, video.info.codec) == (10, 64, 48, "h264")
    assert video.clip(range(10)).mean((1, 2, 3)) == pytest.approx(range(10, 210, 20), abs=2)


@pytest.mark.parametrize(("first", "chosen"), [(1, 32), (2, 32), (15, 16)])
def test_the_first_track_with_a_fair_share_of_the_frames_is_used(first, chosen):
    data = io.BytesIO()
    with av.open(data, "w", format="matroska") as output:
        tracks = [output.add_stream("mpeg4", 25, width=width, height=16) for width in (16, 32)]
        for track, count in zip(tracks, (first, 30), strict=True):
            for pixels in grey_frames(count, track.width, 16):
                output.mux(track.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            output.mux(track.encode())
    assert probe_video(data.getvalue()).width == chosen


def test_3gp_and_animated_avif_are_read():
    assert probe_video((FAULTS / "video_extension_ignored/clips/b.3gp").read_bytes()).frames == 10
    avif = (FAULTS / "video_extension_ignored/clips/d.avifs").read_bytes()
    with Image.open(io.BytesIO(avif)) as image:
        expected = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
    assert is_animated(avif)
    assert np.array_equal(Video(avif).clip(range(len(expected))), expected)


@pytest.mark.parametrize(("muxer", "codec"), [("mpeg", "mpeg2video"), ("flv", "libx264"), ("asf", "mpeg4")])
def test_other_containers_are_refused_with_a_remedy_that_works(muxer, codec):
    original, copy = io.BytesIO(), io.BytesIO()
    with av.open(original, "w", format=muxer) as output:
        stream = output.add_stream(codec, 25, width=96, height=64)
        for pixels in FRAMES[:10]:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        output.mux(stream.encode())
    with pytest.raises(BadSample, match=r"ffmpeg -fflags \+genpts -i IN -c copy OUT.mkv"):
        probe_video(original.getvalue())
    source = av.open(io.BytesIO(original.getvalue()), container_options={"fflags": "+genpts"})
    with source, av.open(copy, "w", format="matroska") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    assert np.array_equal(Video(copy.getvalue()).clip(range(10)), plain_decode(original.getvalue()))


def test_decode_all_finds_damage_inside_a_picture():
    data = overwritten("mp4", [12], skip=40)
    assert probe_video(data).frames == 36
    with pytest.raises(BadSample, match="damaged"):
        probe_video(data, decode_all=True)


@pytest.mark.parametrize("name", ["mp4", "avi"])
def test_damage_inside_a_picture_fails_the_windows_that_it_would_smear(name):
    sound, damaged = Video(file(name)), Video(overwritten(name, [13], skip=40, byte=1))
    assert not np.array_equal(plain_decode(damaged.data)[18], plain_decode(sound.data)[18])
    for number in (14, 18):
        with pytest.raises(BadSample, match="damaged"):
            damaged.clip([number])
    assert np.array_equal(damaged.clip([0, 5, 30]), sound.clip([0, 5, 30]))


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
    monkeypatch.setattr(extents, "MAX_GAP_BYTES", 2000)
    monkeypatch.setattr(extents, "MAX_READ_BYTES", 10_000)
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
