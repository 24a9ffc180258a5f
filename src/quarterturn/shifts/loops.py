"""The corruptions' pixel loops, compiled. Pictures are (H, W, channels)."""

import numpy as np

from quarterturn.compiling import compiled


@compiled
def shifted_sum(padded: np.ndarray, offsets: np.ndarray, weights: np.ndarray, margin: int) -> np.ndarray:
    """The weighted sum of copies of a picture moved by (down, right) offsets of at most `margin`."""
    height, width, channels = padded.shape[0] - 2 * margin, padded.shape[1] - 2 * margin, padded.shape[2]
    rows = padded.reshape(padded.shape[0], -1)
    out = np.zeros((height, width * channels))
    for y in range(height):
        total = out[y]
        for tap in range(len(weights)):
            source = rows[y + margin + offsets[tap, 0], (margin + offsets[tap, 1]) * channels :]
            weight = weights[tap]
            for j in range(len(total)):
                total[j] += weight * source[j]
    return out.reshape(height, width, channels)


@compiled
def add_resampled(image: np.ndarray, ys: np.ndarray, xs: np.ndarray, total: np.ndarray) -> None:
    """Add to `total` the picture sampled bilinearly on the grid of `ys` by `xs`."""
    height, width, channels = image.shape
    rows = image.reshape(height, -1)
    line = np.empty(width * channels)
    for y in range(len(ys)):
        top = int(ys[y])
        above, below, down = rows[top], rows[min(top + 1, height - 1)], ys[y] - top
        for j in range(len(line)):
            line[j] = above[j] + down * (below[j] - above[j])
        for x in range(len(xs)):
            left = int(xs[x])
            right, across = min(left + 1, width - 1), xs[x] - left
            for c in range(channels):
                near = line[left * channels + c]
                total[y, x, c] += near + across * (line[right * channels + c] - near)


@compiled
def _reflect(index: int, size: int, repeat_edge: bool) -> int:
    if 0 <= index < size:
        return index
    period = 2 * size if repeat_edge else max(2 * size - 2, 1)
    index %= period
    return index if index < size else period - index - repeat_edge


@compiled
def warp(image: np.ndarray, ys: np.ndarray, xs: np.ndarray, repeat_edge: bool) -> np.ndarray:
    """The picture sampled bilinearly at one position per pixel, reflected at its borders."""
    height, width, channels = image.shape
    out = np.empty(image.shape)
    for y in range(height):
        for x in range(width):
            row, column = int(np.floor(ys[y, x])), int(np.floor(xs[y, x]))
            down, across = ys[y, x] - row, xs[y, x] - column
            top, bottom = _reflect(row, height, repeat_edge), _reflect(row + 1, height, repeat_edge)
            left, right = _reflect(column, width, repeat_edge), _reflect(column + 1, width, repeat_edge)
            for c in range(channels):
                above = image[top, left, c] + across * (image[top, right, c] - image[top, left, c])
                below = image[bottom, left, c] + across * (image[bottom, right, c] - image[bottom, left, c])
                out[y, x, c] = above + down * (below - above)
    return out


@compiled
def scatter_pixels(image: np.ndarray, moves: np.ndarray, reach: int) -> None:
    """Glass blur's walk from the bottom right. The benchmark copies where it seems to swap."""
    height, width, channels = image.shape
    for move in moves:
        for y in range(height - reach, reach, -1):
            for x in range(width - reach, reach, -1):
                for c in range(channels):
                    image[y, x, c] = image[y + move[y, x, 0], x + move[y, x, 1], c]
