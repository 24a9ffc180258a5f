"""A mean cross-entropy, cut into pieces that cores can differentiate side by side."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.kernels.backend import Loss


def cross_entropy_shards(
    logits_of: Callable[[np.ndarray], Tensor], views: np.ndarray, targets: np.ndarray, shards: int
) -> list[Loss]:
    """At most `shards` losses whose sum is the mean cross-entropy over all the views."""

    def share(part: np.ndarray, answers: np.ndarray) -> Tensor:
        logits = logits_of(part).float()
        wanted = torch.tensor(answers, device=logits.device)
        return F.cross_entropy(logits, wanted, reduction="sum") / len(views)

    count = min(shards, len(views))
    parts = zip(np.array_split(views, count), np.array_split(targets, count), strict=True)
    return [partial(share, *part) for part in parts]
