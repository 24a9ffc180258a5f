"""The paper's procedure as one pure function that never waits for the host.

So `torch.vmap` can run many episodes of it, each with its own weights, and a CUDA graph can replay it.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, grad

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.kernels.graphs import Replayed
from quarterturn.objectives.device_views import DeviceViews
from quarterturn.objectives.rotation import Rotation

# Of all the views in one step of the episodes that run together. A few gigabytes of activations.
_PIXELS_AT_ONCE = 1 << 21


class DeviceSteps:
    def __init__(self, learner: Learner, task: Rotation, steps: int, lr: float) -> None:
        network, device = learner.network, learner.backend.device
        self._learner, self._task, self._steps, self._lr = learner, task, steps, lr
        self._views, self._replayed = (
            DeviceViews(network.preprocessing, device),
            Replayed(self._adapt, device),
        )
        self._tensors = learner.named_tensors()

    def step(self, image: np.ndarray, rng: np.random.Generator) -> Tensor:
        """One picture of a stream, whose weights are kept."""
        weights, answer = self._replayed(
            self._learner.weights, *map(torch.from_numpy, self._draw(image, rng))
        )
        self._learner.weights.copy_(weights)
        return answer.to("cpu", copy=True)

    def episodes(self, images: Pictures, rngs: Sequence[np.random.Generator]) -> Tensor:
        """A row of NaN for an episode that diverged."""
        learner, answers = self._learner, []
        pixels = self._task.view_count(learner.network) * learner.network.preprocessing.size**2
        together, size = torch.vmap(self._adapt, (None, 0, 0, 0)), max(_PIXELS_AT_ONCE // pixels, 1)
        for start in range(0, len(images), size):
            drawn = zip(*map(self._draw, images[start : start + size], rngs[start:]), strict=True)
            inputs = (
                torch.from_numpy(np.stack(each)).to(learner.weights.device, non_blocking=True)
                for each in drawn
            )
            weights, answer = together(learner.weights, *inputs)
            answers.append(answer[:, 0].where(weights.sum(1, keepdim=True).isfinite(), torch.nan))
        return torch.cat(answers).cpu()

    def _draw(self, image: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        steps = (self._task.draw_maps(self._learner.network, rng) for _ in range(self._steps))
        return image, *map(np.stack, zip(*steps, strict=True))

    def _adapt(self, weights: Tensor, image: Tensor, maps: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """The weights after all the steps, and the picture's probabilities under them."""
        backend, network = self._learner.backend, self._learner.network

        def loss(weights: Tensor, views: Tensor, targets: Tensor) -> Tensor:
            named = self._named(weights)
            logits = backend.evaluate(lambda: functional_call(network, named, views, {"turns": True}))
            return F.cross_entropy(logits.float(), targets)

        with backend.predicting():
            for step_maps, targets in zip(maps, turns, strict=True):
                weights = weights - self._lr * grad(loss)(weights, self._views.cut(image, step_maps), targets)
            return weights, functional_call(network, self._named(weights), self._views.whole(image)).softmax(
                1
            )

    def _named(self, weights: Tensor) -> dict[str, Tensor]:
        """As `place_of` gives them, by operations whose gradient is one concatenation."""
        parts, named = weights.split([each.numel() for each in self._tensors.values()]), {}
        for (name, tensor), part in zip(self._tensors.items(), parts, strict=True):
            order = np.argsort(tensor.stride())[::-1].tolist()
            named[name] = part.view([tensor.shape[at] for at in order]).permute(np.argsort(order).tolist())
        return named
