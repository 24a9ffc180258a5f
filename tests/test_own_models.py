"""timm, torchvision and the user's own networks."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.kernels.backend import Backend
from quarterturn.train.source_statistics import source_statistics

PHOTO = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)).resize(
        (333, 251)
    )
)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8)
        self.second, self.third = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2)
        self.out = nn.Linear(16, 3)

    def forward(self, x):
        assert x.shape[1] == 3
        x = F.relu(self.norm(self.first(x)))
        x = F.adaptive_avg_pool2d(self.third(x + self.second(x)).relu(), 1).squeeze()
        return self.out(F.dropout(x, 0.5, self.training))


@pytest.mark.parametrize(
    ("source", "split"),
    [
        ("timm:resnet10t", "layer3"),
        ("timm:convnext_atto", "stages.2"),
        ("timm:test_efficientnet", "blocks.3"),
        ("timm:mobilenetv3_small_050", "blocks.3"),
        ("timm:test_vit", "blocks.3"),
        ("torchvision:resnet18", "layer3"),
        ("torchvision:efficientnet_b0", "features.5"),
        ("torchvision:mobilenet_v3_small", "features.8"),
    ],
)
def test_each_family_splits_keeps_its_outputs_adapts_and_reloads(tmp_path, source, split):
    library, name = source.split(":")
    torch.manual_seed(0)
    if library == "timm":
        network = timm.create_model(name, num_classes=3, drop_rate=0.5)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    else:
        network = torchvision.models.get_model(name, num_classes=3)
        transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    inputs = transform(Image.fromarray(PHOTO))[None]
    with torch.no_grad():
        for layer in network.modules():  # BatchNorm takes real statistics, or the outputs would be constant
            layer.momentum = 1.0
        network(torch.cat([inputs, inputs.flip(1)]))
        expected = network.eval()(inputs).softmax(1)
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in network.state_dict().items()}}, tmp_path / "mine.pth"
    )
    (tmp_path / "names.txt").write_bytes("cat\r\ndog\r\nfox\r\n".encode("utf-8-sig"))

    model = qt.load(source, weights=tmp_path / "mine.pth", classes=tmp_path / "names.txt")
    assert (model.architecture["split"], model.classes) == (split, ("cat", "dog", "fox"))
    model.add_rotation_branch()
    model.save(tmp_path / "model")
    model = qt.load(tmp_path / "model")
    assert_close(qt.Adapter(model, "none")(PHOTO), expected, atol=1e-4, rtol=0)
    assert_close(qt.Adapter(model, "ttt", lr=0, steps=1, views=1)(PHOTO), expected, atol=1e-4, rtol=0)
    adapter = qt.Adapter(model, "ttt-online", lr=1e-4, views=2)
    assert adapter(PHOTO).isfinite().all() and adapter.discarded == 0
    assert not torch.equal(*(next(m.trunk.parameters()) for m in (adapter.snapshot(), model)))
    if library == "timm":
        photos = [model.preprocessing.fit(PHOTO // shade) for shade in range(1, 10)]
        model.statistics = source_statistics(model, photos[:2], Backend.choose())
        for method, settings in (
            ("auto", {"gate": False, "rotate": False}),
            ("roid", {}),
            ("memo", {"views": 2}),
        ):
            adapter = qt.Adapter(model, method, **settings)
            assert (
                adapter(photos if method == "auto" else photos[:2]).isfinite().all() and not adapter.discarded
            )


def test_safetensors_weights_load_and_the_wrong_network_is_named(tmp_path):
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), tmp_path / "w.safetensors")
    assert qt.load("timm:test_vit", weights=tmp_path / "w.safetensors").descriptions[1] == "goldfish"
    with pytest.raises(qt.InputError, match="does not fit the network: it lacks conv1"):
        qt.load("timm:resnet10t", weights=tmp_path / "w.safetensors")
    with pytest.raises(qt.InputError, match="1000 outputs, but 2 class names"):
        qt.load("timm:test_vit", weights=tmp_path / "w.safetensors", classes=["a", "b"])


@pytest.mark.parametrize("source", ["timm:nothing", "timm:local-dir:.", "torchvision:nothing", "resnet50"])
def test_a_name_must_state_a_source_that_has_it(source):
    with pytest.raises(qt.InputError, match=r"has no|timm:NAME"):
        qt.load(source)


def test_an_own_network_attaches_saves_and_reloads(unseen, tmp_path):
    network, preprocessing = Own(), qt.Preprocessing(32, (0.4,) * 3, (0.2,) * 3)
    before = {key: value.clone() for key, value in network.state_dict().items()}
    model = qt.attach(network, unseen.images[:20], preprocessing=preprocessing, steps=2)
    assert network.training and model.architecture["split"] == "norm"
    assert_close(network.state_dict(), before)

    model.save(tmp_path / "own")
    with pytest.raises(qt.InputError, match=r"network=Own\(\.\.\.\)"):
        qt.load(tmp_path / "own")
    opened = qt.load(tmp_path / "own", network=Own())
    expected = network.eval()((torch.from_numpy(unseen.images[:3]).permute(0, 3, 1, 2) / 255 - 0.4) / 0.2)
    assert_close(qt.Adapter(opened, "none")(unseen.images[:3]), expected.softmax(1))
    assert opened.digest() == model.digest()
    assert qt.Adapter(opened, views=1)(unseen.images[0]).shape == (1, 3)


@pytest.mark.parametrize(
    ("network", "options", "cause"),
    [
        (Own(), {"preprocessing": None}, "state how"),
        (Own(), {"split": "second"}, "choose from first, norm, third"),  # the shortcut passes it by
        (nn.Sequential(Own(), nn.Softmax(1)), {}, "softmax"),
        (nn.Linear(5, 3), {}, "fails on inputs"),
    ],
)
def test_an_unusable_network_is_refused_with_the_cause(network, options, cause):
    with pytest.raises(qt.InputError, match=cause):
        qt.load(network, **{"preprocessing": qt.Preprocessing(), **options})


def test_a_group_norm_over_plain_features_works(unseen):
    network = nn.Sequential(Own(), nn.Linear(3, 8), nn.GroupNorm(2, 8), nn.ReLU(), nn.Linear(8, 5))
    model = qt.load(network, preprocessing=qt.Preprocessing())
    expected = model(model.preprocessing.normalise(unseen.images[:40])).softmax(1)
    assert_close(qt.Adapter(model, "none")(unseen.images[:40]), expected)


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 2)
        self.linear = nn.Linear(8 * 7 * 7, 10)

    def forward(self, x):
        x = self.second(self.norm(self.first(x)).relu())
        return self.linear(x.view(x.size(0), -1))


@pytest.mark.filterwarnings("ignore:rotation is")
def test_a_network_that_flattens_with_view_works(letters):
    torch.manual_seed(0)
    network, images = Flattening().eval(), letters.images[:24]
    ready = qt.attach(network, images, steps=2, preprocessing=qt.Preprocessing())
    expected = network(ready.preprocessing.normalise(images).contiguous()).softmax(1).detach()
    for method in ("none", "tent"):
        torch.testing.assert_close(qt.Adapter(ready, method)(images), expected, atol=1e-5, rtol=0)
    for method in ("auto", "ttt-online", "memo"):
        torch.testing.assert_close(qt.Adapter(ready, method)(images[:3]).sum(1), torch.ones(3))
