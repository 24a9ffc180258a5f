"""Convolutions and linear layers that take the fastest route on a CPU for float32 inputs."""

from typing import Any

import torch
from torch import Tensor, nn

# Converting a tensor costs more than it saves below this many multiplications: in all, and for each input.
_LEAST_WORK, _LEAST_FAN_OUT = 1 << 24, 200


class _FastLayer(nn.Module):
    weight: Tensor
    input_axis: int
    batch_ranks: tuple[int, ...]
    reduces: bool

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        if not torch.is_grad_enabled():
            return self.fast_forward(input)
        fan_out = self.weight.numel() // input.shape[self.input_axis]
        worthwhile = (
            self.reduces
            and input.ndim in self.batch_ranks
            and fan_out >= _LEAST_FAN_OUT
            and input.numel() * fan_out >= _LEAST_WORK
        )
        if worthwhile and input.requires_grad and not any(each.requires_grad for each in self.parameters()):
            return _ReducedBackward.apply(input, self)
        return super().forward(input)

    def fast_forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def input_gradient(self, grad: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
        raise NotImplementedError


class _ReducedBackward(torch.autograd.Function):
    """A float32 answer and a bfloat16 gradient from one pass through a frozen layer. It keeps no input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _FastLayer) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer.fast_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(grad.bfloat16(), ctx.layer.weight.bfloat16(), ctx.shape).float(), None


class FastLinear(_FastLayer, nn.Linear):
    input_axis, batch_ranks = -1, (2, 3, 4)

    def fast_forward(self, x: Tensor) -> Tensor:
        if x.numel() * self.out_features < _LEAST_WORK:
            return nn.Linear.forward(self, x)
        # On AMD processors PyTorch's default is half as fast as oneDNN.
        return nn.Linear.forward(self, x.contiguous().to_mkldnn()).to_dense()

    def input_gradient(self, grad: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
        return grad @ weight


class FastConv2d(_FastLayer, nn.Conv2d):
    input_axis, batch_ranks = -3, (4,)

    def fast_forward(self, x: Tensor) -> Tensor:
        if len(x) > 1 or x.ndim != 4 or self.kernel_size == (1, 1):
            return nn.Conv2d.forward(self, x)
        # PyTorch would give one small picture to a slower routine.
        geometry: Any = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(x, self.weight, self.bias, *geometry)

    def input_gradient(self, grad: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
        like = torch.empty(shape, dtype=grad.dtype, memory_format=torch.channels_last)
        geometry = self.stride, self.padding, self.dilation, False, (0, 0), self.groups
        return torch.ops.aten.convolution_backward(grad, like, weight, None, *geometry, (True, False, False))[
            0
        ]


def use_fast_layers(network: nn.Module, reduces: bool) -> None:
    """With `reduces`, gradients pass through frozen layers in bfloat16 even where the answer is float32."""

    for layer in network.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is nn.Linear:
            _recast(layer, FastLinear, reduces)
        elif type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and type(layer.padding) is tuple:
            _recast(layer, FastConv2d, reduces)


def _recast(layer: Any, kind: type[_FastLayer], reduces: bool) -> None:
    layer.__class__, layer.reduces = kind, reduces
