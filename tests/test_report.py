import base64
import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy import stats

import quarterturn as qt
from quarterturn.report.figures import linear_fit, reliability
from quarterturn.report.paper import paper_error
from quarterturn.report.table import as_csv, as_latex, as_markdown
from quarterturn.report.verdict import verdicts

HOSTILE = '<img src=x onerror="document.title=1">$\\'
FIGURES = ["error_bars", "online_curves", "alignment_scatter", "error_against_cost", "calibration"]


@pytest.fixture(scope="module")
def folder(model, unseen, tmp_path_factory):
    out, names = tmp_path_factory.mktemp("report"), [HOSTILE + name for name in model.classes]
    data = replace(unseen, name=HOSTILE, classes=tuple(names))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quarterturn.workflows.diagnose._EXAMINED", 8)
        qt.diagnose(qt.load(model, classes=names), data, shifts="clean,impulse_noise,fog", out=out)
    return out


@pytest.fixture
def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_the_page_in_a_browser_wide_and_narrow(folder):
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert HOSTILE in page.title() and HOSTILE in page.inner_text("#fixed")
        assert page.eval_on_selector_all("figure[id]", "all => all.map(each => each.id)") == FIGURES
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict").bounding_box()["y"] < 200


def test_report_gives_the_same_page_from_the_saved_results_and_exports(cli, folder, results, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "moved", ignore=shutil.ignore_patterns("*.html"))
    assert cli("report", copy)[0] == 0
    page = (copy / "report.html").read_text()
    assert page == (folder / "report.html").read_text() and "<img src=x" not in page
    assert all((copy / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF") for name in FIGURES)
    rows = list(csv.DictReader((copy / "tables/results.csv").read_text().splitlines()))
    assert [float(row["error %"]) for row in rows[:6]] == [
        round(cell["error"], 1) for cell in results["cells"]
    ]
    assert len(list((copy / "tables").iterdir())) == 6


def test_examples_are_the_pictures_that_changed(results, unseen):
    noisy = qt.corrupt(unseen.images, "impulse_noise")
    fixed = [
        each for each in results["examples"] if (each["kind"], each["shift"]) == ("fixed", "impulse_noise")
    ]
    assert fixed
    for each in fixed:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(each["png"]))))
        (index,) = np.flatnonzero((noisy == pixels).all((1, 2, 3)))
        assert (
            HOSTILE + unseen.classes[unseen.labels[index]] == each["label"] == each["after"] != each["before"]
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "there is no"), ("{", "damaged"), ("[]", "damaged"), ('{"format_version": 9}', "upgrade")],
)
def test_unusable_results_are_refused_and_the_old_page_stays(cli, tmp_path, content, cause):
    (tmp_path / "report.html").write_text("old")
    if content:
        (tmp_path / "results.json").write_text(content)
    status, _, error = cli("report", tmp_path)
    assert status == 2 and cause in error and (tmp_path / "report.html").read_text() == "old"


def test_harm_is_not_hidden_in_a_mean(results):
    results["cells"][-1]["verdict"] = "worse"
    assert any(kind == "worse" and "does harm under fog" in sentence for kind, sentence in verdicts(results))


def test_text_stays_text_in_each_export():
    table = [["method", "vs none"], ["=a|b_c&", "-1,000.5"]]
    assert as_csv(table).splitlines()[1] == "'=a|b_c&,-1000.5"
    assert r"| =a\|b\_c& |" in as_markdown(table) and r"=a|b\_c\& & -1,000.5 \\" in as_latex(table)


def test_the_papers_figure_appears_only_in_its_setting():
    model, row = qt.load("cifar10-resnet26"), {"method": "ttt-online", "shift": "fog", "severity": 5}
    settings = qt.Adapter(model, "ttt-online").method.settings()
    run = {
        "model": {"architecture": model.architecture, "training": "joint"},
        "data": {"standard": "cifar10"},
        "stream": "shuffled",
        "methods": {"ttt-online": settings},
    }
    assert paper_error(run, row) == 16.9
    for shift, error in (("fog", 17.2), ("snow", None)):
        trained = run | {"model": run["model"] | {"training": f"uda-ss on {shift}"}}
        assert paper_error(trained, row | {"method": "none"}) == error
    for change in (
        {"stream": "sorted"},
        {"data": {"standard": None}},
        {"methods": {"ttt-online": settings | {"views": 4}}},
    ):
        assert paper_error(run | change, row) is None


def test_the_band_and_the_calibration_error():
    x, y = np.arange(6.0), np.array([0, 2, 1, 4, 3, 6.0])
    fit, (line, margin, r) = stats.linregress(x, y), linear_fit(x, y, np.zeros(1))
    assert [line[0], margin[0], r] == pytest.approx(
        [fit.intercept, 4.604 * fit.intercept_stderr, fit.rvalue], rel=1e-3
    )
    assert reliability(np.array([1, 1, 0.55, 0.55]), np.array([1, 0, 1, 0]))[2] == pytest.approx(27.5)


@pytest.mark.parametrize(
    ("standard", "order", "training", "method", "settings", "shift", "error"),
    [
        ("imagenet", "shuffled", "joint", "ttt-online", {"views": None}, "fog", 52.4),
        ("imagenet", "shuffled", "baseline", "none", {}, "clean", 31.1),
        ("imagenet", "shuffled", "alp", "none", {}, "fog", None),
        ("vid-robust", "stored", "joint", "ttt", {"views": 32, "steps": 1}, "clean", 36.2),
        ("vid-robust", "stored", "joint", "ttt", {"views": 32, "steps": 10}, "clean", None),
    ],
)
def test_the_papers_imagenet_figures(standard, order, training, method, settings, shift, error):
    network = {"family": "torchvision", "name": "resnet18", "norm": "group", "split": "layer3"}
    run = {"model": {"architecture": network, "training": training}, "data": {"standard": standard}}
    run |= {"stream": order, "methods": {method: settings}}
    assert paper_error(run, {"method": method, "shift": shift, "severity": 5 * (shift != "clean")}) == error
