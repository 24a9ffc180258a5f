"""Adversarial logit pairing (Kannan et al., 2018), the paper's robust-training baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.models.model import Model

# In pixel levels.
_RADIUS, _STEP, _STEPS = 8, 2, 7


def attack(network: Model, inputs: Tensor, labels: Tensor, start: Tensor) -> Tensor:
    """Untargeted PGD within 8 levels of each pixel. `start`, in [-1, 1], is where in that range it begins."""
    preprocessing = network.preprocessing
    mean, std = (inputs.new_tensor(each).view(3, 1, 1) for each in (preprocessing.mean, preprocessing.std))
    level = 1 / (255 * std)
    low, high = (
        (inputs - _RADIUS * level).maximum(-mean / std),
        (inputs + _RADIUS * level).minimum((1 - mean) / std),
    )
    moved = (inputs + _RADIUS * level * start).clamp(low, high)
    for _ in range(_STEPS):
        (slope,) = torch.autograd.grad(
            F.cross_entropy(network(moved.requires_grad_()).float(), labels), moved
        )
        moved = (moved.detach() + _STEP * level * slope.sign()).clamp(low, high)
    return moved


def logit_pairing(network: Model, inputs: Tensor, labels: Tensor, start: Tensor) -> Tensor:
    """The mean squared difference between the logits of the pictures and of their attacked versions."""
    attacked = attack(network, inputs, labels, start)
    return F.mse_loss(network(inputs).float(), network(attacked).float())
