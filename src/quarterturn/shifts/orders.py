"""Which pictures a stream holds, and in what order."""

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

ORDERS = ("shuffled", "stored", "sorted", "bursts", "gradual", "continual", "mixed")
# Those that put all the shifts into one stream.
JOINED_ORDERS = ("continual", "mixed")
BURST = 20
_FLICKER = 2


def stream_indices(data: ImageSet, order: str, seed: int, limit: int | None, part: int = 0) -> np.ndarray:
    """The `part`-th run of `limit` pictures of a fair sample, which is the same for every seed."""
    count = limit or len(data)
    if (part + 1) * count > len(data):
        raise InputError(
            f"{data.name} has {len(data):,} images, fewer than the {(part + 1) * count:,} asked for; "
            "lower the limit"
        )
    everything = np.arange(len(data)) if data.shuffled else np.random.default_rng(0).permutation(len(data))
    chosen = np.sort(everything[part * count : (part + 1) * count])
    if order == "stored":
        return chosen
    shuffled = np.random.default_rng([1, seed]).permutation(chosen)
    if order == "sorted":
        return shuffled[np.argsort(data.require_labels()[shuffled], kind="stable")]
    return shuffled.repeat(BURST)[:count] if order == "bursts" else shuffled


def burst_frame(image: np.ndarray, seed: int, position: int) -> np.ndarray:
    """The picture as a camera's next frame: moved by up to 1/32 of its side, with a little noise."""
    rng, reach = np.random.default_rng([4, position, seed]), max(len(image) // 32, 1)
    rows, columns = (
        (np.arange(side) + rng.integers(-reach, reach + 1)).clip(0, side - 1) for side in image.shape[:2]
    )
    flicker = rng.integers(-_FLICKER, _FLICKER + 1, image.shape, np.int16)
    return (image[rows][:, columns] + flicker).clip(0, 255).astype(np.uint8)
