"""What players correct is corrected, also with an index of the first release, and `pixel_revision` says where."""

import io
import struct

import av
import numpy as np
import pytest
from fixtures import ROOT
from PIL import Image, ImageCms
from video_fixtures import Video, encode_video, moving_frames, plain_crop, plain_decode, psnr

from packlake._errors import BadSample
from packlake._media.video import coded_clip, pixel_revision
from packlake._media.video.probe import stream as probing
from packlake._plan.crop import covering_crop

both_indexes = pytest.mark.parametrize("released", [False, True], ids=["new index", "released index"])
FAST = {"preset": "ultrafast"}


def opened(data, released, size=None):
    return Video(data).as_first_released(size) if released else Video(data)


def revision(video):
    return pixel_revision(video.read, video.index)


def needs_cpu(video):
    return coded_clip(video.read, video.index, [0]) is None


def flat_yuv(colour, red_share, blue_share, width, height, **tags):
    """One frame, coded by the standards' formulas and not by FFmpeg's scaler."""
    red, green, blue = np.array(colour) / 255
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    codes = 16 + 219 * luma, 128 + 112 * (blue - luma) / (1 - blue_share), 128 + 112 * (red - luma) / (1 - red_share)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", 25, FAST | {"qp": "4"}, width=width, height=height)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame(width, height, "yuv420p")
        for plane, code in zip(frame.planes, codes, strict=True):
            np.frombuffer(plane, np.uint8)[:] = round(code)
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@both_indexes
@pytest.mark.parametrize(
    ("size", "tags", "shares", "changed"),
    [
        ((960, 720), {}, (0.2126, 0.0722), 1),
        ((1280, 536), {}, (0.2126, 0.0722), 1),
        ((1024, 576), {}, (0.299, 0.114), 0),
        ((960, 720), {"colorspace": 6}, (0.299, 0.114), 0),
        ((960, 720), {"colorspace": 1}, (0.2126, 0.0722), 0),
    ],
)
def test_untagged_hd_is_bt709(released, size, tags, shares, changed):
    video = opened(flat_yuv((30, 200, 60), *shares, *size, **tags), released)
    for crop in (video.whole, covering_crop(size, 64, 64)):
        assert np.abs(video.clip([0], crop)[0, ::9, ::9].astype(int) - (30, 200, 60)).max() <= 3
    assert revision(video) == changed
    window = coded_clip(video.read, video.index, [0])
    assert (window.width, window.height, window.red_share, window.blue_share) == (*size, *shares)
    assert not window.full_range


@both_indexes
@pytest.mark.parametrize(
    ("primaries", "from_srgb"),
    [
        (9, [(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)]),
        (12, [(0.8225, 0.1775, 0), (0.0332, 0.9668, 0), (0.0171, 0.0724, 0.9105)]),
    ],
)
def test_wide_primaries_are_converted(released, primaries, from_srgb):
    light = np.array(from_srgb) @ ((np.array([200, 60, 30]) / 255 + 0.055) / 1.055) ** 2.4
    coded = (1.055 * light ** (1 / 2.4) - 0.055) * 255
    video = opened(flat_yuv(coded, 0.2627, 0.0593, 96, 64, colorspace=9, color_primaries=primaries), released)
    for crop in (video.whole, covering_crop((96, 64), 24, 24, flipped=True)):
        assert np.abs(video.clip([0], crop).astype(int) - (200, 60, 30)).max() <= 4
    assert revision(video) == 1
    assert needs_cpu(video)


def animation(frames, kind, **options):
    file = io.BytesIO()
    frames[0].save(file, kind, save_all=True, append_images=frames[1:], lossless=True, quality=100, **options)
    return file.getvalue()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@both_indexes
@pytest.mark.parametrize("kind", ["png", "webp", "avif"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_an_animations_profile_is_applied(released, kind, is_swapped):
    colours = np.array([(200, 90, 20), (30, 60, 220), (120, 200, 10)])
    frames = [Image.new("RGB", (16, 16), tuple(colour)) for colour in colours]
    video = opened(animation(frames, kind, icc_profile=RED_FOR_BLUE if is_swapped else SRGB), released)
    assert revision(video) == is_swapped
    assert bool(video.reads) == released
    expected = colours[:, ::-1] if is_swapped else colours
    assert np.abs(video.clip(range(3), covering_crop((16, 16), 8, 8))[:, 4, 4] - expected).max() <= 3


@both_indexes
def test_an_animation_of_16_bit_grey_is_not_clipped(released):
    frames = [Image.fromarray(np.full((8, 8), 257 * level, np.uint16)) for level in (40, 160)]
    video = opened(animation(frames, "png"), released)
    assert video.clip([0, 1])[:, 4, 4].tolist() == [[40] * 3, [160] * 3]
    assert revision(video) == 1


def woven(count, top_first):
    """A bar that moves 6 pixels from field to field. Returns the frames, and the picture of each first field."""
    moments = [np.full((64, 192, 3), 30, np.uint8) for _ in range(2 * count)]
    for number, picture in enumerate(moments):
        picture[:, 6 * number : 6 * number + 16] = 220
    frames = [picture.copy() for picture in moments[::2]]
    for frame, later in zip(frames, moments[1::2], strict=True):
        frame[int(top_first) :: 2] = later[int(top_first) :: 2]
    return frames, np.stack(moments[::2])


@both_indexes
@pytest.mark.parametrize(("container", "order"), [("ts", "tff"), ("mp4", "bff")])
def test_interlaced_frames_lose_their_combs(released, container, order):
    frames, expected = woven(14, order == "tff")
    file = io.BytesIO()
    with av.open(file, "w", format={"ts": "mpegts"}.get(container, container)) as output:
        stream = output.add_stream("libx264", 25, {"flags": "+ildct+ilme", "g": "5", "qp": "4"}, width=192, height=64)
        graph = av.filter.Graph()
        source = graph.add("buffer", "video_size=192x64:pix_fmt=yuv420p:range=1:time_base=1/25")
        graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink"))
        for number, pixels in enumerate(frames):
            graph.push(av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format="yuv420p", dst_color_range=1))
            frame = graph.pull()
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    video = opened(file.getvalue(), released)
    clip = video.clip(range(14))
    assert psnr(np.stack(plain_decode(video.data)), expected) < 20
    assert psnr(clip, expected) > 35
    for numbers in ([0], [4, 5], [2, 4, 4, 9], [13]):
        assert np.array_equal(video.clip(numbers), clip[numbers])
    assert revision(video) == 1
    assert needs_cpu(video)


def with_clean_aperture(data, *fractions):
    """The moov box must come last."""
    data, box = bytearray(data), struct.pack(">I4s8i", 40, b"clap", *fractions)
    at = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, at)
        size = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (size + len(box)).to_bytes(4)
    return bytes(data[: at - 4 + size] + box + data[at - 4 + size :])


def with_pixel_crop(data, left, top, right, bottom):
    """Copy 96x64 VP9 into a Matroska file that states a crop, which no muxer at hand writes."""
    crops = b"".join(
        b"\x54" + name + b"\x81" + bytes([size])
        for name, size in zip((b"\xcc", b"\xbb", b"\xdd", b"\xaa"), (left, top, right, bottom), strict=True)
    )
    with av.open(io.BytesIO(data)) as source:
        packets = [bytes(packet) for packet in source.demux(video=0) if packet.size]

    def element(name, body):
        return name + (len(body) | 1 << 56).to_bytes(8) + body

    track = element(b"\xd7", b"\1") + element(b"\x83", b"\1") + element(b"\x86", b"V_VP9")
    track += element(b"\xe0", element(b"\xb0", bytes([96])) + element(b"\xba", bytes([64])) + crops)
    blocks = [element(b"\xa3", b"\x81" + (40 * i).to_bytes(2) + b"\0" + packet) for i, packet in enumerate(packets)]
    segment = element(b"\x15\x49\xa9\x66", element(b"\x2a\xd7\xb1", (10**6).to_bytes(3)))
    segment += element(b"\x16\x54\xae\x6b", element(b"\xae", track))
    segment += element(b"\x1f\x43\xb6\x75", element(b"\xe7", b"\0") + b"".join(blocks))
    return element(b"\x1a\x45\xdf\xa3", element(b"\x42\x82", b"matroska")) + element(b"\x18\x53\x80\x67", segment)


FRAMES = moving_frames(3)
LOSSLESS = {"x264-params": "qp=0"}
# Each shows the 72x40 pixels at (16, 4) of the 96x64 that the second entry decodes to.
CROPPED = {
    "clean aperture": lambda: (with_clean_aperture(data := encode_video(FRAMES), 72, 1, 40, 1, 8, 2, -8, 1), data),
    "pixel crop": lambda: (
        with_pixel_crop(data := encode_video(FRAMES, container="webm", codec="vp9"), 16, 4, 8, 20),
        data,
    ),
}


@pytest.mark.parametrize("name", CROPPED)
def test_a_containers_crop_is_applied(name):
    data, uncropped = CROPPED[name]()
    video, picture = Video(data), plain_decode(uncropped)[2]
    assert (video.info.width, video.info.height) == (72, 40)
    assert np.array_equal(video.clip([2])[0], picture[4:44, 16:88])
    crop = covering_crop((72, 40), 24, 24, x=0.1)
    assert psnr(video.clip([2], crop)[0], plain_crop(picture[4:44, 16:88], crop)) >= 38
    assert video.info.frame_index[4] == 2, "the first release must refuse it, as it would stretch the whole frame"
    assert (revision(video), needs_cpu(video)) == (1, True)

    video.as_first_released((96, 64))  # the lake says 3:2, so the middle 60x40 of the visible part is shown
    assert psnr(video.clip([2])[0], plain_crop(picture[4:44, 22:82], video.whole)) >= 38
    assert (revision(video), needs_cpu(video)) == (1, True)


@pytest.mark.parametrize(
    "fractions", [(200, 1, 40, 1, 0, 1, 0, 1), (72, 0, 40, 1, 0, 1, 0, 1), (0, 1, 0, 1, 0, 1, 0, 1)]
)
def test_an_impossible_aperture_is_ignored(fractions):
    video = Video(with_clean_aperture(encode_video(FRAMES), *fractions))
    assert (video.info.width, video.info.height, revision(video)) == (96, 64, 0)


@pytest.mark.parametrize("container", ["mp4", "ts"])
def test_the_codecs_crop_on_the_left_is_applied(container):
    picture = plain_decode(encode_video(FRAMES, options=LOSSLESS))[2]
    video = Video(encode_video(FRAMES, container=container, options={"x264-params": "qp=0:crop-rect=12,8,0,0"}))
    assert (video.info.width, video.info.height) == (84, 56)
    assert np.array_equal(video.clip([2])[0], picture[8:, 12:])
    video.as_first_released((96, 56))
    assert psnr(video.clip([2])[0], plain_crop(picture[11:60, 12:], video.whole)) >= 30
    assert revision(video) == 1


@both_indexes
@pytest.mark.parametrize("container", ["mp4", "mov", "mkv", "avi", "ts"])
def test_other_videos_keep_their_revision(released, container):
    video = opened(encode_video(FRAMES, container=container, sound=True), released)
    assert revision(video) == 0
    assert released or not video.reads
    assert len(video.reads) <= 4
    assert video.info.frame_index[4] == 1


@both_indexes
def test_a_palette_in_avi(released):
    video = opened((ROOT / "tests/data/faults/palette_video/palette.avi").read_bytes(), released)
    colours = [[200, 60, 30], [30, 200, 60], [60, 30, 200], [90, 90, 90], [0, 0, 0]]
    assert video.clip(range(5))[:, 0, 0].tolist() == colours
    assert video.clip([2])[0, 0, 0].tolist() == colours[2]
    assert revision(video) == 1


@pytest.mark.parametrize("container", ["avi", "mov"])
def test_palettes_of_other_kinds(container):
    file, random = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream("rawvideo", 25, width=32, height=16, pix_fmt="pal8")
        for number in range(4):
            if number == 0 or container == "avi":  # AVI can change its palette from frame to frame
                palette = np.insert(random.integers(0, 256, (256, 3), np.uint8), 0, 255, axis=1)
            frame = av.VideoFrame.from_ndarray((random.integers(0, 256, (16, 32), np.uint8), palette), format="pal8")
            output.mux(stream.encode(frame))
    video, expected = Video(file.getvalue()), plain_decode(file.getvalue())
    for number in range(4):
        assert np.abs(video.clip([number])[0].astype(int) - expected[number]).max() <= 1
    if container == "mov":
        with pytest.raises(BadSample, match="lacks the video's palette"):
            video.as_first_released().clip([0])


def with_dolby_units(kinds, **colour):
    """10-bit HEVC whose packets end in NAL units of these types, where Dolby Vision puts its own."""
    data, file = encode_video(FRAMES, codec="hevc", pixel_format="yuv420p10le", colour=colour), io.BytesIO()
    units = b"".join(struct.pack(">IBB6s", 8, kind << 1, 1, b"\x19\x08\x09\x08\x40\x80") for kind in kinds)
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                longer = av.Packet(bytes(packet) + units)
                for name in ("pts", "dts", "time_base", "is_keyframe"):
                    setattr(longer, name, getattr(packet, name))
                longer.stream = stream
                output.mux(longer)
    return file.getvalue()


def test_dolby_vision_without_a_base_picture_is_refused(monkeypatch):
    profile_5 = with_dolby_units([62], color_range=2)
    for data in (profile_5, with_dolby_units([], color_trc=16, colorspace=15)):
        with pytest.raises(BadSample, match=r"Dolby Vision.*convert it"):
            Video(data)
    monkeypatch.setattr(probing, "refuse_dolby_only_colours", lambda *_: None)
    with pytest.raises(BadSample, match="Dolby Vision"):
        Video(profile_5).as_first_released().clip([1])


@both_indexes
@pytest.mark.parametrize(("kinds", "colour"), [([], {}), ([63, 62], {}), ([62], {"color_trc": 18, "colorspace": 9})])
def test_dolby_vision_with_a_base_picture_shows_that(released, kinds, colour):
    video = opened(with_dolby_units(kinds, **colour), released)
    assert np.array_equal(video.clip([1]), Video(with_dolby_units([], **colour)).clip([1]))


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p", "yuv444p"])
def test_a_recording_of_limited_range_keeps_it_after_one_of_full_range(pixel_format):
    green = [np.full((62, 90, 3), (20, 220, 40), np.uint8)] * 8
    colours = [{"colorspace": 1, "color_range": color_range} for color_range in (2, 1)]
    video = Video(b"".join(encode_video(green, container="ts", pixel_format=pixel_format, colour=c) for c in colours))
    clip = video.clip(range(4, 12))
    assert np.abs(clip.astype(int) - green[0]).max() <= 4
    assert np.array_equal(clip[-2:], video.clip([10, 11]))
