"""Telling from the pictures alone whether a stream is shifted, and when its shift changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from quarterturn.adapt.corrections.repair import Look

# Pictures over which what is known of a stream fades, a mild shift's end shows, and a large change shows.
MEMORY, _LATELY, _RECENT = 256, 16, 4
_FEWEST = 4
# The squared distance, beyond chance, at which adaptation starts and stops.
_START, _STOP = 1.0, 0.5
_CHANCE = 2.5
# In units of the stream's own mean squared spread: the most that one picture counts, a change,
# and the least move that can end a shift.
_OUTLIER, _CHANGE, _RETURN = 4, 1.5, 0.25
_THUMBNAIL, _REMEMBERED, _SAME_SCENE = 8, 64, 0.8
# The standard deviation under which a frame is blank: about half a grey level.
_BLANK = 0.003
_PREFIX = "watch/"


def _empty() -> np.ndarray:
    return np.empty(0)


@dataclass
class Watch:
    """Running statistics of the pictures' positions. Arrays are replaced, never changed in place."""

    count: float = 0
    spread: float = 0
    distance: float = 0
    shifted: bool = False
    mean: np.ndarray = field(default_factory=_empty)
    lately: np.ndarray = field(default_factory=_empty)
    recent: np.ndarray = field(default_factory=_empty)
    thumbnails: np.ndarray = field(default_factory=_empty)
    positions: np.ndarray = field(default_factory=_empty)

    @classmethod
    def read(cls, memory: Mapping[str, Tensor]) -> "Watch":
        kept = {f.name: memory[_PREFIX + f.name] for f in fields(cls) if _PREFIX + f.name in memory}
        return cls(**{name: v.numpy() if v.ndim else v.item() for name, v in kept.items()})  # type: ignore[arg-type]

    @classmethod
    def of_sample(cls, positions: np.ndarray, groups: np.ndarray) -> "Watch":
        """As if it had seen all these pictures, and forgotten none."""
        return cls(len(positions), positions.var(0).sum(), _hull_distance(positions.mean(0), groups))

    def written(self) -> dict[str, Tensor]:
        return {_PREFIX + name: torch.from_numpy(np.asarray(value)) for name, value in vars(self).items()}

    def is_news(self, look: Look) -> bool:
        """Remember the picture, unless it is blank or repeats a recent one, which would skew the means."""
        grey, side = look.coefficients[0], len(look.image)
        if np.square(grey[1:]).sum() < (_BLANK * side) ** 2:
            return False
        thumbnail = grey.reshape(side, side)[:_THUMBNAIL, :_THUMBNAIL].ravel()[1:]
        thumbnail = thumbnail / (np.linalg.norm(thumbnail) + 1e-9)
        thumbnails = self.thumbnails.reshape(-1, len(thumbnail))
        positions = self.positions.reshape(-1, len(look.position))
        # The same scene in other conditions is news.
        alike = positions[thumbnails @ thumbnail > _SAME_SCENE]
        if (np.square(alike - look.position).mean(1) < 1).any():
            return False
        self.thumbnails = np.vstack([thumbnails[1 - _REMEMBERED :], thumbnail])
        self.positions = np.vstack([positions[1 - _REMEMBERED :], look.position])
        return True

    def add(self, position: np.ndarray, groups: np.ndarray) -> bool:
        """Take in a picture. True if what was learnt no longer holds: the shift has changed or gone."""
        was_shifted, changed = self.shifted, self._changes(position, groups)
        if changed or not self.count:
            self.count, self.spread, self.shifted = 0, len(position), False
            self.mean = self.lately = self.recent = position
        offset = self._bounded(position - self.mean)
        self.count = self.count * (1 - 1 / MEMORY) + 1
        self.mean = self.mean + offset / self.count
        self.spread += (float(offset @ offset) - self.spread) / (self.count + 1)
        # From the nearest mixture of the classes, so that a run of one class is no shift.
        self.distance = _hull_distance(self.mean, groups)
        beyond_chance = self.distance - _CHANCE * self.spread / self.count
        self.shifted = self.count > _FEWEST and beyond_chance > (_STOP if self.shifted else _START)
        return was_shifted and not self.shifted

    @property
    def shift(self) -> float | None:
        """None until there are enough pictures to tell."""
        return max(self.distance - self.spread / self.count, 0) ** 0.5 if self.count > _FEWEST else None

    def _changes(self, position: np.ndarray, groups: np.ndarray) -> bool:
        if not self.count:
            return False
        position = self.mean + self._bounded(position - self.mean)
        self.recent = self.recent + (position - self.recent) / _RECENT
        self.lately = self.lately + (position - self.lately) / min(self.count + 1, _LATELY)
        jumped = self.count > _FEWEST and self._moved(self.recent, _CHANGE)
        return jumped or (self.shifted and self._moved(self.lately, _RETURN) and self._is_back(groups))

    def _moved(self, mean: np.ndarray, share: float) -> bool:
        return np.square(mean - self.mean).sum() > share * self.spread

    def _is_back(self, groups: np.ndarray) -> bool:
        """Another class moves the mean as much as a mild shift's end, but not to where the source lies."""
        chance = _CHANCE * self.spread / (2 * _LATELY - 1)
        return _hull_distance(self.lately, groups) < min(_STOP + chance, self.distance / 4)

    def _bounded(self, offset: np.ndarray) -> np.ndarray:
        excess = float(offset @ offset) / (_OUTLIER * self.spread)
        return offset / excess**0.5 if excess > 1 and self.count > _FEWEST else offset


def _hull_distance(point: np.ndarray, corners: np.ndarray) -> float:
    """Squared. The heavy last row holds the weights' sum at one."""
    heavy = 100.0
    system = np.vstack([corners.T, np.full(len(corners), heavy)])
    return float(optimize.nnls(system, np.append(point, heavy))[1] ** 2)
