"""Pictures and labels in .npy files."""

from pathlib import Path

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.data.pixels import as_batch
from quarterturn.errors import InputError, UnreadableInput


def map_array(path: Path) -> np.ndarray:
    """The array, left on disk. Pickled objects are refused."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        raise UnreadableInput(f"{path}: not a whole .npy array of numbers ({error})") from error


def map_images(path: Path) -> np.ndarray:
    array = map_array(path)
    if array.ndim == 2:  # one grey picture, or many flattened ones
        raise UnreadableInput(f"{path}: its shape is {array.shape}; save pictures as (N, H, W, 3)")
    try:
        return as_batch(array)
    except InputError as error:
        raise UnreadableInput(f"{path}: {error}") from error


def read_arrays(path: Path, labelled: bool = True) -> ImageSet:
    """NAME.npy, NAME_data.npy or NAME_images.npy, labelled by NAME_labels.npy or labels.npy."""
    stem = path.stem.removesuffix("_data").removesuffix("_images")
    beside = (path.with_name(f"{stem}_labels.npy"), path.with_name("labels.npy"))
    labels = next((map_array(file) for file in beside if labelled and file.exists()), None)
    if labels is None or labels.dtype.kind != "U":
        return ImageSet(str(path), map_images(path), labels)
    classes, indices = np.unique(labels, return_inverse=True)
    return ImageSet(str(path), map_images(path), indices, tuple(classes.tolist()))
