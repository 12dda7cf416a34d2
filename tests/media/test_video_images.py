"""Animations and folders of frames as videos."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image, ImageOps
from video_fixtures import Video, encode_animation, grey_frames, grey_number, moving_frames, plain_crop, psnr

from packlake._errors import BadSample, PacklakeError
from packlake._media.video import is_animated, is_video, pack_frames, probe_video
from packlake._plan.crop import covering_crop

KINDS = ["gif", "webp", "png"]
FRAMES = moving_frames(6)


def saved(pixels, kind="png", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def folder(frames=FRAMES):
    return [(f"{number:03}.png", saved(frame)) for number, frame in enumerate(frames)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_animation_has_its_real_delays(kind):
    data = encode_animation(grey_frames(4), kind, [40, 200, 0, 60])
    video = Video(data)
    assert is_animated(data)
    assert not is_video(data)
    info = video.info
    assert (info.format, info.width, info.height, info.frames, info.duration, info.fps) == (kind, 64, 48, 4, 0.4, 10)
    assert video.index.seconds.tolist() == [0, 0.04, 0.24, 0.34]
    assert [grey_number(picture) for picture in video.clip([1, 1, 3])] == [1, 1, 3]
    assert Video(encode_animation(grey_frames(4), kind, 40)).info.fps == 25


@pytest.mark.parametrize("kind", ["webp", "png"])
def test_an_animation_is_cropped_and_flipped(kind):
    crop = covering_crop((96, 64), 33, 41, x=0.9, flipped=True)
    for picture, frame in zip(Video(encode_animation(FRAMES, kind)).clip(range(2, 6), crop), FRAMES[2:], strict=True):
        assert psnr(picture, plain_crop(frame, crop)) >= 50


@pytest.mark.parametrize("orientation", [3, 6, 7])
@pytest.mark.parametrize("kind", ["webp", "png"])
def test_an_animation_is_turned_as_its_still_would_be(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    rest = list(map(Image.fromarray, FRAMES[1:]))
    video = Video(saved(FRAMES[0], kind, save_all=True, append_images=rest, duration=40, lossless=True, exif=exif))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(FRAMES[2], exif=exif)))))
    assert (video.info.height, video.info.width) == upright.shape[:2]
    crop = covering_crop((video.info.width, video.info.height), 33, 41, x=0.9, flipped=True)
    assert psnr(video.clip([2], crop)[0], plain_crop(upright, crop)) >= 50


@pytest.mark.parametrize("kind", KINDS)
def test_an_animation_shows_the_background(kind):
    frames = np.full((2, 8, 8, 4), (255, 0, 0, 0), np.uint8)
    frames[0, :, :2] = frames[1, :, :4] = (0, 0, 255, 255)
    picture = Video(encode_animation(frames, kind)).clip([1], background=(0, 99, 0))[0]
    assert (picture[:, :4] == (0, 0, 255)).all()
    assert (picture[:, 4:] == (0, 99, 0)).all()


def test_the_still_before_a_png_animation_is_no_frame():
    still, *frames = grey_frames(3)
    data = saved(still, save_all=True, default_image=True, append_images=[Image.fromarray(frame) for frame in frames])
    video = Video(data)
    assert video.info.frames == 2
    assert [grey_number(picture) for picture in video.clip([0, 1])] == [1, 2]


@pytest.mark.parametrize("kind", [*KINDS, "jpeg"])
def test_stills_are_not_animated(kind):
    assert not is_animated(saved(FRAMES[0], kind))
    assert not is_animated(saved(FRAMES[0], kind)[:14])


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_animation_is_refused(kind):
    data = encode_animation(FRAMES, kind)
    with pytest.raises(BadSample, match="truncated or damaged"):
        probe_video(data[: len(data) * 3 // 4])


def test_packed_frames_are_a_plain_deterministic_tar():
    files = [*folder(), ("夕方/" + "long" * 40 + ".png", saved(FRAMES[0]))]
    data = pack_frames(iter(files), 24)
    assert data == pack_frames(files, 24.0) != pack_frames(files, 25)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        assert [(member.name, tar.extractfile(member).read()) for member in tar] == files
    assert np.array_equal(Video(data).clip([6])[0], FRAMES[0])


def test_packed_frames_are_a_video():
    files = folder()
    video = Video(pack_frames(files, 30000 / 1001))
    info = video.info
    assert (info.format, info.codec, info.width, info.height, info.frames) == ("frames", "png", 96, 64, 6)
    assert (info.fps, info.duration, video.index.seconds[3]) == (30000 / 1001, 0.2002, 0.1001)
    assert np.array_equal(video.clip([4, 4]), [FRAMES[4]] * 2)
    assert [size for _, size in video.reads] == [len(files[4][1])]
    crop = covering_crop((96, 64), 32, 40, x=0.8, flipped=True)
    for picture, frame in zip(video.clip([0, 2, 4], crop), FRAMES[::2], strict=True):
        assert psnr(picture, plain_crop(frame, crop)) >= 38


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([], "the folder has no frames"),
        ([*folder(), ("bad.png", b"no picture")], r"frame bad\.png: "),
        ([*folder(), ("small.png", saved(FRAMES[0][:10]))], r"frame small\.png is 96x10, but 000\.png is 96x64"),
    ],
)
def test_bad_folders_are_refused(files, reason):
    with pytest.raises(BadSample, match=reason):
        probe_video(pack_frames(files, 24))


@pytest.mark.parametrize("size", [20_000, 20_480])
def test_truncated_packed_frames_are_refused(size):
    with pytest.raises(BadSample, match="truncated"):
        probe_video(pack_frames(folder(), 24)[:size])


@pytest.mark.parametrize("fps", [0, -1, float("nan"), "24"])
def test_packing_needs_a_rate(fps):
    with pytest.raises(PacklakeError, match="fps must be"):
        pack_frames(folder(), fps)
