"""Undoing what is wrong with one picture, judged against the source domain alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from torch import Tensor

from quarterturn.adapt.corrections.defects import noise_levels, remove_noise, remove_specks
from quarterturn.adapt.corrections.spectrum import RINGS, Spectrum, to_planes, transform

# The sizes that a shift of the log energies may have; the first is no shift.
_SHIFT_SIZES = np.array([0, 0.1, 0.3, 1, 3])
# A shift's variance that all rings share, the part of the range over which the rest is smooth, each
# ring's own variance, and the correlation between the colour axes.
_SHARED, _SMOOTH_OVER, _OWN, _ACROSS_COLOURS = 0.5, 0.45, 0.1, 0.9


@dataclass(frozen=True, eq=False)
class Look:
    """`position` is a picture's spectral profile in standard deviations from the source's mean."""

    image: np.ndarray
    planes: np.ndarray
    coefficients: np.ndarray
    position: np.ndarray


class Repairer:
    """Removes specks and noise beyond the source's, then filters the spectrum back towards it.

    A profile is taken to be that of a source picture plus a shift that is smooth across the rings.
    Both are Gaussian, so the filter undoes the shift's posterior mean, and leaves alone what an
    unusual but sound picture would explain.
    """

    def __init__(self, statistics: Mapping[str, Tensor]) -> None:
        self.spectrum = Spectrum(statistics["spectrum/energy"].numpy(), bool(statistics.get("smooth", True)))
        self._most_specks = float(statistics["limit/specks"])
        self._most_noise = statistics["limit/noise"].numpy()
        self.farthest = float(statistics["limit/distance"])
        self._mean = statistics["profile/mean"].numpy()
        covariance = statistics["profile/covariance"].numpy()
        # Axes on which the source has unit variance and the shift is uncorrelated.
        variances, self._axes = linalg.eigh(_shift_covariance(), covariance)
        self._back = covariance @ self._axes
        self._variances = 1 + _SHIFT_SIZES[:, None] ** 2 * variances.clip(min=0)
        self.group_positions = (statistics["profile/groups"].numpy() - self._mean) @ self._axes

    def look(self, image: np.ndarray) -> Look:
        return self._look(image, to_planes(image))

    def is_unusual(self, look: Look) -> bool:
        return bool(look.position @ look.position > self.farthest)

    def repair(self, look: Look) -> np.ndarray:
        # A faint picture's noise will be amplified with it.
        most_noise = self._most_noise / max(np.exp(self._shift(look)[:3, 0].mean() / -2), 1)
        planes = self._without_specks(look)
        if (noise := _excess_noise(planes, most_noise)) and not self.spectrum.smooths:
            planes = look.planes
        elif noise:
            # Among noise only the wildest values are specks; taking more would blur.
            planes = self._without_specks(look, noise)
            planes = remove_noise(planes, _excess_noise(planes, most_noise) or noise)
        look = look if planes is look.planes else self._look(look.image, planes)
        return self.spectrum.filter(
            look.coefficients, self.spectrum.gains(self._shift(look), self.spectrum.rings)
        )

    def _shift(self, look: Look) -> np.ndarray:
        """(RINGS, 3): the log energy that the shift probably added."""
        surprise = (look.position**2 / self._variances + np.log(self._variances)).sum(1) / 2
        belief = np.exp(surprise.min() - surprise)
        shift = self._back @ (belief @ (1 - 1 / self._variances) / belief.sum() * look.position)
        return shift.reshape(-1, 3)[:RINGS]

    def _without_specks(self, look: Look, noise: float = 0) -> np.ndarray:
        cleaned, specks = remove_specks(look.image, noise)
        return to_planes(cleaned) if specks > self._most_specks else look.planes

    def _look(self, image: np.ndarray, planes: np.ndarray) -> Look:
        coefficients = transform(planes)
        return Look(
            image, planes, coefficients, (self.spectrum.profile(coefficients) - self._mean) @ self._axes
        )


def _excess_noise(planes: np.ndarray, most: np.ndarray) -> float:
    return float((noise_levels(planes) ** 2 - most**2).max(initial=0)) ** 0.5


def _shift_covariance() -> np.ndarray:
    place = np.linspace(0, 1, RINGS)
    across_rings = (
        _SHARED + np.exp(-(((place[:, None] - place) / _SMOOTH_OVER) ** 2) / 2) + _OWN * np.eye(RINGS)
    )
    across_colours = _ACROSS_COLOURS + (1 - _ACROSS_COLOURS) * np.eye(3)
    return linalg.block_diag(np.kron(across_rings, across_colours), 0.1 * np.eye(3))
