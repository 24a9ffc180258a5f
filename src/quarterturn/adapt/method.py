"""What the one loop needs to know of a method."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from torch import Tensor

from quarterturn.errors import InputError, require_choice
from quarterturn.models.model import Model
from quarterturn.settings import require_known

if TYPE_CHECKING:
    from quarterturn.adapt.learner import Learner

Pictures = Sequence[np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A frozen description of how to adapt. A subclass's own fields are its settings.

    All that a method learns must be in its `parameters` or in `learner.memory`. The loop then
    saves, resumes, guards and undoes it. An `episodic` method starts each picture afresh.
    """

    name: str
    episodic: bool = False
    guard: bool = False
    # Whether the pictures of one step affect each other's answers, as in the published batch methods.
    batched: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise InputError(f"a method's name becomes part of file names, so {self.name!r} will not do")
        require_choice("guard", self.guard, (True, False))
        if self.guard and self.episodic:
            raise InputError(f"{self.name} keeps nothing between images, so it needs no guard")

    @property
    def adapts(self) -> bool:
        return True

    @property
    def stateful(self) -> bool:
        return self.adapts and not self.episodic

    @property
    def functional(self) -> bool:
        """Whether it works through `torch.func`. If it is also episodic, the loop calls `episodes`."""
        return False

    @property
    def span(self) -> int:
        """The most pictures that `step` takes at once."""
        return 1

    def for_model(self, model: Model) -> Self:
        """This method with the defaults that depend on the model filled in, or an `InputError`."""
        return self

    def advice(self, model: Model) -> str | None:
        """What would make the method work better on this model."""
        return None

    def prepare(self, network: Model) -> Any:
        """Run once on the model's private copy, which it may change. The result is `learner.prepared`."""

    def parameters(self, network: Model) -> Sequence[Tensor]:
        """The weights and buffers that `step` may change."""
        return []

    def predict(self, learner: "Learner", images: Pictures) -> Tensor:
        """Class probabilities, without learning anything."""
        return learner.predict(images)

    def step(self, learner: "Learner", images: Pictures, rng: np.random.Generator) -> Tensor:
        """Learn from the stream's next uint8 pictures, and give their class probabilities."""
        raise NotImplementedError

    def episodes(self, learner: "Learner", images: Pictures, rngs: Sequence[np.random.Generator]) -> Tensor:
        """What `step` gives for each picture alone, or NaN if it diverged. The learner stays as it is."""
        raise NotImplementedError

    def report(self, learner: "Learner") -> tuple[str, float | None]:
        """What the method is doing, and the size of the shift if it measures one."""
        return ("adapting" if self.stateful else "per-image" if self.adapts else "off"), None

    def settings(self) -> dict[str, Any]:
        fixed = {"name", "episodic", *["guard"] * self.episodic}
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in fixed}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        require_known(self.name, settings, self.settings())
        return replace(self, **settings)
