"""GroupNorm and an optional ReLU, forward and backward, as compiled loops over channels-last memory.

Arrays have the shape (images, rows, lanes). A row is a run of whole pixels, so lane j belongs to
channel j % channels; with the per-channel constants tiled along it, every inner loop is flat and
vectorises at any channel count. bfloat16 arrives as uint16, which numba can read.
Outputs are raised to `floor`: zero for a ReLU, minus infinity for none.

The loops are serial and release the GIL. numba's own thread pool would reset torch's thread count,
and survives neither fork nor concurrent entry.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from quarterturn.compiling import compiled

# Everything in "fast math" but the assumption of finite values: a NaN must stay visible.
_compile = partial(compiled, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})
_ZERO = np.float32(0)


def _widen(value: Any) -> Any:
    """A stored value as float32. Exists in compiled code only."""


def _narrow(value: Any, like: Any) -> Any:
    """A float32 as the array `like` stores it. Exists in compiled code only."""


@overload(_widen)
def _widen_for(value: Any) -> Any:
    def from_bfloat16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)

    def unchanged(value: Any) -> Any:
        return value

    return from_bfloat16 if value == types.uint16 else unchanged


@overload(_narrow)
def _narrow_for(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        rounded = np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000))
        return np.uint16(rounded >> np.uint32(16))

    def unchanged(value: Any, like: Any) -> Any:
        return value

    return to_bfloat16 if like.dtype == types.uint16 else unchanged


@_compile
def _tile(lanes: np.ndarray, channels: int) -> None:
    """Repeat the first `channels` columns along each row."""
    for row in range(lanes.shape[0]):
        first = lanes[row, :channels]
        for start in range(channels, lanes.shape[1], channels):
            copy = lanes[row, start : start + channels]
            for c in range(channels):
                copy[c] = first[c]


@_compile
def _fold(lanes: np.ndarray, channels: int) -> None:
    """Add each row's repeats into its first `channels` columns."""
    for row in range(lanes.shape[0]):
        first = lanes[row, :channels]
        for start in range(channels, lanes.shape[1], channels):
            copy = lanes[row, start : start + channels]
            for c in range(channels):
                first[c] += copy[c]


@_compile
def _fill_affine(affine: np.ndarray, weight: np.ndarray, bias: np.ndarray, moments: np.ndarray) -> None:
    """One image's scale and shift for each lane."""
    members = len(weight) // len(moments)
    for g in range(len(moments)):
        for c in range(g * members, (g + 1) * members):
            affine[0, c] = weight[c] * moments[g, 1]
            affine[1, c] = bias[c] - moments[g, 0] * affine[0, c]
    _tile(affine, len(weight))


@_compile
def forward(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    groups: int,
    eps: float,
    floor: np.float32,
    out: np.ndarray,
) -> np.ndarray:
    """Fill `out`; return each group's mean and inverse deviation, shape (images, groups, 2)."""
    images, rows, lanes = x.shape
    channels = len(weight)
    members = channels // groups
    pixels = rows * lanes // channels
    moments = np.empty((images, groups, 2), np.float32)
    sums = np.empty((2, lanes), np.float32)
    affine = np.empty((2, lanes), np.float32)
    pivots = np.empty((1, lanes), np.float32)
    for n in range(images):
        # Summing about a pivot keeps the variance of a nearly flat image from cancelling away.
        for c in range(channels):
            pivots[0, c] = _widen(x[n, rows // 2, c])
        _tile(pivots, channels)
        sums[:] = 0
        for r in range(rows):
            for j in range(lanes):
                offset = _widen(x[n, r, j]) - pivots[0, j]
                sums[0, j] += offset
                sums[1, j] += offset * offset
        _fold(sums, channels)
        for g in range(groups):
            first = g * members
            mean = 0.0
            for c in range(first, first + members):
                mean += pivots[0, c] + sums[0, c] / pixels
            mean /= members
            squares = 0.0
            for c in range(first, first + members):
                gap = pivots[0, c] - mean
                squares += sums[1, c] + gap * (2 * sums[0, c] + gap * pixels)
            moments[n, g, 0] = mean
            moments[n, g, 1] = 1 / np.sqrt(abs(squares) / (pixels * members) + eps)
        _fill_affine(affine, weight, bias, moments[n])
        for r in range(rows):
            for j in range(lanes):
                value = _widen(x[n, r, j]) * affine[0, j] + affine[1, j]
                out[n, r, j] = _narrow(floor if value < floor else value, out)
    return moments


@_compile
def backward(
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    moments: np.ndarray,
    floor: np.float32,
    grad_x: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `grad_x`; return the gradients of the weight and the bias."""
    images, rows, lanes = x.shape
    channels, groups = len(weight), moments.shape[1]
    members = channels // groups
    count = rows * lanes // groups
    grad_weight = np.zeros(channels, np.float32)
    grad_bias = np.zeros(channels, np.float32)
    sums = np.empty((2, lanes), np.float32)
    factors = np.empty((2, lanes), np.float32)
    affine = np.empty((2, lanes), np.float32)
    for n in range(images):
        # Working the outputs out again is cheaper than fetching them from memory.
        _fill_affine(affine, weight, bias, moments[n])
        sums[:] = 0
        for r in range(rows):
            for j in range(lanes):
                incoming, value = _widen(grad[n, r, j]), _widen(x[n, r, j])
                passed = _ZERO if value * affine[0, j] + affine[1, j] <= floor else incoming
                sums[0, j] += passed
                sums[1, j] += passed * value
        _fold(sums, channels)
        for g in range(groups):
            first = g * members
            mean, inverse = moments[n, g, 0], moments[n, g, 1]
            along_one = along_normalised = 0.0
            for c in range(first, first + members):
                normalised = (sums[1, c] - mean * sums[0, c]) * inverse
                grad_weight[c] += normalised
                grad_bias[c] += sums[0, c]
                along_one += weight[c] * sums[0, c]
                along_normalised += weight[c] * normalised
            slope = -along_normalised * inverse * inverse / count
            intercept = -along_one * inverse / count - slope * mean
            for c in range(first, first + members):
                factors[0, c] = slope
                factors[1, c] = intercept
        _tile(factors, channels)
        for r in range(rows):
            for j in range(lanes):
                incoming, value = _widen(grad[n, r, j]), _widen(x[n, r, j])
                passed = _ZERO if value * affine[0, j] + affine[1, j] <= floor else incoming
                outgoing = passed * affine[0, j] + value * factors[0, j] + factors[1, j]
                grad_x[n, r, j] = _narrow(outgoing, grad_x)
    return grad_weight, grad_bias
