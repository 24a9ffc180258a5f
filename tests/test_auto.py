from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.data.characters import render_characters
from quarterturn.kernels.backend import Backend
from quarterturn.objectives.alignment import moments
from quarterturn.train.source_statistics import source_statistics


@pytest.fixture(params=["model", "batch_norm_model"])
def network(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def fresh():
    return render_characters(300, seed=2)


@pytest.fixture(scope="module")
def speckled(fresh):
    return qt.corrupt(fresh.images, "impulse_noise")


def error(answers, labels):
    return np.mean(answers.argmax(1).numpy() != labels)


def test_auto_is_the_default_and_guarded(model):
    method = qt.Adapter(model).method
    assert (method.name, method.guard) == ("auto", True)


@pytest.mark.parametrize("method", ["auto", "auto-single"])
def test_it_recovers_accuracy(network, fresh, speckled, method):
    adapted, plain = (
        error(qt.Adapter(network, m)(speckled[:100]), fresh.labels[:100]) for m in (method, "none")
    )
    assert adapted < plain - 0.05


def test_the_network_adapts_without_any_correction_of_the_pictures(network, fresh, speckled):
    adapter = qt.Adapter(network, repair=False, filter=False, rotate=False, second_look=False)
    adapter(speckled)
    after, before = (qt.Adapter(m, "none")(speckled) for m in (adapter.snapshot(), network))
    assert error(after, fresh.labels) < error(before, fresh.labels) - 0.03


@pytest.mark.parametrize("order", ["shuffled", "sorted", "one class", "bursts"])
def test_clean_pictures_get_the_models_own_answers(model, fresh, order):
    places = {
        "shuffled": np.arange(200),
        "sorted": np.argsort(fresh.labels),
        "one class": np.flatnonzero(fresh.labels == 4),
        "bursts": np.arange(10).repeat(20),
    }
    adapter, images = qt.Adapter(model), fresh.images[places[order]]
    same = (adapter(images) - qt.Adapter(model, "none")(images)).abs().amax(1) < 1e-5
    assert same.float().mean() > 0.85
    assert adapter.status.activity == "watching" and adapter.snapshot().digest() == model.digest()


def test_a_shift_that_costs_no_confidence_is_left_alone(model, fresh):
    mild, untroubled = qt.corrupt(fresh.images[:120], "contrast", 1), model.clone()
    untroubled.statistics["confidence"] = torch.tensor([0.1, 0.1])
    troubled = model.clone()
    troubled.statistics["confidence"] = torch.tensor([1.0, 0.01])
    for each, activity in ((untroubled, "watching"), (troubled, "adapting")):
        adapter = qt.Adapter(each)
        own = torch.allclose(adapter(mild)[60:], qt.Adapter(model, "none")(mild[60:]), atol=1e-5)
        assert (
            adapter.status.activity == activity and adapter.status.shift > 1 and own == (each is untroubled)
        )


def test_it_follows_a_shift_that_comes_and_goes(network, fresh, speckled):
    adapter = qt.Adapter(network)
    adapter(fresh.images[:40])
    before = adapter.status
    adapter(speckled[40:100])
    during = adapter.status
    assert (before.activity, during.activity) == ("watching", "adapting") and during.shift > before.shift + 2
    assert adapter.snapshot().digest() != network.digest()
    adapter(fresh.images[100:130])
    assert adapter.status.activity == "watching" and adapter.snapshot().digest() == network.digest()


@pytest.mark.parametrize("kind", ["black", "white", "noise"])
def test_a_run_of_empty_frames_leaves_no_trace(network, fresh, kind):
    low, high = {"black": (0, 1), "white": (255, 256), "noise": (0, 256)}[kind]
    adapter = qt.Adapter(network)
    assert adapter(np.random.default_rng(0).integers(low, high, (80, 32, 32, 3), np.uint8)).isfinite().all()
    adapter(fresh.images[:12])
    assert adapter.snapshot().digest() == network.digest()
    assert_close(adapter(fresh.images[12:40]), qt.Adapter(network)(fresh.images[12:40]), atol=1e-5, rtol=0)


@settings(max_examples=3)
@given(cuts=st.lists(st.integers(1, 99), min_size=2, max_size=4))
def test_a_changing_stream_may_be_cut_and_resumed_anywhere(network, fresh, speckled, tmp_path, cuts):
    stream = np.concatenate([speckled[:50], qt.corrupt(fresh.images[50:100], "contrast")])
    adapter, answers = qt.Adapter(network), []
    for part in np.split(stream, sorted(cuts)):
        answers.append(adapter(part))
        adapter.save(tmp_path / "state")
        adapter = qt.Adapter.resume(tmp_path / "state", network)
    assert_close(torch.cat(answers), qt.Adapter(network)(stream), atol=1e-5, rtol=0)


def test_the_caller_may_reuse_one_array_for_every_frame(model, speckled):
    adapter, frame, answers = qt.Adapter(model, repair=False), np.empty_like(speckled[0]), []
    for image in speckled[:40]:
        frame[:] = image
        answers.append(adapter(frame))
    expected = qt.Adapter(model, repair=False)(speckled[:40])
    assert_close(torch.cat(answers), expected, atol=1e-5, rtol=0)
    refilled = (np.copyto(frame, image) or frame for image in speckled[:40])
    assert_close(qt.Adapter(model, repair=False)(refilled), expected, atol=1e-5, rtol=0)


def test_statistics_never_outlive_what_they_were_measured_through(model, letters, tmp_path):
    assert not qt.load(model, preprocessing=replace(model.preprocessing, size=40)).statistics
    assert qt.load(model, preprocessing=replace(model.preprocessing, mirror=True)).statistics
    qt.Adapter(model).save(tmp_path / "state")
    with pytest.raises(qt.InputError, match="another model"):
        qt.Adapter.resume(tmp_path / "state", qt.attach(model, letters.images[:20]))


def test_one_changed_bit_in_a_state_is_noticed(model, speckled, tmp_path):
    adapter = qt.Adapter(model)
    adapter(speckled[:20])
    adapter.save(tmp_path / "state")
    content = bytearray((tmp_path / "state").read_bytes())
    content[-100] ^= 1
    (tmp_path / "state").write_bytes(content)
    with pytest.raises(qt.InputError, match="damaged"):
        qt.Adapter.resume(tmp_path / "state", model)


def test_a_transformer_may_put_the_pictures_on_its_second_axis(letters):
    class TokensFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Conv2d(3, 8, 6, 6), nn.LayerNorm(8), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.norm(self.embed(x).flatten(2).permute(2, 0, 1)).mean(0))

    model, images = (
        qt.load(TokensFirst(), preprocessing=qt.Preprocessing(32), split="embed"),
        letters.images[:20],
    )
    statistics = source_statistics(model, list(images), Backend.choose())
    (by_group,) = (value for name, value in statistics.items() if name.startswith("moments/"))
    expected = model.trunk(model.preprocessing.normalise(images)).mean((0, 2, 3))
    assert_close(statistics["groups/shares"] @ by_group[:, 0], expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("method", ["auto", "auto-single"])
def test_it_uses_what_the_model_has_and_says_what_attach_would_add(model, classifier_only, speckled, method):
    with_branch = model.clone()
    with_branch.statistics = {}
    plain = qt.Adapter(model, "none")(speckled[:20])
    for each, adapts in ((classifier_only, False), (with_branch, True)):
        with pytest.warns(UserWarning, match="quarterturn attach"):
            adapter = qt.Adapter(each, method)
        assert ((adapter(speckled[:20]) - plain).abs().max() > 1e-4) == adapts
        assert "no source statistics" in adapter.status.advice
    assert qt.Adapter(model, method).status.advice is None


def test_mirroring_is_judged_from_the_source_pictures():
    rng = np.random.default_rng(0)
    ramps = np.linspace(40, 215, 32)[None, :, None] * np.ones((32, 1, 3))
    sideways = np.stack([ramps, ramps[:, ::-1]] * 20) + rng.normal(0, 5, (40, 32, 32, 3))
    for images, pattern, safe in (
        (sideways, ramps, False),
        (sideways.swapaxes(1, 2), ramps.swapaxes(0, 1), True),
    ):
        network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Flatten(), nn.Linear(3072, 2, bias=False))
        template = torch.tensor(pattern - pattern.mean()).permute(2, 0, 1).flatten() / 5000
        with torch.no_grad():
            nn.init.dirac_(network[0].weight), network[0].bias.zero_()
            network[2].weight.copy_(torch.stack([template, -template]))
        model = qt.load(network, preprocessing=qt.Preprocessing(32), split="0")
        pixels = np.ascontiguousarray(images, np.uint8)
        model.statistics = source_statistics(model, list(pixels), Backend.choose())
        assert bool(model.statistics["mirror"]) == safe
        # Faint pictures leave it in doubt, so that it takes a second look.
        faint = (127 + (pixels - 127.0) / 40).astype(np.uint8)
        answers = qt.Adapter(model, "auto-single", repair=False)(faint)
        assert_close(answers, qt.Adapter(model, "none")(faint), atol=0.03, rtol=0)


def test_many_classes_are_grouped_and_large_pictures_work(letters):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 5, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.BatchNorm2d(8)
    network = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 40)
    )
    model = qt.load(network, preprocessing=replace(qt.Preprocessing(), size=75), split="2")
    images = np.stack([model.preprocessing.fit(image) for image in letters.images[:150]])
    with torch.no_grad():  # so that its answers vary, though it was never trained
        model.train()(model.preprocessing.normalise(images))
        [*model.parameters()][-1] -= model.eval()(model.preprocessing.normalise(images)).mean(0)
    model.statistics = source_statistics(model, list(images), Backend.choose())
    assert len(model.statistics["groups/of_class"]) == 40 and 1 < len(model.statistics["groups/shares"]) <= 3
    adapter = qt.Adapter(model)
    assert_close(adapter(qt.corrupt(images[:30], "gaussian_noise")).sum(1), torch.ones(30))
    assert adapter.status.activity == "adapting" and adapter.snapshot().digest() != model.digest()


def test_fast_moments_match_autograd():
    x, weights = torch.randn(5, 7, 3, requires_grad=True), torch.randn(2, 3)
    plain = torch.stack([x.mean((0, 1)), x.square().mean((0, 1))])
    assert_close(moments(x), plain)
    assert_close(*(torch.autograd.grad((m * weights).sum(), x) for m in (moments(x), plain)))


@pytest.mark.parametrize("method", ["auto", "none", "ttt-online"])
def test_answers_marked_as_the_models_own_are(network, fresh, speckled, method):
    images = np.concatenate([fresh.images[:20], speckled[20:50], fresh.images[50:70]])
    answers, own = qt.Adapter(network, method, **({"views": 1} if method == "ttt-online" else {})).answer(
        images
    )
    assert_close(answers[own], qt.Adapter(network, "none")(images)[own], atol=1e-5, rtol=0)
    assert {"auto": 20 < sum(own) < 45, "none": all(own), "ttt-online": not any(own)}[method]
