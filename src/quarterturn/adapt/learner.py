"""A working copy of a model that can take steps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.methods import Method
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model


class Learner:
    """The weights that the method moves are views of one vector, `weights`, so that saving,
    restoring and checking them are each one operation.

    The network stays in eval mode: no dropout, and BatchNorm keeps its source statistics, because
    those of one picture's views would describe the picture and not the domain.
    """

    def __init__(self, model: Model, method: Method, backend: Backend) -> None:
        self.method, self.backend, self.rate = method, backend, method.rate(model)
        self.network = backend.prepare(model).eval().requires_grad_(False)
        self.on_workers = backend.prefers_workers(model.preprocessing.size)
        self.moving = list(dict.fromkeys(method.objective.parameters(self.network))) if method.steps else []
        self.weights = torch.empty(sum(p.numel() for p in self.moving), device=backend.device)
        start = 0
        for parameter in self.moving:
            place = self.weights.as_strided(parameter.shape, parameter.stride(), start)
            parameter.data = place.copy_(parameter)
            parameter.requires_grad_()
            start += parameter.numel()

    def gradients(self, views: np.ndarray, targets: np.ndarray) -> list[Tensor]:
        losses = self.method.objective.losses(self.network, views, targets, self.backend.device)
        return self.backend.gradients(losses, self.moving, self.on_workers)[1]

    def descend(self, gradients: Sequence[Tensor], rate: float) -> None:
        with torch.no_grad():
            for parameter, gradient in zip(self.moving, gradients, strict=True):
                parameter.sub_(gradient, alpha=rate)

    def predict(self, images: Sequence[np.ndarray]) -> Tensor:
        """Class probabilities, on the CPU."""
        with self.backend.predicting():
            inputs = self.network.preprocessing.normalise(np.stack(images), self.backend.device)
            return self.network(inputs).softmax(1).cpu()

    def adapt(self, image: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, bool]:
        """Learn from one picture, then give its probabilities and whether the update was sound.

        An update that leaves a weight or a probability non-finite is undone.
        """
        before = self.weights.clone()
        sound = False
        try:
            for _ in range(self.method.steps):
                views, targets = self.method.objective.draw(self.network, image, rng)
                self.descend(self.gradients(views, targets), self.rate)
            answer = self.predict([image])
            sound = bool(self.weights.sum().isfinite()) and bool(answer.isfinite().all())
        finally:
            if self.method.episodic or not sound:
                self.weights.copy_(before)
        return (answer if sound else self.predict([image])), sound
