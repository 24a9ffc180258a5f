import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import quarterturn as qt
from quarterturn.evaluate import sweep
from quarterturn.evaluate.paired import ALEXNET_ERRORS, compare, mean_corruption_error
from quarterturn.report.table import results_table

QUICK = {"shifts": "fog,impulse_noise", "limit": 10, "views": 4}


def records(folder, results):
    return [load_file(folder / cell["records"]) for cell in results["cells"]]


def test_a_cell_is_what_the_adapter_gives_on_that_stream(model, unseen, tmp_path):
    results = qt.bench(model, unseen, "ttt-online", out=tmp_path, seeds=3, **QUICK)
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert results["model"]["sha256"] == model.digest()
    assert [cell["method"] for cell in results["cells"]] == ["none", "ttt-online"] * 2
    cell, saved = results["cells"][1], records(tmp_path, results)[1]
    order = saved["index"]
    assert sorted(order) == list(range(10)) != order.tolist()
    answers = qt.Adapter(model, "ttt-online", seed=3, views=4)(
        qt.corrupt(unseen.images[:10], "fog", seed=3)[order]
    )
    assert np.allclose(saved["confidence"], answers.max(1).values, atol=1e-5)
    assert cell["error"] == pytest.approx(100 * (answers.argmax(1).numpy() != unseen.labels[order]).mean())
    assert (cell["shift"], cell["severity"], cell["images"], cell["kind"]) == ("fog", 5, 10, "generated")


def test_permuting_the_labels_changes_no_prediction(model, unseen, tmp_path):
    def predictions(labels):
        data = replace(unseen, labels=labels, shuffled=False)
        results = qt.bench(model, data, "ttt,ttt-online", out=tmp_path, steps=1, **QUICK)
        return np.array([[r["index"], r["prediction"], r["confidence"]] for r in records(tmp_path, results)])

    assert np.array_equal(predictions(unseen.labels), predictions(np.sort(unseen.labels)))


def test_a_killed_run_resumes_and_other_settings_do_not_reuse_it(model, unseen, tmp_path, monkeypatch):
    run_cell, ran, doomed = sweep.run_cell, [], {("ttt-online", "impulse_noise")}

    def counted(cell, *rest):
        if (name := (cell.method.name, cell.stream.conditions[0].shift)) in doomed:
            raise KeyboardInterrupt
        ran.append(name)
        return run_cell(cell, *rest)

    monkeypatch.setattr(sweep, "run_cell", counted)
    with pytest.raises(KeyboardInterrupt):
        qt.bench(model, unseen, "ttt-online", out=tmp_path, **QUICK)
    kept = len(list(tmp_path.glob("records/*")))
    doomed.clear(), ran.clear()
    resumed = qt.bench(model, unseen, "ttt-online", out=tmp_path, **QUICK)
    assert kept >= 1 and len(ran) == 4 - kept
    untimed = {"seconds": 0}
    assert (
        resumed["means"][1] | untimed == qt.bench(model, unseen, "ttt-online", **QUICK)["means"][1] | untimed
    )
    ran.clear()
    qt.bench(model, unseen, "ttt-online", out=tmp_path, lr=0.5, **QUICK)
    assert [method for method, _ in ran] == ["ttt-online"] * 2


def test_harm_is_flagged(model, unseen):
    table = results_table(
        qt.bench(model, unseen, "ttt-online", shifts="clean", limit=40, views=1, lr=5.0, rotation=1)
    )
    assert "WORSE" in table and " none " in table


def test_distinct_streams_share_no_picture_and_nothing_is_shortened(model, unseen, tmp_path):
    results = qt.bench(model, unseen, "none", limit=8, distinct=True, out=tmp_path)
    assert len({index for saved in records(tmp_path, results) for index in saved["index"]}) == 15 * 8
    with pytest.raises(qt.InputError, match="120 images, fewer than the 121"):
        qt.bench(model, unseen, "none", limit=121)


def test_the_imagenet_c_layout_gives_mce_unless_we_generated_it(cli, model_file, class_folders, tmp_path):
    levels = ["--severities", "1,2,3,4,5"]
    only = class_folders.parent / "one"
    only.mkdir()
    (class_folders / "Y").rename(only / "Y")
    assert cli("corrupt", only, "--shifts", "all", *levels, "--out", tmp_path / "c")[0] == 0
    ours = qt.bench(model_file, tmp_path / "c", "none", shifts="fog")
    assert ours["cells"][0]["kind"] == "generated"
    (tmp_path / "c/.generated-by-quarterturn").unlink()
    status, output, _ = cli(
        "bench", model_file, tmp_path / "c", "--methods", "none", *levels, "--out", tmp_path / "r"
    )
    results = json.loads((tmp_path / "r/results.json").read_text())
    assert status == 0 and len(results["cells"]) == 75 and "mCE of none" in output
    assert {cell["kind"] for cell in results["cells"]} == {"released"}
    assert ours["cells"][0] | {"kind": "released", "seconds": 0} == qt.bench(
        model_file, tmp_path / "c", "none", shifts="fog"
    )["cells"][0] | {"seconds": 0}
    status, _, errors = cli("bench", model_file, tmp_path / "c", "--shifts", "clean", "--out", tmp_path / "r")
    assert status == 2 and "holds no clean images" in errors


def test_a_damaged_file_is_named_also_on_resuming(cli, model_file, class_folders, tmp_path):
    (class_folders / "Y/bad.png").touch()
    for _ in range(2):
        status, _, errors = cli(
            "bench", model_file, class_folders, "--shifts", "fog", "--set", "views=2", "--out", tmp_path
        )
        assert status == 3 and errors.count("bad.png") == 1
        assert [cell["images"] for cell in json.loads((tmp_path / "results.json").read_text())["cells"]] == [
            24,
            24,
        ]


def test_alexnet_has_an_mce_of_100():
    cells = [
        {"shift": n, "severity": s, "error": 100 * e + s - 3}
        for n, e in ALEXNET_ERRORS.items()
        for s in range(1, 6)
    ]
    assert mean_corruption_error(cells) == pytest.approx(100)
    assert mean_corruption_error(cells[1:]) is None


@pytest.mark.parametrize(("count", "repeats"), [(20, 1), (500, 1), (100, 15)])
def test_the_interval_covers_the_truth_95_times_in_100(count, repeats):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        kind = np.tile(rng.choice(4, count, p=[0.7, 0.08, 0.02, 0.2]), repeats)  # right, fixed, broken, wrong
        low, high = compare(kind >= 2, kind % 2 == 1, np.tile(np.arange(count), repeats))["interval"]
        covered.append(low <= -6 <= high)
    assert np.mean(covered) > 0.92 and (count < 100 or np.mean(covered) < 0.98)
