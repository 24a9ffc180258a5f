import json
import os
import shutil
import signal
import socket
from dataclasses import dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import quarterturn as qt


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        # Loopback only, and no reports to Ray's makers.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, object_store_memory=100_000_000, include_dashboard=False)
            yield cluster.address
        finally:
            cluster.shutdown()


def records(folder):
    cells = json.loads((folder / "results.json").read_text())["cells"]
    return {cell["records"]: load_file(folder / cell["records"]) for cell in cells}


def test_two_nodes_give_the_local_predictions_though_a_worker_dies(
    address, model, class_folders, monkeypatch
):
    monkeypatch.chdir(folder := class_folders.parent)
    mark, caller = folder / "killed", os.getpid()

    @dataclass(frozen=True, kw_only=True)
    class Dies(qt.TTT):
        def step(self, learner, images, rng):
            if os.getpid() != caller and not learner.has_weights_of(learner.origin) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return qt.TTT.step(self, learner, images, rng)

    for name, cluster in (("here", None), ("there", address)):
        options = {"shifts": "impulse_noise,fog", "views": 4, "cluster": cluster, "out": name}
        qt.bench(model, "pictures", ["auto", Dies(name="dies")], **options)
    here, there = records(folder / "here"), records(folder / "there")
    assert mark.exists() and list(here) == list(there) and len(here) == 6
    for name, own in here.items():
        assert np.array_equal(own["prediction"], there[name]["prediction"])
        assert np.allclose(own["confidence"], there[name]["confidence"], atol=1e-4)


def test_mistakes_are_one_line(address, cli, model_file, class_folders, tmp_path):
    for file in class_folders.rglob("*.png"):
        file.write_bytes(b"")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for options, cause in (
            ([f"127.0.0.1:{closed.getsockname()[1]}"], "no Ray cluster"),
            (["head"], "no port"),
            ([address, "--device", "cuda"], "must be cpu"),
            ([address], "on a worker: none of the chosen images"),
        ):
            arguments = model_file, class_folders, "--shifts", "fog", "--out", tmp_path / "out"
            status, _, error = cli("bench", *arguments, "--cluster", *options)
            assert status == 2 and cause in error.splitlines()[-1]


def test_a_worker_with_other_files_saves_no_result(address, model, class_folders, tmp_path, monkeypatch):
    elsewhere = shutil.copytree(class_folders, tmp_path / "elsewhere")
    next(elsewhere.rglob("*.png")).unlink()
    monkeypatch.setattr(
        qt.ImageSet,
        "anchored",
        lambda data: replace(
            data, images=[elsewhere / path.relative_to(class_folders) for path in data.images]
        ),
    )
    with pytest.raises(qt.InputError, match="missing or differ"):
        qt.bench(model, class_folders, "none", shifts="fog", cluster=address, out=tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.safetensors"))
