"""`sar`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from quarterturn.adapt.batch_statistics import batch_norms
from quarterturn.adapt.learner import Learner, State
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.tent import Tent, entropy_pass
from quarterturn.models.model import Model
from quarterturn.objectives.alignment import has_channels_last, norm_layers
from quarterturn.objectives.entropy import entropy_of, reliable_entropy
from quarterturn.settings import require_optional_rates, require_rate


@dataclass(frozen=True, kw_only=True)
class LowerTent(Tent):
    """The layers and rates that SAR and DeYO share: the top stage is frozen."""

    def defaults(self, model: Model) -> dict[str, Any]:
        size = self.batch_size or 64
        lr = 1e-3 * size / 64 if _is_transformer(model) else 2.5e-4 * min(1, size / 32)
        return {"batch_size": size, "optimizer": "sgd", "lr": 2 * lr if size == 1 else lr}

    def layers(self, network: Model) -> list[nn.Module]:
        layers = norm_layers(network)
        if _is_transformer(network):
            return list(layers.values())[: max((len(layers) - 1) * 3 // 4, 1)]
        return [layer for name, layer in layers.items() if name.startswith("trunk")]


@dataclass(frozen=True, kw_only=True)
class SAR(LowerTent):
    """A sharpness-aware step on the mean entropy of the sure pictures: the gradient is taken `radius`
    uphill. The weights are reset when a running mean of that loss falls under `reset_below`.

    Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World", ICLR 2023.
    """

    radius: float = 0.05
    reset_below: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rate("radius", self.radius)
        require_optional_rates(self, "reset_below")

    def defaults(self, model: Model) -> dict[str, Any]:
        # The authors' 0.2 is for 1,000 classes.
        return super().defaults(model) | {"reset_below": 0.2 * math.log(len(model.classes), 1000)}

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        assert self.reset_below is not None
        limit = reliable_entropy(len(learner.network.classes))
        answers, uphill = entropy_pass(learner, images, lambda _, each: entropy_of(each) < limit)
        kept = entropy_of(answers) < limit
        if not kept.any():
            return answers
        if not batch_norms(learner.network):  # then the others have no say
            images, kept = list(np.asarray(images)[kept.numpy()]), kept[kept]
        start = learner.state()
        learner.move(uphill, self.radius / (float(uphill.norm()) + 1e-12))
        again, gradient = entropy_pass(
            learner, images, lambda rows, each: kept[rows] & (entropy_of(each) < limit), exact=False
        )
        doubt = entropy_of(again)
        kept &= doubt < limit
        learner.restore(start)
        self.update(learner, gradient / max(int(kept.sum()), 1))
        if kept.any():
            loss = doubt[kept].mean()
            learner.memory["loss"] = learner.memory.get("loss", loss).lerp(loss, 0.1)
            if learner.memory["loss"] < self.reset_below:
                # The authors' code keeps the running mean across a reset.
                learner.restore(State(learner.origin.weights, {"loss": learner.memory["loss"]}))
        return answers


def _is_transformer(model: Model) -> bool:
    return all(has_channels_last(layer) for layer in norm_layers(model).values())
