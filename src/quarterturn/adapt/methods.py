"""Methods: short, frozen descriptions that the one loop runs."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import nn

from quarterturn.errors import look_up
from quarterturn.kernels.backend import Loss
from quarterturn.models.model import Model
from quarterturn.objectives.rotation import Rotation
from quarterturn.settings import require_integer, require_known, require_rate

PAPER_LR = 1e-3


class Objective(Protocol):
    """A label-free loss on one picture: a frozen dataclass, whose fields are its settings."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def check(self, model: Model) -> None:
        """Raise `InputError` if the model lacks what the loss needs."""

    def parameters(self, model: Model) -> list[nn.Parameter]:
        """The weights that adaptation may change."""

    def draw(
        self, model: Model, image: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """One step's uint8 views, and their targets."""

    def losses(
        self, model: Model, views: np.ndarray, targets: np.ndarray, device: torch.device
    ) -> list[Loss]:
        """Terms whose sum is the loss; each may run on its own core."""


@dataclass(frozen=True)
class Method:
    """Take `steps` SGD steps on `objective` for each picture, then classify it.

    An `episodic` method starts every picture from the source weights. `lr` defaults to the rate
    that `attach` measured for the model, or else the paper's.
    """

    name: str
    objective: Objective
    steps: int
    episodic: bool
    lr: float | None = None

    def __post_init__(self) -> None:
        require_integer("steps", self.steps, 0)
        if self.lr is not None:
            require_rate("lr", self.lr)

    @property
    def stateful(self) -> bool:
        return self.steps > 0 and not self.episodic

    def rate(self, model: Model) -> float:
        return next(rate for rate in (self.lr, model.lr, PAPER_LR) if rate is not None)

    def settings(self) -> dict[str, Any]:
        own = {field.name: getattr(self.objective, field.name) for field in fields(self.objective)}
        return {"lr": self.lr, "steps": self.steps, **own}

    def with_settings(self, settings: Mapping[str, Any]) -> "Method":
        require_known(self.name, settings, self.settings())
        merged = self.settings() | dict(settings)
        lr, steps = merged.pop("lr"), merged.pop("steps")
        changed = replace(self, lr=lr, steps=steps, objective=replace(self.objective, **merged))
        # Settings are often given to several methods at once, and must not make `none` adapt.
        return changed if self.steps else self


# Sun et al., "Test-Time Training with Self-Supervision for Generalization under Distribution
# Shifts", ICML 2020: w <- w - lr * grad(rotation loss), on the trunk and the rotation branch.
METHODS = {
    method.name: method
    for method in (
        Method("none", Rotation(), steps=0, episodic=True),
        Method("ttt", Rotation(), steps=10, episodic=True),
        Method("ttt-online", Rotation(), steps=1, episodic=False),
    )
}
DEFAULT_METHOD = "ttt-online"


def find_method(name: str, settings: Mapping[str, Any]) -> Method:
    return look_up("method", name, METHODS).with_settings(settings)
