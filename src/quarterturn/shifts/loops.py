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
def _add_symmetric(
    values: np.ndarray, centre: int, step: int, weights: np.ndarray, total: np.ndarray
) -> None:
    """Add a filter's response from `centre` on. `weights` go from its middle outwards, `step` values apart.

    The order is SciPy's, as in the benchmark: its rounding decides how flat areas are truncated.
    """
    middle = values[centre:]
    for j in range(len(total)):
        total[j] += middle[j] * weights[0]
    for tap in range(len(weights) - 1, 0, -1):
        before, after, weight = values[centre - tap * step :], values[centre + tap * step :], weights[tap]
        for j in range(len(total) if weight else 0):
            total[j] += (before[j] + after[j]) * weight


@compiled
def filter_each_axis(padded: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Down, then across, by one symmetric filter. The picture comes padded by its reach."""
    reach, (height, width, channels) = len(weights) - 1, padded.shape
    line, out = np.empty(width * channels), np.zeros((height - 2 * reach, (width - 2 * reach) * channels))
    for y in range(len(out)):
        line[:] = 0
        _add_symmetric(padded.ravel(), (y + reach) * len(line), len(line), weights, line)
        _add_symmetric(line, reach * channels, channels, weights, out[y])
    return out.reshape(len(out), -1, channels)


@compiled
def filter_by_quadrant(padded: np.ndarray, quadrant: np.ndarray) -> np.ndarray:
    """By a filter that is symmetric both ways. The uint8 picture comes padded by its reach."""
    reach, (height, width, channels) = len(quadrant) - 1, padded.shape
    rows = padded.reshape(height, -1)
    line, out = np.empty(width * channels), np.zeros((height - 2 * reach, (width - 2 * reach) * channels))
    for y in range(len(out)):
        for down in range(reach + 1):
            above, below, scale = rows[y + reach - down], rows[y + reach + down], 1 / (255 if down else 510)
            for j in range(len(line)):
                line[j] = (np.int32(above[j]) + np.int32(below[j])) * scale
            _add_symmetric(line, reach * channels, channels, quadrant[down], out[y])
    return out.reshape(len(out), -1, channels)


@compiled
def add_resampled(image: np.ndarray, ys: np.ndarray, xs: np.ndarray, total: np.ndarray) -> None:
    """Add to `total` the picture sampled bilinearly on the grid of `ys` by `xs`."""
    height, width, channels = image.shape
    rows, line = image.reshape(height, -1), np.empty(width * channels)
    # Unsigned, so that no index needs a check for its sign.
    lefts, rights = np.empty((2, len(xs) * channels), np.uint32)
    across = np.repeat(xs - np.floor(xs), channels)
    for j in range(len(lefts)):
        left, c = int(xs[j // channels]), j % channels
        lefts[j], rights[j] = left * channels + c, min(left + 1, width - 1) * channels + c
    for y, out in enumerate(total.reshape(len(ys), -1)):
        top = int(ys[y])
        above, below, down = rows[top], rows[min(top + 1, height - 1)], ys[y] - top
        for j in range(len(line)):
            line[j] = above[j] + down * (below[j] - above[j])
        for j in range(len(lefts)):
            near = line[lefts[j]]
            out[j] += near + across[j] * (line[rights[j]] - near)


@compiled
def truncate(values: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(values)):
        out[j] = np.int32(min(max(values[j], 0), 1) * 255)


@compiled
def _reflect(index: int, size: int, repeat_edge: bool) -> np.uint32:
    if 0 <= index < size:
        return np.uint32(index)
    period = 2 * size if repeat_edge else max(2 * size - 2, 1)
    index %= period
    return np.uint32(index if index < size else period - index - repeat_edge)


@compiled
def warp(image: np.ndarray, ys: np.ndarray, xs: np.ndarray, repeat_edge: bool) -> np.ndarray:
    """The picture sampled bilinearly at one position per pixel, reflected at its borders."""
    height, width, _ = image.shape
    out = np.empty(image.shape)
    for y in range(height):
        for x in range(width):
            row, column = int(np.floor(ys[y, x])), int(np.floor(xs[y, x]))
            down, across = ys[y, x] - row, xs[y, x] - column
            top, bottom = _reflect(row, height, repeat_edge), _reflect(row + 1, height, repeat_edge)
            left, right = _reflect(column, width, repeat_edge), _reflect(column + 1, width, repeat_edge)
            for c in range(3):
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
