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
from quarterturn.objectives.device_views import view_maps
from quarterturn.objectives.shards import cross_entropy_shards
from quarterturn.objectives.views import Crops, draw_crops, draw_views, fixed_turns, turn_views
from quarterturn.settings import require_views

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
            require_views(self.views)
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
        turns = self._first_turns(model, rng)
        views = draw_views([image], np.zeros_like(turns), turns, model.preprocessing, rng)
        return (views, turns) if self.rotation == "rand" else turn_views(views, self.rotation)

    def draw_maps(self, model: Model, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The same views of a picture of the model's size, for `DeviceViews`."""
        turns, side = self._first_turns(model, rng), model.preprocessing.size
        crops = draw_crops([(side, side)] * len(turns), model.preprocessing, rng)
        if self.rotation != "rand":
            each = fixed_turns(self.rotation)
            crops, turns = (
                Crops(*(np.concatenate([part] * len(each)) for part in crops)),
                np.repeat(each, len(turns)),
            )
        return view_maps(crops, turns, side), turns

    def view_count(self, model: Model) -> int:
        return self.views or (32 if model.preprocessing.augmentation == "pad-crop" else 64)

    def _first_turns(self, model: Model, rng: np.random.Generator) -> np.ndarray:
        """One for each crop. Under a fixed rule, crops are cut upright and turned afterwards."""
        if self.rotation == "rand":
            return rng.integers(TURNS, size=self.view_count(model))
        return np.zeros(self.view_count(model) // len(fixed_turns(self.rotation)), np.int64)

    def losses(
        self, model: Model, views: np.ndarray, targets: np.ndarray, device: torch.device
    ) -> list[Loss]:
        def logits_of(part: np.ndarray) -> Tensor:
            return model(model.preprocessing.normalise(part, device), turns=True)

        # A BatchNorm that is learning needs all the views in one pass, for they are its batch.
        shards = math.ceil(len(views) / _VIEWS_A_SHARD) if device.type == "cpu" and not model.training else 1
        return cross_entropy_shards(logits_of, views, targets, shards)
