"""A page of real batches, with their final captions."""

from __future__ import annotations

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.v2.functional import to_pil_image

from packlake._load.pixels import Batch

_WIDTH, _GAP, _TILE_HEIGHT, _LINE, _LINES = 1400, 12, 180, 15, 3


def contact_sheet(batches: Iterable[Batch]) -> Image.Image:
    """From uint8 batches. Of a clip it shows the middle frame."""
    tiles = []
    for batch in batches:
        for pixels, caption in zip(batch["pixels"], batch["caption"], strict=True):
            picture = to_pil_image(pixels[:, pixels.shape[1] // 2] if pixels.ndim == 4 else pixels)
            picture.thumbnail((_WIDTH - 2 * _GAP, _TILE_HEIGHT))
            tiles.append((picture, caption))
    row_height = _TILE_HEIGHT + _LINES * _LINE + 2 * _GAP
    places, x, y = [], _GAP, _GAP
    for picture, _ in tiles:
        if x + picture.width + _GAP > _WIDTH:
            x, y = _GAP, y + row_height
        places.append((x, y))
        x += picture.width + _GAP
    sheet = Image.new("RGB", (_WIDTH, y + row_height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for (picture, caption), (x, y) in zip(tiles, places, strict=True):
        sheet.paste(picture, (x, y))
        for number, line in enumerate(_wrapped(caption or "(no caption)", font, picture.width)):
            draw.text((x, y + picture.height + 4 + number * _LINE), line, "black" if caption else "grey", font)
    return sheet


def _wrapped(text: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int) -> list[str]:
    text, lines = " ".join(text[:500].split()), list[str]()
    while text and len(lines) < _LINES:
        fits = next((n for n in range(2, len(text) + 1) if font.getlength(text[:n]) > width), len(text) + 1) - 1
        cut = text.rfind(" ", 0, fits + 1) if fits < len(text) else fits
        cut = cut if cut > 0 else fits
        lines.append(text[:cut])
        text = text[cut:].lstrip()
    return [*lines[:-1], lines[-1][:-3] + "..."] if text else lines
