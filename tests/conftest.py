import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import quarterturn as qt
from quarterturn.cli.main import run
from quarterturn.data.characters import render_characters

settings.register_profile(
    "quick",
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def data_root(tmp_path_factory):
    """A data folder of our own, with stand-ins for the frost photographs, so that nothing is downloaded."""
    root = tmp_path_factory.mktemp("data")
    (root / "frost").mkdir()
    rng = np.random.default_rng(0)
    for name in ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg"):
        Image.fromarray(rng.integers(100, 256, (240, 300, 3), np.uint8)).save(root / "frost" / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "QUARTERTURN_DATA", str(root))
        yield root


@pytest.fixture(scope="session")
def letters():
    return render_characters(1500, seed=0)


@pytest.fixture(scope="session")
def unseen():
    return render_characters(120, seed=1)


@contextmanager
def on_one_core():
    """Rounding depends on the core count, and training or a ReLU near zero magnifies it."""
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(cores)


train_on_one_core = on_one_core()(qt.train)


@pytest.fixture
def one_core():
    with on_one_core():
        yield


@pytest.fixture(scope="session")
def model(letters):
    """A small network, trained for a few seconds. Tests must not change it."""
    return train_on_one_core(letters, depth=8, mirror=False, epochs=7, batch_size=32, lr=0.05, filter_norm=1)


@pytest.fixture(scope="session")
def batch_norm_model(letters):
    return train_on_one_core(
        letters, depth=8, norm="batch", mirror=False, epochs=5, batch_size=32, lr=0.05, filter_norm=1
    )


@pytest.fixture(scope="session")
def classifier_only(model):
    plain = model.clone()
    plain.rotation, plain.statistics = None, {}
    return plain


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "letters.safetensors"
    model.save(path)
    return path


@pytest.fixture
def class_folders(unseen, tmp_path):
    for index in range(24):
        folder = tmp_path / "pictures" / unseen.classes[unseen.labels[index]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(unseen.images[index]).save(folder / f"{index}.png")
    return tmp_path / "pictures"


@pytest.fixture
def cli(capsys):
    """Run a command; give its exit status, standard output and standard error."""

    def invoke(*arguments):
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return invoke


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS")),
    ]
)
def device(request):
    return request.param
