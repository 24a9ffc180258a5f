"""GroupNorm, and a ReLU after it, as one layer. PyTorch's own pair takes two thirds of a bfloat16 step."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.kernels import group_norm_loops as loops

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


class FastGroupNorm(nn.GroupNorm):
    """For float32 or bfloat16 CPU tensors. A `floor` of zero makes it a ReLU too."""

    floor: np.float32

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or not input.numel():
            return super().forward(input.float()).clamp(min=float(self.floor))
        x = input.contiguous(memory_format=torch.channels_last)
        # `apply` takes as long as one small picture does.
        out = (
            _Normalise.apply(x, self.weight, self.bias, self)
            if torch.is_grad_enabled()
            else self.normalise(x)[0]
        )
        return out.contiguous() if input.is_contiguous() else out

    def normalise(self, x: Tensor) -> tuple[Tensor, np.ndarray]:
        out, weight, bias = torch.empty_like(x), self.weight.numpy(), self.bias.numpy()
        return out, loops.forward(_rows(x), weight, bias, self.num_groups, self.eps, self.floor, _rows(out))


def speed_up(norm: Any, relu: bool) -> None:
    """In place, so that its attributes and hooks stay."""
    norm.__class__, norm.floor = FastGroupNorm, np.float32(0 if relu else -np.inf)
