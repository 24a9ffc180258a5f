"""Changes of colour, geometry and coding."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy import ndimage

from quarterturn.shifts import loops
from quarterturn.shifts.filters import Generators, in_colour, to_uint8


def _value_and_chroma(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    red, green, blue = x[..., :1], x[..., 1:2], x[..., 2:]
    value = np.maximum(np.maximum(red, green), blue)
    return value, value - np.minimum(np.minimum(red, green), blue)


def brightness(pixels: np.ndarray, rngs: Generators, added: float) -> np.ndarray:
    x = pixels / 255
    value = in_colour(_value_and_chroma(pixels)[0] / 255)
    # Hue and saturation stay if each channel keeps its share of the HSV value.
    shares = np.divide(x, value, out=np.ones_like(x), where=value > 0)
    return to_uint8(shares * np.minimum(value + added, 1))


def saturate(pixels: np.ndarray, rngs: Generators, factor: float, added: float) -> np.ndarray:
    x = pixels / 255
    value, chroma = _value_and_chroma(x)
    # How far each channel lies under the value fixes the hue. Grey has hue 0, which is red.
    depths = np.divide(value - x, chroma, out=np.full_like(x, [0, 1, 1]), where=chroma > 0)
    saturation = (chroma / np.maximum(value, 1e-9) * factor + added).clip(0, 1)
    return to_uint8(value * (1 - saturation * depths))


def contrast(pixels: np.ndarray, rngs: Generators, factor: float) -> np.ndarray:
    height, width = pixels.shape[1:3]
    means = pixels.sum(axis=1, keepdims=True).sum(axis=2, keepdims=True) / (255 * height * width)
    means = means.repeat(width, 2)  # whole rows vectorise
    return to_uint8((pixels / 255 - means) * factor + means)


def pixelate(pixels: np.ndarray, rngs: Generators, share: float) -> np.ndarray:
    height, width = pixels.shape[1:3]
    across, down = max(int(width * share), 1), max(int(height * share), 1)
    coarse = np.array([Image.fromarray(x).resize((across, down), Image.Resampling.BOX) for x in pixels])
    return coarse.take(_enlarging(across, width), 2).take(_enlarging(down, height), 1)


@lru_cache(maxsize=16)
def _enlarging(old: int, new: int) -> np.ndarray:
    """Which pixel Pillow's box filter repeats at each place."""
    numbered = Image.fromarray(np.arange(old, dtype=np.int32)[None])
    return np.array(numbered.resize((new, 1), Image.Resampling.BOX), np.intp)[0]


def jpeg_compression(pixels: np.ndarray, rngs: Generators, quality: int) -> np.ndarray:
    def recode(image: np.ndarray) -> np.ndarray:
        coded = io.BytesIO()
        Image.fromarray(image).save(coded, "JPEG", quality=quality)
        # Not `Image.open`, which takes a sixth of the time to read a header that we know.
        return np.asarray(Image.frombytes("RGB", image.shape[1::-1], coded.getvalue(), "jpeg", "RGB", ""))

    return np.array(list(map(recode, pixels)))


def elastic_transform(
    pixels: np.ndarray, rngs: Generators, alpha: float, sigma: float, jitter: float
) -> np.ndarray:
    height, width = shape = pixels.shape[1:3]
    ys, xs = np.indices(shape, np.float64)
    corners = np.array(shape) // 2 + max(min(shape) // 3, 1) * np.array([[1, 1], [-1, 1], [-1, -1]])
    down, across = _smoothing_matrix(height, sigma), _smoothing_matrix(width, sigma)
    warped = []
    for image, rng in zip(pixels / 255, rngs, strict=True):
        moved = corners + rng.uniform(-jitter, jitter, corners.shape)
        back = np.linalg.solve(np.column_stack([moved, np.ones(3)]), corners)
        from_y, from_x = (ys * a + xs * b + c for a, b, c in back.T)
        tilted = loops.warp(image, from_y, from_x, False)
        dy, dx = alpha * (down @ rng.uniform(-1, 1, (2, *shape)) @ across.T)
        warped.append(loops.warp(tilted, ys + dy, xs + dx, True))
    return to_uint8(np.stack(warped))


@lru_cache(maxsize=4)
def _smoothing_matrix(size: int, sigma: float) -> np.ndarray:
    """A Gaussian filter as a matrix; its kernel can be several times as long as the picture."""
    return ndimage.gaussian_filter(np.eye(size), (sigma, 0), mode="reflect", truncate=3)
