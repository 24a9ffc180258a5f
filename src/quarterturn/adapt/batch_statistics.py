"""Making BatchNorm layers use the statistics of the pictures before them, as the published methods do."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if isinstance(m, _BatchNorm) and m.running_mean is not None]


def running_statistics(layers: Iterable[Any]) -> list[Tensor]:
    return [each for layer in layers for each in (layer.running_mean, layer.running_var)]


def use_batch_statistics(network: nn.Module) -> None:
    """The batch's alone, with gradients through them. The stored ones stay as they are."""

    def choose(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # One value a channel has no variance.
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    for layer in batch_norms(network):
        layer.track_running_stats = False
        layer.register_forward_pre_hook(choose)


def blend_statistics(network: nn.Module, source_share: Callable[[int], float]) -> None:
    """A blend of the source's and the batch's, without gradients. `source_share` takes the batch's size."""
    stored = {layer: (layer.running_mean, layer.running_var) for layer in batch_norms(network)}

    def blend(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].detach()
        if x.numel() > x.shape[1]:
            layer.running_mean, layer.running_var = (each.clone() for each in stored[layer])
            # Several times as fast as `var_mean`.
            momentum = 1 - source_share(len(x))
            F.batch_norm(x, layer.running_mean, layer.running_var, training=True, momentum=momentum)

    def put_back(layer: Any, *_: Any) -> None:
        layer.running_mean, layer.running_var = stored[layer]

    for layer in stored:
        layer.register_forward_pre_hook(blend)
        layer.register_forward_hook(put_back, always_call=True)
