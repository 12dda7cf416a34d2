"""Two Triton kernels that resize, crop, turn, flip, colour and normalise any number of frames of different sizes.

A frame is three planes of bytes, each with strides and a sampling grid of its own. So interleaved RGB, planar RGB and
NV12 are alike here, a quarter turn is an exchange of strides, and a mirror is a grid that runs backwards. The filter is
the CPU's: antialiased bicubic, rounded to whole levels after each direction. `resize.py` describes the tables.
"""

# Triton compiles annotations too, and takes none but tl.constexpr.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _sampled(lines, stride, count, origin, step, places, inside):
    """Return the filtered value at each of `places`, along lines of `count` bytes that lie `stride` apart."""
    widening = tl.maximum(tl.abs(step), 1.0)
    centres = origin + (places.to(tl.float32) + 0.5) * step
    taps = tl.maximum(tl.floor(centres - 2 * widening + 0.5), 0.0).to(tl.int32)
    total, weights = tl.full(inside.shape, 0, tl.float32), tl.full(places.shape, 0, tl.float32)
    left = (4 * widening).to(tl.int32) + 1
    while left > 0:
        x = tl.abs(taps.to(tl.float32) + 0.5 - centres) / widening
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
        used = (x < 2) & (taps < count)
        weight = tl.where(used, weight, 0.0)
        total += weight * tl.load(lines + taps * stride, mask=inside & used, other=0).to(tl.float32)
        weights += weight
        taps += 1
        left -= 1
    return total / tl.where(weights == 0, 1.0, weights)


@triton.jit
def _level(value):
    return tl.floor(tl.minimum(tl.maximum(value + 0.5, 0.0), 255.0))


@triton.jit
def resize_down(memory, middle, layouts, grids, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Bring each plane to its crop's height, in just those columns that the crop needs."""
    layout, grid = layouts + tl.program_id(0) * 7, grids + tl.program_id(0) * 4
    width, height = tl.load(layout + 3), tl.load(layout + 6)
    if (tl.program_id(1) * ROWS < height) & (tl.program_id(2) * COLUMNS < width):
        rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < height) & (columns < width)
        lines = memory + tl.load(layout) + columns * tl.load(layout + 1)
        stride, count = tl.load(layout + 2), tl.load(layout + 4)
        values = _sampled(lines, stride, count, tl.load(grid + 1), tl.load(grid + 3), rows, inside)
        tl.store(middle + tl.load(layout + 5) + rows * width + columns, _level(values).to(tl.uint8), mask=inside)


@triton.jit
def _across(middle, layouts, grids, plane, rows, columns, inside):
    layout, grid = layouts + plane * 7, grids + plane * 4
    width = tl.load(layout + 3)
    lines = middle + tl.load(layout + 5) + rows * width
    return _sampled(lines, 1, width, tl.load(grid), tl.load(grid + 2), columns, inside)


@triton.jit
def resize_across(middle, out, layouts, grids, targets, colours, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Bring each frame's planes to its crop's width, mix them to RGB, and write that in the batch's format."""
    frame = tl.program_id(0)
    target = targets + frame * 5
    width, height = tl.load(target + 3), tl.load(target + 4)
    if (tl.program_id(1) * ROWS < height) & (tl.program_id(2) * COLUMNS < width):
        rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < height) & (columns < width)
        first = _across(middle, layouts, grids, 3 * frame, rows, columns, inside)
        second = _across(middle, layouts, grids, 3 * frame + 1, rows, columns, inside)
        third = _across(middle, layouts, grids, 3 * frame + 2, rows, columns, inside)
        places = out + tl.load(target) + rows * tl.load(target + 1) + columns
        for channel in tl.static_range(3):
            mix = colours + (3 * frame + channel) * 6
            mixed = first * tl.load(mix) + second * tl.load(mix + 1) + third * tl.load(mix + 2) + tl.load(mix + 3)
            value = _level(mixed) * tl.load(mix + 4) + tl.load(mix + 5)
            tl.store(places, value.to(out.dtype.element_ty), mask=inside)
            places += tl.load(target + 2)
