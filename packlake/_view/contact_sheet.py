"""Drawing the contact sheet of `packlake preview`: real batches, with their final captions."""

from __future__ import annotations

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.v2.functional import to_pil_image

from packlake._load.dataset import Dataset
from packlake._load.run.passes import plan_and_make_batch
from packlake._load.stages.finish import Batch, PixelFormat
from packlake._load.stages.pipeline import Pipeline

_Font = ImageFont.ImageFont | ImageFont.FreeTypeFont

_WIDTH, _GAP, _SEAM, _LINE, _LINES = 1600, 12, 3, 15, 6
_PICTURE_HEIGHT, _FRAME_HEIGHT, _LEAST_WIDTH, _FRAMES = 200, 130, 150, 5
_SAMPLES, _SAMPLES_OF_A_BATCH = 32, 8
# Pillow's own font is Latin only. These come with Linux, macOS and Windows.
_EAST_ASIAN_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "Arial Unicode.ttf", "msyh.ttc")
_OTHER_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf")


class _Tile(NamedTuple):
    """One sample on the sheet."""

    title: str
    """The title of its batch on a batch's first tile, and empty on the others."""
    picture: Image.Image
    lines: list[tuple[str, str]]
    """The lines under the picture, each as its text and its colour."""

    @property
    def width(self) -> int:
        return max(self.picture.width, _LEAST_WIDTH)

    @property
    def height(self) -> int:
        return _LINE + 2 * _SEAM + self.picture.height + _SEAM + _LINE * len(self.lines)


def preview_sheet(dataset: Dataset, epoch: int, count: int | None) -> Image.Image:
    """Draw the first `count` batches of an epoch, or without a count enough to fill a page.

    The dataset must give uint8. Of a large batch only the first samples are decoded.
    """
    plan, schedule = dataset._plan, dataset._schedule()
    # Left unfinished, levels stay uint8, and a depth map keeps its numbers.
    output = replace(dataset._output, pixel_format=PixelFormat(torch.float32))
    pipeline = Pipeline(plan, output, finished_on_device=True)
    columns = [name for name, bound in plan.columns.items() if bound.is_picture]
    tiles: list[_Tile] = []
    for number, step in enumerate(islice(schedule.steps(schedule.start_of(plan.settings.drawn_as(epoch))), count)):
        share = schedule.share(step, 0)
        rows = min(share.rows, _SAMPLES_OF_A_BATCH)
        batch = plan_and_make_batch(pipeline, share._replace(rows=rows, fresh=min(share.fresh, rows))).batch
        title = _title(number, batch) + (f", {rows} of {share.rows}" if rows < share.rows else "")
        title += f", part {int(batch['part'][0])}" if schedule.parts else ""
        tiles += _tiles(batch, title, columns)
        if count is None and len(tiles) >= _SAMPLES:
            break
    return _page(tiles)


def _title(number: int, batch: Batch) -> str:
    return f"Batch {number}: " + ("packed" if "cu_seqlens" in batch else _shape(batch["pixels"][0]))


def _shape(pixels: torch.Tensor) -> str:
    *frames, height, width = pixels.shape[1:]
    return f"{width}x{height}" + "".join(f"x{count}" for count in frames if count > 1)


def _tiles(batch: Batch, title: str, columns: Sequence[str]) -> Iterator[_Tile]:
    for place, (pixels, caption) in enumerate(zip(batch["pixels"], batch["caption"], strict=True)):
        is_clip = pixels.ndim == 4 and pixels.shape[1] > 1
        further = [tensor for name in columns for tensor in _pictures(batch[name][place], pixels.ndim)]
        height = _FRAME_HEIGHT if is_clip else _PICTURE_HEIGHT
        picture = _joined([_strip(tensor, height) for tensor in (pixels, *further)], across=not is_clip)
        picture.thumbnail((_WIDTH - 2 * _GAP, picture.height))
        width = max(picture.width, _LEAST_WIDTH)
        lines = [(line, "black") for line in _wrapped(caption, width, _LINES)] or [("(empty caption)", "grey")]
        lines += [(line, "grey") for line in _wrapped(batch["id"][place], width, 2)]
        if "cu_seqlens" in batch:
            lines.append((f"{_shape(pixels)}, {int(batch['cu_seqlens'].diff()[place]):,} tokens", "grey"))
        for key, remark in (("padding", "padding"), ("failed", "replaces a damaged one")):
            if batch[key][place]:
                lines.append((remark, "red"))
        yield _Tile(title if place == 0 else "", picture, lines)


def _pictures(value: Any, axes: int) -> list[torch.Tensor]:
    """Return the pictures that a sample has in a column, which may be none, one or several."""
    if value is None:
        return []
    return [value] if isinstance(value, torch.Tensor) and value.ndim == axes else list(value)


def as_levels(pixels: torch.Tensor) -> torch.Tensor:
    """Return pixels as uint8. Of class numbers or depths, the highest becomes white."""
    if pixels.dtype == torch.uint8:
        return pixels
    numbers = pixels.float().nan_to_num(0, 0, 0).clamp(min=0)
    return (numbers * 255 / numbers.max().clamp(min=1)).round().to(torch.uint8)


def _strip(pixels: torch.Tensor, height: int) -> Image.Image:
    """Draw a picture, or a few frames from a clip's first to its last, side by side."""
    frames = as_levels(pixels if pixels.ndim == 4 else pixels[:, None])
    chosen = np.linspace(0, frames.shape[1] - 1, min(_FRAMES, frames.shape[1])).round().astype(int)
    size = min(_WIDTH, max(1, round(height * frames.shape[3] / frames.shape[2]))), height
    return _joined([to_pil_image(frames[:, number]).resize(size) for number in chosen], across=True)


def _joined(pictures: Sequence[Image.Image], *, across: bool) -> Image.Image:
    starts = np.cumsum([0, *((picture.width if across else picture.height) + _SEAM for picture in pictures)]).tolist()
    length, breadth = starts[-1] - _SEAM, max(picture.height if across else picture.width for picture in pictures)
    joined = Image.new("RGB", (length, breadth) if across else (breadth, length), "white")
    for picture, start in zip(pictures, starts, strict=False):
        joined.paste(picture, (start, 0) if across else (0, start))
    return joined


def _page(tiles: Sequence[_Tile]) -> Image.Image:
    """Lay the tiles out in rows, and draw them with their text."""
    places, x, y, bottom = [], _GAP, _GAP, 0
    for tile in tiles:
        if x + tile.width + _GAP > _WIDTH:
            x, y = _GAP, bottom + _GAP
        places.append((x, y))
        x, bottom = x + tile.width + _GAP, max(bottom, y + tile.height)
    sheet = Image.new("RGB", (_WIDTH, bottom + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for tile, (x, y) in zip(tiles, places, strict=True):
        draw.text((x, y), tile.title, "black", _font(""))
        # One rule runs over the tiles of a batch.
        draw.line((x if tile.title else x - _GAP, y + _LINE + 1, x + tile.width, y + _LINE + 1), "steelblue", 2)
        top = y + _LINE + 2 * _SEAM
        sheet.paste(tile.picture, (x, top))
        for number, (line, colour) in enumerate(tile.lines):
            draw.text((x, top + tile.picture.height + _SEAM + number * _LINE), line, colour, _font(line))
    return sheet


def _font(text: str) -> _Font:
    if text.isascii():
        return _first_font(())
    is_east_asian = any(unicodedata.east_asian_width(letter) == "W" for letter in text)
    return _first_font(_EAST_ASIAN_FONTS + _OTHER_FONTS if is_east_asian else _OTHER_FONTS)


@cache
def _first_font(names: tuple[str, ...]) -> _Font:
    for name in names:
        with suppress(OSError):
            return ImageFont.truetype(name, 12)
    return ImageFont.load_default(12)


def _length(text: str) -> int:
    return round(_font(text).getlength(text))


def _wrapped(text: str, width: int, most: int) -> list[str]:
    """Break a text into at most `most` lines of `width` pixels. Dots stand for the rest."""
    text, lines = " ".join(text[:4000].split()), list[str]()
    while text and len(lines) < most:
        fits = max(1, bisect_right(range(1, len(text) + 1), width, key=lambda n: _length(text[:n])))
        cut = text.rfind(" ", 0, fits + 1) if fits < len(text) else fits
        cut = cut if cut > 0 else fits
        lines.append(text[:cut])
        text = text[cut:].lstrip()
    return [*lines[:-1], lines[-1][:-3] + "..."] if text else lines
