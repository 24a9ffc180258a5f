"""The paper's self-supervised task: tell by how many quarter turns a view was rotated."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.errors import InputError, require_choice
from quarterturn.kernels.backend import Loss
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.shards import cross_entropy_shards
from quarterturn.objectives.views import draw_views, turn_views
from quarterturn.settings import require_integer

ROTATION_RULES = ("rand", "expand", *range(TURNS))
# Fixed, not set by the core count, so that a result is the same however the work was shared out.
_VIEWS_A_SHARD = 16


@dataclass(frozen=True)
class Rotation:
    """Cross-entropy of the rotation branch over `views` augmented views of one picture.

    `views` defaults to the paper's: 32 padded crops, or 64 resized ones. `rotation` gives each view
    a random turn ("rand"), a quarter as many crops all four turns ("expand"), or one fixed turn.
    `freeze_branch` leaves only the trunk to change.
    """

    views: int | None = None
    rotation: str | int = "rand"
    freeze_branch: bool = False

    def __post_init__(self) -> None:
        require_choice("rotation", self.rotation, ROTATION_RULES)
        require_choice("freeze_branch", self.freeze_branch, (True, False))
        if self.views is not None:
            require_integer("views", self.views, 1, 4096)
            if self.rotation == "expand" and self.views % TURNS:
                raise InputError(f"rotation=expand needs views to be a multiple of 4, not {self.views}")

    def check(self, model: Model) -> None:
        if model.rotation is None:
            raise InputError(
                "this method needs a trained rotation branch and the model has none; "
                "add one with: quarterturn attach MODEL DATA --out NEW_MODEL"
            )
        if model.rotation_check and model.rotation_check["verdict"] != "learnt":
            warnings.warn(model.rotation_check["explanation"], stacklevel=1)

    def parameters(self, model: Model) -> list[nn.Parameter]:
        assert model.rotation is not None
        return [*model.trunk.parameters(), *([] if self.freeze_branch else model.rotation.parameters())]

    def draw(
        self, model: Model, image: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        count = self.views or (32 if model.preprocessing.augmentation == "pad-crop" else 64)
        owners = np.zeros(count // TURNS if self.rotation == "expand" else count, np.int64)
        if self.rotation == "rand":
            turns = rng.integers(TURNS, size=count)
            return draw_views([image], owners, turns, model.preprocessing, rng), turns
        upright = draw_views([image], owners, np.zeros_like(owners), model.preprocessing, rng)
        return turn_views(upright, self.rotation)

    def losses(
        self, model: Model, views: np.ndarray, targets: np.ndarray, device: torch.device
    ) -> list[Loss]:
        def logits_of(part: np.ndarray) -> Tensor:
            return model.turn_logits(model.preprocessing.normalise(part, device))

        # A BatchNorm that is learning needs all the views in one pass, for they are its batch.
        shards = math.ceil(len(views) / _VIEWS_A_SHARD) if device.type == "cpu" and not model.training else 1
        return cross_entropy_shards(logits_of, views, targets, shards)
