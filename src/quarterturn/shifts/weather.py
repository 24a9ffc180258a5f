"""Weather, and dirt on the lens."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from quarterturn.data.downloads import Download
from quarterturn.shifts import loops
from quarterturn.shifts.filters import (
    Generators,
    in_colour,
    normal_fields,
    smooth,
    streak,
    sum_of_zooms,
    to_uint8,
)

_FROST_URL = (
    "https://raw.githubusercontent.com/hendrycks/robustness/"
    "8190fe329f5f072a06e3a2aea02bb5dda69aed9f/ImageNet-C/create_c"
)
FROST_PHOTOGRAPHS = tuple(
    Download(f"frost/{name}", f"{_FROST_URL}/{name}", f"sha256:{checksum}")
    for name, checksum in {
        "frost1.png": "ff9f907860bd7a835d459e32f9d588062b7f61ee267343cc7222b56753a14755",
        "frost2.png": "fe211a89b336999c207a852ce05818d4545d0b57c5beadd824b4cc9d9a9b6137",
        "frost3.png": "2d0d50b4a9bb213f38b024ef7768731bb83cc08d2f26b5766bbc167cdfa0e504",
        "frost4.jpg": "3f8b91ca1a9fa7167b09e773da53f5ae60d0a1fd88f02a783f6e328a72887f6e",
        "frost5.jpg": "5fc6a19df4a429ba68abdcc8f8a4278d4c9f81c9ccafd2c92ab0c8cf8992ebd2",
    }.items()
)
_LUMA = np.array([0.299, 0.587, 0.114])
_WATER = np.array([175, 238, 238]) / 255
_MUD = np.array([63, 42, 20]) / 255
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])


def snow(
    pixels: np.ndarray,
    rngs: Generators,
    mean: float,
    deviation: float,
    zoom: float,
    cut_off: float,
    radius: int,
    sigma: float,
    blend: float,
) -> np.ndarray:
    field = sum_of_zooms(normal_fields(rngs, (*pixels.shape[1:3], 1), mean, deviation), np.array([zoom]))
    flakes = to_uint8(field * (field >= cut_off))
    falling = streak(flakes, radius, sigma, [rng.uniform(-135, -45) for rng in rngs]) / 255
    x = pixels / 255
    grey = x[..., :1] * _LUMA[0] + x[..., 1:2] * _LUMA[1] + x[..., 2:] * _LUMA[2]
    glare, once, again = map(in_colour, (1.5 * grey + 0.5, falling, falling[:, ::-1, ::-1]))
    return to_uint8(blend * x + (1 - blend) * np.maximum(x, glare) + once + again)


def frost(pixels: np.ndarray, rngs: Generators, kept: float, added: float, scale: float) -> np.ndarray:
    height, width = pixels.shape[1:3]
    paths = [photograph.fetch() for photograph in FROST_PHOTOGRAPHS]
    crops = []
    for rng in rngs:
        photograph = _scaled_photograph(paths[rng.integers(len(paths))], scale, height, width)
        top = rng.integers(len(photograph) - height)
        left = rng.integers(photograph.shape[1] - width)
        crops.append(photograph[top : top + height, left : left + width])
    return (kept * pixels + added * np.stack(crops)).clip(0, 255).astype(np.uint8)


@lru_cache(maxsize=len(FROST_PHOTOGRAPHS))
def _scaled_photograph(path: Path, scale: float, height: int, width: int) -> np.ndarray:
    """Scaled without antialiasing, and by more where it would not cover the picture."""
    with Image.open(path) as file:
        # The stored values, as the benchmark reads them: no alpha and no colour profile.
        source = np.asarray(file.convert("RGBA"))[..., :3].astype(np.float64, order="C")
    scale = max(scale, (height + 1) / len(source), (width + 1) / source.shape[1])
    ys, xs = (
        ((np.arange(round(size * scale)) + 0.5) / scale - 0.5).clip(0, size - 1) for size in source.shape[:2]
    )
    scaled = np.zeros((len(ys), len(xs), 3))
    loops.add_resampled(source, ys, xs, scaled)
    return scaled.round().astype(np.uint8)


def fog(pixels: np.ndarray, rngs: Generators, strength: float, decay: float) -> np.ndarray:
    height, width = pixels.shape[1:3]
    side = 1 << max(height - 1, width - 1, 1).bit_length()
    clouds = _diamond_square(rngs, side, decay)[:, :height, :width, None]
    x = pixels / 255
    peak = x.max(axis=(1, 2, 3), keepdims=True)
    return to_uint8((x + in_colour(strength * clouds)) * (peak / (peak + strength)))


def _diamond_square(rngs: Generators, side: int, decay: float) -> np.ndarray:
    """Fractal maps in [0, 1] that wrap around. Each level doubles the grid."""
    jitter = np.stack([rng.uniform(-1, 1, side * side) for rng in rngs])
    grid, amplitude = np.zeros((len(rngs), 1, 1)), 1.0
    while (size := grid.shape[1]) < side:
        noise = amplitude * jitter[:, size * size : 4 * size * size].reshape(-1, 3, size, size)
        across, down = grid + np.roll(grid, -1, 2), grid + np.roll(grid, -1, 1)
        centres = (across + np.roll(across, -1, 1)) / 4 + noise[:, 0]
        finer = np.empty((len(rngs), 2 * size, 2 * size))
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = grid, centres
        finer[:, ::2, 1::2] = (across + centres + np.roll(centres, 1, 1)) / 4 + noise[:, 1]
        finer[:, 1::2, ::2] = (down + centres + np.roll(centres, 1, 2)) / 4 + noise[:, 2]
        grid, amplitude = finer, amplitude / decay**2
    grid -= grid.min(axis=(1, 2), keepdims=True)
    return grid / grid.max(axis=(1, 2), keepdims=True)


def spatter(
    pixels: np.ndarray,
    rngs: Generators,
    mean: float,
    deviation: float,
    sigma: float,
    cut_off: float,
    intensity: float,
    mud: bool,
) -> np.ndarray:
    field = smooth(normal_fields(rngs, (*pixels.shape[1:3], 1), mean, deviation), sigma)
    liquid = field * (field >= cut_off)
    x = pixels / 255
    if not mud:
        return to_uint8(x + intensity * np.stack(list(map(_water_drops, liquid[..., 0])))[..., None] * _WATER)
    cover = smooth((liquid > 0).astype(np.float64), intensity)
    cover *= cover >= 0.8
    return to_uint8(x * (1 - cover) + _MUD * cover)


def _water_drops(liquid: np.ndarray) -> np.ndarray:
    """Embossed drops with a peak of 1. Their outlines stand in for the benchmark's Canny edges."""
    wet = liquid > 0
    outlines = wet & ~ndimage.binary_erosion(wet, border_value=1)
    distance = ndimage.distance_transform_edt(~outlines).clip(max=20)
    levels = ndimage.uniform_filter(distance, 3, mode="mirror").astype(np.uint8)
    above_lowest = np.bincount(levels.ravel()).cumsum() - (levels == levels.min()).sum()
    equalised = above_lowest[levels] * (255 / max(above_lowest[-1], 1))
    relief = ndimage.correlate(equalised, _EMBOSS, mode="mirror").clip(0, 255)
    drops = liquid * ndimage.uniform_filter(relief, 3, mode="mirror")
    return drops / max(drops.max(), 1e-9)
