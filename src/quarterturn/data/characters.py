"""A small labelled picture set, rendered on the spot: letters on varied backgrounds."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from quarterturn.data.image_set import ImageSet

# None of these looks like itself, or another of them, when turned.
LETTERS = tuple("AEFGJKPRTY")
_SIDE = 32


@cache
def _glyph(letter: str, height: int, bold: int) -> Image.Image:
    """Drawn at twice the size, so that it stays smooth when it is tilted."""
    mask = Image.new("L", (2 * _SIDE, 2 * _SIDE))
    font = ImageFont.load_default(2 * height)
    ImageDraw.Draw(mask).text((_SIDE, _SIDE), letter, 255, font, anchor="mm", stroke_width=bold)
    return mask


def render_characters(count: int, seed: int) -> ImageSet:
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(LETTERS), size=count)
    images = np.empty((count, _SIDE, _SIDE, 3), np.uint8)
    for image, label in zip(images, labels, strict=True):
        paper = rng.uniform(40, 215, 3)
        patches = (paper + rng.normal(0, 22, (3, 3, 3))).clip(0, 255).astype(np.uint8)
        picture = Image.fromarray(patches).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
        ink = paper + rng.uniform(50, 120) * (1 if paper.mean() < 128 else -1) + rng.normal(0, 20, 3)
        glyph = _glyph(LETTERS[label], int(rng.integers(18, 29)), int(rng.integers(2)))
        shift = rng.integers(-7, 8, 2).tolist()
        mask = glyph.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR, translate=(shift[0], shift[1]))
        picture.paste(tuple(ink.clip(0, 255).astype(int).tolist()), mask=mask.reduce(2))
        image[:] = np.asarray(picture)
    return ImageSet("rendered letters", images, labels, LETTERS, shuffled=True)
