import argparse
import copy
import os
import re

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.models.building import build_model
from quarterturn.models.model import MODEL_FILE
from quarterturn.models.tensor_file import TensorFile


def resnet(**shape):
    model = build_model({"family": "preact-resnet", **shape}, list("abcdefghij"), qt.Preprocessing())
    model.add_rotation_branch()
    return model


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_network_has_the_papers_size():
    model = resnet()
    assert count(model.trunk) + count(model.classifier) == 366_938
    assert (count(model.trunk), count(model.rotation)) == (88_720, 277_828)


@pytest.mark.parametrize(
    "shape", [{"depth": 8, "width": 2, "split": 1}, {"depth": 14, "norm": "batch", "split": 3}]
)
def test_a_saved_model_opens_whole(tmp_path, unseen, shape):
    model = resnet(**shape)
    model.preprocessing = qt.Preprocessing(20, (0.1, 0.2, 0.3), (1, 2, 3), resize=24, mirror=False)
    model.lr, model.statistics, model.provenance = 0.25, {"a/mean": torch.ones(2)}, {"by": "test"}
    model.save(tmp_path / "model")
    opened = qt.load(tmp_path / "model")
    assert (opened.describe(), opened.digest(), opened.provenance) == (
        model.describe(),
        model.digest(),
        {"by": "test"},
    )
    assert_close(opened.statistics, model.statistics)
    assert_close(
        qt.Adapter(opened, views=2)(unseen.images[:2]), qt.Adapter(model, views=2)(unseen.images[:2])
    )


def test_the_bundled_model_is_the_papers_network():
    model = qt.load("cifar10-resnet26")
    assert count(model) == 366_938 + 277_828
    assert model.classes[:2] == ("airplane", "automobile") and model.preprocessing == qt.Preprocessing()


def test_files_that_are_not_models_are_refused(model, model_file, tmp_path):
    header, tensors = MODEL_FILE.read(model_file)
    del header["format_version"]
    TensorFile("model", 99).write(tmp_path / "newer", header, tensors)
    MODEL_FILE.write(tmp_path / "partial", header, dict(list(tensors.items())[1:]))
    qt.Adapter(model).save(tmp_path / "state")
    (tmp_path / "cut").write_bytes(model_file.read_bytes()[:-9])
    (tmp_path / "empty").touch()
    causes = {"newer": "upgrade", "partial": "lacks", "state": "adapter state", "cut": "damaged"}
    for name, cause in (causes | {"empty": "damaged", "absent": "no model at"}).items():
        with pytest.raises(qt.InputError, match=cause):
            qt.load(tmp_path / name)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"net": Trap()}, tmp_path / "trap.pth")
    for attempt in (
        {"source": tmp_path / "trap.pth"},
        {"source": "timm:resnet10t", "weights": tmp_path / "trap.pth"},
    ):
        with pytest.raises(qt.InputError, match="could run code"):
            qt.load(**attempt)
    assert not (tmp_path / "sprung").exists()


def as_the_authors_save(model):
    def spelt(key):
        key = re.sub(r"group(\d\.\d)\.residual\.", r"layer\1.", key)
        return key.replace("norm", "bn").replace("stem", "conv1").replace("linear", "fc")

    net = {spelt(k): v for part in (model.trunk, model.classifier) for k, v in part.state_dict().items()}
    head = nn.Sequential(*model.rotation) if len(model.rotation) > 1 else model.rotation[0]
    head = {k.replace("residual.", "").replace("norm", "bn"): v for k, v in head.state_dict().items()}
    return {"net": net, "head": head, "err_cls": np.float64(0.1), "err_ssh": np.float64(0.2)}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("shape", [{"split": 1}, {"split": 2, "width": 2}, {"split": 3, "norm": "batch"}])
def test_the_authors_cifar_checkpoints_load(tmp_path, shape, zipped):
    model = resnet(depth=14, **shape)
    torch.save(as_the_authors_save(model), tmp_path / "ckpt.pth", _use_new_zipfile_serialization=zipped)
    opened = qt.load(tmp_path / "ckpt.pth")
    assert_close(opened.state_dict(), model.state_dict())
    assert opened.classes[0] == "airplane"


@pytest.mark.parametrize("recorded", [{"err_ssh": 0}, {}])
def test_a_head_that_was_never_trained_is_absent(model, tmp_path, recorded):
    for source, trained in ((resnet(depth=8, split=3), False), (model, True)):
        saved = as_the_authors_save(source)
        torch.save({"net": saved["net"], "head": saved["head"], **recorded}, tmp_path / "ckpt.pth")
        assert (qt.load(tmp_path / "ckpt.pth").rotation is not None) == trained


def test_the_authors_imagenet_checkpoint_loads(tmp_path):
    net = torchvision.models.resnet18(norm_layer=lambda channels: nn.GroupNorm(32, channels)).eval()
    head = nn.Sequential(copy.deepcopy(net.layer4), net.avgpool, nn.Flatten(), nn.Linear(512, 4))
    nn.init.normal_(head[0][0].conv1.weight)
    saved = {
        "net": {f"module.{key}": value for key, value in net.state_dict().items()},
        "head": head.state_dict(),
    }
    torch.save(
        saved | {"args": argparse.Namespace(group_norm=32), "err_ssh": np.float64(0.2)}, tmp_path / "ckpt.pth"
    )
    model, x = qt.load(tmp_path / "ckpt.pth"), torch.randn(1, 3, 64, 64)
    assert_close(model(x), net(x))
    assert_close(model.rotation(model.trunk(x)), head(nn.Sequential(*list(net.children())[:7])(x)))
    assert (model.classes[0], model.descriptions[0], model.preprocessing.resize) == (
        "n01440764",
        "tench",
        256,
    )


def test_pictures_are_resized_and_cropped_unless_they_already_fit():
    preprocessing = qt.Preprocessing(224, resize=256)
    cropped = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
    assert np.array_equal(preprocessing.fit(cropped), cropped)
    assert (preprocessing.fit(np.full((1, 500_000, 3), 9, np.uint8)) == np.full((224, 224, 3), 9)).all()
