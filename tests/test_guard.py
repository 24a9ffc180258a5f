from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.adapt.guard import PERIOD


@dataclass(frozen=True, kw_only=True)
class Saboteur(qt.Method):
    """Learns a trifle, and from picture `start` on does one kind of harm to the last layer."""

    name: str = "saboteur"
    harm: str = "collapse"
    start: int = 0

    def parameters(self, network):
        return list(network.parameters())

    def step(self, learner, images, rng):
        learner.memory["seen"] = learner.memory.get("seen", torch.tensor(0)) + 1
        last = learner.network.classifier.linear
        with torch.no_grad():
            last.bias += 1e-4
            if learner.memory["seen"] > self.start and self.harm == "collapse":
                last.weight.zero_()
            elif learner.memory["seen"] > self.start:
                last.weight *= 1.2
        return learner.predict(images)


@pytest.fixture(autouse=True)
def only_gross_drift_counts(monkeypatch):
    monkeypatch.setattr("quarterturn.adapt.guard._DRIFT", 2)


@pytest.mark.parametrize("harm", ["collapse", "runaway drift"])
def test_it_notices_the_harm_resets_and_says_why(model, unseen, harm):
    guarded, bare = (qt.Adapter(model, Saboteur(harm=harm), guard=guard) for guard in (True, False))
    for adapter in (guarded, bare):
        adapter(unseen.images[:PERIOD])
    (event,) = guarded.status.events
    assert (event.image, event.action) == (PERIOD, "reset") and event.reason.startswith(harm)
    assert guarded.snapshot().digest() == model.digest() != bare.snapshot().digest()
    assert bare.status.alarms == 0


def test_it_first_rolls_back_and_then_resets_also_across_a_resume(model, letters, tmp_path, monkeypatch):
    monkeypatch.setattr("quarterturn.adapt.guard._QUIET_CHECKS", 2)
    method = Saboteur(start=2 * PERIOD, guard=True)
    adapter = qt.Adapter(model, method)
    adapter(letters.images[: 2 * PERIOD])
    sound = adapter.snapshot().digest()
    adapter(letters.images[:5])
    adapter.save(tmp_path / "state")
    adapter = qt.Adapter.resume(tmp_path / "state", model, method)
    adapter(letters.images[5:PERIOD])
    assert adapter.snapshot().digest() == sound != model.digest()
    adapter(letters.images[:PERIOD])
    assert [event.action for event in adapter.status.events] == ["rolled back", "reset"]


def test_a_run_of_one_class_is_no_collapse(model, letters):
    adapter = qt.Adapter(model, Saboteur(start=999, guard=True))
    adapter(letters.images[letters.labels == 3][: 2 * PERIOD])
    assert adapter.status.alarms == 0


def test_it_saves_tent_from_collapse(model, letters):
    images, labels = qt.corrupt(letters.images[:640], "gaussian_noise"), letters.labels[:640]
    guarded, bare = (qt.Adapter(model, "tent", batch_size=16, lr=0.15, guard=g) for g in (True, False))
    right = [np.mean(adapter(images).argmax(1).numpy() == labels) for adapter in (guarded, bare)]
    assert guarded.status.alarms > 0 and right[0] > 1.5 * right[1]


def test_a_quiet_guard_changes_nothing(model, unseen):
    answers = [qt.Adapter(model, "ttt-online", views=2, guard=g)(unseen.images[:40]) for g in (True, False)]
    assert_close(*answers, atol=0, rtol=0)


def test_an_episodic_method_takes_no_guard(model):
    with pytest.raises(qt.InputError, match="no setting 'guard'"):
        qt.Adapter(model, "ttt", guard=True)
