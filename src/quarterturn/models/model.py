"""The Y-shaped model."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from quarterturn.data.atomic import PathLike
from quarterturn.errors import InputError
from quarterturn.models.preprocessing import Preprocessing
from quarterturn.models.tensor_file import TensorFile, plain

MODEL_FILE = TensorFile("model", version=1)
STATISTICS_PREFIX = "statistics/"
TURNS = 4


class Model(nn.Module):
    """A shared `trunk` under a `classifier` branch and, if one was trained, a `rotation` branch.

    Calling it on normalised images, as `preprocessing.normalise` gives them, returns class logits,
    or with `turns` the logits of 0 to 3 quarter turns.
    `attach` fills in `lr` (the test-time learning rate), `rotation_check` and `statistics`.
    """

    def __init__(
        self,
        halves: tuple[nn.Module, nn.Module],
        architecture: Mapping[str, Any],
        classes: Sequence[str],
        preprocessing: Preprocessing,
    ) -> None:
        super().__init__()
        self.trunk, self.classifier = halves
        self.rotation: nn.Module | None = None
        self.architecture = dict(architecture)
        self.name = str(architecture.get("name", architecture["family"]))
        self.classes = tuple(classes)
        self.descriptions: tuple[str, ...] = ()
        self.preprocessing = preprocessing
        self.lr: float | None = None
        self.rotation_check: dict[str, Any] | None = None
        self.statistics: dict[str, Tensor] = {}
        self.provenance: dict[str, Any] = {}
        # False if the network's own code relies on PyTorch's default layout in memory.
        self.channels_last = True
        self.eval()

    def forward(self, inputs: Tensor, *, turns: bool = False) -> Tensor:
        branch = self.rotation if turns else self.classifier
        assert branch is not None
        return branch(self.features(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        return self.trunk(inputs if self.channels_last else inputs.contiguous())

    def class_parameters(self) -> list[nn.Parameter]:
        """Those on the way to the class outputs, from the input on."""
        return [*self.trunk.parameters(), *self.classifier.parameters()]

    def clone(self) -> "Model":
        with torch.inference_mode(False):
            return copy.deepcopy(self).cpu().eval()

    def add_rotation_branch(self, seed: int = 0) -> None:
        """An untrained one: a copy of the class branch under a new last layer."""
        with seeded(seed):
            self.rotation = copy.deepcopy(self.classifier)
            replace_last_layer(self.rotation, len(self.classes), TURNS)

    def describe(self) -> dict[str, Any]:
        """All that defines the model but its tensors."""
        return {
            "architecture": self.architecture,
            "classes": self.classes,
            "descriptions": self.descriptions,
            "preprocessing": asdict(self.preprocessing),
            "lr": self.lr,
            "rotation_check": self.rotation_check,
        }

    def digest(self) -> str:
        """SHA-256 of the weights, class names and preprocessing."""
        identity = [self.classes, asdict(self.preprocessing)]
        return tensor_digest(self.state_dict(), json.dumps(identity, default=plain))

    def attachment_digest(self) -> str:
        """SHA-256 of what `attach` measured."""
        return tensor_digest(self.statistics, json.dumps([self.lr, self.rotation_check], default=plain))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load` opens."""
        statistics = {STATISTICS_PREFIX + name: value for name, value in self.statistics.items()}
        header = self.describe() | {"provenance": self.provenance}
        MODEL_FILE.write(path, header, self.state_dict() | statistics)


def tensor_digest(tensors: Mapping[str, Tensor], preface: str = "") -> str:
    content = hashlib.sha256(preface.encode())
    for name, value in sorted(tensors.items()):
        content.update(name.encode() + value.cpu().float().numpy().tobytes())
    return content.hexdigest()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make ordinary tensors from this seed, and leave the caller's random state alone."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield


def replace_last_layer(branch: nn.Module, old: int, new: int) -> tuple[Any, Any]:
    """Give the layer that has `old` outputs a fresh successor with `new`. Returns both."""
    for name, layer in reversed(list(branch.named_modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == old:
            successor: nn.Module = nn.Linear(layer.in_features, new)
        elif isinstance(layer, nn.Conv2d) and layer.out_channels == old and layer.kernel_size == (1, 1):
            successor = nn.Conv2d(layer.in_channels, new, 1)
        else:
            continue
        branch.set_submodule(name, successor.eval())
        return layer, successor
    raise InputError(f"no linear layer with {old} outputs follows the split; name an earlier split")
