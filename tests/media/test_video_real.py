"""Files from cameras, phones and other programs."""

import io

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from video_fixtures import Video, plain_crop, psnr

from packlake._errors import BadSample
from packlake._media.video import is_animated, is_video, probe_video
from packlake._plan.crop import covering_crop

FACTS = {
    "videos/bigbuckbunny.mp4": ("mp4", "h264", 1280, 720, 132),
    "videos/bikes.mkv": ("mkv", "h264", 640, 272, 250),
    "videos/bottle-detection.mp4": ("mp4", "h264", 640, 360, 1189),
    "videos/xmp480qt.mov": ("mov", "h264", 640, 360, 30),
    "videos/bbb_642x642_768kbps_30fps_vp9.webm": ("webm", "vp9", 642, 642, 90),
    "videos/sample.avi": ("avi", "mpeg4", 960, 400, 96),
    "videos/pixel-motion-photo-2-hevc-tracks.mp4": ("mp4", "hevc", 768, 1024, 58),
    "awkward/videos/cut_by_stream_copy.mp4": ("mp4", "h264", 128, 96, 87),
    "awkward/videos/transport_stream.ts": ("ts", "h264", 128, 96, 100),
    "awkward/videos/vp8.webm": ("webm", "vp8", 128, 96, 100),
    "awkward/videos/exactly_89_frames.mp4": ("mp4", "h264", 128, 96, 89),
    "awkward/videos/variable_rate.mp4": ("mp4", "h264", 128, 96, 60),
    "awkward/videos/odd_size.webm": ("webm", "vp9", 827, 467, 10),
    "awkward/videos/anamorphic.mp4": ("mp4", "h264", 192, 108, 10),
}


@pytest.mark.parametrize("name", FACTS)
def test_windows_match_a_plain_decode(data_dir, name):
    video = Video((data_dir / name).read_bytes())
    info = video.info
    assert (info.format, info.codec, info.width, info.height, info.frames, info.hdr) == (*FACTS[name], False)
    numbers = [0, info.frames // 2, info.frames // 2 + 1, info.frames - 1]
    with av.open(io.BytesIO(video.data)) as source:
        source.streams.video[0].codec_context.thread_count = 1
        expected, seconds = [], []
        for number, frame in enumerate(source.decode(video=0)):
            seconds.append(frame.time)
            if number in numbers:
                matrix = "ITU709" if name == "videos/bigbuckbunny.mp4" else None  # 720p without a tag
                stored = frame.to_ndarray(format="rgb24", src_colorspace=matrix, threads=1)
                expected.append(np.rot90(stored, frame.rotation // 90))
    assert video.index.seconds == pytest.approx(np.array(seconds) - seconds[0], abs=0.001)
    for picture, reference in zip(video.clip(numbers), expected, strict=True):
        assert psnr(picture, plain_crop(reference, video.whole)) >= 60
    for size in ((832, 480), (256, 256)):
        crop = covering_crop((info.width, info.height), *size, x=0.3, y=0.8, flipped=True)
        assert psnr(video.clip(numbers[1:2], crop)[0], plain_crop(expected[1], crop)) >= 38


@pytest.mark.parametrize(
    ("name", "first"), [("cut_by_stream_copy.mp4", 36), ("transport_stream.ts", 10), ("vp8.webm", 10)]
)
def test_a_window_from_any_start_is_exact(data_dir, name, first):
    video = Video((data_dir / "awkward/videos" / name).read_bytes())
    for number in range(video.info.frames):
        for crop in (video.whole, covering_crop((128, 96), 48, 32)):
            assert abs(video.clip([number], crop).mean() - (first + 2 * number)) <= 1


def test_rates(data_dir):
    steady = probe_video((data_dir / "awkward/videos/exactly_89_frames.mp4").read_bytes())
    varying = probe_video((data_dir / "awkward/videos/variable_rate.mp4").read_bytes())
    assert (steady.fps, steady.duration, varying.fps, varying.duration) == (16, 89 / 16, 15, 4)


@pytest.mark.parametrize("name", ["bt709.mp4", "full_range.webm"])
def test_tagged_colours(data_dir, name):
    video = Video((data_dir / "awkward/videos" / name).read_bytes())
    for crop in (video.whole, covering_crop((128, 96), 48, 32)):
        assert np.abs(video.clip([2], crop).astype(int) - (200, 60, 30)).max() <= 3


def test_hdr10(data_dir):
    video = Video((data_dir / "videos/sample_with_colr_mdcv_and_clli.mp4").read_bytes())
    info = video.info
    assert (info.codec, info.width, info.height, info.frames, info.hdr) == ("av1", 1920, 1080, 60, True)
    crop = covering_crop((1920, 1080), 416, 240)
    with av.open(io.BytesIO(video.data)) as source:
        washed_out = plain_crop(next(source.decode(video=0)).to_ndarray(format="rgb24"), crop)
    assert np.ptp(video.clip([0], crop)[0], axis=2).mean() > 1.3 * np.ptp(washed_out, axis=2).mean()


@pytest.mark.parametrize(("name", "reason"), [("audio_only.mp4", "no video"), ("unfinished_download.mp4", "truncated")])
def test_refused(data_dir, name, reason):
    with pytest.raises(BadSample, match=reason):
        probe_video((data_dir / "awkward/videos" / name).read_bytes())


def test_no_image_is_taken_for_a_video(data_dir):
    images = [path for path in (data_dir / "formats").rglob("*") if path.is_file()]
    assert images
    assert not [path.name for path in images if is_video(path.read_bytes()[:1024])]


@pytest.mark.parametrize(
    "name", ["gif/mixed-disposal.gif", "gif/large-gif-anim-combine.gif", "webp/animated.webp", "png/apng_ball.png"]
)
def test_animations(data_dir, name):
    video = Video((data_dir / "formats" / name).read_bytes())
    assert is_animated(video.data)
    with Image.open(io.BytesIO(video.data)) as image:
        white = Image.new("RGBA", image.size, "white")
        expected = [Image.alpha_composite(white, frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)]
    assert video.info.frames == len(expected)
    assert psnr(video.clip([len(expected) - 1])[0], np.asarray(expected[-1])[..., :3]) >= 50
