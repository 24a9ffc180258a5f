import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quarterturn as qt
from quarterturn.adapt.corrections.defects import noise_levels, remove_noise, remove_specks
from quarterturn.adapt.corrections.repair import Repairer
from quarterturn.adapt.corrections.spectrum import Spectrum, to_planes, transform

sides = st.sampled_from([8, 31, 32, 65, 96])


def noise(side, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


@given(side=sides)
def test_a_filter_of_no_excess_changes_no_pixel(side):
    coefficients = transform(to_planes(noise(side)))
    spectrum = Spectrum(coefficients**2)
    for bands in (spectrum.rings, spectrum.cells):
        gains = spectrum.gains(np.zeros_like(spectrum.pool(coefficients, bands)), bands)
        assert np.array_equal(spectrum.filter(coefficients, gains), noise(side))


@given(side=sides)
def test_the_compiled_speck_filter_matches_numpy(side):
    image = noise(side)
    padded = np.pad(image.astype(int), ((1, 1), (1, 1), (0, 0)), "reflect")
    around = np.sort([padded[y : y + side, x : x + side] for y, x in np.ndindex(3, 3) if (y, x) != (1, 1)], 0)
    speck = (image > around[5] + 45) | (image < around[2] - 45)
    cleaned, share = remove_specks(image)
    assert np.array_equal(cleaned, np.where(speck, (around[3] + around[4]) // 2, image))
    assert share == pytest.approx(speck.mean())


@given(side=sides.filter(lambda side: side > 8))
def test_noise_is_measured_and_mostly_removed(side):
    smooth = np.broadcast_to(np.linspace(0, 1, side, dtype=np.float32), (3, side, side))
    noisy = smooth + np.random.default_rng(0).normal(0, 0.1, smooth.shape).astype(np.float32)
    assert np.allclose(noise_levels(noisy), 0.1, rtol=0.2)
    assert (remove_noise(noisy, 0.1) - smooth).std() < 0.04
    assert np.allclose(remove_noise(noisy, 1e-4), noisy, atol=1e-3)


@pytest.mark.parametrize("shift", ["gaussian_noise", "impulse_noise", "contrast"])
def test_repair_brings_a_picture_closer_to_the_original(model, unseen, shift):
    repairer, clean = Repairer(model.statistics), unseen.images[:30]
    shifted = qt.corrupt(clean, shift)
    repaired = np.stack([repairer.repair(repairer.look(image)) for image in shifted])
    assert (
        np.square(repaired - clean.astype(float)).mean()
        < 0.7 * np.square(shifted - clean.astype(float)).mean()
    )
