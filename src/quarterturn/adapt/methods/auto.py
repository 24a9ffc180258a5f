"""`auto`: our best for a stream."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.corrections.repair import Look, Repairer
from quarterturn.adapt.corrections.spectrum import to_planes, transform
from quarterturn.adapt.corrections.watch import MEMORY, Watch
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.auto_single import Corrective, has_statistics
from quarterturn.adapt.optimizers import relative_sgd
from quarterturn.adapt.window import Targets, Window, early_weights, filtered
from quarterturn.kernels.backend import Loss
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.rotation import Rotation
from quarterturn.objectives.views import draw_views
from quarterturn.settings import require_rate

# Windows are short at first, so that the correction starts early.
_FIRST_WINDOW, _SMALL_PICTURES_WINDOW, _LARGE_PICTURES_WINDOW = 8, 32, 16
# The rate falls with the square root of the pictures learnt from, counted in these, down to a floor.
_SETTLING, _LEAST_RATE = 1000, 0.2
# Where classes share their targets, more of a window's gradient comes from its content.
_COARSE_RATE = 0.2
# Harm is a fall in confidence by this many of the source's standard deviations, plus so many standard errors.
_HARM, _HARM_ERRORS = 0.15, 2
# A shift that has done no harm in more pictures than this counts as harmless, until it does.
_PROVED = 24


class _Picture(NamedTuple):
    """`treated` says that it, or the stream, is unlike the source."""

    pixels: np.ndarray
    treated: bool


@dataclass(frozen=True, kw_only=True)
class Auto(Corrective):
    """Watch the pictures' spectra. While they are shifted and the model is the worse for it, correct each
    picture, answer it at once, and learn from it when a window is full.

    `lr` is a step's length as a share of the weights' length.

    >>> adapter = Adapter(model, "auto")
    >>> probabilities, status = adapter(frames), adapter.status
    """

    guard: bool = True
    gate: bool = True
    filter: bool = True
    align: bool = True
    views: int = 16
    lr: float = 2e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rate("lr", self.lr)

    @property
    def span(self) -> int:
        return _SMALL_PICTURES_WINDOW

    def prepare(self, network: Model) -> tuple[Repairer, Targets] | None:
        return (Repairer(network.statistics), Targets(network)) if has_statistics(network) else None

    def parameters(self, network: Model) -> list[Tensor]:
        targets = Targets(network) if self.align and has_statistics(network) else None
        descends = self.rotates(network) or (targets and targets.aligned)
        return [*(early_weights(network) if descends else []), *(targets.buffers() if targets else [])]

    def report(self, learner: Learner) -> tuple[str, float | None]:
        if learner.prepared is None:
            return "adapting" if learner.moving else "off", None
        return "adapting" if self._is_on(learner) else "watching", Watch.read(learner.memory).shift

    def predict(self, learner: Learner, images: Pictures) -> Tensor:
        if learner.prepared is None:
            return learner.predict(images)
        looks = map(learner.prepared[0].look, images)
        return self._answer(learner, [self._repaired(learner, look) for look in looks])

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        watch, answers = Watch.read(learner.memory), []
        window = list(learner.memory["window"].numpy()) if "window" in learner.memory else []
        waiting: list[_Picture] = []

        def answer() -> None:
            """Those waiting are answered together, but always before what is known changes."""
            if waiting:
                answers.append(self._answer(learner, waiting))
                waiting.clear()

        for image in images:
            if learner.prepared is None:
                picture, instructive = _Picture(image, False), bool(learner.moving)
            else:
                repairer = learner.prepared[0]
                look = repairer.look(image)
                news = watch.is_news(look)
                if news and watch.add(look.position, repairer.group_positions) and self.gate:
                    answer()
                    learner.restore(learner.origin)
                    window.clear()
                if watch.shifted and watch.distance > repairer.farthest and not self._is_on(learner):
                    # So far out that a confident model is no comfort.
                    learner.memory["harmful"] = torch.tensor(True)
                    window.clear()
                picture = self._repaired(learner, look)
                instructive = news and (watch.shifted or not self.gate)
            waiting.append(picture)
            on = self._is_on(learner)
            window += [picture.pixels if on else image] * instructive
            if len(window) >= _window_size(learner):
                answer()
                (self._learn if on else _check_for_harm)(learner, np.stack(window))
                window.clear()
        answer()
        learner.memory |= watch.written() | {"window": torch.from_numpy(np.array(window, np.uint8))}
        return torch.cat(answers)

    def _is_on(self, learner: Learner) -> bool:
        return "harmful" in learner.memory or not self.gate or learner.prepared is None

    def _repaired(self, learner: Learner, look: Look) -> _Picture:
        # Under a shift that has proved harmless, many sound pictures are unusual.
        harmless = "doubt" in learner.memory and learner.memory["doubt"][1] > _PROVED
        repairer = learner.prepared[0]
        treated = self._is_on(learner) or (not harmless and repairer.is_unusual(look))
        return _Picture(repairer.repair(look) if treated and self.repair else look.image, treated)

    def _answer(self, learner: Learner, pictures: list[_Picture]) -> Tensor:
        images = [picture.pixels for picture in pictures]
        if learner.prepared is not None:
            learner.left_alone += [picture.pixels for picture in pictures if not picture.treated]
        if "gains" in learner.memory:
            spectrum = learner.prepared[0].spectrum
            images = [filtered(spectrum, transform(to_planes(image)), learner.memory) for image in images]
        return self.classify(learner, images, [picture.treated for picture in pictures])

    def _learn(self, learner: Learner, images: np.ndarray) -> None:
        learnt = int(learner.memory.get("learnt", 0))
        learner.memory["learnt"] = torch.tensor(learnt + len(images))
        rate = self.lr * max((1 + learnt / _SETTLING) ** -0.5, _LEAST_RATE)
        rng = np.random.default_rng([learnt, learner.seed])
        if learner.prepared is None:
            gradients = learner.gradients(self._rotation_losses(learner, images, rng))
            return relative_sgd(learner, learner.as_vector(gradients), rate)
        repairer, targets = learner.prepared
        window, aligns = Window(learner, targets, images), self.align and bool(targets.aligned)
        if self.filter:
            window.measure_spectrum(repairer.spectrum)
        if targets.batch_norms or not aligns:
            window.count_classes()
        if targets.batch_norms and self.align:
            window.renormalise()
        losses: list[Loss] = [window.loss] * aligns
        if losses := losses + self._rotation_losses(learner, window.images, rng):
            gradient = learner.as_vector(learner.gradients(losses))
            relative_sgd(learner, gradient, rate * window.trust * (_COARSE_RATE if targets.clustered else 1))
        if self.filter:
            window.fit_filter(repairer.spectrum)

    def _rotation_losses(self, learner: Learner, images: np.ndarray, rng: np.random.Generator) -> list[Loss]:
        model = learner.network
        if not self.rotates(model):
            return []
        owners, turns = np.arange(self.views) % len(images), rng.permutation(self.views) % TURNS
        views = draw_views(list(images), owners, turns, model.preprocessing, rng)
        return Rotation().losses(model, views, turns, learner.backend.device)


def _check_for_harm(learner: Learner, images: np.ndarray) -> None:
    """A shift that the model takes in its stride, such as another camera's sharpness, is best left alone."""
    memory, (usual, spread) = learner.memory, learner.network.statistics["confidence"].tolist()
    with learner.backend.estimating():
        confidence = learner.logits(images).softmax(1).amax(1).cpu()
    fading = (1 - 1 / MEMORY) ** len(images)
    memory["doubt"] = fading * memory.get("doubt", 0) + torch.tensor(
        [(usual - confidence).sum(), len(images)]
    )
    lost, count = memory["doubt"].tolist()
    if lost / count > spread * (_HARM + _HARM_ERRORS / count**0.5):
        memory["harmful"] = torch.tensor(True)


def _window_size(learner: Learner) -> int:
    most = _SMALL_PICTURES_WINDOW if learner.network.preprocessing.small else _LARGE_PICTURES_WINDOW
    return min(max(int(learner.memory.get("learnt", 0)), _FIRST_WINDOW), most)
