"""Whatever a caller passes as `images`, as uint8 (H, W, 3) arrays."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from quarterturn.data.decode import as_shown, read_image
from quarterturn.errors import InputError

# An array, a tensor, a PIL image, a path, or a list of those.
Images: TypeAlias = Any
_CHANNELS = (1, 3, 4)
# Up to this side a picture is treated like CIFAR's, and above it like ImageNet's.
SMALL_SIDE = 64


def each_image(images: Images) -> Iterator[np.ndarray]:
    if isinstance(images, str | os.PathLike):
        yield read_image(images)
    elif isinstance(images, Image.Image):
        yield as_shown(images)
    elif isinstance(images, np.ndarray):
        yield from map(_as_rgb, as_batch(images))
    elif hasattr(images, "detach"):
        tensor = images.detach().cpu()
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        yield from map(_as_rgb, as_batch(array))
    elif isinstance(images, Iterable) and not isinstance(images, bytes | dict):
        for item in images:
            yield from each_image(item)
    else:
        raise InputError(f"images must be arrays, tensors, PIL images or paths, not {type(images).__name__}")


def as_batch(array: np.ndarray) -> np.ndarray:
    """A view of shape (N, H, W, channels) onto one picture or many, channels first or last."""
    shape = array.shape
    if array.dtype != np.uint8 and array.dtype.kind != "f":
        raise InputError(f"pixels must be uint8, or floats in [0, 1], not {array.dtype}")
    if array.ndim == 2:
        array = array[None, :, :, None]
    elif array.ndim == 3:
        array = array[None] if shape[2] in _CHANNELS or shape[0] in (1, 3) else array[..., None]
    if array.ndim == 4 and array.shape[3] not in _CHANNELS and array.shape[1] in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or 0 in array.shape[1:]:
        raise InputError(f"images must have the shape (N, H, W, 3) or (N, 3, H, W), not {shape}")
    return array


def _as_rgb(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:
        if not (image.min() >= -1e-3 and image.max() <= 1 + 1e-3):
            raise InputError(
                f"float pixels must lie in [0, 1], but these span {image.min():.3g} to "
                f"{image.max():.3g}; pass them unnormalised, or as uint8"
            )
        image = (image.astype(np.float32) * 255).round().clip(0, 255).astype(np.uint8)
    if image.shape[2] == 4:
        return as_shown(Image.fromarray(image))
    return np.ascontiguousarray(image if image.shape[2] == 3 else image.repeat(3, axis=2))
