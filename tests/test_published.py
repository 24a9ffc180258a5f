"""Each published method against steps worked out in plain PyTorch, from its description alone."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.adapt.methods.deyo import shuffle_patches
from quarterturn.adapt.methods.eata import fisher_information
from quarterturn.kernels.backend import Backend
from quarterturn.objectives.augmix import augmix_views

E0, B = 0.4 * math.log(10), 40


@pytest.fixture(params=["model", "batch_norm_model"])
def network(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def batches(unseen):
    return np.split(qt.corrupt(unseen.images[: 2 * B], "gaussian_noise", 2), 2)


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


class Plain:
    def __init__(self, model, within=("trunk", "classifier"), adam=False):
        self.model = model.clone()
        layers = [m for part in within for m in getattr(self.model, part).modules()]
        self.weights = [
            p for m in layers if isinstance(m, nn.GroupNorm | nn.BatchNorm2d) for p in m.parameters()
        ]
        # Adam magnifies the rounding of a tiny gradient.
        self.tolerance = 3e-4 if adam else 2e-5
        self.source = [p.detach().clone() for p in self.weights]
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train().momentum = 0
        self.optimizer = (
            torch.optim.Adam(self.weights, 0.01) if adam else torch.optim.SGD(self.weights, 0.01, 0.9)
        )

    def __call__(self, images):
        return self.model(torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 127.5 - 1)

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def agrees_with(self, adapter, batches, expected):
        assert_close(adapter(np.concatenate(batches)), torch.cat(expected).softmax(1), atol=2e-4, rtol=0)
        learnt = dict(adapter.snapshot().named_parameters())
        assert_close(learnt, dict(self.model.named_parameters()), atol=self.tolerance, rtol=0)
        assert max((p - s).abs().max() for p, s in zip(self.weights, self.source, strict=True)) > 3e-4


def exact(model, method, **settings):
    options = {"batch_size": B, "lr": 0.01, "optimizer": "sgd", "precision": "float32"}
    return qt.Adapter(model, method, **options | settings)


def blended(model, images, share):
    """The logits with each BatchNorm's statistics blended, written out layer by layer."""

    def normalise(layer, inputs, _):
        (x,) = inputs
        mean = share * layer.running_mean + (1 - share) * x.detach().mean((0, 2, 3))
        variance = share * layer.running_var + (1 - share) * x.detach().var((0, 2, 3))
        scaled = (x - mean[:, None, None]) / (variance[:, None, None] + layer.eps).sqrt()
        return scaled * layer.weight[:, None, None] + layer.bias[:, None, None]

    hooks = [m.register_forward_hook(normalise) for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
    logits = model(model.preprocessing.normalise(images))
    for hook in hooks:
        hook.remove()
    return logits


def test_norm(network, batches):
    adapter = qt.Adapter(network, "norm", batch_size=B)
    expected = torch.cat([blended(network.clone(), batch, 16 / (16 + B)) for batch in batches])
    assert_close(adapter(np.concatenate(batches)), expected.softmax(1), atol=1e-4, rtol=0)
    assert adapter.snapshot().digest() == network.digest()


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_tent(network, batches, optimizer):
    plain, expected = Plain(network, adam=optimizer == "adam"), []
    for batch in batches:
        expected.append(plain(batch))
        plain.step(entropy(expected[-1]).mean())
    plain.agrees_with(exact(network, "tent", optimizer=optimizer), batches, expected)


@pytest.mark.parametrize("method", ["tent", "eata", "sar"])
def test_the_answers_are_float32_whatever_the_precision(network, batches, method):
    reduced = qt.Adapter(network, method, batch_size=B, precision="bfloat16")
    assert_close(reduced(batches[0]), exact(network, method)(batches[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["tent", "eata", "sar"])
def test_the_second_pass_for_large_pictures_changes_nothing(batch_norm_model, batches, method, monkeypatch):
    def run():
        adapter = exact(batch_norm_model, method)
        return adapter(batches[0]), adapter.snapshot().state_dict()

    once = run()
    monkeypatch.setattr(qt.Preprocessing, "small", False)
    assert_close(run(), once, atol=1e-5, rtol=0)


def test_eata(network, batches):
    plain, expected, usual, beta = Plain(network), [], None, 1e4
    fisher = network.statistics["fisher"]
    for batch in batches:
        expected.append(logits := plain(batch))
        h, p = entropy(logits), logits.detach().softmax(1)
        kept = h < E0
        if usual is not None:
            kept &= F.cosine_similarity(p, usual[None]).abs() < 0.4
            assert 0 < kept.sum() < (h < E0).sum()
        usual = p[kept].mean(0)
        moved = torch.cat([w - s for w, s in zip(plain.weights, plain.source, strict=True)])
        plain.step(((E0 - h.detach()).exp() * h)[kept].mean() + beta * (fisher * moved**2).sum())
    plain.agrees_with(exact(network, "eata", beta=beta), batches, expected)


def test_fisher_information_is_the_squared_pseudo_label_gradient(network, letters):
    plain, squares = Plain(network), []
    for batch in np.split(letters.images[:128], 2):
        logits = plain(batch)
        squares.append(
            torch.cat(torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), plain.weights)) ** 2
        )
    found = fisher_information(network, list(letters.images[:128]), Backend.choose("cpu", "float32"))
    expected = sum(squares) / 2
    # As a whole: rounding at a ReLU's corner can move a single entry by a few percent.
    assert found.dist(expected) < 0.02 * expected.norm()


def test_sar(network, batches):
    plain, expected = Plain(network, ["trunk"]), []
    for batch in batches:
        expected.append(logits := plain(batch))
        kept = entropy(logits) < E0
        uphill = torch.autograd.grad(entropy(logits)[kept].mean(), plain.weights)
        offsets = [0.05 * g / torch.cat(uphill).norm() for g in uphill]
        for weight, offset in zip(plain.weights, offsets, strict=True):
            weight.data += offset
        h = entropy(plain(batch))[kept]
        plain.optimizer.zero_grad()
        h[h < E0].mean().backward()
        for weight, offset in zip(plain.weights, offsets, strict=True):
            weight.data -= offset
        plain.optimizer.step()
    plain.agrees_with(exact(network, "sar", reset_below=0), batches, expected)
    resetting = exact(network, "sar", reset_below=E0)
    resetting(batches[0])
    assert resetting.snapshot().digest() == network.digest()


def test_deyo(network, batches):
    plain, expected = Plain(network, ["trunk"]), []
    for number, batch in enumerate(batches):
        rng = np.random.default_rng([number * B, 0])
        expected.append(logits := plain(batch))
        sure = entropy(logits) < 0.5 * math.log(10)
        h, (confidence, best) = entropy(logits)[sure], logits.detach().softmax(1)[sure].max(1)
        shuffled = plain([shuffle_patches(image, rng) for image in batch[sure.numpy()]]).detach().softmax(1)
        drop = confidence - shuffled[range(len(best)), best]
        plain.step((((E0 - h.detach()).exp() + drop.exp()) * h)[drop > 0.2].mean())
    plain.agrees_with(exact(network, "deyo"), batches, expected)


def test_shuffling_moves_whole_patches():
    numbered = np.arange(16, dtype=np.uint8).reshape(4, 4, 1).repeat(8, 0).repeat(8, 1).repeat(3, 2)
    shuffled = shuffle_patches(numbered, np.random.default_rng(0))
    corners = shuffled[::8, ::8]
    assert sorted(corners[..., 0].flat) == list(range(16)) != corners[..., 0].ravel().tolist()
    assert np.array_equal(shuffled, corners.repeat(8, 0).repeat(8, 1))


def test_roid(network, batches, one_core):
    plain, expected, usual = Plain(network), [], torch.full((10,), 0.1)
    for number, batch in enumerate(batches):
        logits = plain(batch)
        p = logits.softmax(1)
        d, c = 1 - F.cosine_similarity(p.detach(), usual[None]), -entropy(logits.detach())
        d, c = ((x - x.min()) / (x.max() - x.min()) for x in (d, c))
        kept, q, mean = d >= d.mean(), p.clamp(max=0.99), p.detach().mean(0)
        rng = np.random.default_rng([number * B, 0])
        other = plain(augmix_views(batch, np.flatnonzero(kept), network.preprocessing, rng))
        ratio = -(q * (q / (1 - q) + 1e-5).log()).sum(1)[kept]
        symmetric = (
            -(p[kept] * other.log_softmax(1) + other.softmax(1) * logits[kept].log_softmax(1)).sum(1) / 2
        )
        plain.step(((3 * d * c).exp()[kept] * (ratio + symmetric)).sum() / B)
        for weight, source in zip(plain.weights, plain.source, strict=True):
            weight.data = 0.99 * weight.data + 0.01 * source
        usual, s = 0.9 * usual + 0.1 * mean, max(1 / B, 1 / 10) / mean.max()
        expected.append(logits * (mean + s) / (1 + s * 10))
    plain.agrees_with(exact(network, "roid"), batches, expected)


def test_memo(network, batches, monkeypatch):
    image = batches[0][qt.Adapter(network, "none")(batches[0]).amax(1).argmin()][None]
    views = augmix_views(image, np.zeros(32, int), network.preprocessing, np.random.default_rng(0))
    assert len(np.unique(views, axis=0)) == 32
    monkeypatch.setattr("quarterturn.adapt.methods.memo.augmix_views", lambda *_: views)
    plain = network.clone()
    before, mean = (
        blended(plain, image, 16 / 17).softmax(1),
        blended(plain, views, 16 / 17).softmax(1).mean(0),
    )
    (-(mean * mean.log()).sum()).backward()
    torch.optim.SGD(plain.parameters(), 5e-3).step()
    expected = blended(plain, image, 16 / 17).softmax(1)
    assert_close(qt.Adapter(network, "memo", precision="float32")(image), expected, atol=1e-4, rtol=0)
    assert (expected - before).abs().max() > 1e-3


@pytest.mark.parametrize("method", ["norm", "tent", "eata", "sar", "deyo", "roid"])
def test_a_batch_of_one_works(network, batches, method):
    adapter = qt.Adapter(network, method, batch_size=2)
    assert_close(adapter(batches[0][:3]).sum(1), torch.ones(3))
    assert adapter.discarded == 0


def test_defaults_follow_the_picture_size_and_the_class_count(model):
    large = qt.load(
        nn.Sequential(
            nn.Conv2d(3, 4, 3, 2),
            nn.BatchNorm2d(4),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4, 1000),
        ),
        preprocessing=qt.Preprocessing(224),
        split="1",
    )
    names = ("optimizer", "lr", "batch_size", "epsilon", "beta")
    for each, expected in ((model, ("adam", 1e-3, 200, 0.4, 1)), (large, ("sgd", 2.5e-4, 64, 0.05, 2000))):
        method = qt.Adapter(each, "eata").method
        assert tuple(getattr(method, name) for name in names) == pytest.approx(expected)
    assert qt.Adapter(large, "sar", batch_size=1).method.lr == pytest.approx(2 * 2.5e-4 / 32)
    assert qt.Adapter(large, "sar").method.reset_below == pytest.approx(0.2)
