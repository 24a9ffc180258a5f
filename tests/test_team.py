"""Training under torchrun. Run as a script, this file is what each process does."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.data.characters import render_characters
from quarterturn.train import joint

SMALL = {"depth": 8, "epochs": 1, "batch_size": 24, "precision": "float32"}


def train_each(folder):
    # Unequal shares, and a last batch that leaves the second process nothing.
    data, others = render_characters(52, seed=0), render_characters(9, seed=1)
    qt.train(data, folder / "paper", recipe="paper", lr=0.02, unlabelled=others, **SMALL)
    qt.train(data, folder / "alp", recipe="alp", optimizer="sgd", **SMALL)
    plain = qt.train(data, folder / "classifier", recipe="classifier", **SMALL)
    qt.attach(plain, data, steps=2, out=folder / "attached", precision="float32")


def interrupt_and_resume(folder):
    step, joint._CHECKPOINT_SECONDS, taken = joint.JointTraining.step, 0, []

    def stops_once(self, number, losses):
        taken.append(number)
        if taken == [0, 1, 2]:
            raise InterruptedError
        return step(self, number, losses)

    joint.JointTraining.step = stops_once
    arguments = render_characters(52, seed=0), folder / "resumed"
    with pytest.raises(InterruptedError):
        qt.train(*arguments, recipe="classifier", **SMALL)
    qt.train(*arguments, recipe="classifier", **SMALL)
    assert taken == [0, 1, 2, 2]


def test_two_processes_match_one_at_the_same_global_batch(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([sys.executable, *launch, __file__, two], check=True, timeout=600)
    train_each(one)
    for file in one.iterdir():
        assert_close(qt.load(two / file.name).state_dict(), qt.load(file).state_dict(), atol=2e-4, rtol=0)
    assert qt.load(two / "resumed").digest() == qt.load(two / "classifier").digest()
    assert len(list(two.iterdir())) == 5


if __name__ == "__main__":
    train_each(Path(sys.argv[1]))
    interrupt_and_resume(Path(sys.argv[1]))
