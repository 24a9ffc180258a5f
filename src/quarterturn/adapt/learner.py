"""A working copy of a model that can take steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.adapt.batch_statistics import batch_norms
from quarterturn.adapt.method import Method, Pictures
from quarterturn.kernels.backend import Backend, Loss
from quarterturn.kernels.workers import core_count, spread
from quarterturn.models.model import Model


@dataclass(frozen=True, eq=False)
class State:
    """All that a method has learnt. Its tensors never change."""

    weights: Tensor
    memory: dict[str, Tensor]


def place_of(tensor: Tensor, weights: Tensor) -> Tensor:
    """A moved tensor's part of a vector of weights."""
    return weights.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Learner:
    """A private `network`, and a `memory` for whatever else a method keeps between steps.

    Replace the tensors in `memory`; never change them in place. The tensors that the method moves
    are views of one vector, `weights`, so that keeping, restoring and checking them are each one
    operation. `moving` are those of them that take gradients.

    The network stays in eval mode: no dropout, and BatchNorm keeps its source statistics, because
    those of one picture's views would describe the picture and not the domain.
    """

    def __init__(self, model: Model, method: Method, backend: Backend, seed: int = 0) -> None:
        self.backend, self.seed = backend, seed
        self.network = backend.prepare(model, not method.functional).eval().requires_grad_(False)
        small = backend.prefers_workers(model.preprocessing.size)
        # A batch that shares its statistics is one piece, which only PyTorch's own threads can share out.
        self.on_workers = small and not (method.batched and batch_norms(self.network))
        self.pass_size = backend.pass_size(model.preprocessing.size)
        self.prepared = method.prepare(self.network)
        chosen = dict.fromkeys(method.parameters(self.network))
        self.tensors = sorted(chosen, key=lambda tensor: not isinstance(tensor, nn.Parameter))
        self.weights = torch.empty(sum(t.numel() for t in self.tensors), device=backend.device)
        start = 0
        for tensor in self.tensors:
            tensor.data = self.weights.as_strided(tensor.shape, tensor.stride(), start).copy_(tensor)
            start += tensor.numel()
        self.moving = [t.requires_grad_() for t in self.tensors if isinstance(t, nn.Parameter)]
        # They come first in the vector.
        self.moving_count = sum(parameter.numel() for parameter in self.moving)
        self.memory: dict[str, Tensor] = {}
        # Pictures that a step answered just as the source model would, if the method says so.
        self.left_alone: list[np.ndarray] = []
        self._kept, self._kept_at = self.weights.clone(), self._changes()
        self.origin = self.state()

    def named_tensors(self) -> dict[str, Tensor]:
        """`tensors`, in their order, by their names in the network."""
        named = (*self.network.named_parameters(), *self.network.named_buffers())
        names = {tensor: name for name, tensor in named}
        return {names[tensor]: tensor for tensor in self.tensors}

    @property
    def has_changed(self) -> bool:
        """Whether the weights have, since the last `state` or `restore`."""
        return self._kept_at != self._changes()

    def state(self) -> State:
        """The weights are copied only if they have changed."""
        if self.has_changed:
            self._kept, self._kept_at = self.weights.clone(), self._changes()
        return State(self._kept, dict(self.memory))

    def restore(self, state: State) -> None:
        if not self.has_weights_of(state):
            self._kept_at = -1  # in case the copy is interrupted
            self.weights.copy_(state.weights)
            self._kept, self._kept_at = state.weights, self._changes()
        self.memory = dict(state.memory)

    def has_weights_of(self, state: State) -> bool:
        return state.weights is self._kept and not self.has_changed

    def original(self, tensor: Tensor) -> Tensor:
        """The source model's value of one of the moved tensors."""
        return place_of(tensor, self.origin.weights)

    def finite_since(self, before: State) -> bool:
        """Whether all that has changed since that state is finite."""
        changed = [value for name, value in self.memory.items() if value is not before.memory.get(name)]
        changed += [] if self.has_weights_of(before) else [self.weights]
        return all(value.sum().isfinite() for value in changed if value.is_floating_point())

    def logits(self, images: Pictures | np.ndarray) -> Tensor:
        """Of uint8 pictures, in one pass, on the device."""
        inputs = self.network.preprocessing.normalise(np.asarray(images), self.backend.device)
        return self.network(inputs).float()

    def one_pass(self, images: Pictures) -> Tensor:
        """Float32 class probabilities, on the CPU, with the pictures as one batch."""
        with self.backend.predicting():
            return self.logits(images).softmax(1).cpu()

    def predict(self, images: Pictures) -> Tensor:
        """Float32 class probabilities, on the CPU. Many pictures are shared among the cores."""
        if self.backend.device.type != "cpu" or (len(images) < core_count() and not self.on_workers):
            return self.one_pass(images)
        size = min(self.pass_size, -(-len(images) // core_count()))
        parts = [images[at : at + size] for at in range(0, len(images), size)]
        return torch.cat(spread(self.one_pass, parts))

    def gradients(self, losses: Sequence[Loss]) -> list[Tensor]:
        """Of the sum of the losses, for each of `moving`. A loss is a function that gives a scalar."""
        side_by_side = self.on_workers or self.backend.fills_cores(len(losses))
        return self.backend.gradients(losses, self.moving, side_by_side)[1]

    def descend(self, directions: Sequence[Tensor], rate: float) -> None:
        with torch.no_grad():
            for parameter, direction in zip(self.moving, directions, strict=True):
                parameter.sub_(direction, alpha=rate)

    def as_vector(self, gradients: Sequence[Tensor]) -> Tensor:
        """Laid out as `weights` is, with zeros for the buffers."""
        vector = torch.zeros_like(self.weights)
        for parameter, gradient in zip(self.moving, gradients, strict=True):
            place_of(parameter, vector).copy_(gradient)
        return vector

    def move(self, vector: Tensor, scale: float) -> None:
        self.weights.add_(vector, alpha=scale)

    def _changes(self) -> int:
        # PyTorch counts each tensor's changes in place, whoever makes them.
        return sum(tensor._version for tensor in (self.weights, *self.tensors))
