"""When the paper's figure may stand beside ours."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from quarterturn.report import paper_errors
from quarterturn.shifts.corruptions import CLEAN, REPORTED


class _Experiment(NamedTuple):
    """`steps` are the standard method's. `views` are the values of that setting that give the paper's."""

    standard: str
    network: Mapping[str, Any]
    errors: paper_errors.Errors
    views: tuple[int | None, ...]
    steps: int = 10
    order: str = "shuffled"


_RESNET_26 = {"family": "preact-resnet", "depth": 26, "width": 1, "norm": "group", "split": 2}
_RESNET_18 = {"family": "torchvision", "name": "resnet18", "norm": "group", "split": "layer3"}
_EXPERIMENTS = (
    _Experiment("cifar10", _RESNET_26, paper_errors.CIFAR_10, (None, 32)),
    _Experiment("cifar10", _RESNET_26 | {"norm": "batch"}, paper_errors.CIFAR_10_BATCH_NORM, (None, 32)),
    _Experiment("cifar10.1", _RESNET_26, paper_errors.CIFAR_10_1, (None, 32)),
    _Experiment("imagenet", _RESNET_18, paper_errors.IMAGENET, (None, 64)),
    _Experiment("vid-robust", _RESNET_18, paper_errors.VID_ROBUST, (32,), steps=1, order="stored"),
)
_SETTINGS = {"lr": 1e-3, "rotation": "rand", "freeze_branch": False, "guard": False, "threshold": 0.9}


def paper_error(results: Mapping[str, Any], row: Mapping[str, Any]) -> float | None:
    """For a cell or a mean of cells; None unless the data, network, training, order and settings match."""
    model, method = results["model"], row["method"]
    ours = results["data"].get("standard"), model["architecture"], results["stream"]
    experiment = next(
        (each for each in _EXPERIMENTS if (each.standard, each.network, each.order) == ours), None
    )
    if experiment is None:
        return None
    shifts, training = row.get("shifts") or [row["shift"]], model.get("training")
    if method == "none":
        # The paper's UDA-SS is trained anew for each test set.
        method = "uda-ss" if training == f"uda-ss on {'+'.join(shifts)}" else training
    elif training != "joint" or not _has_its_settings(experiment, method, results["methods"][method]):
        return None
    errors = experiment.errors.get((method, row["severity"]))
    columns = REPORTED if row["severity"] else (CLEAN,)
    if errors is None or not set(shifts) <= set(columns):
        return None
    return sum(errors[columns.index(shift)] for shift in shifts) / len(shifts)


def _has_its_settings(experiment: _Experiment, method: str, settings: Mapping[str, Any]) -> bool:
    papers = _SETTINGS | {"steps": 1 if method == "ttt-online" else experiment.steps}
    same = all(settings.get(name, value) == value for name, value in papers.items())
    return same and method.startswith("ttt") and settings.get("views") in experiment.views
