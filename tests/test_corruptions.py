import colorsys
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import quarterturn as qt
from quarterturn.shifts import filters, loops
from quarterturn.shifts.corruptions import CORRUPTIONS, EXTRA, REPORTED

every_corruption = pytest.mark.parametrize("name", CORRUPTIONS)
FIXED = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}
FIXED |= {"gaussian_blur", "saturate"}
NOISE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def distance(a, b):
    return np.abs(a.astype(float) - b).mean()


def test_there_are_fifteen_and_four():
    assert len(REPORTED) == 15 and set(EXTRA) == {"speckle_noise", "gaussian_blur", "spatter", "saturate"}


@every_corruption
@settings(max_examples=4)
@given(severity=st.integers(1, 5), seed=st.integers(0, 2**40), index=st.integers(0, 39))
def test_output_depends_on_seed_index_name_and_severity_alone(unseen, name, severity, seed, index):
    batch = qt.corrupt(unseen.images[:40], name, severity, seed)
    alone = qt.corrupt(unseen.images[index], name, severity, seed, indices=[index])
    assert batch.dtype == np.uint8 and np.array_equal(batch[index], alone[0])
    assert np.array_equal(batch, qt.corrupt(unseen.images[:40], name, severity, seed + 1)) == (name in FIXED)


@every_corruption
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(32, 32), (224, 224), (70, 400), (1, 1), (5, 3)])
def test_every_severity_works_at_any_size_and_leaves_the_input_alone(name, shape):
    images = np.random.default_rng(0).integers(256, size=(2, *shape, 3), dtype=np.uint8)
    images[1] = 0
    images.flags.writeable = False
    for severity in range(1, 6):
        out = qt.corrupt(images, name, severity)
        assert out.shape == images.shape
    assert min(shape) < 32 or distance(out[0], images[0]) > 0.2


@pytest.mark.parametrize(("side", "sigma"), [(32, 0.04), (224, 0.08)])
def test_the_size_chooses_the_parameters(side, sigma):
    grey = np.full((4, side, side, 3), 128, np.uint8)
    assert qt.corrupt(grey, "gaussian_noise", 1).std() == pytest.approx(255 * sigma, rel=0.03)


def test_noise_has_its_stated_strength():
    grey = np.full((20, 32, 32, 3), 128, np.uint8)
    assert qt.corrupt(grey, "shot_noise").std() == pytest.approx(255 * (128 / 255 / 50) ** 0.5, rel=0.03)
    assert qt.corrupt(grey, "speckle_noise").std() == pytest.approx(128 * 0.2, rel=0.03)
    salted = qt.corrupt(grey, "impulse_noise")
    assert [(salted == 0).mean(), (salted == 255).mean()] == pytest.approx([0.035, 0.035], rel=0.1)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("brightness", lambda h, s, v: (h, s, min(v + 0.3, 1))),
        ("saturate", lambda h, s, v: (h, min(2.5 * s + 0.2, 1), v)),
    ],
)
def test_colour_changes_match_a_round_trip_through_hsv(name, change):
    image = NOISE.copy()
    image[0, :2] = [[0, 0, 0], [90, 90, 90]]
    expected = [
        colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*rgb))) for rgb in image.reshape(-1, 3) / 255
    ]
    assert np.abs(qt.corrupt(image, name).reshape(-1, 3) + 0.5 - 255 * np.array(expected)).max() < 0.51


@pytest.mark.parametrize("factor", [1.0, 1.07, 1.25, 2.25])
def test_zoom_matches_scipy(factor):
    side = int(np.ceil(32 / factor))
    crop = slice((32 - side) // 2, (32 - side) // 2 + side)
    enlarged = ndimage.zoom(NOISE[crop, crop] / 255, (factor, factor, 1), order=1, mode="nearest")
    trim = slice((len(enlarged) - 32) // 2, (len(enlarged) - 32) // 2 + 32)
    assert np.allclose(filters.sum_of_zooms(NOISE[None] / 255, [factor])[0], enlarged[trim, trim])


def test_defocus_matches_scipy():
    expected = ndimage.uniform_filter(NOISE.astype(float), (3, 3, 1), mode="mirror")
    assert np.abs(qt.corrupt(NOISE, "defocus_blur")[0] + 0.5 - expected).max() < 0.51


@pytest.mark.parametrize(("repeat_edge", "mode"), [(True, "reflect"), (False, "mirror")])
def test_warp_matches_scipy(repeat_edge, mode):
    ys, xs = np.random.default_rng(0).uniform(-20, 50, (2, 32, 32))
    expected = ndimage.map_coordinates(NOISE[..., 0] / 255, [ys, xs], order=1, mode=mode)
    assert np.allclose(loops.warp(NOISE / 255, ys, xs, repeat_edge)[..., 0], expected)


@pytest.mark.parametrize("sigma", [0.05, 0.7, 6])
def test_smoothing_matches_scipy(sigma):
    x = np.random.default_rng(0).random((2, 9, 14, 3))
    expected = ndimage.gaussian_filter(x, sigma, mode="nearest", axes=(1, 2))
    np.testing.assert_allclose(filters.smooth(x, sigma), expected, atol=1e-14)


@given(height=st.integers(4, 70), width=st.integers(4, 70))
def test_pixelate_and_jpeg_match_pillow(height, width):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    picture, coded, box = Image.fromarray(image), io.BytesIO(), Image.Resampling.BOX
    blocks = picture.resize((int(width * 0.4), int(height * 0.4)), box).resize(picture.size, box)
    picture.save(coded, "JPEG", quality=15)
    for name, expected in (("pixelate", blocks), ("jpeg_compression", Image.open(coded))):
        assert np.array_equal(qt.corrupt(image, name, 3, parameters=224)[0], expected)


def test_large_pictures_come_out_the_same_together_as_alone():
    images = np.random.default_rng(0).integers(0, 256, (5, 150, 150, 3), np.uint8)
    alone = [qt.corrupt(image, "shot_noise", indices=[at])[0] for at, image in enumerate(images)]
    assert np.array_equal(qt.corrupt(images, "shot_noise"), alone)


def test_a_negative_index_is_refused():
    with pytest.raises(qt.InputError, match="count from 0"):
        qt.corrupt(NOISE, "snow", indices=[-1])


def test_a_streak_is_one_sided():
    dot = np.zeros((1, 9, 9, 1), np.uint8)
    dot[0, 4, 4] = 255
    weights = np.exp(-(np.arange(3) ** 2) / 2)
    row = filters.streak(dot, 1, 1.0, [0.0])[0, 4, :, 0]
    assert row.tolist() == [0, 0, *(255 * weights[::-1] / weights.sum()).round(), 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("images", "name", "severity", "cause"),
    [
        (NOISE, "smog", 5, "choose from"),
        (NOISE, "fog", 6, "1 to 5"),
        ([NOISE, NOISE[:20]], "fog", 5, "sizes"),
    ],
)
def test_mistakes_name_their_cause(images, name, severity, cause):
    with pytest.raises(qt.InputError, match=cause):
        qt.corrupt(images, name, severity)
