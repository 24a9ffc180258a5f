import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

import quarterturn as qt
from quarterturn.evaluate.streams import Condition, plan_streams

WANTED = [("fog", 5), ("contrast", 3)]


def plan(data, order):
    return plan_streams(
        WANTED, lambda s, level: Condition(s, level, "generated", data, True), order, 0, 40, False
    )


def played(stream):
    return np.stack([image for _, image in stream.play(lambda image: image)])


def test_sorted_has_the_same_pictures_class_by_class(unseen):
    ordered, shuffled = plan(unseen, "sorted")[0], plan(unseen, "shuffled")[0]
    assert sorted(ordered.indices) == sorted(shuffled.indices)
    assert (np.diff(unseen.labels[ordered.indices]) >= 0).all()


def test_bursts_are_nearly_but_not_quite_the_same_frame(unseen):
    stream = plan(unseen, "bursts")[0]
    frames = played(stream).astype(float)
    assert np.unique(stream.indices, return_counts=True)[1].tolist() == [20, 20]
    within, between = (
        np.abs(frames[others] - frames[0]).mean((1, 2, 3)) for others in (range(1, 20), range(20, 40))
    )
    assert 0 < within.min() <= within.max() < between.min()


def test_gradual_rises_to_the_severity(unseen):
    for stream, (_, top) in zip(plan(unseen, "gradual"), WANTED, strict=True):
        levels = [stream.conditions[part].severity for part in stream.parts]
        assert levels == sorted(levels) and set(levels) == set(range(1, top + 1))
        assert [condition.severity for condition, _ in stream.scored()] == [top]


@pytest.mark.parametrize("order", ["continual", "mixed"])
def test_a_joined_stream_holds_every_shifts_pictures(unseen, order):
    (stream,), apart = plan(unseen, order), np.concatenate([played(s) for s in plan(unseen, "shuffled")])
    assert np.array_equal(np.unique(played(stream), axis=0), np.unique(apart, axis=0))
    assert np.array_equal(played(stream), apart) == (order == "continual")


def test_continual_keeps_the_state_and_scores_each_shift(model, unseen, tmp_path):
    options = {"shifts": "fog,impulse_noise", "limit": 10, "lr": 0.02, "views": 4, "out": tmp_path}
    joined, apart = (
        qt.bench(model, unseen, "ttt-online", stream=s, **options) for s in ("continual", "shuffled")
    )
    assert [(c["method"], c["shift"], c["images"]) for c in joined["cells"]] == [
        (c["method"], c["shift"], c["images"]) for c in apart["cells"]
    ]
    whole = load_file(tmp_path / joined["cells"][1]["records"])["confidence"]
    first, second = (load_file(tmp_path / apart["cells"][at]["records"])["confidence"] for at in (1, 3))
    assert np.allclose(whole[:10], first, atol=1e-5) and not np.allclose(whole[10:], second, atol=1e-3)


def test_a_setting_goes_to_the_methods_that_have_it(model, unseen, cli, model_file, class_folders, tmp_path):
    options = {"shifts": "fog", "limit": 4}
    methods = qt.bench(model, unseen, "tent,ttt-online", views=2, lr=0.1, **{"tent.lr": 0.2}, **options)[
        "methods"
    ]
    assert (methods["tent"]["lr"], methods["ttt-online"]["lr"], methods["ttt-online"]["views"]) == (
        0.2,
        0.1,
        2,
    )
    arguments = [
        "bench",
        model_file,
        class_folders,
        "--shifts",
        "fog",
        "--methods",
        "tent",
        "--out",
        tmp_path,
    ]
    assert cli(*arguments, "--set", "tent.batch-size=5")[0] == 0
    status, _, error = cli(*arguments, "--set", "views=2")
    assert status == 2 and "tent has no setting 'views'" in error


def test_a_stream_is_read_while_its_earlier_pictures_are_in_use(letters):
    fitted, ahead = [], threading.Event()

    def fit(image):
        fitted.append(image)
        if len(fitted) > 100:
            ahead.set()
        return image

    (stream,) = plan_streams(
        [("clean", 0)], lambda *key: Condition(*key, "", letters, False), "stored", 0, None, False
    )
    next(pictures := stream.play(fit))
    assert ahead.wait(30) and len(fitted) < 400
    assert len(list(pictures)) == len(letters) - 1
