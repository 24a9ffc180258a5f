"""PyTorch's update rules, with their state in a learner's memory so that it is saved and undone with it."""

import torch
from torch import Tensor

from quarterturn.adapt.learner import Learner

_MOMENTUM, _ADAM_SQUARES, _ADAM_EPSILON = 0.9, 0.999, 1e-8
_PULL = 0.005


def sgd(learner: Learner, gradient: Tensor, rate: float, nesterov: bool = False) -> None:
    velocity = _decayed(learner, "velocity", _MOMENTUM, gradient)
    learner.move(gradient.add(velocity, alpha=_MOMENTUM) if nesterov else velocity, -rate)


def relative_sgd(learner: Learner, gradient: Tensor, rate: float) -> None:
    """Nesterov steps of about `rate` times the weights' length, so that one rate suits every model.

    A slight pull towards the source weights keeps their noise from adding up over a long stream.
    """
    power = _decayed(learner, "power", _MOMENTUM, gradient.square().sum().cpu())
    usual = float(power / _decayed(learner, "steps", _MOMENTUM, torch.ones(()))) ** 0.5
    length = float(learner.origin.weights[: learner.moving_count].norm())
    sgd(learner, gradient * (length / max(usual, 1e-12)), rate, nesterov=True)
    count = learner.moving_count
    learner.weights[:count].lerp_(learner.origin.weights[:count], _PULL)


def adam(learner: Learner, gradient: Tensor, rate: float) -> None:
    steps = float(_decayed(learner, "steps", 1, torch.ones(())))
    mean = _decayed(learner, "mean", _MOMENTUM, (1 - _MOMENTUM) * gradient) / (1 - _MOMENTUM**steps)
    square = _decayed(learner, "square", _ADAM_SQUARES, (1 - _ADAM_SQUARES) * gradient**2)
    learner.move(mean / ((square / (1 - _ADAM_SQUARES**steps)).sqrt() + _ADAM_EPSILON), -rate)


OPTIMIZERS = {"sgd": sgd, "adam": adam}


def _decayed(learner: Learner, name: str, decay: float, value: Tensor) -> Tensor:
    key = f"optimizer/{name}"
    if key in learner.memory:
        value = value.add(learner.memory[key].to(value.device), alpha=decay)
    learner.memory[key] = value
    return value
