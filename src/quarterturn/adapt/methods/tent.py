"""`tent`, on which the later entropy methods build."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.adapt.batch_statistics import batch_norms, use_batch_statistics
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.norm import Batched
from quarterturn.adapt.optimizers import OPTIMIZERS
from quarterturn.errors import InputError, require_choice
from quarterturn.kernels.backend import Loss
from quarterturn.models.model import Model
from quarterturn.objectives.alignment import norm_layers
from quarterturn.objectives.entropy import entropy
from quarterturn.settings import require_optional_rates


@dataclass(frozen=True, kw_only=True)
class Tent(Batched):
    """Answer a batch, then step the normalisation layers' scales and shifts down its mean entropy.

    Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021.
    """

    lr: float | None = None
    optimizer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("optimizer", self.optimizer, (None, *OPTIMIZERS))
        require_optional_rates(self, "lr")

    def defaults(self, model: Model) -> dict[str, Any]:
        optimizer, lr = ("adam", 1e-3) if model.preprocessing.small else ("sgd", 2.5e-4)
        return super().defaults(model) | {"optimizer": optimizer, "lr": lr}

    def for_model(self, model: Model) -> Self:
        if not self.parameters(model):
            raise InputError(f"{self.name} trains normalisation layers, and the model has none; use auto")
        return super().for_model(model)

    def prepare(self, network: Model) -> None:
        use_batch_statistics(network)

    def layers(self, network: Model) -> list[nn.Module]:
        return list(norm_layers(network).values())

    def parameters(self, network: Model) -> list[nn.Parameter]:
        return [parameter for layer in self.layers(network) for parameter in layer.parameters()]

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        answers, gradient = entropy_pass(learner, images, lambda rows, _: torch.ones(len(rows)))
        self.update(learner, gradient / len(images))
        return answers

    def update(self, learner: Learner, gradient: Tensor) -> None:
        assert self.optimizer is not None and self.lr is not None
        OPTIMIZERS[self.optimizer](learner, gradient, self.lr)


def entropy_pass(
    learner: Learner, images: Pictures, weigh: Callable[[np.ndarray, Tensor], Tensor], exact: bool = True
) -> tuple[Tensor, Tensor]:
    """The pictures' probabilities, and the gradient of their entropies' weighted sum.

    `weigh` takes the numbers of some of the pictures, and their probabilities. Those are float32 if `exact`.
    """
    network = learner.network
    if exact and batch_norms(network) and not network.preprocessing.small and len(images) > learner.pass_size:
        # A float32 graph of this whole batch would take gigabytes, and longer than a second pass.
        first = learner.one_pass(images)
        return first, entropy_gradient(learner, images, weigh(np.arange(len(images)), first))
    answers = torch.empty(len(images), len(network.classes), dtype=torch.float32)

    def losses(rows: np.ndarray) -> Tensor:
        with learner.backend.learning() if exact else nullcontext():
            logits = learner.logits([images[at] for at in rows])
        answers[rows] = logits.detach().softmax(1).cpu()
        weights = weigh(rows, answers[rows]).to(logits.device)
        # With nothing to learn from, the backward pass takes a short cut.
        return weights * (entropy(logits) if weights.any() else learner.moving[0].sum())

    return answers, weighted_gradient(learner, torch.ones(len(images)), losses)


def entropy_gradient(learner: Learner, images: Pictures, weights: Tensor) -> Tensor:
    return weighted_gradient(learner, weights, lambda rows: entropy(learner.logits(np.asarray(images)[rows])))


def weighted_gradient(learner: Learner, weights: Tensor, losses_of: Callable[[np.ndarray], Tensor]) -> Tensor:
    """Of the weighted sum of each picture's loss. `losses_of` takes the numbers of some of the pictures.

    Without BatchNorm the pictures are independent: those of no weight are left out, and the rest are
    shared among the cores.
    """

    def loss(rows: np.ndarray) -> Tensor:
        return (losses_of(rows) * weights[rows].to(learner.backend.device)).sum()

    if not weights.any():
        return torch.zeros_like(learner.weights)
    rows, pieces = np.arange(len(weights)), 1
    if not batch_norms(learner.network):
        rows = rows[weights.numpy() != 0]
        # An even number, of at most two passes' worth each.
        pieces = 2 * math.ceil(len(rows) / (4 * learner.pass_size))
    losses: list[Loss] = [partial(loss, part) for part in np.array_split(rows, pieces) if len(part)]
    return learner.as_vector(learner.gradients(losses))
