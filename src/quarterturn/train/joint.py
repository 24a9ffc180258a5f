"""The training loop: class cross-entropy plus rotation cross-entropy."""

import math
import time
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from quarterturn.data.image_set import ImageSet
from quarterturn.data.prefetch import prefetch
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend, Loss
from quarterturn.kernels.workers import core_count, spread
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.adversarial import logit_pairing
from quarterturn.objectives.shards import cross_entropy_shards
from quarterturn.objectives.views import draw_views, turn_views
from quarterturn.progress import progress_bar
from quarterturn.train.checkpoint import Checkpoint
from quarterturn.train.optimizers import make_optimizers
from quarterturn.train.recipes import Recipe

# "scratch" trains everything. "finetune" does too, but keeps BatchNorm's statistics and uses no
# dropout. "branch" trains the rotation branch alone, without labels.
Stage = Literal["scratch", "finetune", "branch"]

_CHECKPOINT_SECONDS = 20
_SMALLEST_SHARD = 16


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


class JointTraining:
    """One run. Each step's randomness comes from the seed and the step's number, so it can resume.

    The rotation task also sees `unlabelled`, a batch a step: the paper's UDA-SS baseline.
    """

    def __init__(
        self,
        model: Model,
        data: ImageSet,
        recipe: Recipe,
        backend: Backend,
        seed: int,
        stage: Stage = "scratch",
        steps: int | None = None,
        unlabelled: ImageSet | None = None,
    ) -> None:
        self.model, self.data, self.recipe, self.unlabelled = model, data, recipe, unlabelled
        self.backend, self.seed, self.stage = backend, seed, stage
        self.epoch_steps = math.ceil(len(data) / recipe.batch_size)
        self.steps = steps or recipe.epochs * self.epoch_steps
        self.network = backend.prepare(model).train(stage == "scratch").requires_grad_(False)
        trained = self.network.rotation if stage == "branch" else self.network
        assert trained is not None
        self.parameters = list(trained.requires_grad_().parameters())
        self.optimizers = make_optimizers(self.parameters, recipe)
        # A BatchNorm that is learning its statistics needs the whole batch in one piece.
        self.separable = backend.device.type == "cpu" and not any(
            isinstance(layer, _BatchNorm) and layer.training for layer in self.network.modules()
        )
        self.on_workers = self.separable and backend.prefers_workers(model.preprocessing.size)

    def describe(self) -> dict[str, object]:
        return {
            "recipe": asdict(self.recipe),
            "data": self.data.digest(),
            "unlabelled": self.unlabelled and self.unlabelled.digest(),
            "seed": self.seed,
            "steps": self.steps,
        }

    def run(self, checkpoint_path: Path | None, progress: bool) -> None:
        """Train to the end, and put the weights into the model."""
        checkpoint, first = None, 0
        if checkpoint_path is not None:
            run = self.describe() | self.model.describe()
            if self.stage != "scratch":
                run["starting model"] = self.model.digest()
            checkpoint = Checkpoint(checkpoint_path, run, self.network, self.optimizers)
            first = checkpoint.restore()
        saved, smoothed = time.monotonic(), None
        title = "fitting the rotation branch" if self.stage == "branch" else "training"
        with progress_bar(title, self.steps, progress, done=first) as advance:
            # The next steps' pictures are decoded and their views drawn while this one computes.
            upcoming = prefetch((partial(self._losses, step) for step in range(first, self.steps)), 1)
            for step, batch in enumerate(upcoming, first):
                take = partial(self.step, step)
                (loss,) = spread(take, batch) if self.on_workers else map(take, batch)
                smoothed = loss if smoothed is None else 0.98 * smoothed + 0.02 * loss
                advance(1, f"epoch {step // self.epoch_steps + 1}, loss {smoothed:.3f}")
                due = time.monotonic() - saved > _CHECKPOINT_SECONDS or step + 1 == self.steps
                if checkpoint and due:
                    checkpoint.save(step + 1)
                    saved = time.monotonic()
        self.model.load_state_dict(self.network.state_dict())

    def step(self, step: int, losses: list[Loss]) -> float:
        if not losses:
            return 0.0
        loss, gradients = self.backend.gradients(losses, self.parameters, self.on_workers)
        if not (loss + sum(gradient.sum() for gradient in gradients)).isfinite():
            raise InputError(f"training diverged at step {step + 1}; lower lr from {self.recipe.lr}")
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        factor = self.recipe.rate_factor(step, self.steps)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
        return loss.item()

    def _losses(self, step: int) -> list[Loss]:
        epoch, batch = divmod(step, self.epoch_steps)
        size, rule = self.recipe.batch_size, self.recipe.rotation
        preprocessing = self.network.preprocessing
        chosen = _epoch_order(self.seed, epoch, len(self.data))[batch * size : (batch + 1) * size]
        chosen, images = self.data.read_all(chosen, preprocessing.for_training)
        if not images:
            if len(self.data.skipped) >= len(self.data):
                raise InputError(f"none of the images in {self.data.name} can be read")
            return []
        rng, owners = np.random.default_rng([self.seed, 1, step]), np.arange(len(images))
        losses: list[Loss] = []
        if self.stage != "branch" or rule != "rand":
            upright = draw_views(images, owners, np.zeros_like(owners), preprocessing, rng)
        if self.stage != "branch":
            labels = self.data.require_labels()[chosen]
            losses += self._shards(self.network.classifier, upright, labels)
            losses += self._pairing(upright, labels, rng) if self.recipe.pairing else []
        if self.network.rotation is None:
            return losses
        if self.unlabelled is not None:
            picked = rng.integers(len(self.unlabelled), size=len(images))
            images = images + self.unlabelled.read_all(picked, preprocessing.for_training)[1]
            owners = np.arange(len(images))
            upright = draw_views(images, owners, np.zeros_like(owners), preprocessing, rng)
        if rule == "rand":
            turns = rng.integers(TURNS, size=len(images))
            turned = draw_views(images, owners, turns, preprocessing, rng)
        else:
            turned, turns = turn_views(upright, rule)
        return losses + self._shards(self.network.rotation, turned, turns)

    def _shards(self, branch: nn.Module, views: np.ndarray, targets: np.ndarray) -> list[Loss]:
        def logits_of(part: np.ndarray) -> Tensor:
            inputs = self.network.preprocessing.normalise(part, self.backend.device)
            return branch(self.network.trunk(inputs))

        return cross_entropy_shards(logits_of, views, targets, self._shard_count(len(views)))

    def _pairing(self, views: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[Loss]:
        device, starts = self.backend.device, rng.uniform(-1, 1, views.shape).astype(np.float32)

        def share(rows: np.ndarray) -> Tensor:
            inputs = self.network.preprocessing.normalise(views[rows], device)
            wanted, start = (torch.from_numpy(each[rows]).to(device) for each in (labels, starts))
            paired = logit_pairing(self.network, inputs, wanted, start.permute(0, 3, 1, 2))
            return self.recipe.pairing * len(rows) / len(views) * paired

        return [
            partial(share, rows) for rows in np.array_split(range(len(views)), self._shard_count(len(views)))
        ]

    def _shard_count(self, views: int) -> int:
        """Small pictures are shared between the cores; large ones are cut up to bound memory."""
        shards = math.ceil(views / _SMALLEST_SHARD) if self.separable else 1
        return min(shards, core_count()) if self.on_workers else shards
