"""`eata`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.tent import Tent, entropy_pass, weighted_gradient
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.objectives.entropy import entropy_of, reliable_entropy
from quarterturn.settings import require_optional_rates

_FISHER_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class EATA(Tent):
    """Tent on the pictures that are sure, and unlike earlier ones, with a pull towards the source weights.

    The loss is mean(exp(E0 - H) * H) + beta * sum(F * (w - w0)^2), over pictures with H < E0 whose
    probabilities have a cosine under `epsilon` with their running mean. `attach` measures F.
    Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022.
    """

    epsilon: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optional_rates(self, "epsilon", "beta")

    def defaults(self, model: Model) -> dict[str, Any]:
        # The authors' values for 10 and for 1,000 classes, joined geometrically.
        towards_imagenet = math.log(len(model.classes) / 10, 100)
        own = {"epsilon": 0.4 / 8**towards_imagenet, "beta": 2000 ** min(max(towards_imagenet, 0), 1)}
        return super().defaults(model) | own

    def advice(self, model: Model) -> str | None:
        if "fisher" in model.statistics:
            return None
        return f"{self.name} runs without its pull towards the source weights, which attach would add"

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        assert self.epsilon is not None and self.beta is not None
        limit, usual = reliable_entropy(len(learner.network.classes)), learner.memory.get("usual")
        epsilon = self.epsilon

        def weigh(probabilities: Tensor) -> Tensor:
            doubt = entropy_of(probabilities)
            novel = usual is None or F.cosine_similarity(probabilities, usual[None]).abs() < epsilon
            return (limit - doubt).exp() * (doubt < limit) * novel

        answers, gradient = entropy_pass(learner, images, lambda _, probabilities: weigh(probabilities))
        if (kept := weigh(answers) > 0).any():
            mean = answers[kept].mean(0)
            learner.memory["usual"] = mean if usual is None else usual.lerp(mean, 0.1)
            gradient /= int(kept.sum())
            fisher = learner.network.statistics.get("fisher", torch.zeros(())).to(gradient.device)
            self.update(
                learner, gradient + 2 * self.beta * fisher * (learner.weights - learner.origin.weights)
            )
        return answers


def fisher_information(model: Model, images: Sequence[np.ndarray], backend: Backend) -> Tensor:
    """For each normalisation weight: the mean square, over batches, of the pseudo-label loss's gradient."""
    learner = Learner(model, EATA(name="eata"), backend)

    def squared_gradient(batch: np.ndarray) -> Tensor:
        def losses(rows: np.ndarray) -> Tensor:
            return -learner.logits(batch[rows]).log_softmax(1).amax(1)

        return weighted_gradient(learner, torch.ones(len(batch)) / len(batch), losses).square().cpu()

    if not learner.moving:
        return torch.empty(0)
    batches = np.array_split(np.stack(images), max(len(images) // _FISHER_BATCH, 1))
    return torch.stack(list(map(squared_gradient, batches))).mean(0)
