import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import quarterturn as qt
from quarterturn.evaluate.diagnosis import gradient_alignment
from quarterturn.kernels.backend import Backend


def test_the_gradients_are_plain_pytorchs_for_each_picture_and_for_the_batch(model, unseen, device):
    images, labels, plain = qt.corrupt(unseen.images[:4], "fog"), unseen.labels[:4], model.clone()

    def expected(part):
        x = plain.preprocessing.normalise(images[part])
        turned, turns = (
            torch.cat([x.rot90(k, (2, 3)) for k in range(4)]),
            torch.arange(4).repeat_interleave(len(x)),
        )
        losses = (
            F.cross_entropy(plain(x), torch.tensor(labels[part])),
            F.cross_entropy(plain.rotation(plain.trunk(turned)), turns),
        )
        a, b = (
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, plain.trunk.parameters())])
            for loss in losses
        )
        return pytest.approx([float(a @ b), float(F.cosine_similarity(a, b, 0))], rel=1e-2)

    found = gradient_alignment(model, images, labels, Backend.choose(device, "float32"))
    assert [found["batch_inner"], found["batch_cosine"]] == expected(slice(4))
    assert all([found["inner"][at], found["cosine"][at]] == expected([at]) for at in range(4))


def test_with_labels_it_gives_a_verdict_and_the_reasons(cli, model_file, class_folders, tmp_path):
    status, said, _ = cli(
        "diagnose", model_file, class_folders, "--shifts", "clean,impulse_noise", "--out", tmp_path
    )
    clean, shifted = json.loads((tmp_path / "results.json").read_text())["diagnostics"]
    assert (
        status == 0
        and "under impulse_noise at severity 5: error goes from" in said
        and "95% interval" in said
    )
    assert (
        shifted["shift_size"] > 2 > clean["shift_size"]
        and shifted["rotation_error"] > clean["rotation_error"]
    )
    assert (
        len(shifted["gradients"]["cosine"]) == 24 and "batch cosine" in (tmp_path / "report.html").read_text()
    )


def test_without_labels_it_claims_no_gain(model, unseen, tmp_path):
    images = qt.corrupt(unseen.images[:40], "impulse_noise")
    results = qt.diagnose(model, qt.ImageSet("frames", images), out=tmp_path)
    (found,), (after, before) = (
        results["diagnostics"],
        (qt.Adapter(model, m)(images).argmax(1) for m in ("auto", "none")),
    )
    assert found["changed"] == {"auto": pytest.approx(100 * np.mean((after != before).numpy()))}
    assert results["cells"] == [] and "gradients" not in found and found["shift_size"] > 2
    assert "whether adaptation helps cannot be known" in (tmp_path / "report.html").read_text()


def test_a_bare_classifier_gets_the_scores_alone(classifier_only, unseen):
    results = qt.diagnose(classifier_only, unseen, "tent", limit=10)
    assert len(results["cells"]) == 2 and not {"gradients", "shift_size"} & results["diagnostics"][0].keys()


def test_a_small_corrupted_set_is_taken_whole(unseen, tmp_path):
    np.save(tmp_path / "fog.npy", unseen.images[:10])
    np.save(tmp_path / "labels.npy", unseen.labels[:10])
    assert [cell["images"] for cell in qt.diagnose("cifar10-resnet26", tmp_path, "none")["cells"]] == [2]
