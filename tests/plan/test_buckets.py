import math

import numpy as np
import pytest
from fixtures import PARITY
from hypothesis import given
from hypothesis import strategies as st

from packlake import Buckets, PacklakeError
from packlake._plan.buckets import assign_buckets, bucket_sizes, parse_size
from packlake._plan.crop import covering_crop

sides = st.integers(1, 6000)


def names(buckets):
    return [f"{width}x{height}" for width, height in bucket_sizes(buckets)]


def pick(buckets, size):
    width, height = assign_buckets(buckets, *np.array([parse_size(size)]).T)
    return f"{width[0]}x{height[0]}"


@pytest.mark.parametrize("case", PARITY["musubi_buckets"])
def test_musubi(case):
    assert names(Buckets(case["size"], rule="musubi")) == case["buckets"]
    for upscale, picks in ((True, case["picks"]), (False, case["picks_no_upscale"])):
        buckets = Buckets(case["size"], rule="musubi", upscale=upscale)
        assert {size: pick(buckets, size) for size in picks} == picks


@pytest.mark.parametrize("case", PARITY["hunyuan_buckets"])
def test_hunyuan(case):
    buckets = Buckets(case["size"], rule="hunyuan")
    assert (buckets.step, names(buckets)) == (case["step"], case["buckets"])
    assert {size: pick(buckets, size) for size in case["picks"]} == case["picks"]


@pytest.mark.parametrize("size", [64, 256, 512, 768, 1024, "832x480", "1280x720"])
def test_our_buckets_hold_the_size_itself_and_stay_within_its_area(size):
    buckets, (width, height) = Buckets(size, max_aspect=3), parse_size(size)
    found = bucket_sizes(buckets)
    assert f"{width}x{height}" in names(buckets) and f"{height}x{width}" in names(buckets)
    assert not (found % buckets.step).any() and (found.max(1) <= 3 * found.min(1)).all()
    assert (found.prod(1) <= width * height).all() and (found.prod(1) > 0.75 * width * height).all()


@given(sides, sides)
def test_the_nearest_ratio_in_log_space_wins(width, height):
    def distance(name):
        return abs(math.log(width / height * parse_size(name)[1] / parse_size(name)[0]))

    for buckets in (Buckets(512), Buckets(["64x64", "96x48", "40x80"])):
        assert distance(pick(buckets, f"{width}x{height}")) == pytest.approx(min(map(distance, names(buckets))))


@given(sides, sides, st.sampled_from(["nearest", "hunyuan"]))
def test_without_upscaling_no_side_grows_past_one_step(width, height, rule):
    buckets = Buckets(512, upscale=False, rule=rule)
    out_width, out_height = parse_size(pick(buckets, f"{width}x{height}"))
    assert out_width <= max(width, buckets.step) and out_height <= max(height, buckets.step)


def test_a_list_with_several_resolutions():
    sizes = [256, 512, "1024x512"]
    assert [pick(Buckets(sizes), size) for size in (100, 300, 600, "700x350")] == [
        "256x256",
        "256x256",
        "512x512",
        "1024x512",
    ]
    assert [pick(Buckets(sizes, upscale=False), size) for size in (100, "700x350")] == ["0x0", "256x256"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buckets((832, 480)), '"832x480"'),
        (lambda: Buckets(0), "from 1 to"),
        (lambda: Buckets(True), "not a size"),
        (lambda: Buckets(512, rule="kohya"), "musubi"),
        (lambda: Buckets(16, step=64), "smaller step"),
        (lambda: Buckets([512], step=8), "list"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(PacklakeError, match=message):
        make()


@given(sides, sides, st.integers(1, 900), st.integers(1, 900), st.floats(0, 1, exclude_max=True))
def test_a_crop_lies_inside_a_resize_that_keeps_the_ratio(width, height, out_width, out_height, where):
    crop = covering_crop((width, height), out_width, out_height, x=where, y=where)
    scale = max(out_width / width, out_height / height)
    assert abs(crop.resized_width - width * scale) <= 0.501 and abs(crop.resized_height - height * scale) <= 0.501
    assert 0 <= crop.left <= crop.resized_width - out_width and 0 <= crop.top <= crop.resized_height - out_height
