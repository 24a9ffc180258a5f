"""Image operations that several corruptions share."""

from typing import Literal

import numpy as np

from quarterturn.shifts import loops

# One generator per picture, so that its result does not depend on the rest of the batch.
Generators = list[np.random.Generator]


def to_uint8(x: np.ndarray) -> np.ndarray:
    """From [0, 1]. The benchmark truncates, and rounding would shift its results."""
    out = np.empty(x.shape, np.uint8)
    loops.truncate(x.ravel(), out.ravel())
    return out


def in_colour(grey: np.ndarray) -> np.ndarray:
    """One channel as three, because broadcasting over so few does not vectorise."""
    return np.concatenate([grey] * 3, -1)


def normal_fields(rngs: Generators, shape: tuple[int, ...], mean: float, deviation: float) -> np.ndarray:
    return np.stack([rng.normal(mean, deviation, shape) for rng in rngs])


def smooth(batch: np.ndarray, sigma: float) -> np.ndarray:
    """SciPy's Gaussian filter over (N, H, W, channels), with the edges repeated."""
    reach = int(4 * sigma + 0.5)
    weights = np.exp(-0.5 / sigma**2 * np.arange(-reach, reach + 1) ** 2)
    half = (weights / weights.sum())[reach:]
    return np.stack([loops.filter_each_axis(image, half) for image in with_margin(batch, reach, "edge")])


def with_margin(batch: np.ndarray, width: int, mode: Literal["edge", "reflect"]) -> np.ndarray:
    return np.pad(batch, ((0, 0), (width, width), (width, width), (0, 0)), mode)


def zoom_positions(size: int, factor: float) -> np.ndarray:
    """Where a centre zoom samples one axis: crop, enlarge with corners aligned, trim."""
    cropped = int(np.ceil(size / factor))
    enlarged = round(cropped * factor)
    kept = (enlarged - size) // 2 + np.arange(size)
    return (size - cropped) // 2 + kept * ((cropped - 1) / max(enlarged - 1, 1))


def sum_of_zooms(batch: np.ndarray, factors: np.ndarray) -> np.ndarray:
    total = np.zeros(batch.shape)
    for factor in factors:
        ys, xs = (zoom_positions(size, factor) for size in batch.shape[1:3])
        for image, out in zip(batch, total, strict=True):
            loops.add_resampled(image, ys, xs, out)
    return total


def streak(pixels: np.ndarray, radius: int, sigma: float, degrees: list[float]) -> np.ndarray:
    """ImageMagick's motion blur of uint8 pictures: a one-sided Gaussian over whole-pixel shifts."""
    reach = 2 * radius
    steps = np.arange(reach + 1)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    weights /= weights.sum()
    angles = np.radians(degrees)
    directions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    offsets = np.ceil(steps[:, None] * directions[:, None] - 0.5).astype(np.int64)
    padded = with_margin(pixels, reach, "edge")
    blurred = [loops.shifted_sum(*pair, weights, reach) for pair in zip(padded, offsets, strict=True)]
    return np.stack(blurred).round().astype(np.uint8)
