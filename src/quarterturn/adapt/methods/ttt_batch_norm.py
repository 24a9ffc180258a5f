"""`ttt-bn`: the paper's variant for BatchNorm."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from quarterturn.adapt.batch_statistics import batch_norms, running_statistics
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.ttt import TTT
from quarterturn.errors import require_choice
from quarterturn.models.model import Model
from quarterturn.settings import require_rate


@dataclass(frozen=True, kw_only=True)
class GatedBatchNormTTT(TTT):
    """Standard TTT with BatchNorm in training mode, so that the views also move its running statistics.

    It runs only on pictures that the rotation branch calls upright with a probability under `threshold`.
    """

    episodic: bool = True
    steps: int = 10
    threshold: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rate("threshold", self.threshold)
        require_choice("on_device", self.on_device, (False,))

    def parameters(self, network: Model) -> list[Tensor]:
        return [*super().parameters(network), *running_statistics(batch_norms(network))]

    def gradients(self, learner: Learner, views: np.ndarray, targets: np.ndarray) -> list[Tensor]:
        network, layers = learner.network, batch_norms(learner.network)
        # An episode could not undo these counts: they are whole numbers, outside its vector of weights.
        counters = {layer: layer.num_batches_tracked for layer in layers}
        for layer in layers:
            layer.train().num_batches_tracked = None
        network.training = True
        try:
            return super().gradients(learner, views, targets)
        finally:
            network.eval()
            for layer, counter in counters.items():
                layer.num_batches_tracked = counter

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        network = learner.network
        with learner.backend.predicting():
            inputs = network.preprocessing.normalise(np.asarray(images), learner.backend.device)
            upright = network(inputs, turns=True).softmax(1)[0, 0]
        return super().step(learner, images, rng) if upright < self.threshold else learner.predict(images)
