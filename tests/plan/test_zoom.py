import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import RandomResizedCrop

from packlake import PacklakeError, Zoom
from packlake._plan.crop import fitting_crops
from packlake._plan.draws import Draws
from packlake._plan.zoom import zoomed_crops

SIDES = st.tuples(st.integers(1, 9000), st.integers(1, 9000))


def boxes(zoom, original, output, count):
    """Left, top, width and height in the original."""
    draws = [Draws(0, 0, str(number)) for number in range(count)]
    crops = zoomed_crops(zoom, np.tile(original, (count, 1)), np.tile(output, (count, 1)), draws)
    return crops[:, 2:6] * np.tile(np.divide(original, crops[:, :2]), 2)


def largest_gap(ours, theirs):
    """Between two cumulative distributions, as in the Kolmogorov-Smirnov test."""
    places = np.concatenate([ours, theirs])
    return np.abs(
        np.sort(ours).searchsorted(places) / len(ours) - np.sort(theirs).searchsorted(places) / len(theirs)
    ).max()


@pytest.mark.parametrize(
    ("original", "output", "options"),
    [
        ((640, 480), (9000, 9000), {}),
        ((300, 1500), (9000, 9000), {}),  # often, no attempt fits
        ((1920, 1080), (12000, 6000), {"scale": (0.5, 0.9), "ratio": (0.8, 1.1)}),
    ],
)
def test_boxes_are_distributed_as_torchvisions(original, output, options):
    zoom, count, image = Zoom(**options), 3000, torch.empty(1, *original[::-1])
    ratio = [end * output[0] / output[1] for end in zoom.ratio]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = np.array([RandomResizedCrop.get_params(image, zoom.scale, ratio) for _ in range(count)])[
            :, [1, 0, 3, 2]
        ]
    ours = boxes(zoom, original, output, count).round()
    for measure in (
        *(lambda b, n=n: b[:, n] for n in range(4)),
        lambda b: b[:, 2] * b[:, 3],
        lambda b: b[:, 2] / b[:, 3],
    ):
        assert largest_gap(measure(ours), measure(theirs)) < 0.05  # by chance, once in a thousand


def test_draws_stay_as_they_are():
    assert boxes(Zoom(), (640, 480), (9000, 9000), 2).round().tolist() == [[274, 49, 352, 400], [132, 27, 410, 387]]


@given(SIDES, SIDES, st.floats(0.01, 1), st.floats(0.1, 10))
def test_a_crop_lies_within_its_picture(original, output, scale, ratio):
    zoom, draws = Zoom(scale=(scale, 1), ratio=sorted([ratio, 1])), [Draws(0, 0, name) for name in "abcd"]
    crops = zoomed_crops(zoom, np.tile(original, (4, 1)), np.tile(output, (4, 1)), draws)
    assert (crops[:, 4:6] == output).all() and (crops[:, 2:4] >= 0).all()
    assert (crops[:, 2:4] + output <= crops[:, :2]).all()


@given(SIDES, SIDES)
def test_a_fitted_picture_is_whole_and_touches_two_edges(original, output):
    (crop,) = fitting_crops([original], output)
    exact = np.multiply(original, np.divide(output, original).min())
    assert (crop[:2] == crop[4:6]).all() and not crop[2:4].any() and (crop[:2] == output).any()
    assert np.abs(crop[:2] - exact.clip(min=1)).max() <= 0.5001


@pytest.mark.parametrize(
    "options", [{"scale": (1, 0.5)}, {"scale": (0, 1)}, {"scale": [0.1, 0.2, 0.3]}, {"ratio": "1"}]
)
def test_wrong_ranges(options):
    with pytest.raises(PacklakeError, match=f"Zoom's {next(iter(options))}"):
        Zoom(**options)
