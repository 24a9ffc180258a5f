"""`norm`, and what the published batch methods share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from quarterturn.adapt.batch_statistics import batch_norms, blend_statistics
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Method, Pictures
from quarterturn.models.model import Model
from quarterturn.settings import require_integer, require_rate


@dataclass(frozen=True, kw_only=True)
class Batched(Method):
    """Splits each call into batches. Defaults are the authors' for CIFAR up to 64 px, else for ImageNet."""

    batch_size: int | None = None
    batched: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            require_integer("batch_size", self.batch_size, 1, 4096)

    @property
    def span(self) -> int:
        assert self.batch_size is not None
        return self.batch_size

    def defaults(self, model: Model) -> dict[str, Any]:
        return {"batch_size": 200 if model.preprocessing.small else 64}

    def for_model(self, model: Model) -> Self:
        unset = {name: value for name, value in self.defaults(model).items() if getattr(self, name) is None}
        return replace(self, **unset)

    def predict(self, learner: Learner, images: Pictures) -> Tensor:
        return learner.one_pass(images) if batch_norms(learner.network) else learner.predict(images)


@dataclass(frozen=True, kw_only=True)
class Norm(Batched):
    """BatchNorm's statistics become rho * source + (1 - rho) * batch, rho = prior / (prior + batch size).

    Schneider et al., "Improving Robustness against Common Corruptions by Covariate Shift Adaptation", 2020.
    """

    prior: float = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rate("prior", self.prior)

    def advice(self, model: Model) -> str | None:
        return None if batch_norms(model) else f"the model has no BatchNorm, so {self.name} changes nothing"

    def prepare(self, network: Model) -> None:
        blend_statistics(network, lambda count: self.prior / (self.prior + count))

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        return self.predict(learner, images)
