import numpy as np
import pytest
import torch
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.kernels.backend import Backend
from quarterturn.train.rate import measure_rate


@pytest.fixture(scope="module")
def attached(classifier_only, letters):
    return qt.attach(classifier_only, letters.images[:400], steps=150)


def test_the_class_outputs_stay_identical(attached, classifier_only, unseen):
    assert torch.equal(*(qt.Adapter(m, "none")(unseen.images) for m in (attached, classifier_only)))
    assert classifier_only.rotation is None


def test_the_branch_is_learnt_and_default_adaptation_helps(attached, letters):
    assert attached.rotation_check["verdict"] == "learnt" and attached.rotation_check["error"] < 25
    assert qt.Adapter(attached, "ttt-online").method.lr == attached.lr != 1e-3
    results = qt.bench(attached, letters, "ttt-online", shifts="impulse_noise,clean", limit=400, views=4)
    shifted, clean = results["cells"][1::2]
    assert shifted["difference"] < 0 and clean["verdict"] != "worse"


def test_the_source_statistics_describe_the_pictures(model, unseen):
    one_picture = np.repeat(unseen.images[:1], 20, axis=0)
    statistics = qt.attach(model, one_picture).statistics
    x = model.preprocessing.normalise(one_picture[:1])
    stem = model.trunk.stem(x)[0].flatten(1).detach()
    expected = torch.stack([stem.mean(1), stem.square().mean(1)]).expand(10, -1, -1)
    assert_close(statistics["moments/trunk.group1.0.residual.norm1"], expected, atol=1e-4, rtol=1e-4)
    assert statistics["spectrum/energy"].sum() == pytest.approx(
        np.square(one_picture[0] / 255).sum(), rel=1e-4
    )
    assert_close(statistics["groups/shares"], model(x).softmax(1)[0].detach(), atol=1e-5, rtol=0)
    assert all(value.isfinite().all() for value in statistics.values())


def test_a_trained_branch_and_its_rate_are_kept(model, unseen):
    again = qt.attach(model, unseen.images[:30])
    assert (again.digest(), again.lr) == (model.digest(), None)


def test_the_rate_follows_the_scale_of_the_weights(attached, unseen):
    larger = attached.clone()
    with torch.no_grad():  # the same function, since a norm follows each of these
        for parameter in (p for p in larger.parameters() if p.ndim == 4):
            parameter *= 10
    rates = [measure_rate(m, list(unseen.images[:48]), Backend.choose(), 0) for m in (attached, larger)]
    assert rates[1] > 3 * rates[0]


def with_bars(images):
    images[:, :5] = images[:, -5:] = 0
    return images


def with_timestamp(images):
    images[:, 1:4, 1:12] = 255
    return images


def with_no_upright(images):
    return np.stack([np.rot90(image, turn) for image in images for turn in range(4)])


@pytest.mark.parametrize(
    ("spoil", "verdict", "cause"),
    [
        (with_bars, "trivial", "bars"),
        (with_timestamp, "trivial", "timestamp"),
        (with_no_upright, "unlearnable", "top-down"),
    ],
)
def test_useless_rotation_is_reported_and_adapters_repeat_it(classifier_only, letters, spoil, verdict, cause):
    model = qt.attach(classifier_only, spoil(letters.images[:80].copy()), steps=20)
    assert model.rotation_check["verdict"] == verdict
    with pytest.warns(UserWarning, match=cause):
        qt.Adapter(model, "ttt-online")


def test_fine_tuning_needs_labels_and_changes_the_classifier(cli, model, model_file, class_folders, tmp_path):
    with pytest.raises(qt.InputError, match="no labels"):
        qt.attach(model, sorted(class_folders.glob("*/*")), finetune=True)
    status, output, _ = cli("attach", model_file, class_folders, "--out", tmp_path / "tuned", "--finetune")
    assert status == 0 and "held-out images" in output
    assert not torch.equal(
        qt.load(tmp_path / "tuned").classifier.linear.weight, model.classifier.linear.weight
    )


def test_too_few_pictures_are_refused(model, unseen):
    with pytest.raises(qt.InputError, match="at least 16"):
        qt.attach(model, unseen.images[:5])
