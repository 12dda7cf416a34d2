"""Geometry and colour against a full decode and Pillow."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from video_fixtures import Video, encode_animation, encode_video, moving_frames, plain_crop, plain_decode, psnr

from packlake._media.geometry import Orientation
from packlake._media.video import decode_clip_into
from packlake._media.video.decode.painter import FramePainter
from packlake._plan.crop import Crop, covering_crop

LEAST_DB = 38


def bars(width, height):
    """Saturated colours with hard edges, which show any loss or shift of chroma."""
    cells = np.random.default_rng(1).choice(np.array([40, 210], np.uint8), (height // 9 + 1, width // 7 + 1, 3))
    return [np.ascontiguousarray(cells.repeat(9, 0).repeat(7, 1)[:height, :width])]


def mild_bars(width, height):
    return [bars(width, height)[0] // 3 + 80]


def soft_colours(width, height):
    """Sharp in brightness, which shows any shift of the picture, and nearly flat in colour."""
    detail = moving_frames(1, width, height)[0][..., :1] // 2
    return [detail + np.linspace((20, 60, 90), (60, 50, 40), width).astype(np.uint8)]


SOURCES = {
    "soft colours": lambda: encode_video(soft_colours(320, 180)),
    "bars": lambda: encode_video(bars(320, 180)),
    "mild bars": lambda: encode_video(mild_bars(320, 180)),
    "not whole blocks": lambda: encode_video(moving_frames(1, 310, 174)),
    "odd width": lambda: encode_video(moving_frames(1, 307, 174), container="webm", codec="vp9"),
    "odd both ways": lambda: encode_video(moving_frames(1, 307, 173), container="webm", codec="vp9"),
    "full range": lambda: encode_video(moving_frames(1, 310, 174), pixel_format="yuvj420p"),
    "bt709": lambda: encode_video(moving_frames(1, 320, 180), colour={"colorspace": 1}),
    "10 bits": lambda: encode_video(moving_frames(1, 320, 180), pixel_format="yuv420p10le"),
    "4:2:2": lambda: encode_video(moving_frames(1, 310, 174), pixel_format="yuv422p"),
    "4:4:4": lambda: encode_video(bars(309, 173), pixel_format="yuv444p"),
    "grey": lambda: encode_video(moving_frames(1, 309, 173), container="mkv", codec="ffv1", pixel_format="gray"),
    "rgb": lambda: encode_video(bars(309, 173), codec="libx264rgb", pixel_format="rgb24"),
}


@cache
def source(name):
    data = SOURCES[name]()
    return Video(data), plain_decode(data)[0]


@st.composite
def crops(draw):
    resized_width = draw(st.integers(32, 400))
    resized_height = round(resized_width * draw(st.floats(0.5, 0.65)))
    width, height = draw(st.integers(16, resized_width)), draw(st.integers(16, resized_height))
    left, top = draw(st.integers(0, resized_width - width)), draw(st.integers(0, resized_height - height))
    return Crop(resized_width, resized_height, left, top, width, height, draw(st.booleans()))


@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=40)
@given(crop=crops())
def test_any_crop_matches_a_full_decode_and_bicubic_resize(name, crop):
    video, picture = source(name)
    assert psnr(video.clip([0], crop)[0], plain_crop(picture, crop)) >= LEAST_DB


@pytest.mark.parametrize("name", SOURCES)
def test_unscaled_pictures_are_clean_to_the_last_column(name):
    video, picture = source(name)
    assert (video.info.height, video.info.width) == picture.shape[:2]
    assert np.abs(video.clip([0])[0].astype(int) - picture).max() <= (12 if name == "10 bits" else 6)


@pytest.mark.parametrize("width", range(97, 113))
@pytest.mark.parametrize("name", ["soft colours", "mild bars", "bars"])
def test_shrunk_pictures_are_clean_to_the_last_row_and_column(name, width):
    video, picture = source(name)
    crop = Crop(width, width - 40, 1, 0, width - 1, width - 40)
    assert np.abs(video.clip([0], crop)[0].astype(int) - plain_crop(picture, crop)).max() <= 16


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (2, 2), (3, 5)])
def test_tiny_outputs(size):
    video, picture = source("soft colours")
    crop = covering_crop((320, 180), *size)
    assert psnr(video.clip([0], crop)[0], plain_crop(picture, crop)) >= 35


def test_a_frame_has_the_same_pixels_in_every_window():
    video = Video(encode_video(soft_colours(320, 180) + mild_bars(320, 180) + bars(320, 180) + soft_colours(320, 180)))
    crop = covering_crop((320, 180), 96, 64)
    assert np.array_equal(video.clip(range(4), crop), [video.clip([number], crop)[0] for number in range(4)])


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("make", [encode_video, lambda frames: encode_animation(frames, "webp")])
def test_decoding_into_an_array_of_any_layout(make, flipped):
    video, numbers = Video(make(moving_frames(4))), [0, 0, 2, 3, 3, 3]
    crop = covering_crop((96, 64), 32, 24, flipped=flipped)
    planar, packed = np.zeros((3, 6, 24, 32), np.uint8), np.zeros((6, 24, 32, 3), np.uint8)
    for out in (planar.swapaxes(0, 1), packed.transpose(0, 3, 1, 2)):
        decode_clip_into(video.read, video.index, numbers, crop, out)
        assert np.array_equal(out.transpose(0, 2, 3, 1), [video.clip([number], crop)[0] for number in numbers])


@pytest.mark.parametrize("size", [(310, 174), (96, 64)])
def test_frames_stored_bottom_row_first(size):
    video, picture = source("not whole blocks")
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", "video_size=310x174:pix_fmt=yuv420p:time_base=1/25"),
        graph.add("vflip"),
        graph.add("buffersink"),
    )
    with av.open(io.BytesIO(video.data)) as opened:
        graph.push(next(opened.decode(video=0)))
    frame, crop = graph.pull(), covering_crop((310, 174), *size)
    assert frame.planes[0].line_size < 0
    painted = np.empty((3, crop.height, crop.width), np.uint8)
    FramePainter(crop, Orientation(), (0, 0, 0)).paint(frame, None, painted)
    assert psnr(painted.transpose(1, 2, 0), plain_crop(picture[::-1], crop)) >= LEAST_DB


@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation_and_mirroring(container, rotation, mirrored):
    data = encode_video(moving_frames(1, 160, 96), container=container, rotation=rotation, mirrored=mirrored)
    video, shown = Video(data), np.rot90(plain_decode(data)[0], rotation // 90)
    shown = shown[:, ::-1] if mirrored else shown
    assert np.array_equal(video.clip([0])[0], shown)
    for flipped in (False, True):
        for size in ((48, 24), (21, 50)):
            crop = covering_crop((video.info.width, video.info.height), *size, x=0.2, y=0.9, flipped=flipped)
            assert psnr(video.clip([0], crop)[0], plain_crop(shown, crop)) >= LEAST_DB


@pytest.mark.parametrize(
    ("aspect", "rotation", "size"), [(Fraction(4, 3), 0, (128, 64)), (Fraction(2, 3), 0, (64, 64)), (2, 90, (64, 192))]
)
def test_pixel_aspect(aspect, rotation, size):
    data = encode_video(moving_frames(1), pixel_aspect=Fraction(aspect), rotation=rotation)
    video = Video(data)
    assert (video.info.width, video.info.height) == size
    crop = covering_crop(size, 40, 32, x=0.1)
    assert psnr(video.clip([0], crop)[0], plain_crop(np.rot90(plain_decode(data)[0], rotation // 90), crop)) >= LEAST_DB


@pytest.mark.parametrize(("container", "codec"), [("mp4", "h264"), ("webm", "vp9"), ("mkv", "mpeg4")])
@pytest.mark.parametrize("colour_range", [1, 2])
@pytest.mark.parametrize("matrix", [1, 6, 9])
def test_matrix_and_range(container, codec, matrix, colour_range):
    frames = [np.full((64, 96, 3), (200, 60, 30), np.uint8)]
    colour = {"colorspace": matrix, "color_range": colour_range}
    video = Video(encode_video(frames, container=container, codec=codec, colour=colour))
    for crop in (video.whole, covering_crop((96, 64), 32, 32), covering_crop((96, 64), 128, 128)):
        assert np.abs(video.clip([0], crop).astype(int) - (200, 60, 30)).max() <= 3


def test_a_change_of_size_mid_stream():
    data = encode_video(moving_frames(14), container="ts") + encode_video(moving_frames(14, 192, 128), container="ts")
    video, pictures = Video(data), plain_decode(data)
    assert (video.info.width, video.info.height, video.info.frames) == (96, 64, 28)
    crop = covering_crop((96, 64), 64, 56)
    for numbers in (range(10, 20), range(26, 28)):
        for number, picture in zip(numbers, video.clip(numbers, crop), strict=True):
            assert psnr(picture, plain_crop(pictures[number], crop)) >= LEAST_DB


@pytest.mark.parametrize(
    ("container", "codec", "pixel_format", "options"),
    [
        ("webm", "vp9", "yuva420p", {}),
        ("webm", "vp8", "yuva420p", {"auto-alt-ref": "0"}),
        ("mkv", "ffv1", "yuva420p", {}),
        ("mov", "png", "rgba", {}),
        ("mov", "prores_ks", "yuva444p10le", {}),
    ],
)
def test_transparency_shows_the_background(container, codec, pixel_format, options):
    frames = [np.full((48, 100, 4), (220, 20, 20, 0), np.uint8) for _ in range(16)]
    for number, frame in enumerate(frames):
        frame[..., 3] = 17 * number
    video = Video(encode_video(frames, container=container, codec=codec, pixel_format=pixel_format, options=options))
    for crop in (video.whole, covering_crop((100, 48), 16, 16)):
        for number in (0, 7, 14, 15):
            expected = np.array([220, 20, 20]) * number / 15 + np.array([0, 100, 255]) * (1 - number / 15)
            assert np.abs(video.clip([number], crop, (0, 100, 255)) - expected).max() <= 5


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    shown = np.asarray(nits) / 1000
    scene = shown / np.maximum(shown @ (0.2627, 0.678, 0.0593), 1e-9)[:, None] ** (0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    )


def encode_hdr(signals, transfer):
    """One flat frame for each R'G'B', coded by the formulas of BT.2100 and not by FFmpeg's scaler."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        stream = output.add_stream("ffv1", 25, width=64, height=48, pix_fmt="yuv420p10le")
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc, context.color_range = 9, 9, transfer, 1
        for red, green, blue in signals:
            luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
            codes = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
            frame = av.VideoFrame(64, 48, "yuv420p10le")
            for plane, code in zip(frame.planes, codes, strict=True):
                np.frombuffer(plane, np.uint16)[:] = round(code)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(("transfer", "signal"), [(16, pq), (18, hlg)])
def test_hdr_is_flagged_and_tone_mapped(transfer, signal):
    sdr = np.array([(0, 0, 0), (60, 60, 60), (128, 128, 128), (180, 60, 50), (70, 150, 90)])
    to_bt2020 = np.array([(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)])
    highlights = np.array([203, 400, 1000])[:, None].repeat(3, 1)
    video = Video(encode_hdr(signal(np.vstack([203 * (sdr / 255) ** 2.4 @ to_bt2020.T, highlights])), transfer))
    assert video.info.hdr
    for crop in (video.whole, covering_crop((64, 48), 20, 20, flipped=True)):
        colours = video.clip(range(8), crop).mean((1, 2))
        assert np.abs(colours[:5] - sdr).max() <= 2, "what SDR can show stays as it is"
        assert np.abs(colours[5:] - np.array([227, 244, 255])[:, None]).max() <= 2, "highlights keep their order"
