"""`roid`."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.adapt.batch_statistics import batch_norms
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.tent import Tent, weighted_gradient
from quarterturn.objectives.augmix import augmix_views
from quarterturn.objectives.entropy import entropy_of

_SHARPNESS, _PULL = 3, 0.01


@dataclass(frozen=True, kw_only=True)
class ROID(Tent):
    """Self-training on the batch's more diverse half, weighted by diversity and certainty, with a pull
    towards the source weights. The logits are multiplied by the batch's smoothed class frequencies.

    Marsden et al., "Universal Test-Time Adaptation through Weight Ensembling, Diversity Weighting, and
    Prior Correction", WACV 2024. The augmented view is AugMix's, where theirs is jittered and warped.
    """

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        pixels, size = np.asarray(images), len(images) if batch_norms(learner.network) else learner.pass_size
        with learner.backend.predicting():
            logits = torch.cat([learner.logits(pixels[at : at + size]) for at in range(0, len(pixels), size)])
        plain = logits.softmax(1).cpu()
        mean, (count, classes) = plain.mean(0), plain.shape
        usual = learner.memory.get("usual", torch.full_like(mean, 1 / classes))
        learner.memory["usual"] = usual.lerp(mean, 0.1)
        diversity, certainty = (
            _scaled(1 - F.cosine_similarity(plain, usual[None])),
            _scaled(-entropy_of(plain)),
        )
        weights = (diversity >= diversity.mean()) * (_SHARPNESS * diversity * certainty).exp() / count
        # A lone picture cannot be ranked, so its weight is 0 / 0.
        if weights.isfinite().all():
            self._learn(learner, pixels, weights, rng)
        smoothing = max(1 / count, 1 / classes) / mean.max()
        return (logits.cpu() * (mean + smoothing) / (1 + smoothing * classes)).softmax(1)

    def _learn(self, learner: Learner, pixels: np.ndarray, weights: Tensor, rng: np.random.Generator) -> None:
        kept, views = weights.numpy() > 0, pixels.copy()
        views[kept] = augmix_views(pixels, np.flatnonzero(kept), learner.network.preprocessing, rng)

        def losses(rows: np.ndarray) -> Tensor:
            logits, chosen = learner.logits(pixels[rows]), torch.from_numpy(kept[rows])
            own, other = logits[chosen].log_softmax(1), learner.logits(views[rows][kept[rows]]).log_softmax(1)
            clipped = logits.softmax(1).clamp(max=0.99)
            each = -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)
            each[chosen] -= (own.exp() * other + other.exp() * own).sum(1) / 2
            return each

        self.update(learner, weighted_gradient(learner, weights, losses))
        learner.move(learner.origin.weights - learner.weights, _PULL)


def _scaled(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min())
