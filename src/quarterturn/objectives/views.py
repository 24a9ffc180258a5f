"""Augmented, turned views of pictures, drawn a batch at a time."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from quarterturn.models.model import TURNS
from quarterturn.models.preprocessing import Preprocessing

_CROP_TRIES, _MARGINS_A_SIDE = 10, 8


class Crops(NamedTuple):
    """For each view: whether it is mirrored, and its left, top, right and bottom in the picture."""

    flips: np.ndarray
    boxes: np.ndarray


def draw_crops(
    shapes: Sequence[tuple[int, ...]], preprocessing: Preprocessing, rng: np.random.Generator
) -> Crops:
    flips, side = rng.integers(2 if preprocessing.mirror else 1, size=len(shapes)), preprocessing.size
    if preprocessing.augmentation != "pad-crop":
        return Crops(flips, np.array([_random_box(width, height, rng) for height, width, *_ in shapes]))
    margin = side // _MARGINS_A_SIDE
    tops, lefts = rng.integers(2 * margin + 1, size=(2, len(shapes))) - margin
    return Crops(flips, np.stack([lefts, tops, lefts + side, tops + side], 1))


def draw_views(
    images: Sequence[np.ndarray],
    owners: np.ndarray,
    turns: np.ndarray,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
) -> np.ndarray:
    """View i is a random crop of `images[owners[i]]`, perhaps mirrored, then turned `turns[i]` times.

    Turns are counter-clockwise and come last: a mirror after them would swap labels 1 and 3.
    """
    crops = draw_crops([images[owner].shape for owner in owners], preprocessing, rng)
    cut = _padded_crops if preprocessing.augmentation == "pad-crop" else _resized_crops
    return cut(images, owners, crops, turns, preprocessing.size)


def fixed_turns(rule: str | int) -> Sequence[int]:
    return range(TURNS) if rule == "expand" else [int(rule)]


def turn_views(upright: np.ndarray, rule: str | int) -> tuple[np.ndarray, np.ndarray]:
    """The same views under all four turns ("expand") or one fixed turn, and those turns."""
    each = fixed_turns(rule)
    return np.concatenate([np.rot90(upright, turn, (1, 2)) for turn in each]), np.repeat(each, len(upright))


def _padded_crops(
    images: Sequence[np.ndarray], owners: np.ndarray, crops: Crops, turns: np.ndarray, side: int
) -> np.ndarray:
    """Pad with black, then crop, mirror and turn in one gather."""
    margin = side // _MARGINS_A_SIDE
    padded_side = side + 2 * margin
    padded = np.zeros((len(images), padded_side, padded_side, 3), np.uint8)
    padded[:, margin:-margin, margin:-margin] = images
    lefts, tops = crops.boxes[:, :2].T + margin
    corners = (owners * padded_side + tops) * padded_side + lefts
    sources = _pixel_offsets(side, padded_side)[crops.flips, turns] + corners[:, None, None]
    return padded.reshape(-1, 3).take(sources, axis=0)


@cache
def _pixel_offsets(side: int, stride: int) -> np.ndarray:
    """For each (flip, turn), where each pixel of a view lies, counted from the crop's corner."""
    crop = np.arange(side)[:, None] * stride + np.arange(side)
    return np.array([[np.rot90(grid, turn) for turn in range(TURNS)] for grid in (crop, crop[:, ::-1])])


def _resized_crops(
    images: Sequence[np.ndarray], owners: np.ndarray, crops: Crops, turns: np.ndarray, side: int
) -> np.ndarray:
    pictures = [Image.fromarray(image) for image in images]
    views = np.empty((len(owners), side, side, 3), np.uint8)
    for view, owner, flip, box, turn in zip(views, owners, crops.flips, crops.boxes, turns, strict=True):
        crop = pictures[owner].resize((side, side), Image.Resampling.BILINEAR, tuple(box))
        if flip:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        view[:] = crop.rotate(90 * int(turn))
    return views


def _random_box(width: int, height: int, rng: np.random.Generator) -> tuple[float, float, float, float]:
    """ImageNet's usual crop: 8% to 100% of the area, at an aspect ratio from 3/4 to 4/3."""
    for _ in range(_CROP_TRIES):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        across, down = (area * ratio) ** 0.5, (area / ratio) ** 0.5
        if across <= width and down <= height:
            break
    else:
        across = down = min(width, height)
    left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)
