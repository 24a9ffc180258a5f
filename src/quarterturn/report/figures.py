"""The report's figures. Each function gives None if the results hold nothing for it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from quarterturn.report.paper import paper_error
from quarterturn.report.table import Results
from quarterturn.shifts.corruptions import CLEAN, CORRUPTIONS

Records = Mapping[str, np.ndarray]
_WIDTH, _WINDOW, _MOST_CURVES, _BINS = 9, 100, 16, 10
# A few shifts get no wider bars than this many would.
_FEWEST_PLACES = 6


@dataclass(frozen=True)
class Run:
    """Saved results, and a way to read a cell's per-image records by their file's name."""

    results: Results
    records: Callable[[str], Records]

    @property
    def methods(self) -> list[str]:
        return list(self.results["methods"])

    @property
    def has_imagenet_classes(self) -> bool:
        """As in the paper, such a model is shown by its accuracy."""
        return len(self.results["model"]["classes"]) == 1000

    def hardest(self, method: str) -> list[dict[str, Any]]:
        """That method's cells at the highest severity, and the clean ones."""
        top = max((cell["severity"] for cell in self.results["cells"]), default=0)
        return [c for c in self.results["cells"] if c["method"] == method and c["severity"] in (0, top)]

    def style(self, method: str) -> dict[str, Any]:
        # Without the palette's own grey, which is kept for the unadapted model.
        palette = [colormaps["tab20"](at) for at in (0, 2, 4, 6, 8, 10, 12, 16, 18, 1, 3, 5, 7)]
        colour = "0.6" if method == "none" else palette[(self.methods.index(method) - 1) % len(palette)]
        return {"color": colour, "label": method}


def error_bars(run: Run) -> Figure | None:
    """Error for each corruption at the highest severity. Any black mark is the paper's figure."""
    return None if run.has_imagenet_classes else _bars(run, "error %", lambda error: error)


def accuracy_bars(run: Run) -> Figure | None:
    """Accuracy for each corruption at the highest severity. Any black mark is the paper's figure."""
    return _bars(run, "accuracy %", lambda error: 100 - error) if run.has_imagenet_classes else None


def _bars(run: Run, measure: str, of_error: Callable[[np.ndarray], np.ndarray]) -> Figure | None:
    present = {cell["shift"] for cell in run.hardest("none")}
    shifts = [shift for shift in (CLEAN, *CORRUPTIONS) if shift in present]
    if not shifts:
        return None
    figure, (axes,) = _figure(1, 1, 3.8)
    groups = [CORRUPTIONS[shift].group if shift != CLEAN else "" for shift in shifts]
    places = np.arange(len(shifts)) + 0.6 * np.cumsum([0, *map(str.__ne__, groups, groups[1:])])
    width, papers = 0.8 / len(run.methods), []
    for number, method in enumerate(run.methods):
        cells = [[cell for cell in run.hardest(method) if cell["shift"] == shift] for shift in shifts]
        at = places + (number + 0.5) * width - 0.4
        errors = np.array([np.mean([cell["error"] for cell in seeds]) for seeds in cells])
        axes.bar(at, of_error(errors), width, **run.style(method))
        papers += [(x, paper_error(run.results, seeds[0])) for x, seeds in zip(at, cells, strict=True)]
    if known := [(x, y) for x, y in papers if y is not None]:
        xs, ys = np.array(known).T
        axes.hlines(of_error(ys), xs - width / 2, xs + width / 2, "black", label="the paper's")
    for group, members in groupby(zip(groups, places, strict=True), lambda pair: pair[0]):
        middle = float(np.mean([place for _, place in members]))
        axes.text(middle, 1.02, group, ha="center", weight="bold", transform=axes.get_xaxis_transform())
    axes.set_xticks(places, [shift.replace("_", " ") for shift in shifts], rotation=35, ha="right")
    axes.set(ylabel=measure, xlim=(-0.7, max(places[-1] + 0.7, _FEWEST_PLACES)))
    return _with_legend(figure)


def online_curves(run: Run) -> Figure | None:
    """Accuracy over a sliding window of 100 images, along each stream."""
    streams = {method: {c["records"]: c for c in run.hardest(method)} for method in run.methods}
    named = [c for c in streams["none"].values() if c["seed"] == run.results["seeds"][0]][:_MOST_CURVES]
    if not named or len(run.records(named[0]["records"])["label"]) <= _WINDOW:
        return None
    columns = min(len(named), 4)
    rows = math.ceil(len(named) / columns)
    figure, panels = _figure(rows, columns, 0.9 + (2.4 if rows == 1 else 1.5 * rows))
    for axes, base in zip(panels, named, strict=False):
        for method, cells in streams.items():
            own = next(c for c in cells.values() if (c["shift"], c["seed"]) == (base["shift"], base["seed"]))
            right = np.cumsum([0, *_right(run.records(own["records"]))])
            ends = np.unique(np.linspace(min(_WINDOW, len(right) - 1), len(right) - 1, 200).astype(int))
            starts = (ends - _WINDOW).clip(min=0)
            axes.plot(ends, 100 * (right[ends] - right[starts]) / (ends - starts), lw=1, **run.style(method))
        joined = len(streams["none"]) < len(run.hardest("none"))
        axes.set_title(run.results["stream"] if joined else base["shift"].replace("_", " "), size="medium")
    for axes in panels[len(named) :]:
        axes.remove()
    figure.supxlabel("images seen", size="medium")
    figure.supylabel("accuracy %", size="medium")
    return _with_legend(figure)


def alignment_scatter(run: Run) -> Figure | None:
    """Each test set's gain against the batch inner product of its gradients, with a fit and its 99% band."""
    rows = [row for row in run.results.get("diagnostics", ()) if "gradients" in row]
    inner = np.array([row["gradients"]["batch_inner"] for row in rows])
    if len(set(inner)) < 3 or len(run.methods) < 2:
        return None
    figure, panels = _figure(1, len(run.methods) - 1, 3.6)
    gains = {(c["method"], c["shift"], c["severity"]): -c["difference"] for c in run.results["cells"]}
    for axes, method in zip(panels, run.methods[1:], strict=True):
        gain, colour = (
            np.array([gains[method, r["shift"], r["severity"]] for r in rows]),
            run.style(method)["color"],
        )
        along = np.linspace(inner.min(), inner.max())
        line, margin, r = linear_fit(inner, gain, along)
        axes.fill_between(along, line - margin, line + margin, color=colour, alpha=0.2, lw=0)
        axes.plot(along, line, color=colour)
        axes.scatter(inner, gain, 14, color=colour)
        papers = {"ttt": " (the paper's: 0.93)", "ttt-online": " (the paper's: 0.89)"}.get(method, "")
        papers *= paper_error(run.results, run.hardest("none")[0]) is not None
        axes.set(title=f"{method}: r = {r:.2f}{papers}", xlabel="gradient inner product")
    panels[0].set_ylabel("error removed, points")
    return figure


def linear_fit(x: np.ndarray, y: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The least-squares line at `along`, half the width of its 99% confidence band there, and r."""
    from scipy import stats  # slow to import, and most reports have no scatter

    fit = stats.linregress(x, y)
    noise = np.square(y - fit.intercept - fit.slope * x).sum() / (len(x) - 2)
    variance = noise * (1 / len(x) + (along - x.mean()) ** 2 / np.square(x - x.mean()).sum())
    return fit.intercept + fit.slope * along, stats.t.ppf(0.995, len(x) - 2) * np.sqrt(variance), fit.rvalue


def error_against_cost(run: Run) -> Figure | None:
    """Each method's error over all its images, against its time."""
    if not run.results["cells"]:
        return None
    figure, (axes,) = _figure(1, 1, 3.2)
    for method in run.methods:
        cells = [cell for cell in run.results["cells"] if cell["method"] == method]
        counts = [cell["images"] for cell in cells]
        cost = 1000 * sum(cell["seconds"] for cell in cells) / sum(counts)
        axes.scatter(
            cost, np.average([cell["error"] for cell in cells], weights=counts), 50, **run.style(method)
        )
    axes.set(xscale="log", xlabel="milliseconds an image", ylabel="error %")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    return _with_legend(figure)


def calibration(run: Run) -> Figure | None:
    """Accuracy against confidence. ECE is the mean gap between them, in points."""
    if not run.results["cells"]:
        return None
    figure, (axes,) = _figure(1, 1, 3.6)
    axes.plot([0, 100], [0, 100], ":", color="0.7")
    for method in run.methods:
        names = dict.fromkeys(cell["records"] for cell in run.results["cells"] if cell["method"] == method)
        records = list(map(run.records, names))
        confidence = np.concatenate([each["confidence"] for each in records])
        sure, right, gap = reliability(confidence, np.concatenate(list(map(_right, records))))
        axes.plot(sure, right, ".-", color=run.style(method)["color"], label=f"{method}, ECE {gap:.1f}")
    axes.set(xlabel="confidence %", ylabel="accuracy %")
    return _with_legend(figure)


def reliability(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean confidence and accuracy in each occupied tenth of confidence, and the ECE, in percent."""
    bins = np.unique((confidence * _BINS).astype(int).clip(max=_BINS - 1), return_inverse=True)[1]
    counts = np.bincount(bins)
    sure, accuracy = (100 * np.bincount(bins, values) / counts for values in (confidence, right))
    return sure, accuracy, float(np.average(np.abs(sure - accuracy), weights=counts))


def each_figure(run: Run) -> Iterator[tuple[str, str, Figure]]:
    """Its name, its caption and itself."""
    for draw in (
        error_bars,
        accuracy_bars,
        online_curves,
        alignment_scatter,
        error_against_cost,
        calibration,
    ):
        if (figure := draw(run)) is not None:
            yield draw.__name__, draw.__doc__ or "", figure


def _right(records: Records) -> np.ndarray:
    return records["prediction"] == records["label"]


def _figure(rows: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    """At the left, which is the part that a narrow screen shows."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper left", ncols=min(len(labels), 5), frameon=False)
    return figure
