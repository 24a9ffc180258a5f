"""Which pictures a stream holds, and in what order. Labels play no part."""

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError

# "stored" keeps the data's own order, which for class folders is sorted by class.
ORDERS = ("shuffled", "stored")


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
    return chosen if order == "stored" else np.random.default_rng([1, seed]).permutation(chosen)
