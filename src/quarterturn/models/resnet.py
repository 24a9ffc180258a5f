"""The paper's CIFAR network: a pre-activation ResNet of depth 6n + 2."""

from collections import OrderedDict
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from quarterturn.errors import InputError, require_choice
from quarterturn.settings import require_integer

_NORM_GROUPS = 8


def _activation(norm: str, channels: int) -> list[nn.Module]:
    layer = nn.GroupNorm(_NORM_GROUPS, channels) if norm == "group" else nn.BatchNorm2d(channels)
    return [layer, nn.ReLU(inplace=True)]


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


class Block(nn.Module):
    def __init__(self, norm: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added_channels = outputs - inputs
        names = ("norm1", "relu1", "conv1", "norm2", "relu2", "conv2")
        layers = (
            *_activation(norm, inputs),
            _convolution(inputs, outputs, stride=2 if self.added_channels else 1),
            *_activation(norm, outputs),
            _convolution(outputs, outputs),
        )
        self.residual = nn.Sequential(OrderedDict(zip(names, layers, strict=True)))

    def forward(self, x: Tensor) -> Tensor:
        change = self.residual(x)
        if self.added_channels:
            pooled = F.avg_pool2d(x, 2, ceil_mode=True)
            x = F.pad(pooled, (0, 0, 0, 0, 0, self.added_channels))
        return change.add_(x)


@dataclass(frozen=True)
class PreActResNet:
    """Three groups of blocks with 16, 32 and 64 times `width` channels; the first `split` are shared."""

    depth: int = 26
    width: int = 1
    norm: str = "group"
    split: int = 2

    def __post_init__(self) -> None:
        require_integer("depth", self.depth, 8, 1202)
        if self.depth % 6 != 2:
            raise InputError(f"depth must be 6n + 2 (8, 14, 20, 26, ...), not {self.depth}")
        require_integer("width", self.width, 1, 32)
        require_choice("norm", self.norm, ("group", "batch"))
        require_integer("split", self.split, 1, 3)

    def build(self, outputs: int) -> tuple[nn.Module, nn.Module]:
        """A freshly initialised trunk, and a branch with that many outputs."""
        channels = 16 * self.width
        stages: list[tuple[str, nn.Module]] = [("stem", _convolution(3, channels))]
        for group in (1, 2, 3):
            inputs, channels = channels, channels * (1 if group == 1 else 2)
            blocks = [Block(self.norm, inputs, channels)]
            blocks += [Block(self.norm, channels, channels) for _ in range(self.depth // 6 - 1)]
            stages.append((f"group{group}", nn.Sequential(*blocks)))
        stages += zip(("norm", "relu"), _activation(self.norm, channels), strict=True)
        stages += [("pool", nn.AdaptiveAvgPool2d(1)), ("flatten", nn.Flatten())]
        stages.append(("linear", nn.Linear(channels, outputs)))
        # Split after the last group, the paper shares everything but the linear layer.
        cut = -1 if self.split == 3 else self.split + 1
        return nn.Sequential(OrderedDict(stages[:cut])), nn.Sequential(OrderedDict(stages[cut:]))
