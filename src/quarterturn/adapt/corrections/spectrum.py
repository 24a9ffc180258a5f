"""A picture's colour spectrum, measured against the source domain's, and filters on it.

Everything here takes one picture at a time, so that its rounding cannot depend on how a stream was cut.
"""

from functools import cache

import numpy as np
from scipy import fft, sparse

# Orthonormal rows: grey, red - blue, red - 2 green + blue.
COLOUR_AXES = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)
RINGS = 8
_MOST_CELLS = 32
# Of a coefficient, from rounding pixels to 8 bits.
ROUNDING_VARIANCE = 1 / (12 * 255**2)
ENERGY_FLOOR = 1e-4
# Makes the mean colour's spread like that of a ring's log energy.
_COLOUR_SCALE = 4
# The most that a coefficient is amplified: outright, and beyond the picture as a whole.
_MOST_GAIN, _MOST_SHARPENING = 16, 4
# Detail this faint is mostly rounding and compression, which sharpening would bring out.
_FAINTEST_DETAIL = 8 * ROUNDING_VARIANCE


def to_planes(image: np.ndarray) -> np.ndarray:
    """uint8 (side, side, 3) to float32 (3, side, side) on the colour axes."""
    channels = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
    return np.einsum("ac,cyx->ayx", COLOUR_AXES / 255, channels)


def to_pixels(planes: np.ndarray) -> np.ndarray:
    channels = np.einsum("ac,ayx->cyx", COLOUR_AXES * 255, planes)
    return np.ascontiguousarray(np.rint(channels).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def transform(planes: np.ndarray) -> np.ndarray:
    """The 2-D DCT, as (3, side * side)."""
    return fft.dctn(planes, axes=(1, 2), norm="ortho").reshape(3, -1)


class Spectrum:
    """`energy` is each coefficient's mean square over the source pictures.

    Unless it `smooths`, its filters only bring back what is missing, and take nothing away.
    """

    def __init__(self, energy: np.ndarray, smooths: bool = True) -> None:
        self.side, self.smooths = round(energy.shape[1] ** 0.5), smooths
        self._inverse_energy = 1 / (energy + np.float32(ROUNDING_VARIANCE))
        self.rings, self.cells = _rings(self.side), _cells(self.side)

    def profile(self, coefficients: np.ndarray) -> np.ndarray:
        """The log energy in each ring of frequencies and the mean colour, as (RINGS + 1) * 3 numbers."""
        energy, colour = self.pool(coefficients, self.rings), self.colour(coefficients)
        return np.vstack([np.log(energy + ENERGY_FLOOR), _COLOUR_SCALE * colour]).ravel().astype(np.float64)

    def colour(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients[:, 0] / self.side

    def pool(self, coefficients: np.ndarray, bands: "Bands") -> np.ndarray:
        """(bands, 3): the energy in each band, as a multiple of the source's."""
        return bands.means @ (coefficients**2 * self._inverse_energy).T

    def gains(self, excess: np.ndarray, bands: "Bands") -> np.ndarray:
        """For each coefficient, what undoes that excess of log energy in the bands."""
        excess = excess if self.smooths else excess.clip(max=0)
        gains = np.exp((bands.shares @ (excess.astype(np.float32) / -2)).T, order="C")
        overall = max(gains[0, 1], 1)
        real = 1 - _FAINTEST_DETAIL * self._inverse_energy * gains**2
        limit = (gains * real).clip(overall, _MOST_SHARPENING * overall)
        gains = np.minimum(gains, np.minimum(limit, _MOST_GAIN))
        gains[:, 0] = 1
        return gains

    def filter(self, coefficients: np.ndarray, gains: np.ndarray, tint: np.ndarray | float = 0) -> np.ndarray:
        """The uint8 picture with those gains applied, and that much taken from its mean colour."""
        scaled = coefficients * gains
        scaled[:, 0] -= self.side * tint
        return to_pixels(fft.idctn(scaled.reshape(3, self.side, self.side), axes=(1, 2), norm="ortho"))


class Bands:
    """`shares` (coefficients, bands) says how much each coefficient belongs to each band."""

    def __init__(self, shares: sparse.csr_array) -> None:
        self.shares = shares.astype(np.float32)
        # The first coefficient is the mean colour, which is treated apart.
        members = self.shares.T.multiply(np.arange(shares.shape[0]) > 0)
        self.means = members.multiply(1 / members.sum(1).clip(min=1e-6)[:, None]).astype(np.float32).tocsr()


@cache
def _rings(side: int) -> Bands:
    radius = np.hypot(*np.indices((side, side))).ravel().clip(1, side) ** 0.5
    place = (radius - 1) / (radius.max() - 1) * (RINGS - 1)
    return Bands(sparse.csr_array((1 - np.abs(place[:, None] - np.arange(RINGS))).clip(min=0)))


@cache
def _cells(side: int) -> Bands:
    """A square grid, which can tell directions and block patterns apart."""
    count = min(side, _MOST_CELLS)
    along = sparse.csr_array(np.eye(count)[np.arange(side) * count // side])
    return Bands(sparse.csr_array(sparse.kron(along, along)))
