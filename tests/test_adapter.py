import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.objectives.rotation import Rotation


def plain_probabilities(model, images):
    with torch.no_grad():
        return model(torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1).softmax(1)


def test_online_steps_match_plain_pytorch(model, unseen, device):
    images = qt.corrupt(unseen.images[:3], "gaussian_noise")
    plain = model.clone()
    optimizer = torch.optim.SGD([*plain.trunk.parameters(), *plain.rotation.parameters()], 0.03)
    expected = []
    for position, image in enumerate(images):
        views, turns = Rotation().draw(plain, image, np.random.default_rng([position, 0]))
        assert len(views) == 32
        inputs = torch.from_numpy(views).permute(0, 3, 1, 2) / 127.5 - 1
        optimizer.zero_grad()
        F.cross_entropy(plain.rotation(plain.trunk(inputs)), torch.from_numpy(turns)).backward()
        optimizer.step()
        expected.append(plain_probabilities(plain, image[None]))

    adapter = qt.Adapter(model, "ttt-online", lr=0.03, precision="float32", device=device)
    assert_close(adapter(images), torch.cat(expected), atol=1e-4, rtol=0)
    assert_close(adapter.snapshot().state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
    assert (plain.trunk.stem.weight - model.trunk.stem.weight).abs().max() > 1e-3


def test_the_papers_settings_are_the_defaults(model):
    standard, online = qt.Adapter(model, "ttt").method, qt.Adapter(model, "ttt-online").method
    assert (standard.steps, standard.episodic, standard.lr) == (10, True, 1e-3)
    assert (online.steps, online.episodic, online.lr) == (1, False, 1e-3)


@pytest.mark.parametrize("method", ["none", "ttt", "ttt-online"])
def test_without_learning_the_outputs_are_the_models_own_in_float32(model, unseen, method):
    adapter = qt.Adapter(model, method, lr=0, steps=1, views=4, precision="bfloat16")
    assert_close(adapter(unseen.images[:5]), plain_probabilities(model, unseen.images[:5]), atol=1e-5, rtol=0)


def test_adaptation_recovers_accuracy(model, unseen):
    noisy = qt.corrupt(unseen.images, "impulse_noise")
    adapter = qt.Adapter(model, "ttt-online", views=8)
    adapter(noisy)
    before, after = (plain_probabilities(m, noisy).argmax(1).numpy() for m in (model, adapter.snapshot()))
    assert (after != unseen.labels).mean() < (before != unseen.labels).mean() - 0.05


def test_every_kind_of_input_gives_the_same_answer(model, unseen, tmp_path):
    image, adapter = unseen.images[0], qt.Adapter(model, "none")
    Image.fromarray(image).save(tmp_path / "one.png")
    planes = torch.from_numpy(image).permute(2, 0, 1)
    kinds = [image, image[None], planes, planes[None] / 255, Image.fromarray(image), tmp_path / "one.png"]
    assert_close(adapter([*kinds, str(tmp_path / "one.png")]), adapter(image).expand(7, -1))
    assert adapter([]).shape == (0, 10)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.randn(1, 3, 32, 32), "unnormalised"),
        (np.zeros((1, 32, 32, 3), np.int64), "uint8"),
        (np.zeros((2, 32, 32, 5), np.uint8), "shape"),
    ],
)
def test_unusable_pixels_are_refused(model, images, cause):
    with pytest.raises(qt.InputError, match=cause):
        qt.Adapter(model, "none")(images)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "tttt"}, "choose from none, ttt"),
        ({"batch_size": 8}, "no setting 'batch_size'"),
        ({"views": 0}, "views must be"),
        ({"views": 6, "rotation": "expand"}, "multiple of 4"),
        ({"lr": float("nan")}, "lr must be"),
        ({"method": "memo", "lr": False}, "lr must be"),
        ({"method": "auto", "repair": "no"}, "unknown repair"),
        ({"precision": "half"}, "unknown precision"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_wrong_settings_name_their_cause(model, options, cause):
    with pytest.raises(qt.InputError, match=cause):
        qt.Adapter(model, **{"method": "ttt-online"} | options)


def test_a_model_without_a_branch_is_refused_with_the_remedy(classifier_only):
    with pytest.raises(qt.InputError, match="quarterturn attach"):
        qt.Adapter(classifier_only, "ttt")


def test_batch_norm_adapts_from_one_view_and_keeps_its_statistics(letters):
    model = qt.train(letters.subset(np.arange(65)), depth=8, norm="batch", epochs=1, batch_size=64)
    adapter = qt.Adapter(model, "ttt-online", views=1)
    adapter(letters.images[:2])
    assert_close(dict(adapter.snapshot().named_buffers()), dict(model.named_buffers()))
    assert adapter.snapshot().digest() != model.digest()
