"""`memo`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor, nn

from quarterturn.adapt.batch_statistics import blend_statistics
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Method, Pictures
from quarterturn.models.model import Model
from quarterturn.objectives.augmix import augmix_views
from quarterturn.objectives.entropy import marginal_entropy
from quarterturn.settings import require_optional_rates, require_views


@dataclass(frozen=True, kw_only=True)
class MEMO(Method):
    """One SGD step on all the weights, down the entropy of the mean prediction over AugMix views.

    Zhang et al., "MEMO: Test Time Robustness via Adaptation and Augmentation", NeurIPS 2022.
    """

    episodic: bool = True
    views: int | None = None
    lr: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.views is not None:
            require_views(self.views)
        require_optional_rates(self, "lr")

    def for_model(self, model: Model) -> Self:
        views, lr = (32, 5e-3) if model.preprocessing.small else (64, 2.5e-4)
        return replace(self, views=self.views or views, lr=lr if self.lr is None else self.lr)

    def prepare(self, network: Model) -> None:
        blend_statistics(network, lambda _: 16 / 17)

    def parameters(self, network: Model) -> list[nn.Parameter]:
        return network.class_parameters()

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        assert self.views is not None and self.lr is not None
        views = augmix_views(
            np.asarray(images), np.zeros(self.views, int), learner.network.preprocessing, rng
        )
        learner.descend(learner.gradients([lambda: marginal_entropy(learner.logits(views))]), self.lr)
        return learner.predict(images)
