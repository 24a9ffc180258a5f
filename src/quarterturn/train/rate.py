"""Choosing a model's test-time learning rate from unlabelled source pictures.

The right rate differs by orders of magnitude between networks, because it depends on the scale of
their weights. What carries over is how far a stretch of adaptation moves the class outputs.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.methods.ttt import PAPER_LR, TTT
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.objectives.rotation import Rotation

STRETCH = 16
# The mean KL divergence, in nats, that a stretch of 4-view steps may cause on other source pictures.
_ALLOWED_DRIFT = 3e-4
_SEARCH_STEPS = 4
_RANGE = (1e-8, 1e-1)


def measure_rate(model: Model, images: Sequence[np.ndarray], backend: Backend, seed: int) -> float:
    """The median, over stretches of the pictures, of the rate that causes the allowed drift."""
    method = TTT(name="ttt-online", task=Rotation(views=4))
    learner, rng = Learner(model, method, backend), np.random.default_rng([2, seed])
    rates = [PAPER_LR]
    for start in range(0, max(len(images) - STRETCH + 1, 1), STRETCH):
        stream, probes = (
            [images[(first + at) % len(images)] for at in range(count)]
            for first, count in ((start, STRETCH), (start + STRETCH, 2 * STRETCH))
        )
        # To first order a stretch of steps is one step along the sum of their gradients.
        total = [torch.zeros_like(parameter) for parameter in learner.moving]
        for image in stream:
            gradients = method.gradients(learner, *method.task.draw(model, image, rng))
            total = [a + b for a, b in zip(total, gradients, strict=True)]
        before, rate = learner.predict(probes), rates[-1]
        for _ in range(_SEARCH_STEPS):
            learner.descend(total, rate)
            drift = _divergence(before, learner.predict(probes))
            learner.restore(learner.origin)
            # Drift grows with the square of the rate.
            change = math.sqrt(_ALLOWED_DRIFT / max(drift, 1e-12)) if math.isfinite(drift) else 0
            rate = float(np.clip(rate * np.clip(change, 0.03, 10), *_RANGE))
            if 0.5 < change < 2:
                break
        rates.append(rate)
    return float(f"{np.median(rates[1:]):.2g}")


def _divergence(before: Tensor, after: Tensor) -> float:
    return float((before.xlogy(before) - before.xlogy(after.clamp(min=1e-30))).sum(1).mean())
