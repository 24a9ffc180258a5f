"""The recipes' optimisers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from quarterturn.train.recipes import Recipe

_MOMENTUM = 0.9
# Under Muon, norms and linear layers take Adam steps at this share of the rate.
_ADAM_SHARE = 0.2
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 4


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring each matrix's singular values near 1."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov steps (Jordan et al., 2024), each convolution held at `filter_norm`.

    Holding the norm stands in for weight decay. Unlike `torch.optim.Muon`, this takes convolutions,
    and treats all those of one shape as one batch, which matters when they are small.
    """

    def __init__(self, convolutions: Iterable[Tensor], lr: float, filter_norm: float) -> None:
        self.filter_norm = filter_norm
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in convolutions:
            by_shape.setdefault(weight.shape, []).append(weight)
        super().__init__([{"params": weights} for weights in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            directions = []
            for weight in weights:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].mul_(_MOMENTUM).add_(weight.grad)
                directions.append(weight.grad.add(momentum, alpha=_MOMENTUM).permute(0, 2, 3, 1))
            stacked = torch.stack(directions)
            updates = _orthogonalise(stacked.flatten(2)).view_as(stacked).permute(0, 1, 4, 2, 3)
            for weight, update in zip(weights, updates, strict=True):
                weight.sub_(update, alpha=group["lr"] * self.filter_norm)
                weight.mul_(self.filter_norm * len(weight) ** 0.5 / weight.norm())


def make_optimizers(parameters: Sequence[Tensor], recipe: Recipe) -> list[torch.optim.Optimizer]:
    if recipe.optimizer == "sgd":
        return [torch.optim.SGD(parameters, recipe.lr, _MOMENTUM, weight_decay=recipe.weight_decay)]
    if recipe.optimizer == "adam":
        return [torch.optim.AdamW(parameters, recipe.lr, weight_decay=recipe.weight_decay, fused=True)]
    others = [parameter for parameter in parameters if parameter.ndim != 4]
    return [
        Muon([parameter for parameter in parameters if parameter.ndim == 4], recipe.lr, recipe.filter_norm),
        torch.optim.AdamW(others, recipe.lr * _ADAM_SHARE, weight_decay=recipe.weight_decay, fused=True),
    ]
