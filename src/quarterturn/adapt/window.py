"""What `auto` learns from each window of a shifted stream: a filter, BatchNorm's statistics, and a loss.

Every target is the source's for the mixture of classes that the stream seems to hold. Otherwise a run
of one class would look like a shift, and be "corrected" into other classes.
"""

import numpy as np
import torch
from torch import Tensor, nn

from quarterturn.adapt.batch_statistics import batch_norms, running_statistics
from quarterturn.adapt.corrections.spectrum import ENERGY_FLOOR, Spectrum, to_planes, transform
from quarterturn.adapt.corrections.watch import MEMORY
from quarterturn.adapt.learner import Learner
from quarterturn.models.model import Model
from quarterturn.objectives.alignment import beyond_chance, deviation, moments, norm_layers, watching
from quarterturn.objectives.entropy import entropy, marginal_entropy

# The source's spectrum counts as this many pictures of the stream.
_SPECTRUM_PRIOR = 8
# The share of its deviation that the last BatchNorm corrects; it falls to none at the first. The shares
# compound, and full corrections of the early layers amplify whatever replaced the lost detail.
_DEEPEST_SHARE = 0.5
# Against the rotation loss.
_ALIGNMENT_WEIGHT, _INFORMATION_WEIGHT = 6, 2
# The information counts once the recent stream's rarest class has this share of its source frequency, and
# the window's classes overlap the source's by this much. A little more of each gives it full weight.
_RAREST, _OVERLAP, _RAMP = 0.35, 0.45, 0.15
# Beyond the normalisation layers, only this many of the earliest weights move: a shift acts there first.
_MOST_WEIGHTS = 2_000_000


class Targets:
    """A network's normalisation layers, and the source's statistics for each group of classes."""

    def __init__(self, network: Model) -> None:
        self.statistics = statistics = network.statistics
        self.groups, self.prior = statistics["groups/of_class"], statistics["groups/shares"]
        self.clustered = len(self.prior) < len(self.groups)
        layers = {name: m for name, m in norm_layers(network).items() if f"moments/{name}" in statistics}
        with_statistics = batch_norms(network)
        self.batch_norms = {name: layer for name, layer in layers.items() if layer in with_statistics}
        # Every second layer does as well as all of them, for less.
        self.aligned = dict([pair for pair in layers.items() if pair[0] not in self.batch_norms][::-2])

    def mixture(self, probabilities: Tensor) -> Tensor:
        seen = torch.zeros_like(self.prior).index_add(0, self.groups, probabilities.mean(0).cpu())
        # Mistakes spread the answers over other classes, so the true mixture is more peaked.
        seen = seen * (seen / self.prior.clamp(min=1e-3)).sqrt()
        return seen / seen.sum()

    def sameness(self, probabilities: Tensor) -> float:
        """The chance that two pictures share a class, where the groups are too coarse to allow for that."""
        if not self.clustered:
            return 0.0
        answers = probabilities.argmax(1)
        return (int((answers[:, None] == answers).sum()) / len(answers) - 1) / (len(answers) - 1)

    def wanted(self, key: str, mixture: Tensor) -> Tensor:
        by_group = self.statistics[key]
        # Not a matrix product, which autocast would round.
        return (by_group * mixture.view(-1, *[1] * (by_group.ndim - 1))).sum(0)

    def buffers(self) -> list[Tensor]:
        return running_statistics(self.batch_norms.values())


def early_weights(network: Model) -> list[nn.Parameter]:
    every = network.class_parameters()
    early = int(np.searchsorted(np.cumsum([p.numel() for p in every]), _MOST_WEIGHTS))
    return every[: max(early, 1)] + [p for layer in norm_layers(network).values() for p in layer.parameters()]


class Window:
    """The learner's memory holds running means over the stream, to which each window adds its share."""

    def __init__(self, learner: Learner, targets: Targets, images: np.ndarray) -> None:
        self.learner, self.targets, self.images, self.memory = learner, targets, images, learner.memory
        self.count = float(self.memory.get("count", 0)) * (1 - 1 / MEMORY) ** len(images) + len(images)
        self.memory["count"] = torch.tensor(self.count)
        # The share of the layers' deviation that `loss` put down to the shift.
        self.trust = 1.0

    def measure_spectrum(self, spectrum: Spectrum) -> None:
        """Update the stream's filter, and pass the window through it."""
        coefficients = [transform(to_planes(image)) for image in self.images]
        energy = np.mean([spectrum.pool(each, spectrum.cells) for each in coefficients], 0)
        self._blend("energy", torch.from_numpy(energy))
        self._blend("colour", torch.from_numpy(np.mean([spectrum.colour(each) for each in coefficients], 0)))
        self.fit_filter(spectrum)
        self.images = np.stack([filtered(spectrum, each, self.memory) for each in coefficients])

    def fit_filter(self, spectrum: Spectrum) -> None:
        """The gains and tint that give the stream the source's mean spectrum and colour."""
        memory = self.memory
        mixture, sameness = memory.get("mixture", self.targets.prior), float(memory.get("sameness", 0))
        wanted = self.targets.wanted("spectrum/cells", mixture)
        excess = ((memory["energy"] + ENERGY_FLOOR) / (wanted + ENERGY_FLOOR)).log()
        share = self.count / (self.count + _SPECTRUM_PRIOR) * float(beyond_chance(excess, sameness))
        memory["gains"] = torch.from_numpy(spectrum.gains(share * excess.numpy(), spectrum.cells))
        memory["tint"] = share * (memory["colour"] - self.targets.wanted("spectrum/colour", mixture))

    def count_classes(self) -> None:
        # Not from the answers already given, whose rounding depends on how the stream was cut.
        with self.learner.backend.estimating():
            self._note_classes(self.learner.logits(self.images).softmax(1))

    def renormalise(self) -> None:
        """Move each BatchNorm's statistics the way that its input has moved from the source's."""
        targets, original = self.targets, self.learner.original
        mixture, chance = self.memory["mixture"], 1 / self.count + self.memory["sameness"]
        depths = np.linspace(1, 0, len(targets.batch_norms))[::-1]
        shares = dict(zip(targets.batch_norms, (_DEEPEST_SHARE * depths).tolist(), strict=True))

        def correct(name: str, x: Tensor) -> None:
            layer, wanted = targets.batch_norms[name], targets.wanted(f"moments/{name}", mixture)
            offset = deviation(self._blend(f"moments/{name}", moments(x).cpu()), wanted)
            offset *= shares[name] * beyond_chance(offset, chance * targets.statistics[f"spread/{name}"])
            spread, scale = (wanted[1] - wanted[0] ** 2).clamp(min=0).sqrt(), offset[1].exp()
            mean, variance = layer.get_buffer("running_mean"), layer.get_buffer("running_var")
            mean.copy_(wanted[0] + offset[0] * spread + (original(mean).cpu() - wanted[0]) * scale)
            variance.copy_(original(variance).cpu() * scale**2)

        with watching({name: m for name, m in targets.batch_norms.items() if shares[name]}, correct):  # noqa: SIM117
            with self.learner.backend.estimating():
                self.learner.logits(self.images)

    def loss(self) -> Tensor:
        """The L1 distance of the layers' input moments from the source's, as in ActMAD (Mirza et al.),
        less the information in the answers.
        """
        targets, found = self.targets, {}
        with watching(targets.aligned, lambda name, x: found.update({name: moments(x)})):
            logits = self.learner.logits(self.images)
        probabilities = logits.detach().softmax(1)
        if not targets.batch_norms:
            self._note_classes(probabilities)
        mixture, sameness = targets.mixture(probabilities), targets.sameness(probabilities)
        distances, trusts = [], []
        for name, each in found.items():
            offset = deviation(each, targets.wanted(f"moments/{name}", mixture).to(each.device))
            trusts.append(
                float(beyond_chance(offset, sameness * float(targets.statistics[f"spread/{name}"])))
            )
            distances.append(trusts[-1] * offset.abs().mean())
        self.trust = float(np.mean(trusts))
        return _ALIGNMENT_WEIGHT * torch.stack(distances).mean() - self._information(logits, mixture)

    def _information(self, logits: Tensor, mixture: Tensor) -> Tensor:
        """High when each answer is sure and together they vary.

        It would invent a class that is absent, so it counts only while all of them are common.
        """
        prior = self.targets.prior
        rarest = float(((self.memory["mixture"] + 1e-3) / (prior + 1e-3)).min())
        overlap = float(torch.minimum(mixture, prior).sum())
        mixed = np.clip(min(rarest - _RAREST, overlap - _OVERLAP) / _RAMP, 0, 1)
        return _INFORMATION_WEIGHT * mixed * (marginal_entropy(logits) - entropy(logits).mean())

    def _note_classes(self, probabilities: Tensor) -> None:
        self._blend("mixture", self.targets.mixture(probabilities))
        self._blend("sameness", torch.tensor(self.targets.sameness(probabilities)))

    def _blend(self, key: str, value: Tensor) -> Tensor:
        self.memory[key] = self.memory.get(key, value).lerp(value, len(self.images) / self.count)
        return self.memory[key]


def filtered(spectrum: Spectrum, coefficients: np.ndarray, memory: dict[str, Tensor]) -> np.ndarray:
    return spectrum.filter(coefficients, memory["gains"].numpy(), memory["tint"].numpy())
