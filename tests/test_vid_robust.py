import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import quarterturn as qt


@pytest.fixture
def data(model, unseen, tmp_path):
    """In the data set's layout. Its 3 classes cover 2 of the model's each, and leave out the rest."""
    frames = [f"val/clip{number}/000001.JPEG" for number in range(30)]
    maps = {
        "metadata/pmsets.json": {frame: ["val/absent.JPEG"] for frame in frames},
        "metadata/labels.json": {frame: [[0], [1], [2, 0]][at % 3] for at, frame in enumerate(frames)},
        "misc/wnid_map.json": {f"n{at}": f"v{at % 3}" for at in range(6)},
        "misc/imagenet_class_index.json": {at: [f"n{at}", name] for at, name in enumerate(model.classes)},
        "misc/imagenet_vid_class_index.json": {at: [f"v{at}", f"coarse {at}"] for at in (2, 0, 1)},
    }
    for name in (*maps, *frames):
        (tmp_path / "vid" / name).parent.mkdir(parents=True, exist_ok=True)
    for name, content in maps.items():
        (tmp_path / "vid" / name).write_text(json.dumps(content))
    for frame, image in zip(frames, unseen.images, strict=False):
        Image.fromarray(image).save(tmp_path / "vid" / frame, "PNG")
    return tmp_path / "vid"


@pytest.mark.parametrize("reordered", [False, True])
def test_a_class_scores_as_its_likeliest_member_and_any_label_is_right(model, unseen, data, reordered):
    probabilities = qt.Adapter(model, "none")(unseen.images[:30]).numpy()
    if reordered:
        model = qt.load(model, classes=[f"n{at}" for at in reversed(range(len(model.classes)))])
        probabilities = probabilities[:, ::-1]
    answers = np.maximum(probabilities[:, :3], probabilities[:, 3:6]).argmax(1)
    right = [answer in [[0], [1], [2, 0]][at % 3] for at, answer in enumerate(answers)]
    out = data.parent / "out"
    (cell,) = qt.bench(model, data, "none", shifts="clean", stream="stored", out=out)["cells"]
    assert np.array_equal(load_file(out / cell["records"])["prediction"], answers)
    assert 0 < cell["error"] == pytest.approx(100 - 100 * np.mean(right))


def test_diagnose_names_the_data_sets_own_classes(model, data):
    results = qt.diagnose(model, data, shifts="impulse_noise")
    assert {each["after"][:6] for each in results["examples"]} == {"coarse"}
    assert "gradients" not in results["diagnostics"][0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata/labels.json", "{", "labels.json cannot be read"),
        ("metadata/labels.json", "{}", "disagree"),
        ("misc/imagenet_class_index.json", '{"0": ["n0", "a"]}', "needs a model of ImageNet's 1 classes"),
    ],
)
def test_maps_that_do_not_fit_are_refused(model, data, name, content, cause):
    (data / name).write_text(content)
    with pytest.raises(qt.InputError, match=re.escape(cause)):
        qt.bench(model, data, "none", shifts="clean")


def test_its_labels_are_not_taken_for_the_models(model, data):
    with pytest.raises(qt.InputError, match="not the model's classes"):
        qt.attach(model, data, finetune=True)
