"""A method's error beside the unadapted model's, on the very same pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_Z_95 = 1.959964

# fmt: off
ALEXNET_ERRORS = {
    "gaussian_noise": .886428, "shot_noise": .894468, "impulse_noise": .922640,
    "defocus_blur": .819880, "glass_blur": .826268, "motion_blur": .785948, "zoom_blur": .798360,
    "snow": .866816, "frost": .826572, "fog": .819324, "brightness": .564592, "contrast": .853204,
    "elastic_transform": .646056, "pixelate": .717840, "jpeg_compression": .606500,
}
# fmt: on


def compare(wrong: np.ndarray, unadapted_wrong: np.ndarray, pictures: np.ndarray) -> dict[str, Any]:
    """Errors, their difference and its 95% interval, in percent.

    `pictures` says which picture each answer was for. Answers for one picture, under several shifts
    or seeds, are not independent, so they are summed before the spread is taken.
    """
    change = wrong.astype(np.float64) - unadapted_wrong
    difference = change.mean()
    residuals = np.bincount(pictures, change - difference)
    # One imagined fixed picture and one broken (Bonett and Price, 2012) keep a small sample honest.
    margin = _Z_95 * np.sqrt((residuals**2).sum() + 2) / len(change)
    low, high = 100 * max(difference - margin, -1.0), 100 * min(difference + margin, 1.0)
    return {
        "images": len(change),
        "error": 100 * int(wrong.sum()) / len(change),
        "unadapted_error": 100 * int(unadapted_wrong.sum()) / len(change),
        "difference": 100 * float(difference),
        "interval": [float(low), float(high)],
        "verdict": "better" if high < 0 else "worse" if low > 0 else "unclear",
        "fixed": int((change < 0).sum()),
        "broken": int((change > 0).sum()),
    }


def mean_corruption_error(cells: Sequence[Mapping[str, Any]]) -> float | None:
    """ImageNet-C's mCE of one method's cells; None unless all 15 corruptions x 5 severities are there."""
    ratios = []
    for shift, alexnet in ALEXNET_ERRORS.items():
        own = [cell for cell in cells if cell["shift"] == shift]
        if len({cell["severity"] for cell in own}) < 5:
            return None
        ratios.append(np.mean([cell["error"] for cell in own]) / alexnet)
    return float(np.mean(ratios))
