"""The paper's procedure, for rotation or any other self-supervised task."""

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, fields, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.adapt.device_steps import DeviceSteps
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Method, Pictures
from quarterturn.errors import require_choice
from quarterturn.kernels.backend import Loss
from quarterturn.models.model import Model
from quarterturn.objectives.rotation import Rotation
from quarterturn.settings import require_integer, require_known, require_optional_rates

PAPER_LR = 1e-3


def usual_rate(model: Model) -> float:
    return PAPER_LR if model.lr is None else model.lr


class Task(Protocol):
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


@dataclass(frozen=True, kw_only=True)
class TTT(Method):
    """For each picture take `steps` steps of w <- w - lr * grad(task's loss), then classify it.

    Sun et al., "Test-Time Training with Self-Supervision for Generalization under Distribution
    Shifts", ICML 2020. `lr` defaults to the rate that `attach` measured, or else the paper's.
    `on_device` takes the path that is made for GPUs.

    >>> adapter = Adapter(model, TTT(name="my-task", task=MyTask(), lr=1e-4))
    """

    task: Task = Rotation()  # noqa: RUF009
    steps: int = 1
    lr: float | None = None
    on_device: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("steps", self.steps, 0)
        require_optional_rates(self, "lr")
        require_choice(
            "on_device", self.on_device, (True, False) if isinstance(self.task, Rotation) else (False,)
        )

    @property
    def functional(self) -> bool:
        return self.on_device

    @property
    def adapts(self) -> bool:
        return self.steps > 0

    def for_model(self, model: Model) -> Self:
        if not self.adapts:
            return self
        self.task.check(model)
        return replace(self, lr=usual_rate(model) if self.lr is None else self.lr)

    def parameters(self, network: Model) -> Sequence[Tensor]:
        return self.task.parameters(network) if self.adapts else []

    def gradients(self, learner: Learner, views: np.ndarray, targets: np.ndarray) -> list[Tensor]:
        return learner.gradients(self.task.losses(learner.network, views, targets, learner.backend.device))

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        assert self.lr is not None
        if self.on_device:
            return self._device_steps(learner).step(images[0], rng)
        for _ in range(self.steps):
            views, targets = self.task.draw(learner.network, images[0], rng)
            learner.descend(self.gradients(learner, views, targets), self.lr)
        return learner.predict(images)

    def episodes(self, learner: Learner, images: Pictures, rngs: Sequence[np.random.Generator]) -> Tensor:
        return self._device_steps(learner).episodes(images, rngs)

    def _device_steps(self, learner: Learner) -> DeviceSteps:
        assert isinstance(self.task, Rotation) and self.lr is not None
        learner.prepared = learner.prepared or DeviceSteps(learner, self.task, self.steps, self.lr)
        return learner.prepared

    def settings(self) -> dict[str, Any]:
        own = {name: value for name, value in super().settings().items() if name != "task"}
        return own | {field.name: getattr(self.task, field.name) for field in fields(self.task)}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        require_known(self.name, settings, self.settings())
        own = dict(settings)
        of_task = {field.name: own.pop(field.name) for field in fields(self.task) if field.name in own}
        changed = replace(self, task=replace(self.task, **of_task), **own)
        # No setting may make `none` adapt.
        return changed if self.adapts else self
