"""`auto-single`: our best for one picture on its own."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from quarterturn.adapt.corrections.repair import Repairer
from quarterturn.adapt.corrections.second_look import with_second_look
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Method, Pictures
from quarterturn.adapt.methods.ttt import usual_rate
from quarterturn.errors import require_choice
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.rotation import Rotation
from quarterturn.settings import require_views

# Above this rotation error, in percent, a branch's gradient is not worth its cost.
_USEFUL_ERROR = 30
_SINGLE_LR = 10
_SURE = 0.9


@dataclass(frozen=True, kw_only=True)
class Corrective(Method):
    """What `auto` and `auto-single` share. Each switch turns off one part; `views` are rotation's, a step."""

    repair: bool = True
    second_look: bool = True
    rotate: bool = True
    views: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_views(self.views)
        for name, value in self.settings().items():
            if name not in ("lr", "views"):
                require_choice(name, value, (True, False))

    def advice(self, model: Model) -> str | None:
        if has_statistics(model):
            return None
        using = (
            "only the rotation branch" if self.rotates(model) else "nothing, and answers as the model does"
        )
        return (
            f"the model has no source statistics, so {self.name} uses {using}. attach would add them, "
            "to detect a shift and correct it: quarterturn attach MODEL DATA --out NEW_MODEL"
        )

    def rotates(self, model: Model) -> bool:
        check = model.rotation_check
        useful = check is None or (check["verdict"] == "learnt" and check["error"] < _USEFUL_ERROR)
        return self.rotate and model.rotation is not None and useful

    def classify(self, learner: Learner, images: Pictures, treated: list[bool]) -> Tensor:
        model = learner.network
        mirror = model.preprocessing.mirror and bool(model.statistics.get("mirror", False))
        allowed = [each and self.second_look and has_statistics(model) for each in treated]
        return with_second_look(learner, images, allowed, mirror) if any(allowed) else learner.predict(images)


@dataclass(frozen=True, kw_only=True)
class AutoSingle(Corrective):
    """Repair the picture. If the answer is in doubt, take one rotation step and average a few views.

    >>> probabilities = Adapter(model, "auto-single")(unrelated_images)
    """

    episodic: bool = True

    def prepare(self, network: Model) -> Repairer | None:
        return Repairer(network.statistics) if self.repair and has_statistics(network) else None

    def parameters(self, network: Model) -> list[nn.Parameter]:
        return list(network.trunk.parameters()) if self.rotates(network) else []

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        model, repairer = learner.network, learner.prepared
        image = repairer.repair(repairer.look(images[0])) if repairer else images[0]
        if self.rotates(model):
            if (first := learner.predict([image])).max() > _SURE:
                return first
            task = Rotation(self.views, "rand" if self.views % TURNS else "expand")
            losses = task.losses(model, *task.draw(model, image, rng), learner.backend.device)
            learner.descend(learner.gradients(losses), _SINGLE_LR * usual_rate(model))
        return self.classify(learner, [image], [True])


def has_statistics(model: Model) -> bool:
    return "profile/mean" in model.statistics
