"""Shifts of our own, for tuning: things that go wrong with cameras, apart from the 15 reported ones.

Each takes float pixels (H, W, 3) in [0, 1] and a random generator. Lengths follow the picture's size.
"""

import io

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage


def _picture(x):
    return Image.fromarray(np.rint(x * 255).astype(np.uint8))


def _pixels(picture):
    return np.asarray(picture.convert("RGB")) / 255


def _reach(x):
    return (len(x) / 32) ** 0.75


def night(x, rng, darkness=1.0):
    light = x**2.2 * 0.01**darkness
    return light.clip(0) ** (1 / 2.2) + rng.normal(0, 0.008 * darkness * _reach(x) ** 0.5, x.shape)


def colour_cast(x, rng):
    return x ** np.array([0.55, 1.0, 1.8]) * [1, 0.85, 0.6]


def stuck_pixels(x, rng):
    stuck = rng.random(x.shape[:2]) < 0.025 * _reach(x)
    return np.where(stuck[..., None], rng.random(x.shape), x)


def banding(x, rng):
    return x + rng.normal(0, 0.06 * _reach(x) ** 0.7, (len(x), 1, 1))


def grain(x, rng):
    noise = ndimage.gaussian_filter(rng.normal(size=x.shape), (0.6, 0.6, 0.5))
    return x + noise / noise.std() * 0.06 * _reach(x) ** 0.8


def low_resolution(x, rng):
    side = round(len(x) / (2 * _reach(x) ** 0.8))
    return _pixels(_picture(x).resize((side, side), Image.BILINEAR).resize(x.shape[:2], Image.BILINEAR))


def webp(x, rng):
    file = io.BytesIO()
    _picture(x).save(file, "WEBP", quality=20 if len(x) <= 64 else 0)
    return _pixels(Image.open(file))


def dither(x, rng):
    return _pixels(_picture(x).convert("P"))


def oversharpening(x, rng):
    return _pixels(_picture(x).filter(ImageFilter.UnsharpMask(_reach(x), 400, 0)))


def ghosting(x, rng):
    return (x + ndimage.shift(x, (*rng.normal(0, 2 * _reach(x), 2), 0), order=1, mode="nearest")) / 2


def line_jitter(x, rng):
    rows, columns = np.indices(x.shape[:2])
    columns = columns + np.rint(rng.normal(0, 0.8 * _reach(x), (len(x), 1))).astype(int)
    return x[rows, columns.clip(0, x.shape[1] - 1)]


def glare(x, rng):
    distance = np.square(np.indices(x.shape[:2]) / len(x) - rng.random((2, 1, 1))).sum(0)
    veil = 0.45 + 0.5 * np.exp(-distance / 0.15)[..., None]
    return x * (1 - veil) + veil


FAULTS = {
    fault.__name__: fault
    for fault in (
        night, colour_cast, stuck_pixels, banding, grain, low_resolution,
        webp, dither, oversharpening, ghosting, line_jitter, glare,
    )
}  # fmt: skip


def apply_fault(images, name, seed=0, **strength):
    rng = np.random.default_rng(seed)
    shifted = (FAULTS[name](image / 255, rng, **strength).clip(0, 1) for image in images)
    return np.stack([np.rint(255 * image).astype(np.uint8) for image in shifted])
