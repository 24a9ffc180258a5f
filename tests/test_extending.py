"""The examples of a user's own task and own method."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import quarterturn as qt

TASK, METHOD = (
    runpy.run_path(Path(__file__).parents[1] / f"examples/own_{n}.py") for n in ("task", "method")
)


@pytest.fixture(scope="module")
def with_head(model, letters):
    return TASK["add_head"](model, letters.images[:20])


@pytest.mark.parametrize("method", [TASK["METHOD"], METHOD["PseudoLabel"]()], ids=["task", "method"])
def test_it_adapts_resumes_and_is_benchmarked(with_head, unseen, tmp_path, method):
    images, adapter = unseen.images[:12], qt.Adapter(with_head, method, lr=0.01, guard=True)
    adapter(images[:6])
    assert adapter.snapshot().digest() != with_head.digest()
    adapter.save(tmp_path / "state")
    assert_close(qt.Adapter.resume(tmp_path / "state", with_head, method)(images[6:]), adapter(images[6:]))
    with pytest.raises(qt.InputError, match=f"saved from the method '{method.name}'"):
        qt.Adapter.resume(tmp_path / "state", with_head)

    results = qt.bench(with_head, unseen, [method, "auto"], shifts="fog", limit=10, out=tmp_path, lr=0.002)
    assert [cell["method"] for cell in results["cells"]] == ["none", method.name, "auto"]
    assert results["methods"][method.name]["lr"] == 0.002


def test_a_tasks_own_check_and_settings_apply(model, with_head):
    assert qt.Adapter(with_head, TASK["METHOD"], views=3).method.task.views == 3
    with pytest.raises(qt.InputError, match="no channel head"):
        qt.Adapter(model, TASK["METHOD"])


def test_a_step_by_any_means_is_undone_when_the_call_fails(model, unseen):
    @dataclass(frozen=True, kw_only=True)
    class Careless(qt.Method):
        def parameters(self, network):
            return list(network.parameters())

        def step(self, learner, images, rng):
            with torch.no_grad():
                learner.network.trunk.stem.weight.mul_(2)
            return torch.ones(3)

    adapter = qt.Adapter(model, Careless(name="careless"))
    with pytest.raises(qt.InputError, match=r"shape \(images, classes\)"):
        adapter(unseen.images[:2])
    assert adapter.snapshot().digest() == model.digest()
