"""Averaging over a few views, for the pictures whose first answer is in doubt."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures

# Each view: whether it is mirrored, its offset, and the confidence below which it is asked. Large
# pictures get only the first.
_VIEWS = [(True, 1, 0.98), (False, -1, 0.8), (True, -2, 0.8)]
# A view's weight rises over this much confidence, so that rounding cannot make an answer jump.
_RAMP = 0.1


def with_second_look(learner: Learner, images: Pictures, allowed: Sequence[bool], mirror: bool) -> Tensor:
    first = learner.predict(images)
    confidence = first.amax(1).masked_fill(~torch.tensor(allowed), 1)
    views = _VIEWS if learner.network.preprocessing.small else _VIEWS[:1]
    weights = torch.stack([((limit - confidence) / _RAMP).clamp(0, 1) for _, _, limit in views], 1)
    owners, kinds = weights.nonzero(as_tuple=True)
    if not len(owners):
        return first
    pairs = zip(owners.tolist(), kinds.tolist(), strict=True)
    others = [_view(images[owner], views[kind][0] and mirror, views[kind][1]) for owner, kind in pairs]
    total = first.index_add(0, owners, learner.predict(others) * weights[owners, kinds, None])
    return total / (1 + weights.sum(1, keepdim=True))


def _view(image: np.ndarray, mirror: bool, offset: int) -> np.ndarray:
    places = (np.arange(len(image)) + offset).clip(0, len(image) - 1)
    return image[places].take(places[::-1] if mirror else places, 1)
