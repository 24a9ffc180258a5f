"""GroupNorm, and a ReLU after it, as one layer. PyTorch's own pair takes two thirds of a bfloat16 step."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.kernels import group_norm_loops as loops
from quarterturn.kernels.backend import FusedNorm

# Long enough to amortise a loop's start, short enough that tiling the constants stays cheap.
_MAX_LANES = 256


@cache
def _lane_count(channels: int, pixels: int) -> int:
    fitting = range(1, max(_MAX_LANES // channels, 1) + 1)
    return channels * max(run for run in fitting if pixels % run == 0)


def _rows(x: Tensor) -> np.ndarray:
    """A dense channels-last tensor's own memory, as the loops expect it."""
    images, channels, height, width = x.shape
    array = (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()
    return array.transpose(0, 2, 3, 1).reshape(images, -1, _lane_count(channels, height * width))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: "FastGroupNorm") -> Tensor:
        (out, ctx.moments), ctx.floor = layer.normalise(x), layer.floor
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x = torch.empty_like(x)
        grad_weight, grad_bias = loops.backward(
            _rows(grad), _rows(x), weight.numpy(), bias.numpy(), ctx.moments, ctx.floor, _rows(grad_x)
        )
        return grad_x, torch.from_numpy(grad_weight), torch.from_numpy(grad_bias), None


class FastGroupNorm(FusedNorm):
    """`norm`, and with `relu` a ReLU, for float32 or bfloat16 CPU tensors. It shares `norm`'s parameters."""

    def __init__(self, norm: nn.GroupNorm, relu: bool) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.groups, self.eps, self.floor = norm.num_groups, norm.eps, np.float32(0 if relu else -np.inf)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            out = torch.group_norm(x.float(), self.groups, self.weight, self.bias, self.eps)
            return out.clamp(min=float(self.floor))
        x = x.contiguous(memory_format=torch.channels_last)
        if not torch.is_grad_enabled():  # `apply` takes as long as one small picture does
            return self.normalise(x)[0]
        return _Normalise.apply(x, self.weight, self.bias, self)

    def normalise(self, x: Tensor) -> tuple[Tensor, np.ndarray]:
        out, weight, bias = torch.empty_like(x), self.weight.numpy(), self.bias.numpy()
        return out, loops.forward(_rows(x), weight, bias, self.groups, self.eps, self.floor, _rows(out))
