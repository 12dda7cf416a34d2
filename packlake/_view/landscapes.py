"""Pictures to practise on: drawn landscapes, each with a short caption, a long one and a made-up score."""

from __future__ import annotations

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw

Colour = tuple[int, ...]
Outline = list[tuple[float, float]]

# The top of the sky, its horizon, the sun or moon, and the nearest land.
LIGHTS = {
    "at dawn": ("#8f8fd0", "#ffd9c0", "#fff6e0", "#3c3560"),
    "at noon": ("#3d9bdc", "#d5f0f5", "#fffbe0", "#14523f"),
    "at sunset": ("#c2436b", "#ffc15e", "#fff1c1", "#3a1638"),
    "at night": ("#0b1437", "#3f5f9e", "#f2f2dc", "#060b1e"),
    "in mist": ("#9fbfc4", "#eef2e6", "#ffffff", "#24484c"),
    "in autumn": ("#5fb0b7", "#fbe8b6", "#fffaf0", "#7a2a14"),
}
PLACES = ("mountains", "a lake", "a pine forest", "rolling hills")
SIZES = [(640, 480), (480, 640), (512, 512), (768, 432), (720, 480)]
SMOOTHING = 2


def draw_set(folder: Path, count: int = 96) -> Path:
    """Write `count` landscapes and their sidecars into `folder`, and return it. They are the same every time."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        draws = random.Random(number)
        light, place, size = draws.choice(list(LIGHTS)), draws.choice(PLACES), draws.choice(SIZES)
        across = draws.uniform(0.15, 0.85)
        landscape(draws, size, light, place, across).save(folder / f"{number:03}.jpg", quality=92)
        side = "on the left" if across < 0.4 else "on the right" if across > 0.6 else "in the middle"
        long = f"a flat drawing of {place} {light}, with the {'moon' if light == 'at night' else 'sun'} {side}"
        (folder / f"{number:03}.txt").write_text(f"{place} {light}")
        (folder / f"{number:03}.long.txt").write_text(long)
        (folder / f"{number:03}.json").write_text(json.dumps({"aesthetic": round(draws.triangular(3, 9, 6.2), 1)}))
    return folder


def landscape(draws: random.Random, size: tuple[int, int], light: str, place: str, across: float) -> Image.Image:
    """Draw one landscape, with its sun or moon at the share `across` of the width."""
    width, height = (side * SMOOTHING for side in size)
    top, horizon, sun, land = map(ImageColor.getrgb, LIGHTS[light])
    picture = Image.new("RGB", (width, height))
    draw, unit = ImageDraw.Draw(picture), min(width, height)
    for band in range(9):
        draw.rectangle((0, band * height * 0.06, width, height), blend(top, horizon, band / 8))
    for _ in range(60 if light == "at night" else 0):
        draw.circle((draws.uniform(0, width), draws.uniform(0, height / 2)), unit * draws.uniform(0.001, 0.004), sun)
    draw.circle((across * width, height * draws.uniform(0.18, 0.34)), unit * draws.uniform(0.06, 0.12), sun)

    shore = 0.68 if place == "a lake" else 1
    for layer in range(4):
        colour = blend(blend(horizon, top, 0.45), land, (layer + 0.7) / 3.7)
        base = height * (0.52 + 0.05 * layer if place == "a lake" else 0.54 + 0.12 * layer)
        rugged = place == "mountains" or (place != "rolling hills" and layer < 2)
        line = (peaks if rugged else slopes)(draws, width, base, unit * (0.2 if rugged else 0.05))
        draw.polygon([(0, height), *line, (width, height)], colour)
        if place == "a pine forest" and not rugged:
            for x, y in draws.sample(line, 26 if layer == 2 else 9):
                pine(draw, x, y, unit * draws.uniform(0.05, 0.09) * (layer - 1) ** 1.5, colour)
    if shore < 1:
        edge = int(height * shore)
        mirrored = picture.crop((0, 0, width, edge)).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        mirrored = mirrored.resize((width, height - edge))
        picture.paste(Image.blend(mirrored, Image.new("RGB", mirrored.size, horizon), 0.35), (0, edge))
        boat(draw, width * draws.uniform(0.2, 0.8), height * 0.86, unit * 0.07, land, sun)
    return picture.reduce(SMOOTHING)


def blend(first: Colour, second: Colour, share: float) -> Colour:
    """Return the colour that lies this share of the way from the first to the second."""
    return tuple(round(a + (b - a) * share) for a, b in zip(first, second, strict=True))


def peaks(draws: random.Random, width: int, base: float, reach: float) -> Outline:
    """Return a jagged skyline that rises up to `reach` above `base`."""
    count = draws.randint(7, 11)
    heights = (draws.uniform(0.5, 1) if n % 2 else draws.uniform(0, 0.35) for n in range(count + 1))
    return [(width * (n - 0.5) / (count - 1), base - reach * rise) for n, rise in enumerate(heights)]


def slopes(draws: random.Random, width: int, base: float, reach: float) -> Outline:
    """Return a wavy skyline that stays within `reach` of `base`."""
    waves, phase = draws.uniform(4, 8), draws.uniform(0, 7)
    return [(width * n / 80, base + reach * math.sin(phase + waves * n / 80)) for n in range(81)]


def pine(draw: ImageDraw.ImageDraw, x: float, y: float, tall: float, colour: Colour) -> None:
    """Draw a pine that stands at (x, y)."""
    for tier in range(3):
        foot, half = y + tall * (0.1 - 0.3 * tier), tall * (0.3 - 0.07 * tier)
        draw.polygon([(x - half, foot), (x + half, foot), (x, foot - tall * 0.6)], colour)


def boat(draw: ImageDraw.ImageDraw, x: float, y: float, half: float, hull: Colour, sail: Colour) -> None:
    """Draw a sailing boat that reaches `half` to either side of (x, y)."""
    draw.polygon(
        [(x - half, y), (x + half, y), (x + half * 0.6, y + half * 0.4), (x - half * 0.7, y + half * 0.4)], hull
    )
    draw.polygon([(x - half * 0.2, y - half * 0.15), (x - half * 0.2, y - half * 2), (x + half, y - half * 0.15)], sail)
