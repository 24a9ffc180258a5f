"""The path made for GPUs, against the plain one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.objectives.device_views import DeviceViews
from quarterturn.objectives.rotation import Rotation


@settings(max_examples=30)
@given(
    side=st.sampled_from([9, 32, 75]),
    augmentation=st.sampled_from(["pad-crop", "resized-crop"]),
    rule=st.sampled_from(["rand", "expand", 1]),
    seed=st.integers(0, 99),
)
def test_views_made_on_the_device_are_the_hosts(model, device, side, augmentation, rule, seed):
    model, task = model.clone(), Rotation(8, rule)
    model.preprocessing = replace(model.preprocessing, size=side, augmentation=augmentation, mirror=True)
    image = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    views, turns = task.draw(model, image, np.random.default_rng(seed))
    maps, own_turns = task.draw_maps(model, np.random.default_rng(seed))
    made = DeviceViews(model.preprocessing, device).cut(
        *(torch.tensor(each, device=device) for each in (image, maps))
    )
    # Pillow rounds to whole levels after each of its two passes.
    levels = 0.01 if augmentation == "pad-crop" else 1.05
    assert_close(made.cpu(), model.preprocessing.normalise(views), atol=levels / 127.5, rtol=0)
    assert np.array_equal(turns, own_turns)


@pytest.mark.parametrize("network", ["model", "batch_norm_model"])
@pytest.mark.parametrize(
    ("method", "options"), [("ttt", {"steps": 2}), ("ttt-online", {"freeze_branch": True})]
)
def test_it_gives_the_sequential_answers(request, unseen, device, monkeypatch, network, method, options):
    monkeypatch.setattr("quarterturn.adapt.device_steps._PIXELS_AT_ONCE", 3 * 4 * 32 * 32)
    model, images = request.getfixturevalue(network), qt.corrupt(unseen.images[:5], "impulse_noise")
    options = options | {"views": 4, "lr": 0.003, "precision": "float32"}
    plain, fast = (
        qt.Adapter(model, method, **options),
        qt.Adapter(model, method, on_device=True, device=device, **options),
    )
    expected = plain(images)
    assert (expected - qt.Adapter(model, "none")(images)).abs().max() > 0.01
    assert_close(fast(images), expected, atol=5e-4, rtol=0)
    assert_close(fast.snapshot().state_dict(), plain.snapshot().state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["ttt", "ttt-online"])
def test_in_bfloat16_a_step_that_diverges_is_undone(model, unseen, device, method):
    options = {"views": 4, "steps": 2, "lr": 1e38, "precision": "bfloat16", "device": device}
    adapter = qt.Adapter(model, method, on_device=True, **options)
    with pytest.warns(UserWarning, match="diverged"):
        answers = adapter(unseen.images[:2])
    assert_close(answers, qt.Adapter(model, "none")(unseen.images[:2]), atol=1e-5, rtol=0)
    assert adapter.discarded == 2 and adapter.snapshot().digest() == model.digest()
