import numpy as np
import pytest
from fixtures import PARITY

from packlake import Clips, PacklakeError
from packlake._plan.clips import available_frames, follow_frames, plan_windows, source_frames


def windows(clips, frames, fps=25.0):
    found = plan_windows(clips, available_frames(clips, np.array([frames]), np.array([fps]), np.array([frames / fps])))
    return np.column_stack([found.start, found.length]).tolist()


@pytest.mark.parametrize("case", PARITY["windows"])
def test_windows_match_musubi(case):
    options = {name: case[name] for name in ("window", "stride", "count") if name in case}
    assert windows(Clips(case["frames"], lengths="all", **options), case["video_frames"]) == case["start_and_length"]


@pytest.mark.parametrize("case", PARITY["hunyuan_clip_lengths"])
def test_lengths_match_hunyuan(case):
    clips = Clips(case["frames"], frame_step=case["frame_step"], short="trim")
    assert windows(clips, case["video_frames"]) == [[0, case["length"]]]


@pytest.mark.parametrize(
    ("clips", "frames", "expected"),
    [
        (Clips([5, 13, 25]), 20, [[0, 13]]),
        (Clips([5, 13]), 4, []),
        (Clips([17, 33], short="trim", multiple=8), 16, [[0, 9]]),
        (Clips(5, window="middle"), 12, [[3, 5]]),
        (Clips(81, window="full"), 40, [[0, 37]]),
        (Clips(81, window="full"), 400, [[0, 81]]),
        (Clips(5, window="uniform", count=4), 6, [[0, 5], [1, 5]]),
        (Clips(5, window="uniform", count=1), 60, [[0, 5]]),
        (Clips(16, fps=16), 25, [[0, 16]]),
        (Clips(17, fps=16), 25, []),
    ],
)
def test_windows(clips, frames, expected):
    assert windows(clips, frames) == expected


def test_a_step_only_from_a_rate_up():
    clips = Clips(3, frame_step=2, frame_step_min_fps=50)
    assert [source_frames(clips, 1, 3, fps, None).tolist() for fps in (30, 49.998, 60)] == [
        [1, 2, 3],
        [2, 4, 6],
        [2, 4, 6],
    ]


def test_rounded_timestamps_do_not_repeat_a_frame():
    seconds = np.round(np.arange(300) / 30, 3)
    assert source_frames(Clips(1, fps=30), 0, 300, 30, seconds).tolist() == list(range(300))
    assert source_frames(Clips(1, fps=60), 0, 4, 30, seconds).tolist() == [0, 0, 1, 1]


def test_a_control_video_follows_by_number_or_by_time():
    target, numbers = np.arange(20) / 20, np.array([4, 6, 19])
    assert follow_frames(numbers, target, np.arange(20) / 7).tolist() == [4, 6, 19]
    assert follow_frames(numbers, target, np.arange(10) / 10).tolist() == [2, 3, 9]
    assert follow_frames(numbers, target, np.arange(19) / 20) is None


@pytest.mark.parametrize("options", [{"window": "slide"}, {"count": 2}, {"fps": 8, "frame_step": 2}, {"short": "pad"}])
def test_wrong_arguments(options):
    with pytest.raises(PacklakeError):
        Clips(5, **options)
