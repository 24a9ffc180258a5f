"""Noise. As in every family, a corruption maps uint8 (N, H, W, 3) to the same."""

import numpy as np

from quarterturn.shifts.filters import Generators, normal_fields, to_uint8


def gaussian_noise(pixels: np.ndarray, rngs: Generators, sigma: float) -> np.ndarray:
    return to_uint8(pixels / 255 + normal_fields(rngs, pixels.shape[1:], 0, sigma))


def shot_noise(pixels: np.ndarray, rngs: Generators, photons: float) -> np.ndarray:
    counts = [rng.poisson(image * (photons / 255)) for image, rng in zip(pixels, rngs, strict=True)]
    return to_uint8(np.stack(counts) / photons)


def impulse_noise(pixels: np.ndarray, rngs: Generators, fraction: float) -> np.ndarray:
    draws = np.stack([rng.random(pixels.shape[1:], np.float32) for rng in rngs])
    return np.where(draws < fraction, (draws < fraction / 2) * np.uint8(255), pixels)


def speckle_noise(pixels: np.ndarray, rngs: Generators, sigma: float) -> np.ndarray:
    return to_uint8(pixels / 255 * normal_fields(rngs, pixels.shape[1:], 1, sigma))
