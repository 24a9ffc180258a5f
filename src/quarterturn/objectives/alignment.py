"""The moments of what enters a network's normalisation layers, and their distance from the source's."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

# Of a layer's mean variance: keeps a nearly dead channel from dominating.
_VARIANCE_FLOOR = 1e-3


def norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those on the way to the class outputs."""
    kinds = _BatchNorm | nn.GroupNorm | nn.LayerNorm
    named = model.named_modules()
    return {name: m for name, m in named if isinstance(m, kinds) and name.startswith(("trunk", "classifier"))}


def has_channels_last(layer: nn.Module) -> bool:
    """True of a LayerNorm, unless it is one of the libraries' 2-D subclasses."""
    return isinstance(layer, nn.LayerNorm) and not type(layer).__name__.endswith("2d")


@contextmanager
def watching(layers: Mapping[str, nn.Module], watch: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `watch` with each layer's name and input, as (pictures, positions, channels)."""
    owner = threading.get_ident()

    def hook(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() != owner:  # another core is running another loss
            return
        x = inputs[0] if has_channels_last(layer) else inputs[0].movedim(1, -1)
        watch(name, x.reshape(len(x), -1, x.shape[-1]))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        yield


class _Moments(torch.autograd.Function):
    """Autograd's own version keeps a float32 copy of the activations, and makes five more passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        # Over the pictures first, because summing rows of a few channels does not vectorise.
        rows = x.flatten(1).to(torch.float32, copy=True)
        sums = torch.stack([rows.sum(0), rows.square_().sum(0)])
        return sums.view(2, *x.shape[1:]).mean(1) / len(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        pictures, positions, _ = x.shape
        of_mean, of_square = (grad / (pictures * positions)).to(x.dtype).repeat(1, positions)
        return torch.addcmul(of_mean, x.flatten(1), of_square, value=2).view(x.shape)


def moments(x: Tensor) -> Tensor:
    """(pictures, positions, channels) to (2, channels): each channel's mean and mean square."""
    return _Moments.apply(x)


def deviation(found: Tensor, wanted: Tensor) -> Tensor:
    """(2, channels): the shift of the mean in standard deviations, and the log ratio of the latter."""
    variance, wanted_variance = (m[1] - m[0] ** 2 for m in (found, wanted))
    floor = _VARIANCE_FLOOR * wanted_variance.mean().clamp(min=1e-12)
    variance, wanted_variance = variance.clamp(min=0) + floor, wanted_variance.clamp(min=0) + floor
    return torch.stack(
        [(found[0] - wanted[0]) / wanted_variance.sqrt(), (variance / wanted_variance).log() / 2]
    )


def beyond_chance(offset: Tensor, chance: Tensor | float) -> Tensor:
    """The share of a deviation that content alone, with that mean square, does not explain."""
    return (1 - chance / offset.detach().square().mean().clamp(min=1e-12)).clamp(min=0)
