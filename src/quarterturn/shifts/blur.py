"""Blurs."""

from functools import cache

import numpy as np
from scipy import ndimage

from quarterturn.shifts import loops
from quarterturn.shifts.filters import Generators, smooth, streak, sum_of_zooms, to_uint8, with_margin


def gaussian_blur(pixels: np.ndarray, rngs: Generators, sigma: float) -> np.ndarray:
    return to_uint8(smooth(pixels / 255, sigma))


def defocus_blur(pixels: np.ndarray, rngs: Generators, radius: float, sigma: float) -> np.ndarray:
    quadrant = _disk_quadrant(radius, sigma)
    padded = with_margin(pixels, len(quadrant) - 1, "reflect")
    return to_uint8(np.stack([loops.filter_by_quadrant(image, quadrant) for image in padded]))


@cache
def _disk_quadrant(radius: float, sigma: float) -> np.ndarray:
    half = max(8, int(radius))
    squares = np.arange(-half, half + 1) ** 2
    # float32 as in the benchmark: its rounding decides how flat areas are truncated.
    disk = (squares[:, None] + squares <= radius**2).astype(np.float32)
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, mode="mirror", radius=1 + (half > 8))
    end = np.argwhere(kernel).max() + 1
    return kernel[half:end, half:end].astype(np.float64)


def glass_blur(pixels: np.ndarray, rngs: Generators, sigma: float, reach: int, passes: int) -> np.ndarray:
    blurred = gaussian_blur(pixels, rngs, sigma)
    for image, rng in zip(blurred, rngs, strict=True):
        moves = rng.integers(-reach, reach, (passes, *image.shape[:2], 2), np.int8)
        loops.scatter_pixels(image, moves, reach)
    return gaussian_blur(blurred, rngs, sigma)


def motion_blur(pixels: np.ndarray, rngs: Generators, radius: int, sigma: float) -> np.ndarray:
    return streak(pixels, radius, sigma, [rng.uniform(-45, 45) for rng in rngs])


def zoom_blur(pixels: np.ndarray, rngs: Generators, step: float, count: int) -> np.ndarray:
    x = pixels / 255
    # `arange`, as in the benchmark: its last bits decide how sizes such as 32.5 round.
    factors = np.arange(1, 2, step)[:count]
    return to_uint8((x + sum_of_zooms(x, factors)) / (count + 1))
