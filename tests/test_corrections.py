import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quarterturn as qt
from quarterturn.adapt.corrections.defects import noise_levels, remove_noise, remove_specks
from quarterturn.adapt.corrections.repair import Repairer
from quarterturn.adapt.corrections.spectrum import Spectrum, to_planes, transform
from quarterturn.adapt.corrections.watch import Watch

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


@pytest.mark.parametrize("returns", [True, False])
def test_a_mild_shift_ends_soon_if_the_stream_returns_to_the_source_but_not_if_its_class_changes(returns):
    rng, axes, watch = np.random.default_rng(0), np.eye(27), Watch()
    shift, classes = 4 * axes[0], np.array([0 * axes[1], 4 * axes[1]])
    assert not any(watch.add(shift + noise, classes) for noise in rng.normal(size=(500, 27)))
    centre = 0 if returns else shift + classes[1]
    assert any(watch.add(centre + noise, classes) for noise in rng.normal(size=(40, 27))) == returns


def test_for_a_model_that_bears_noise_nothing_is_smoothed_but_faintness_is_mended(model, unseen):
    clean, ratios = unseen.images[:10], {}
    repairer = Repairer(model.statistics | {"smooth": torch.tensor(False)})
    for shift in ("gaussian_noise", "contrast"):
        shifted = qt.corrupt(clean, shift)
        repaired = np.stack([repairer.repair(repairer.look(image)) for image in shifted])
        ratios[shift] = (
            np.diff(repaired.astype(float), axis=1).std() / np.diff(shifted.astype(float), axis=1).std()
        )
    assert ratios["gaussian_noise"] > 0.97 and ratios["contrast"] > 1.5
