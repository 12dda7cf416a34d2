"""Finding cuts in thumbnails, on footage whose cuts are known."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from video_fixtures import Video, encode_video, moving_frames

from packlake._derive.shots import within_lengths
from packlake._media.footage import cuts, shots


def take(seed, lefts, zoom=1):
    """A view of 64 × 36 cells on a wide scene, with its left edge at each of these cells."""
    scene = Image.fromarray(moving_frames(1, 600, 72, seed=seed)[0]).convert("YCbCr")
    views = (scene.resize((64, 36), box=(left, 0, left + 64 / zoom, 36 / zoom)) for left in lefts)
    return np.array([np.asarray(view).transpose(2, 0, 1) for view in views], float)


def slow(seed, count=40):
    return take(seed, np.arange(count) / 3)


def shots_of(*parts):
    frames = np.concatenate(parts).clip(0, 255).round().astype(np.uint8)
    found = cuts.find_shots((frames[first : first + 50] for first in range(0, len(frames), 50)), 25)
    return [(shot.start, shot.stop) for shot in found]


def lit(frames, gains):
    frames = frames.copy()
    frames[:, 0] *= np.reshape(gains, (-1, 1, 1))
    return frames


def test_cuts_between_scenes_and_between_framings_of_one():
    closer = take(1, np.arange(40) / 3, zoom=1.6)
    assert shots_of(slow(0), slow(1), closer, slow(2, 3)) == [(0, 40), (40, 80), (80, 120), (120, 123)]
    assert shots_of(*(np.full((9, 3, 36, 64), level) for level in (80, 170))) == [(0, 9), (9, 18)]
    assert shots_of(slow(0, 1)) == [(0, 1)] and shots_of(slow(0, 1), slow(1, 1)) == [(0, 1), (1, 2)]


@pytest.mark.parametrize("gains", [[2], [4, 4, 4], [20], [20, 3, 1.5], [0], [3, 1, 1, 3], [1.5] * 20])
def test_a_flash_or_a_lamp_is_no_cut(gains):
    assert shots_of(lit(slow(0), [1] * 20 + gains + [1] * (20 - len(gains)))) == [(0, 40)]


@pytest.mark.parametrize("speed", [4, 12, 30])
def test_a_pan_is_no_cut_and_does_not_hide_one(speed):
    pan = take(0, np.cumsum([0] * 15 + [speed] * 15 + [0] * 15))
    assert shots_of(pan, slow(1)) == [(0, 45), (45, 85)]


def test_frames_that_are_held_are_no_cuts():
    assert shots_of(take(0, np.arange(15) * 9).repeat(3, axis=0), slow(1)) == [(0, 45), (45, 85)]


def test_fades_and_dissolves_belong_to_no_shot():
    ramp = np.arange(12) / 12
    fading = lit(slow(0), [1] * 28 + [*ramp[::-1]]), lit(slow(1), [0] * 10 + [*ramp] + [1] * 18)
    assert np.abs(np.subtract(shots_of(*fading), [(0, 28), (62, 80)])).max() <= 2
    first, second, mix = slow(2), slow(3), ramp.reshape(-1, 1, 1, 1) + 1 / 24
    (_, end), (start, _) = shots_of(first[:28], first[28:] * (1 - mix) + second[:12] * mix, second[12:])
    assert 24 <= end <= 29 and 39 <= start <= 44
    assert shots_of(lit(slow(0), [0] * 40)) == []


def test_bars_and_a_banner_hide_no_cut():
    frames = np.concatenate([slow(0), slow(1)])
    frames[:, 0, 29:] = slow(5, 1)[0, 0, 29:]
    frames[:, 0, :, :12] = frames[:, 0, :, -12:] = 16
    assert shots_of(frames) == [(0, 40), (40, 80)]


def test_shots_do_not_depend_on_how_many_frames_are_held(monkeypatch):
    parts = [lit(slow(seed, 43), [1] * 35 + [1 - seed % 2 * step / 7 for step in range(8)]) for seed in range(9)]
    whole = shots_of(*parts)
    monkeypatch.setattr(cuts, "_JUDGED_AT_ONCE", 1)
    assert len(whole) == 9 and shots_of(*parts) == whole


@pytest.mark.parametrize(
    ("name", "starts"),
    [("bikes.mkv", [0, 30, 76, 137, 187, 242]), ("bigbuckbunny.mp4", [0]), ("sample.avi", [19])],
)
def test_real_footage(data_dir, name, starts):
    video = Video((data_dir / "videos" / name).read_bytes())
    found = shots.video_shots(video.read, video.index, video.info.fps, 2, lambda _: None)
    assert [shot.start for shot in found] == starts


@pytest.mark.parametrize("eventful", [2, 1000])
def test_cuts_are_exact_although_frames_are_skipped(monkeypatch, eventful):
    takes = [moving_frames(count, seed=count) for count in (13, 14, 15, 16, 17)]
    video = Video(encode_video([*chain(*takes[:4]), *[np.zeros((64, 96, 3), np.uint8)] * 12, *takes[4]], gop=50))
    monkeypatch.setattr(shots, "_EVENTFUL", eventful)
    monkeypatch.setattr("packlake._media.video.decode.clip._PIECE_FRAMES", 40)
    assert len(shots._frames_to_watch(video.index)) < 0.8 * video.index.frames
    done = []
    found = shots.video_shots(video.read, video.index, 25, 1, done.append)
    assert found == [range(13), range(13, 27), range(27, 42), range(42, 58), range(70, 87)] and sum(done) == 87


@given(st.lists(st.sampled_from([0.04, 0.04, 0.1, 0.7]), min_size=1, max_size=80), st.floats(0, 1), st.floats(0, 2))
def test_parts_keep_within_the_lengths_and_lose_nothing_without_a_least(steps, least, more):
    edges, shot, most = np.cumsum([0, 1, *steps]), range(1, 1 + len(steps)), least + more + 0.01
    for part in within_lengths(shot, edges, least, most):
        seconds = edges[part.stop] - edges[part.start]
        assert seconds >= least - 0.002 and (seconds <= most + 0.0021 or len(part) == 1)
    assert [frame for part in within_lengths(shot, edges, 0, most) for frame in part] == list(shot)
    assert within_lengths(shot, edges, 0, None) == [shot]
