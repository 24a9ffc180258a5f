import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import quarterturn as qt
from quarterturn.kernels.backend import Backend
from quarterturn.train import batches, joint
from quarterturn.train.recipes import PAPER, PAPER_BATCH_NORM, PAPER_IMAGENET, Recipe


@pytest.fixture
def few(letters):
    return letters.subset(np.arange(48))


def error(model, data):
    return (qt.Adapter(model, "none")(data.images).argmax(1).numpy() != data.labels).mean()


def test_training_learns(model, unseen):
    assert error(model, unseen) < 0.1


@pytest.mark.parametrize(
    ("recipe", "epochs", "drops"),
    [(PAPER, 150, [75, 125]), (PAPER_BATCH_NORM, 75, [50, 65]), (PAPER_IMAGENET, 90, [30, 60])],
)
def test_the_papers_schedules(recipe, epochs, drops):
    factors = [recipe.rate_factor(step, epochs * 391) for step in range(recipe.epochs * 391)]
    assert [factors.index(factor) / 391 for factor in sorted(set(factors), reverse=True)] == [0, *drops]
    assert (recipe.lr, min(factors)) == (0.1, pytest.approx(0.01))


@pytest.mark.parametrize(("rule", "turns"), [("expand", [0, 1, 2, 3]), (3, [3])])
def test_a_step_matches_a_plain_loop(model, few, monkeypatch, device, rule, turns):
    monkeypatch.setattr(batches, "draw_views", lambda images, *_: np.stack(images))
    plain, trained = model.clone(), model.clone()
    x = torch.from_numpy(np.stack(few.images)).permute(0, 3, 1, 2) / 127.5 - 1
    turned = plain.rotation(plain.trunk(torch.cat([x.rot90(turn, (2, 3)) for turn in turns])))
    loss = F.cross_entropy(plain(x), torch.from_numpy(few.labels))
    (loss + F.cross_entropy(turned, torch.tensor(turns).repeat_interleave(48))).backward()
    torch.optim.SGD(plain.parameters(), 0.1, 0.9, weight_decay=5e-4).step()

    recipe = Recipe(1, 48, "sgd", 0.1, 5e-4, rule)
    joint.JointTraining(trained, few, recipe, Backend.choose(device, "float32"), 0).run(None, False)
    assert_close(trained.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"recipe": "fast"}, {"recipe": "paper", "norm": "batch"}])
def test_a_killed_run_resumes_to_the_same_weights(few, tmp_path, monkeypatch, options):
    options |= {"depth": 8, "epochs": 2, "batch_size": 20}
    whole, step, taken = qt.train(few, **options), joint.JointTraining.step, []

    def dies_once(self, number, losses):
        taken.append(number)
        if taken == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        return step(self, number, losses)

    monkeypatch.setattr(joint, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(joint.JointTraining, "step", dies_once)
    with pytest.raises(KeyboardInterrupt):
        qt.train(few, tmp_path / "model", **options)
    with pytest.raises(qt.InputError, match="unfinished run with another seed"):
        qt.train(few, tmp_path / "model", seed=1, **options)
    qt.train(few, tmp_path / "model", **options)
    assert taken == [0, 1, 2, 3, 4, 4, 5]
    assert qt.load(tmp_path / "model").digest() == whole.digest()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_classifier_recipe_has_no_branch(few):
    assert qt.train(few, recipe="classifier", depth=8, epochs=1).rotation is None


def test_divergence_is_an_error_and_writes_no_model(few, tmp_path):
    with pytest.raises(qt.InputError, match="diverged"):
        qt.train(few, tmp_path / "model", recipe="paper", depth=8, epochs=5, lr=1e30)
    assert not (tmp_path / "model").exists()


def test_the_imagenet_setting_trains_on_class_folders(cli, class_folders, tmp_path):
    (class_folders / "Y/broken.jpg").write_text("no")
    settings = ["--set", "epochs=1", "--set", "size=72"]
    status, _, errors = cli(
        "train", class_folders, "--out", tmp_path / "m", "--recipe", "paper-imagenet", *settings
    )
    assert status == 3 and errors.count("broken.jpg") == 1
    model = qt.load(tmp_path / "m")
    assert model.architecture == {
        "family": "torchvision",
        "name": "resnet18",
        "norm": "group",
        "split": "layer3",
    }
    assert {layer.num_groups for layer in model.modules() if hasattr(layer, "num_groups")} == {32}
    views, _ = qt.Adapter(model, "ttt").method.task.draw(
        model, np.zeros((72, 72, 3), np.uint8), np.random.default_rng(0)
    )
    assert views.shape == (64, 72, 72, 3)


def test_fine_tuning_learns_new_classes(classifier_only, letters):
    three = letters.subset(np.flatnonzero(letters.labels < 3)[:150])
    renamed = qt.ImageSet("renamed", three.images, 2 - three.labels, ("other", "E", "A"))
    tuned = qt.train(renamed, start=classifier_only)
    assert tuned.classes == ("other", "E", "A") and tuned.rotation is not None and tuned.lr > 0
    assert error(tuned, renamed) < 0.1 and len(classifier_only.classes) == 10


def test_fine_tuning_starts_from_the_weights_of_known_classes(model, letters):
    two = qt.ImageSet("two", letters.images[:20], np.arange(20) % 2, ("y", "E"))
    tuned = qt.train(two, start=model, lr=0)
    assert torch.equal(tuned.classifier.linear.weight, model.classifier.linear.weight[[9, 1]])


def test_muon_holds_the_filter_norm(few):
    weights = [p for p in qt.train(few, depth=8, epochs=1).parameters() if p.ndim == 4]
    assert [w.norm().item() / len(w) ** 0.5 for w in weights] == pytest.approx([2] * len(weights), rel=1e-4)
