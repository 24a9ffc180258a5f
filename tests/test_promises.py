"""The five promises, for every method."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.methods import METHODS

every_method = pytest.mark.parametrize("method", METHODS)
unbatched = pytest.mark.parametrize("method", [name for name, each in METHODS.items() if not each.batched])
pytestmark = pytest.mark.filterwarnings("ignore:the model has no BatchNorm")
few = settings(max_examples=4)
seeds = st.integers(0, 2**40)


@pytest.fixture(autouse=True)
def short_periods(monkeypatch):
    """So that six pictures are enough for auto to start and learn, and for the guard to look."""
    monkeypatch.setattr("quarterturn.adapt.corrections.watch._FEWEST", 1)
    monkeypatch.setattr("quarterturn.adapt.corrections.watch._CHANCE", 0)
    monkeypatch.setattr("quarterturn.adapt.methods.auto._FIRST_WINDOW", 2)
    monkeypatch.setattr("quarterturn.adapt.methods.auto._HARM", -99)
    monkeypatch.setattr("quarterturn.adapt.guard.PERIOD", 4)


@pytest.fixture(scope="module")
def stream(unseen):
    return qt.corrupt(unseen.images[:6], "impulse_noise")


def adapter(model, method, **options):
    # 20 views make two shards, and the high rate makes any leak between pictures visible.
    known = METHODS[method].settings()
    quick = {"views": 20, "steps": min(known.get("steps", 0), 2), "lr": 0.02, "batch_size": 2, "guard": True}
    chosen = {name: value for name, value in (quick | options).items() if name in (*known, "seed", "device")}
    return qt.Adapter(model, method, **chosen)


def same(a, b):
    assert_close(a, b, atol=1e-5, rtol=0)


@every_method
def test_the_callers_model_and_random_state_are_untouched(model, stream, method, device):
    own = model.clone().train()
    before, random_state, threads = own.digest(), torch.get_rng_state(), torch.get_num_threads()
    answers = adapter(own, method, device=device)(stream)
    assert (answers.dtype, answers.shape, answers.device.type) == (torch.float32, (6, 10), "cpu")
    assert own.digest() == before and own.training
    assert all(p.grad is None and p.requires_grad for p in own.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == threads


def test_importing_changes_nothing_global():
    program = """
import os, sys, quarterturn
assert "torch" not in sys.modules
import numba, numpy, scipy.ndimage, torch, PIL.Image
def state():
    return (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(),
            torch.is_grad_enabled(), torch.get_default_dtype(), numpy.geterr(), PIL.Image.MAX_IMAGE_PIXELS)
before = state()
assert all(callable(getattr(quarterturn, name)) for name in quarterturn.__all__)
assert state() == before and callable(quarterturn.train)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@unbatched
@few
@given(cuts=st.lists(st.integers(0, 6), max_size=3), seed=seeds)
def test_answers_do_not_depend_on_how_the_stream_is_cut(model, stream, method, cuts, seed):
    pieces = adapter(model, method, seed=seed)
    answers = torch.cat([pieces(part) for part in np.split(stream, sorted(cuts))])
    same(answers, adapter(model, method, seed=seed)(stream))


@unbatched
@few
@given(known=st.integers(1, 5))
def test_answers_do_not_depend_on_later_pictures(model, stream, method, known):
    other_future = np.concatenate([stream[:known], 255 - stream[known:]])
    same(adapter(model, method)(other_future)[:known], adapter(model, method)(stream)[:known])


@pytest.mark.parametrize("method", ["ttt", "auto-single", "memo"])
@few
@given(order=st.permutations(range(6)), seed=seeds)
def test_an_episode_does_not_depend_on_the_other_pictures(model, stream, method, order, seed):
    same(adapter(model, method, seed=seed)(stream[order]), adapter(model, method, seed=seed)(stream)[order])


@pytest.mark.parametrize("method", ["ttt", "ttt-online", "auto", "memo"])
def test_the_seed_and_the_steps_matter(model, stream, method):
    first = adapter(model, method, seed=0)(stream)
    assert (first - adapter(model, method, seed=1)(stream)).abs().max() > 1e-3
    assert (first - adapter(model, "none")(stream)).abs().max() > 1e-3


@every_method
@few
@given(stop=st.integers(0, 6), seed=seeds)
def test_resume_continues_as_if_never_stopped(model, stream, tmp_path, method, stop, seed):
    running = adapter(model, method, seed=seed)
    running(stream[:stop])
    running.save(tmp_path / "camera.state")
    resumed = qt.Adapter.resume(tmp_path / "camera.state", model)
    same(resumed(stream[stop:]), running(stream[stop:]))
    assert resumed.seen == 6
    resumed.reset()
    same(resumed(stream), adapter(model, method, seed=seed)(stream))


@every_method
def test_resume_refuses_another_model(model, stream, tmp_path, method):
    adapter(model, method).save(tmp_path / "state")
    other = adapter(model, "ttt-online")
    other(stream[:1])
    with pytest.raises(qt.InputError, match="another model"):
        qt.Adapter.resume(tmp_path / "state", other.snapshot())


@every_method
@pytest.mark.parametrize("fault", ["missing.png", np.full((32, 32, 3), np.nan), 7])
def test_bad_input_leaves_the_state_as_it_was(model, stream, monkeypatch, method, fault):
    monkeypatch.setattr("quarterturn.adapt.adapter._CHUNK", 2)  # so that steps precede the fault
    troubled, calm = adapter(model, method), adapter(model, method)
    with pytest.raises(qt.InputError):
        troubled([*stream[:3], fault])
    same(troubled(stream), calm(stream))


@pytest.mark.parametrize("method", ["ttt", "ttt-online", "auto", "tent", "roid"])
@pytest.mark.parametrize("after", [0, 1])
def test_an_interrupt_leaves_the_state_as_it_was(model, stream, method, after):
    name = "descend" if method.startswith("ttt") else "move"
    troubled, update, calls = adapter(model, method), getattr(Learner, name), iter(range(99))

    def interrupted(*arguments):
        update(*arguments)
        if next(calls) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, name, interrupted)
        troubled(stream)
    same(troubled(stream), adapter(model, method)(stream))


@pytest.mark.parametrize(
    ("method", "lr"), [*product(["ttt", "ttt-online", "auto", "memo"], [1e30, 1e38]), ("tent", 1e38)]
)
def test_no_non_finite_value_enters_the_weights(model, stream, method, lr):
    reckless = adapter(model, method, lr=lr, steps=3, optimizer="sgd")
    with pytest.warns(UserWarning, match="diverged"):
        assert reckless(stream).isfinite().all()
    assert reckless.discarded > 0
    assert all(p.isfinite().all() for p in reckless.snapshot().parameters())


@every_method
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_makes_no_difference(model, model_file, stream, tmp_path, method, mode):
    with mode():
        inside = adapter(qt.load(model_file), method)
        inside(stream)
        inside.reset()
        inside.save(tmp_path / "state")
        answers = qt.Adapter.resume(tmp_path / "state", model)(torch.from_numpy(stream))
    same(answers, adapter(model, method)(stream))
