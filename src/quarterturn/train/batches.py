"""A training step's views. They depend on the seed and the step alone, however many processes share them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError
from quarterturn.models.model import TURNS
from quarterturn.models.preprocessing import Preprocessing
from quarterturn.objectives.views import draw_views, turn_views
from quarterturn.train.recipes import Recipe
from quarterturn.train.team import Team

# Pictures that share a random generator, and so the least that one process can take of a batch.
_BLOCK = 8


class Batch(NamedTuple):
    """Parts that the recipe does not need are empty. `starts`, in [-1, 1], are where attacks begin."""

    upright: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    turned: np.ndarray
    turns: np.ndarray


@dataclass(frozen=True, eq=False)
class Batches:
    """The rotation task also sees `unlabelled`, as many again each step: the paper's UDA-SS baseline."""

    data: ImageSet
    unlabelled: ImageSet | None
    preprocessing: Preprocessing
    recipe: Recipe
    seed: int
    classifies: bool
    rotates: bool

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.data) / self.recipe.batch_size)

    def draw(self, step: int, team: Team) -> tuple[Batch | None, float]:
        """This process's part of the step's batch, if it has one, and that part's share of the whole."""
        (epoch, number), size = divmod(step, self.epoch_steps), self.recipe.batch_size
        whole = _epoch_order(self.seed, epoch, len(self.data))[number * size : (number + 1) * size]
        blocks = list(enumerate(np.split(whole, range(_BLOCK, len(whole), _BLOCK))))
        blocks = blocks[team.share(len(blocks))]
        indices = [index for _, block in blocks for index in block]
        pictures = dict(zip(*self.data.read_all(indices, self.preprocessing.for_training), strict=True))
        parts = [
            self._views(readable, np.random.default_rng([self.seed, 1, step, place]))
            for place, block in blocks
            if (readable := {index: pictures[index] for index in block if index in pictures})
        ]
        for each in (self.data, self.unlabelled):
            if each is not None and len(each.skipped) >= len(each):
                raise InputError(f"none of the images in {each.name} can be read")
        batch = Batch(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
        return batch, len(pictures) / len(whole)

    def _views(self, pictures: dict[int, np.ndarray], rng: np.random.Generator) -> Batch:
        def views(turns: np.ndarray | None = None) -> np.ndarray:
            owners = np.arange(len(images))
            return draw_views(images, owners, 0 * owners if turns is None else turns, self.preprocessing, rng)

        images, rule = list(pictures.values()), self.recipe.rotation
        nothing: np.ndarray = np.empty(0)
        upright = labels = starts = turned = turns = nothing
        if self.classifies:
            upright, labels = views(), self.data.require_labels()[list(pictures)]
        if self.recipe.pairing:
            starts = rng.uniform(-1, 1, upright.shape).astype(np.float32)
        if self.unlabelled is not None:
            picked = rng.integers(len(self.unlabelled), size=len(images))
            images += self.unlabelled.read_all(picked, self.preprocessing.for_training)[1]
        if self.rotates and rule == "rand":
            turned = views(turns := rng.integers(TURNS, size=len(images)))
        elif self.rotates:
            turned, turns = turn_views(upright if len(upright) == len(images) else views(), rule)
        return Batch(upright, labels, starts, turned, turns)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
