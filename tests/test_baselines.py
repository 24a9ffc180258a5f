"""The paper's baselines and variants."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.kernels.backend import Backend
from quarterturn.objectives.adversarial import attack, logit_pairing
from quarterturn.objectives.rotation import Rotation
from quarterturn.train.rotation_check import rotation_error

TINY = {"depth": 8, "mirror": False, "batch_size": 32, "lr": 0.05, "filter_norm": 1}


def batch(model, data):
    inputs = model.preprocessing.normalise(data.images[:16])
    return inputs, torch.from_numpy(data.labels[:16]), torch.zeros_like(inputs)


def test_the_attack_stays_in_bounds_and_raises_the_loss(model, unseen):
    inputs, labels, start = batch(model, unseen)
    attacked = attack(model, inputs, labels, start)
    assert (attacked - inputs).abs().max() == pytest.approx(8 / 127.5, rel=1e-4) and attacked.abs().max() <= 1
    assert F.cross_entropy(model(attacked), labels) > 2 * F.cross_entropy(model(inputs), labels)


def test_alp_draws_clean_and_attacked_logits_together(letters, unseen):
    few = letters.subset(np.arange(128))
    paired, plain = (qt.train(few, recipe="alp", epochs=1, pairing=weight, **TINY) for weight in (20, 0))
    assert paired.rotation is None
    assert logit_pairing(paired, *batch(paired, unseen)) < logit_pairing(plain, *batch(plain, unseen)) / 2


def test_uda_ss_learns_rotation_on_the_unlabelled_domain(letters, unseen):
    few, sideways = letters.subset(np.arange(320)), np.zeros((20, 32, 32, 3), np.uint8)
    sideways[:, :, :8] = 255
    models = (
        qt.train(few, unlabelled=others, epochs=2, **TINY) for others in (qt.ImageSet("", sideways), None)
    )
    adapted, plain = (rotation_error(model, list(sideways), Backend.choose()) for model in models)
    assert adapted == 0 < plain
    with pytest.raises(qt.InputError, match="rotation task"):
        qt.train(few, recipe="classifier", unlabelled=unseen)


def test_a_frozen_branch_stays_as_it_is(model, unseen):
    adapter = qt.Adapter(model, "ttt-online", freeze_branch=True, views=4)
    adapter(unseen.images[:2])
    learnt = adapter.snapshot()
    assert_close(learnt.rotation.state_dict(), model.rotation.state_dict(), atol=0, rtol=0)
    assert learnt.digest() != model.digest()


def test_the_batch_norm_variant_matches_plain_pytorch_and_obeys_its_gate(
    batch_norm_model, unseen, monkeypatch
):
    images, plain = qt.corrupt(unseen.images[:1], "fog").repeat(2, 0), batch_norm_model.clone().train()
    views, turns = Rotation().draw(plain, images[0], np.random.default_rng(0))
    monkeypatch.setattr(Rotation, "draw", lambda *_: (views, turns))
    logits = plain.rotation(plain.trunk(plain.preprocessing.normalise(views)))
    F.cross_entropy(logits, torch.from_numpy(turns)).backward()
    torch.optim.SGD(plain.parameters(), 1e-3).step()
    always, never = (
        qt.Adapter(batch_norm_model, "ttt-bn", steps=1, threshold=t, precision="float32") for t in (2, 0)
    )
    assert_close(always(images), qt.Adapter(plain, "none")(images), atol=1e-4, rtol=0)
    assert_close(never(images), qt.Adapter(batch_norm_model, "none")(images))
    assert always.snapshot().digest() == batch_norm_model.digest()


def test_uda_ss_can_shift_its_unlabelled_pictures_as_bench_does(letters, unseen):
    few, options = letters.subset(np.arange(len(unseen))), {"epochs": 1, **TINY}
    given = qt.train(few, unlabelled=qt.ImageSet("", qt.corrupt(unseen.images, "fog")), **options)
    assert qt.train(few, unlabelled=unseen, unlabelled_shift="fog", **options).digest() == given.digest()


def test_uda_ss_refuses_unlabelled_pictures_that_cannot_be_read(letters, tmp_path):
    (tmp_path / "empty.png").touch()
    with pytest.raises(qt.InputError, match="none of the images"), pytest.warns(match="skipped"):
        qt.train(letters, unlabelled=tmp_path, depth=8, epochs=1)


def test_true_is_not_a_fixed_turn(model):
    with pytest.raises(qt.InputError, match="unknown rotation True"):
        qt.Adapter(model, "ttt", rotation=True)
