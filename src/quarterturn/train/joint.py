"""The training loop: class cross-entropy plus rotation cross-entropy."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from quarterturn.data.image_set import ImageSet
from quarterturn.data.prefetch import prefetch
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend, Loss
from quarterturn.kernels.workers import core_count, spread
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.adversarial import logit_pairing
from quarterturn.objectives.shards import cross_entropy_shards
from quarterturn.progress import progress_bar
from quarterturn.train.batches import Batch, Batches
from quarterturn.train.checkpoint import Checkpoint
from quarterturn.train.optimizers import make_optimizers
from quarterturn.train.recipes import Recipe
from quarterturn.train.team import Team, TeamGradients

# "scratch" trains everything. "finetune" does too, but keeps BatchNorm's statistics and uses no
# dropout. "branch" trains the rotation branch alone, without labels.
Stage = Literal["scratch", "finetune", "branch"]

_CHECKPOINT_SECONDS = 20
# The largest is what still fits in the caches.
_SMALLEST_SHARD, _LARGEST_SHARD = 16, 96


class JointTraining:
    """One run. Each step's randomness comes from the seed and the step's number, so it can resume."""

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
        self.model, self.recipe, self.backend, self.stage = model, recipe, backend, stage
        tasks = stage != "branch", model.rotation is not None
        self.batches, self.team = (
            Batches(data, unlabelled, model.preprocessing, recipe, seed, *tasks),
            Team.current(),
        )
        self.steps = steps or recipe.epochs * self.batches.epoch_steps
        self.network = backend.prepare(model).train(stage == "scratch").requires_grad_(False)
        trained = self.network.rotation if stage == "branch" else self.network
        assert trained is not None
        self.parameters = list(trained.requires_grad_().parameters())
        self.optimizers = make_optimizers(self.parameters, recipe)
        # A BatchNorm that is learning its statistics needs the whole batch in one piece.
        self.separable = backend.device.type == "cpu" and not any(
            isinstance(layer, _BatchNorm) and layer.training for layer in self.network.modules()
        )
        alone = self.team.size == 1
        self.on_workers = alone and self.separable and backend.prefers_workers(model.preprocessing.size)
        self._gradients = self._own_gradients if alone else TeamGradients(self.parameters, backend)

    def describe(self) -> dict[str, object]:
        return {
            "recipe": asdict(self.recipe),
            "data": self.batches.data.digest(),
            "unlabelled": self.batches.unlabelled and self.batches.unlabelled.digest(),
            "seed": self.batches.seed,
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
        with progress_bar(title, self.steps, progress and self.team.leads, done=first) as advance:
            # The next steps' pictures are decoded and their views drawn while this one computes.
            upcoming = prefetch((partial(self._losses, step) for step in range(first, self.steps)), 1)
            for step, batch in enumerate(upcoming, first):
                take = partial(self.step, step)
                (loss,) = spread(take, batch) if self.on_workers else map(take, batch)
                smoothed = loss if smoothed is None else 0.98 * smoothed + 0.02 * loss
                advance(1, f"epoch {step // self.batches.epoch_steps + 1}, loss {smoothed:.3f}")
                due = time.monotonic() - saved > _CHECKPOINT_SECONDS or step + 1 == self.steps
                if checkpoint and due and self.team.leads:
                    checkpoint.save(step + 1)
                    saved = time.monotonic()
        self.model.load_state_dict(self.network.state_dict())

    def step(self, step: int, losses: list[Loss]) -> float:
        if not losses and self.team.size == 1:
            return 0.0
        loss, gradients = self._gradients(losses)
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

    def _own_gradients(self, losses: list[Loss]) -> tuple[Tensor, list[Tensor]]:
        side_by_side = self.on_workers or (self.separable and self.backend.fills_cores(len(losses)))
        return self.backend.gradients(losses, self.parameters, side_by_side)

    def _losses(self, step: int) -> list[Loss]:
        batch, share = self.batches.draw(step, self.team)
        if batch is None:
            return []
        losses = []
        # Under "expand" the class task's views are also the rotation task's upright ones.
        shared = (
            self.separable
            and self.recipe.rotation == "expand"
            and len(batch.turns) == TURNS * len(batch.labels)
        )
        if shared:
            turned = batch.turns != 0
            rest = self._shards(batch.turned[turned], batch.turns[turned], turns=True)
            losses += _scaled(rest, 1 - 1 / TURNS) + self._both_tasks(batch)
        elif len(batch.labels):
            losses += self._shards(batch.upright, batch.labels, turns=False)
        if len(batch.starts):
            losses += self._pairing(batch)
        if len(batch.turns) and not shared:
            losses += self._shards(batch.turned, batch.turns, turns=True)
        return _scaled(losses, share)

    def _shards(self, views: np.ndarray, targets: np.ndarray, turns: bool) -> list[Loss]:
        def logits_of(part: np.ndarray) -> Tensor:
            return self.network(self.network.preprocessing.normalise(part, self.backend.device), turns=turns)

        return cross_entropy_shards(logits_of, views, targets, self._shard_count(len(views)))

    def _both_tasks(self, batch: Batch) -> list[Loss]:
        """The class loss and the upright views' part of the rotation loss, from one pass of the trunk."""

        def mean_loss(inputs: Tensor, wanted: Tensor, rows: np.ndarray) -> Tensor:
            network = self.network
            assert network.rotation is not None
            features = network.features(inputs)
            # A branch may start by changing its input in place.
            classes, turns = network.classifier(features.clone()), network.rotation(features)
            return (
                F.cross_entropy(classes.float(), wanted) + F.cross_entropy(turns.float(), 0 * wanted) / TURNS
            )

        return self._upright_shards(batch, mean_loss)

    def _pairing(self, batch: Batch) -> list[Loss]:
        def mean_loss(inputs: Tensor, wanted: Tensor, rows: np.ndarray) -> Tensor:
            start = torch.from_numpy(batch.starts[rows]).to(inputs.device).permute(0, 3, 1, 2)
            return self.recipe.pairing * logit_pairing(self.network, inputs, wanted, start)

        return self._upright_shards(batch, mean_loss)

    def _upright_shards(
        self, batch: Batch, mean_loss: Callable[[Tensor, Tensor, np.ndarray], Tensor]
    ) -> list[Loss]:
        device, count = self.backend.device, len(batch.labels)

        def share(rows: np.ndarray) -> Tensor:
            inputs = self.network.preprocessing.normalise(batch.upright[rows], device)
            return (
                len(rows) / count * mean_loss(inputs, torch.from_numpy(batch.labels[rows]).to(device), rows)
            )

        return [partial(share, rows) for rows in np.array_split(range(count), self._shard_count(count))]

    def _shard_count(self, views: int) -> int:
        """Small pictures are shared between the cores; large ones are cut up to bound memory."""
        shards = math.ceil(views / _SMALLEST_SHARD) if self.separable else 1
        return (
            min(shards, max(core_count(), math.ceil(views / _LARGEST_SHARD))) if self.on_workers else shards
        )


def _scaled(losses: list[Loss], factor: float) -> list[Loss]:
    return [partial(lambda loss: factor * loss(), loss) for loss in losses]
