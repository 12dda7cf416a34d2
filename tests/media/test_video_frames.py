"""A window holds exactly the frames of a plain sequential decode, at their right times."""

import io
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from hypothesis import given
from hypothesis import strategies as st
from video_fixtures import Video, copy_stream, encode_video, grey_frames, grey_number, moving_frames, plain_decode

from packlake._errors import BadSample, PacklakeError
from packlake._media.video import coded_clip
from packlake._media.video.probe import stream

FRAMES = moving_frames(40)
COMBINATIONS = [
    (container, codec)
    for container, codecs in {
        "mp4": "h264 hevc vp9 av1 mpeg4",
        "mov": "h264 hevc mpeg4",
        "mkv": "h264 hevc vp8 vp9 av1 mpeg4",
        "webm": "vp8 vp9 av1",
        "avi": "h264 mpeg4 vp8",
        "ts": "h264 hevc mpeg4 mpeg2video",
    }.items()
    for codec in codecs.split()
]


def x264(parameters, container="mp4", **settings):
    options = {"x264-params": f"scenecut=0:b-adapt=0:bframes=3:{parameters}"}
    return encode_video(FRAMES, container=container, options=options, **settings)


def x265(parameters, container="mp4"):
    options = {"x265-params": f"log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0:{parameters}"}
    return encode_video(FRAMES, container=container, codec="hevc", gop=10, options=options)


def without_later_parameter_sets(data):
    """Turn every SPS and PPS of an Annex B stream but the first into filler."""
    for header in (b"\0\0\1\x67", b"\0\0\1\x68"):
        cut = data.index(header) + 4
        data = data[:cut] + data[cut:].replace(header, b"\0\0\1\x0c")
    return data


def joined_without_repeats():
    later = without_later_parameter_sets(x264("cabac=0:ref=1", "ts"))
    return x264("", "ts") + later


def packets_of(data):
    with av.open(io.BytesIO(data)) as source:
        return [packet for packet in source.demux(video=0) if packet.size]


def remuxed(data, container, packets, **settings):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=container) as output:
        copy = output.add_stream_from_template(source.streams.video[0])
        for name, value in settings.items():
            setattr(copy.codec_context, name, value)
        for packet in packets:
            packet.stream = copy
            output.mux(packet)
    return file.getvalue()


def two_configurations():
    """An mp4 whose second half has its own sample description."""
    first, second = x264(""), x264("cabac=0:ref=1")
    later = packets_of(second)
    for packet in later:
        packet.pts, packet.dts = (stamp + 40 * later[0].duration for stamp in (packet.pts, packet.dts))
    with av.open(io.BytesIO(second)) as source:
        extradata = source.streams.video[0].codec_context.extradata
    change = PacketSideData(packet_sidedata_type_from_literal("new_extradata"), len(extradata))
    change.update(extradata)
    later[0].set_sidedata(change)
    return remuxed(first, "mp4", packets_of(first) + later)


def packed_b_frames():
    """As DivX writes AVI: a B-frame shares the packet before it, and an empty picture takes its place."""
    data = encode_video(FRAMES, container="avi", codec="mpeg4", options={"bf": "1"})
    payloads, picture = [], b"\0\0\1\xb6"
    for payload in map(bytes, packets_of(data)):
        if payload[payload.index(picture) + 4] >> 6 == 2:
            payloads[-1:] = payloads[-1] + payload, picture + b"\x50\x4f"
        else:
            payloads.append(re.sub(rb"Lavc[\d.]+", b"DivX503b1393p", payload))
    packets = [av.Packet(payload) for payload in payloads]
    for number, (packet, payload) in enumerate(zip(packets, payloads, strict=True)):
        packet.pts, packet.dts, packet.time_base = number, number, Fraction(1, 25)
        packet.is_keyframe = payload[payload.index(picture) + 4] >> 6 == 0
    return remuxed(data, "avi", packets, extradata=None)


AWKWARD = {
    "two configurations": two_configurations,
    "packed B-frames": packed_b_frames,
    "open GOP": lambda: x264("open-gop=1", gop=10),
    "open GOP in ts": lambda: x264("open-gop=1", "ts", gop=10),
    "open GOP in avi": lambda: x264("open-gop=1", "avi", gop=10),
    "rolling refresh": lambda: x264("intra-refresh=1:bframes=0"),
    "several slices": lambda: x264("slices=3"),
    "only keyframes": lambda: x264("", gop=1),
    "hevc open GOP": lambda: x265("open-gop=1:bframes=3"),
    "hevc decodable leading frames": lambda: x265("open-gop=0:bframes=3:radl=2:min-keyint=10"),
    "hevc temporal layers": lambda: x265("temporal-layers=3:bframes=3", "mkv"),
    "edit list": lambda: copy_stream(x264(""), "mp4", hide_seconds=7 / 25),
    "edit list past a GOP": lambda: copy_stream(x264("open-gop=1", gop=10), "mp4", hide_seconds=19 / 25),
    "starts between keyframes": lambda: copy_stream(x264(""), "ts", skip_packets=5),
    "starts at an open GOP": lambda: copy_stream(x264("open-gop=1", gop=10), "mkv", skip_packets=9),
    "hevc starts at an open GOP": lambda: copy_stream(x265("open-gop=1:bframes=3"), "ts", skip_packets=9),
    "fragmented": lambda: encode_video(FRAMES, container_options={"movflags": "frag_keyframe+empty_moov"}),
    "live webm": lambda: encode_video(FRAMES, container="webm", codec="vp9", container_options={"live": "1"}),
    "m2ts": lambda: encode_video(FRAMES, container="ts", container_options={"mpegts_m2ts_mode": "1"}),
    "joined ts": lambda: x264("", "ts") + x264("cabac=0", "ts"),
    "parameter sets sent once": lambda: without_later_parameter_sets(x264("", "ts")),
    "changed parameter sets sent once": joined_without_repeats,
    "motion jpeg": lambda: encode_video(FRAMES[:8], container="avi", codec="mjpeg", pixel_format="yuvj420p"),
    "ffv1": lambda: encode_video(FRAMES[:20], container="mkv", codec="ffv1"),
    "one frame": lambda: encode_video(FRAMES[:1]),
    "trailing bytes": lambda: x264("") + b"\x7fthe phone's own notes",
}


@cache
def awkward(name):
    data = AWKWARD[name]()
    return Video(data), np.stack(plain_decode(data))


def assert_every_window_exact(video, expected):
    assert video.info.frames == video.index.frames == len(expected)
    assert video.index.seconds[0] == 0
    assert (np.diff(video.index.seconds) > 0).all()
    assert np.array_equal(video.clip(range(len(expected))), expected)
    for start in range(len(expected)):
        window = range(start, min(start + 2, len(expected)))
        assert np.array_equal(video.clip(window), expected[window]), start


@pytest.mark.parametrize(("container", "codec"), COMBINATIONS)
def test_every_container_and_codec(container, codec):
    data = encode_video(FRAMES, container=container, codec=codec, sound=True)
    video = Video(data)
    info = video.info
    assert (info.format, info.codec, info.width, info.height, info.hdr) == (container, codec, 96, 64, False)
    assert_every_window_exact(video, np.stack(plain_decode(data)))
    if container != "avi":  # whose muxer delays all but the first frame to fit the sound
        assert (info.fps, info.duration) == (25, 1.6)
    assert len(set(video.index.take("start", range(40)))) > 1, "windows must not all start at the first frame"
    assert Video(data, decode_all=True).info == info
    if not codec.startswith("mpeg"):
        numbers = [1, 1, 14, 15, 39]
        assert np.array_equal(decode_coded(coded_clip(video.read, video.index, numbers)), video.clip(numbers))


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_streams(name):
    video, expected = awkward(name)
    assert_every_window_exact(video, expected)
    assert_every_window_exact(Video(video.data, decode_all=True), expected)


@given(st.sampled_from(sorted(AWKWARD)), st.data())
def test_frames_may_repeat_skip_and_jump(name, draw):
    video, expected = awkward(name)
    numbers = sorted(draw.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=12)))
    assert np.array_equal(video.clip(numbers), expected[numbers])


@pytest.mark.parametrize("name", ["open GOP", "open GOP in ts", "hevc open GOP", "edit list", "live webm"])
def test_regular_streams_are_not_decoded_in_full(name, monkeypatch):
    monkeypatch.delattr(stream, "decoded_order")
    assert len(set(Video(AWKWARD[name]()).index.take("start", range(30)))) >= 3


def decode_coded(window):
    """As a hardware decoder works: it has no configuration but the packets, and frames are told apart by counting."""
    pictures = []
    for run in window.runs:
        decoder = av.CodecContext.create({"av1": "libdav1d"}.get(window.codec, window.codec), "r")
        decoder.thread_count = 1
        packets = [av.Packet(len(payload)) for payload in run.packets]
        for packet, payload in zip(packets, run.packets, strict=True):
            packet.update(payload)
        frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
        assert len(frames) == len(run.packets)
        pictures += [frames[place].to_ndarray(format="rgb24", threads=1) for place in run.wanted]
    return pictures


@given(st.sampled_from(sorted(AWKWARD)), st.data())
def test_a_coded_clip_gives_its_frames_or_is_left_to_the_cpu(name, draw):
    video, expected = awkward(name)
    numbers = sorted(draw.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=6)))
    window = coded_clip(video.read, video.index, numbers)
    assert window is None or np.array_equal(decode_coded(window), expected[numbers])


@pytest.mark.parametrize("name", ["hevc open GOP", "hevc temporal layers", "parameter sets sent once", "fragmented"])
def test_common_streams_have_coded_clips(name):
    video, expected = awkward(name)
    for start in range(0, 37, 3):
        window = coded_clip(video.read, video.index, range(start, start + 4))
        assert np.array_equal(decode_coded(window), expected[start : start + 4])


def test_an_edit_list_hides_frames():
    video = Video(copy_stream(encode_video(grey_frames(40)), "mp4", hide_seconds=7 / 25))
    assert (video.info.frames, video.info.duration) == (33, 33 / 25)
    assert [grey_number(picture) for picture in video.clip([0, 1, 32])] == [7, 8, 39]


def element(name, body):
    return name + (len(body) | 1 << 56).to_bytes(8) + body


def matroska(packets, compression=b""):
    """VP8 packets, 96x64 at 25 fps, in a file that no muxer at hand would write."""
    track = element(b"\xd7", b"\1") + element(b"\x83", b"\1") + element(b"\x86", b"V_VP8")
    track += element(b"\xe0", element(b"\xb0", bytes([96])) + element(b"\xba", bytes([64])))
    if compression:
        track += element(b"\x6d\x80", element(b"\x62\x40", element(b"\x50\x34", compression)))
    blocks = [element(b"\xa3", b"\x81" + (40 * i).to_bytes(2) + b"\0" + packet) for i, packet in enumerate(packets)]
    segment = element(b"\x15\x49\xa9\x66", element(b"\x2a\xd7\xb1", (10**6).to_bytes(3)))
    segment += element(b"\x16\x54\xae\x6b", element(b"\xae", track))
    segment += element(b"\x1f\x43\xb6\x75", element(b"\xe7", b"\0") + b"".join(blocks))
    return element(b"\x1a\x45\xdf\xa3", element(b"\x42\x82", b"matroska")) + element(b"\x18\x53\x80\x67", segment)


def vp8_packets(gop=12):
    video = Video(encode_video(FRAMES, container="webm", codec="vp8", gop=gop))
    places = zip(video.index.take("offset", range(40)), video.index.take("size", range(40)), strict=True)
    return [video.data[offset : offset + size] for offset, size in places]


def test_compressed_matroska_tracks():
    data = matroska([zlib.compress(packet) for packet in vp8_packets()], element(b"\x42\x54", b"\0"))
    assert_every_window_exact(Video(data), np.stack(plain_decode(data)))


def test_matroska_with_stripped_headers():
    packets = [vp8_packets()[0]] * 6
    data = matroska(
        [packet[3:] for packet in packets], element(b"\x42\x54", b"\3") + element(b"\x42\x55", packets[0][:3])
    )
    video = Video(data)
    assert_every_window_exact(video, np.stack(plain_decode(data)))
    assert len(video.info.frame_index) < len(packets[0])


def test_hidden_vp8_frames_are_decoded_but_not_counted():
    packets = vp8_packets()
    for number in (5, 11, 20):
        packets[number] = bytes([packets[number][0] & ~0x10]) + packets[number][1:]
    video = Video(matroska(packets))
    assert video.info.frames == 37
    assert_every_window_exact(video, np.stack(plain_decode(video.data)))


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts", "avi"])
@pytest.mark.parametrize("fps", [Fraction(30), Fraction(24000, 1001), Fraction(30000, 1001), Fraction(60000, 1001)])
def test_a_constant_rate_is_exact_despite_rounded_timestamps(container, fps):
    video = Video(encode_video(grey_frames(30), container=container, fps=fps))
    assert (video.info.fps, video.info.duration) == (float(fps), float(30 / fps))
    assert video.index.seconds.tolist() == [float(i / fps) for i in range(30)]


@pytest.mark.parametrize("container", ["mp4", "mkv", "ts"])
def test_variable_rate(container):
    stamps = [*range(10), *range(10, 40, 3)]
    video = Video(encode_video(grey_frames(20), container=container, fps=20, stamps=stamps))
    assert video.index.seconds == pytest.approx(np.array(stamps) / 20)
    assert (video.info.frames, video.info.fps, video.info.duration) == (20, 10, 2)


def test_joined_recordings_keep_their_pace():
    video, _ = awkward("joined ts")
    assert (video.info.frames, video.info.fps, video.info.duration) == (80, 25, 3.2)


def test_threads_share_an_index():
    video, expected = awkward("open GOP")
    with ThreadPoolExecutor(4) as pool:
        for start, clip in enumerate(pool.map(lambda start: video.clip(range(start, start + 9)), range(30))):
            assert np.array_equal(clip, expected[start : start + 9])


def test_frame_numbers_are_checked():
    video, _ = awkward("open GOP")
    with pytest.raises(BadSample, match="frame 40 is wanted, but the video has 40 frames"):
        video.clip([39, 40])
    for numbers in ([-1], [3, 2]):
        with pytest.raises(PacklakeError, match="must not be negative or go back"):
            video.clip(numbers)
