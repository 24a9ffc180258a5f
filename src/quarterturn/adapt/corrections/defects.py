"""Finding and removing specks and sensor noise in one picture."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft

from quarterturn.compiling import compiled
from quarterturn.data.pixels import SMALL_SIDE

# A speck stands out from this many of its eight neighbours, by so many levels and deviations of the noise.
_SPECK_NEIGHBOURS, _SPECK_LEVELS, _SPECK_DEVIATIONS = 6, 45, 8
# A patch's coefficient is halved at this many deviations of the noise.
_THRESHOLD = 3
# The median of a normal variable's absolute value.
_NORMAL_MEDIAN = 0.6745


def remove_specks(image: np.ndarray, noise: float = 0) -> tuple[np.ndarray, float]:
    """The picture with each speck replaced by its neighbours' median, and the share of specks."""
    cleaned, contrast = image.copy(), int(_SPECK_LEVELS + _SPECK_DEVIATIONS * 255 * noise)
    # One kind of array, so that the kernel is compiled once.
    return cleaned, _remove_specks(np.require(image, requirements=["C", "W"]), cleaned, contrast) / image.size


@compiled
def _remove_specks(image: np.ndarray, out: np.ndarray, contrast: int) -> int:
    height, width, channels = image.shape
    around, found = np.empty(8, np.int32), 0
    for y in range(height):
        up, down = abs(y - 1), height - 1 - abs(height - 2 - y)
        for x in range(width):
            left, right = abs(x - 1), width - 1 - abs(width - 2 - x)
            for c in range(channels):
                around[0], around[1], around[2] = image[up, left, c], image[up, x, c], image[up, right, c]
                around[3], around[4], around[5] = image[y, left, c], image[y, right, c], image[down, left, c]
                around[6], around[7] = image[down, x, c], image[down, right, c]
                value, darker, brighter = np.int32(image[y, x, c]), 0, 0
                for neighbour in around:
                    darker += int(neighbour < value - contrast)
                    brighter += int(neighbour > value + contrast)
                if max(darker, brighter) >= _SPECK_NEIGHBOURS:
                    around.sort()
                    out[y, x, c] = (around[3] + around[4]) // 2
                    found += 1
    return found


def noise_levels(planes: np.ndarray) -> np.ndarray:
    """(scales, 3): the white noise that each colour axis's finest detail amounts to.

    Large pictures are also measured at half size, where their colour noise survives compression.
    """
    scales, levels = [planes], []
    if planes.shape[1] > SMALL_SIDE:
        rows = planes[:, :-1:2] + planes[:, 1::2]
        scales.append((rows[..., :-1:2] + rows[..., 1::2]) / 2)
    for scaled in scales:
        detail = np.abs(np.diff(np.diff(scaled, axis=1), axis=2)).reshape(3, -1)
        middle = detail.shape[1] // 2
        levels.append(np.partition(detail, middle)[:, middle] / (2 * _NORMAL_MEDIAN))
    return np.array(levels)


def remove_noise(planes: np.ndarray, level: float) -> np.ndarray:
    """Shrink the small DCT coefficients of overlapping patches."""
    side = planes.shape[1]
    patch, stride = (3, 1) if side <= SMALL_SIDE else (8, 2)
    basis, margin = _patch_basis(patch), patch - stride
    padded = F.pad(torch.from_numpy(planes)[:, None], (margin, margin + side % stride) * 2, "reflect")
    coefficients = F.conv2d(padded, basis, stride=stride)
    kept = coefficients.square().square_()
    kept /= kept + (_THRESHOLD * level) ** 4
    kept[:, 0] = 1
    summed = F.conv_transpose2d(coefficients.mul_(kept), basis, stride=stride)
    return summed[:, 0, margin : margin + side, margin : margin + side].numpy() / (patch // stride) ** 2


@cache
def _patch_basis(side: int) -> torch.Tensor:
    waves = fft.dct(np.eye(side, dtype=np.float32), axis=0, norm="ortho")
    with torch.inference_mode(False):
        return torch.from_numpy(np.kron(waves, waves).reshape(-1, 1, side, side))
