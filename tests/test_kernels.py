"""Each fast path against the plain one."""

import copy
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.methods import METHODS
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.group_norm import FastGroupNorm, speed_up
from quarterturn.kernels.workers import spread
from quarterturn.objectives.views import draw_views


def fast_copy(norm, relu=True):
    twin = copy.copy(norm)
    speed_up(twin, relu)
    return twin


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 3e-2)])
@settings(max_examples=40)
@given(
    images=st.integers(1, 3),
    groups=st.integers(1, 8),
    members=st.sampled_from([1, 2, 3, 40]),
    height=st.integers(1, 9),
    width=st.integers(3, 17),
    relu=st.booleans(),
)
def test_fused_norm_matches_pytorch(dtype, tolerance, images, groups, members, height, width, relu):
    torch.manual_seed(0)
    norm = nn.GroupNorm(groups, groups * members)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x = (2 * torch.randn(images, groups * members, height, width) + 1).to(dtype).requires_grad_()
    upstream = torch.randn_like(x)
    fused, plain = fast_copy(norm, relu)(x), (F.relu if relu else torch.clone)(norm(x.float()))
    assert_close(fused.float(), plain, atol=tolerance, rtol=tolerance)
    inputs = [x, norm.weight, norm.bias]
    gradients = (
        torch.autograd.grad(fused, inputs, upstream),
        torch.autograd.grad(plain, inputs, upstream.float()),
    )
    assert_close(*gradients, atol=tolerance, rtol=tolerance)


def test_fused_norm_is_accurate_on_a_nearly_flat_picture_and_keeps_nan():
    torch.manual_seed(0)
    norm, x = nn.GroupNorm(2, 4), 100 + 0.05 * torch.randn(2, 4, 32, 32)
    exact = F.relu(F.group_norm(x.double(), 2)).float()
    assert_close(fast_copy(norm)(x), exact, atol=1e-3, rtol=0)
    x[0, 0, 0, 0] = torch.nan
    assert fast_copy(norm)(x)[0, :2].isnan().all()


def test_a_norm_with_no_known_relu_after_it_is_replaced_alone():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.ReLU(), nn.GroupNorm(1, 4))
    backend, x = Backend.choose(), torch.randn(2, 4, 5, 5)
    fast = backend.prepare(plain)
    assert [type(layer) for layer in fast] == [FastGroupNorm, nn.Tanh, nn.ReLU, FastGroupNorm]
    with backend.predicting():
        assert_close(fast(x), plain(x))


def test_preparing_keeps_a_norms_hooks_attributes_and_layout():
    torch.manual_seed(0)
    hooked, shared = nn.GroupNorm(2, 4), nn.GroupNorm(1, 4)
    hooked.register_forward_hook(
        lambda layer, _, output: output.view(2, -1).view_as(output) + 1 / layer.num_groups
    )
    plain, x = nn.Sequential(hooked, nn.ReLU(), shared, nn.ReLU(), shared), torch.randn(2, 4, 5, 5)
    assert_close(Backend.choose().prepare(plain)(x), plain(x))


def test_prepare_fuses_every_norm_and_keeps_the_names(model):
    fast = Backend.choose().prepare(model)
    assert not any(type(layer) in (nn.GroupNorm, nn.ReLU) for layer in fast.modules())
    assert list(fast.state_dict()) == list(model.state_dict())


def test_bfloat16_gradients_point_the_same_way(model, unseen):
    method = METHODS["ttt-online"]
    image = qt.corrupt(unseen.images[:1], "impulse_noise")[0]
    views = method.task.draw(model, image, np.random.default_rng(0))
    learners = (Learner(model, method, Backend.choose("cpu", p)) for p in ("float32", "bfloat16"))
    exact, reduced = (torch.cat([g.flatten() for g in method.gradients(each, *views)]) for each in learners)
    assert not torch.equal(exact, reduced)
    assert F.cosine_similarity(exact, reduced, dim=0) > 0.99


@given(seed=st.integers(0, 1000), mirror=st.booleans())
def test_batched_views_are_a_crop_then_a_flip_then_a_turn(seed, mirror):
    rng = np.random.default_rng(seed)
    images, owners, turns = (
        rng.integers(1, 256, (2, 32, 32, 3), np.uint8),
        *rng.integers([[2], [4]], size=(2, 6)),
    )
    views = draw_views(images, owners, turns, qt.Preprocessing(mirror=mirror), rng)
    for view, owner, turn in zip(views, owners, turns, strict=True):
        upright = torch.from_numpy(view).rot90(-int(turn), (0, 1)).numpy()
        padded = np.pad(images[owner], ((4, 4), (4, 4), (0, 0)))
        crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
        assert any((upright == crop).all() or (mirror and (upright == crop[:, ::-1]).all()) for crop in crops)


def test_resized_views_are_square_without_bars_and_turn_anticlockwise():
    brighter_downward = np.broadcast_to(
        np.linspace(50, 250, 90).astype(np.uint8)[:, None, None], (90, 300, 3)
    )
    turns = np.arange(12) % 4
    views = draw_views([brighter_downward], 0 * turns, turns, qt.Preprocessing(72), np.random.default_rng(0))
    assert views.shape == (12, 72, 72, 3) and views.min() >= 50
    for view, turn in zip(views, turns, strict=True):
        upright = np.rot90(view, -turn)
        assert upright[0].mean() < upright[-1].mean() - 10


def test_spread_keeps_order_when_nested_and_its_workers_use_one_thread():
    assert spread(lambda a: spread(lambda b: a * b, range(5)), range(7)) == [
        [a * b for b in range(5)] for a in range(7)
    ]
    assert set(spread(lambda _: torch.get_num_threads(), range(8))) == {1}


def test_a_failure_stops_long_items_even_when_they_come_first():
    if torch.get_num_threads() < 2:
        pytest.skip("needs two cores")
    failed, running = threading.Event(), set()

    def work(item):
        if item == 1:
            raise KeyError
        running.add(item)
        told = failed.wait(20)
        time.sleep(0.05)
        running.discard(item if told else None)

    with pytest.raises(KeyError):
        spread(work, range(2), failed)
    assert not running


def test_nested_work_is_not_kept_alive_while_every_worker_is_busy():
    cores = torch.get_num_threads()
    everyone = threading.Barrier(cores)

    def long_item(_):
        everyone.wait()
        views = [np.zeros(1), np.zeros(1)]
        spread(len, views)
        kept = weakref.ref(views.pop())
        freed = kept() is None
        everyone.wait()
        return freed

    assert all(spread(long_item, range(cores)))


@pytest.mark.parametrize("shape", [(2, 40, 512), (80, 512), (1, 512)])
def test_fast_linear_layers_match_pytorch(shape):
    plain, x = nn.Sequential(nn.Linear(512, 600), nn.Linear(600, 512, bias=False)), torch.randn(shape[::-1])
    backend, x = Backend.choose(), x.permute(*reversed(range(x.ndim)))
    fast = backend.prepare(plain)
    with backend.predicting():
        assert_close(fast(x), plain(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2, "groups": 2}, {"dilation": 2, "bias": False}]
)
def test_a_convolution_of_one_picture_matches_pytorch(options):
    plain, backend, x = nn.Conv2d(4, 6, 3, **options), Backend.choose(), torch.randn(1, 4, 9, 9)
    fast = backend.prepare(plain)
    with backend.predicting():
        assert_close(fast(x), plain(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(32, 64, 3, stride=2, padding=1), (4, 32, 17, 17)),
        (lambda: nn.Conv2d(32, 64, 3, padding=2, dilation=2, groups=2), (8, 32, 16, 16)),
        (lambda: nn.Linear(256, 512), (4, 40, 256)),
    ],
)
def test_a_frozen_layer_answers_in_float32_and_passes_its_gradient_in_bfloat16(make, shape):
    torch.manual_seed(0)
    plain, x = make().requires_grad_(False), torch.randn(shape, requires_grad=True)
    expected, found = plain(x), Backend.choose("cpu", "bfloat16").prepare(plain)(x)
    assert_close(found, expected, atol=1e-5, rtol=0)
    upstream = torch.randn_like(expected)
    (exact,), (reduced,) = (torch.autograd.grad(each, x, upstream) for each in (expected, found))
    assert 1e-4 < reduced.dist(exact) / exact.norm() < 1e-2
