"""Fitting a rotation branch to a trained classifier, and measuring what adaptation needs."""

import math
import operator
from dataclasses import asdict
from functools import partial

import numpy as np

from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.train.checkpoint import Output
from quarterturn.train.cost import Cost
from quarterturn.train.joint import JointTraining
from quarterturn.train.rate import STRETCH, measure_rate
from quarterturn.train.recipes import LARGE_BRANCH, SMALL_BRANCH, Recipe
from quarterturn.train.rotation_check import check_rotation
from quarterturn.train.source_statistics import record_statistics

FEWEST_IMAGES = 16
# Operations for fitting the branch: on 2 cores, about 90 s for small pictures and 4 minutes for large.
_FITTING_FLOPS = {SMALL_BRANCH: 4e13, LARGE_BRANCH: 1.2e14}
_MOST_EPOCHS = 40


class Attachment:
    """Changes `model` in place. A tenth of the pictures, at most 500, is kept from the branch's fitting."""

    def __init__(self, model: Model, data: ImageSet, backend: Backend, seed: int) -> None:
        if len(data) < FEWEST_IMAGES:
            raise InputError(
                f"{data.name} has {len(data)} images; at least {FEWEST_IMAGES} are needed, "
                "and 1,000 or more work best"
            )
        self.model, self.data, self.backend, self.seed = model, data, backend, seed
        order = np.random.default_rng([3, seed]).permutation(len(data))
        held = int(np.clip(len(data) // 10, FEWEST_IMAGES // 2, 500))
        self.held_out, self.fitting = data.subset(order[:held]), data.subset(order[held:])
        self.cost = Cost.of(model)

    def run(self, steps: int | None, finetune: Recipe | None, output: Output, progress: bool) -> None:
        """A branch that the model already has is kept, with its rate, unless more training is asked for."""
        model, arguments = self.model, (self.backend, self.seed)
        fit = model.rotation is None or steps is not None
        if model.rotation is None:
            model.add_rotation_branch(self.seed)
        if fit:
            recipe = SMALL_BRANCH if model.preprocessing.augmentation == "pad-crop" else LARGE_BRANCH
            steps = steps or self._affordable_steps(recipe)
            training = JointTraining(model, self.fitting, recipe, *arguments, "branch", steps)
            training.run(output.checkpoint("branch"), progress)
        # Before fine-tuning, which should have every labelled picture.
        held_out = self._sample(self.held_out, self.cost.affordable_images(4, 50, 500))
        check = partial(check_rotation, model, held_out, np.stack(self._sample(self.fitting, 200)))
        (model.rotation_check,) = self.backend.map(check, [self.backend], model.preprocessing.size)
        if finetune:
            training = JointTraining(model, self.data, finetune, *arguments, "finetune")
            training.run(output.checkpoint("finetune"), progress)
        self._measure(held_out, with_rate=fit or finetune is not None)
        model.provenance["attach"] = {
            "images": len(self.data),
            "seed": self.seed,
            "steps": steps,
            "finetune": finetune and asdict(finetune),
        }

    def _affordable_steps(self, recipe: Recipe) -> int:
        steps = _FITTING_FLOPS[recipe] / ((self.cost.trunk + 3 * self.cost.branch) * recipe.batch_size)
        return int(
            np.clip(steps, 50, max(_MOST_EPOCHS * math.ceil(len(self.fitting) / recipe.batch_size), 50))
        )

    def _sample(self, data: ImageSet, count: int) -> list[np.ndarray]:
        return data.sample(range(min(count, len(data))), self.model.preprocessing.fit)

    def _measure(self, held_out: list[np.ndarray], with_rate: bool) -> None:
        model, backend = self.model, self.backend

        def rate() -> None:
            count = self.cost.affordable_images(12, 3 * STRETCH, 16 * STRETCH)
            model.lr = measure_rate(model, held_out[:count], backend, self.seed)

        def statistics() -> None:
            record_statistics(model, self.fitting, backend)

        backend.map(operator.call, [statistics, *[rate] * with_rate], model.preprocessing.size)
