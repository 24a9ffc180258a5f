"""The errors that Sun et al. (ICML 2020) report on CIFAR-10-C, and when ours may stand beside them."""

from collections.abc import Mapping
from typing import Any

from quarterturn.adapt.methods import METHODS
from quarterturn.adapt.methods.ttt import PAPER_LR
from quarterturn.shifts.corruptions import CLEAN, REPORTED

_NETWORK = {"family": "preact-resnet", "depth": 26, "width": 1, "norm": "group", "split": 2}
_CLEAN = {"baseline": 8.9, "joint": 8.1, "ttt": 7.9, "ttt-online": 8.2}
# By method and severity, in the order of REPORTED: the paper's tables A2 and A4 to A7.
# fmt: off
_ERRORS = {
    ("baseline", 5): (50.5,47.2,56.1,23.7,51.7,24.3,26.3,25.6,34.4,28.1,13.5,25.0,27.4,55.8,29.8),
    ("joint", 5): (49.4,45.3,53.4,24.2,48.5,24.8,26.4,25.0,32.5,27.5,12.6,25.3,24.0,51.6,28.7),
    ("ttt", 5): (45.6,41.8,50.0,21.8,46.1,23.0,23.9,23.9,30.0,25.1,12.2,23.9,22.6,47.2,27.2),
    ("ttt-online", 5): (25.8,22.6,30.6,14.6,34.4,18.3,17.1,20.0,18.0,16.9,11.2,15.6,21.6,18.1,21.2),
    ("baseline", 4): (46.4,39.2,44.8,15.3,52.5,19.1,20.5,21.3,26.9,13.3,10.5,13.7,20.8,35.3,26.9),
    ("joint", 4): (45.0,38.3,42.2,16.4,50.2,20.7,20.5,21.1,25.4,14.1,10.0,14.7,19.0,33.2,25.1),
    ("ttt", 4): (41.5,35.4,39.8,15.0,47.8,19.1,18.4,20.1,24.0,13.5,10.0,14.1,17.7,29.4,24.5),
    ("ttt-online", 4): (22.9,20.0,23.9,11.2,35.1,15.6,13.8,18.6,15.9,12.3,9.7,11.9,16.7,13.6,19.8),
    ("baseline", 3): (42.2,35.1,30.7,12.2,41.7,18.6,17.5,19.0,25.3,10.8,9.7,11.6,15.3,21.7,24.6),
    ("joint", 3): (40.2,34.4,29.9,12.2,37.9,20.8,17.3,18.4,25.0,11.4,9.2,12.0,15.2,20.8,22.8),
    ("ttt", 3): (37.2,31.6,28.6,11.5,35.8,19.1,15.8,17.8,23.3,11.0,9.1,11.6,14.3,18.9,22.3),
    ("ttt-online", 3): (21.3,17.7,17.9,9.0,23.4,15.3,12.5,16.4,15.8,10.9,9.0,10.7,12.8,12.2,18.7),
    ("baseline", 2): (31.7,22.6,24.3,9.9,42.6,14.9,14.7,21.7,18.4,9.8,9.1,10.0,13.1,17.1,22.4),
    ("joint", 2): (31.0,22.6,23.4,9.1,39.2,16.4,14.2,21.2,17.5,9.4,8.3,10.6,12.8,15.9,20.5),
    ("ttt", 2): (28.8,20.7,23.0,9.0,36.6,15.4,13.1,20.2,16.9,9.2,8.3,10.2,12.5,14.8,19.7),
    ("ttt-online", 2): (16.8,13.8,15.5,8.5,23.4,13.3,11.5,16.8,12.7,9.4,8.4,9.7,12.4,11.5,17.0),
    ("baseline", 1): (21.7,17.1,17.0,9.0,44.0,12.1,13.9,14.3,13.4,9.2,8.9,9.0,13.2,12.0,17.3),
    ("joint", 1): (20.4,16.6,16.9,8.2,40.5,12.2,13.0,13.1,12.3,8.4,8.1,8.5,12.9,11.3,15.9),
    ("ttt", 1): (19.1,15.8,16.5,8.0,37.9,11.7,12.2,12.8,11.9,8.2,8.0,8.3,12.6,11.1,15.5),
    ("ttt-online", 1): (13.8,11.9,12.2,8.5,24.4,10.5,11.5,12.4,10.7,8.5,8.3,8.6,12.4,10.7,14.4),
}
# fmt: on


def paper_error(results: Mapping[str, Any], row: Mapping[str, Any]) -> float | None:
    """For a cell or a mean of cells; None unless the data, network, training, order and settings match."""
    model, method, settings = results["model"], row["method"], results["methods"][row["method"]]
    same_data = results["data"]["name"] in ("cifar10", "cifar10-c") and results["stream"] == "shuffled"
    if not same_data or model["architecture"] != _NETWORK or not model.get("plain_training", True):
        return None
    joint = model.get("jointly_trained")
    if method == "none":
        method = "joint" if joint else "baseline"
    else:
        papers = METHODS[method].settings() | {"lr": PAPER_LR} if method in ("ttt", "ttt-online") else None
        if (
            settings | {"views": None if settings.get("views") == 32 else settings.get("views")} != papers
            or not joint
        ):
            return None
    shifts = row.get("shifts") or [row["shift"]]
    if shifts == [CLEAN]:
        return _CLEAN[method]
    if not set(shifts) <= set(REPORTED):
        return None
    return sum(_ERRORS[method, row["severity"]][REPORTED.index(shift)] for shift in shifts) / len(shifts)
