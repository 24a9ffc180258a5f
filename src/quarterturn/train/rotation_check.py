"""Whether the rotation task says anything about these pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quarterturn.kernels.backend import Backend
from quarterturn.models.model import TURNS, Model
from quarterturn.objectives.views import turn_views

# Guessing is wrong 75% of the time.
_UNLEARNABLE_ERROR = 62.5
# Levels within which pixels count as one colour, after JPEG coding.
_FLAT = 6
_BATCH = 4


def check_rotation(
    model: Model, held_out: Sequence[np.ndarray], sample: np.ndarray, backend: Backend
) -> dict[str, Any]:
    """The branch's error on all four turns of `held_out`, and a verdict: learnt, unlearnable or trivial."""
    error = rotation_error(model, held_out, backend)
    measured = f"{error:.0f}% error on {len(held_out):,} held-out images, where guessing gives 75%"
    if giveaway := _giveaway(sample):
        verdict = "trivial"
        explanation = (
            f"rotation is trivial here: {giveaway} the turn away ({measured}), so ttt and ttt-online "
            "will learn little about the pictures; crop that away and attach again"
        )
    elif error > _UNLEARNABLE_ERROR:
        verdict = "unlearnable"
        explanation = (
            f"rotation is unlearnable here ({measured}): the pictures have no upright, as with top-down "
            "views, or they or the steps are too few; ttt and ttt-online will not help"
        )
    else:
        verdict, explanation = "learnt", f"rotation was learnt: {measured}"
    return {"verdict": verdict, "error": error, "images": len(held_out), "explanation": explanation}


def rotation_error(model: Model, images: Sequence[np.ndarray], backend: Backend) -> float:
    """In percent, over all four turns of each picture."""
    network = backend.prepare(model)
    wrong = 0
    with backend.predicting():
        for start in range(0, len(images), _BATCH):
            views, turns = turn_views(np.stack(images[start : start + _BATCH]), "expand")
            logits = network(model.preprocessing.normalise(views, backend.device), turns=True)
            wrong += int((logits.argmax(1).cpu() != torch.from_numpy(turns)).sum())
    return 100 * wrong / (TURNS * len(images))


def _giveaway(images: np.ndarray) -> str | None:
    depth = max(images.shape[1] // 32, 1)
    edges = (images[:, :depth], images[:, :, :depth], images[:, -depth:], images[:, :, -depth:])
    flat = np.array([np.ptp(edge, axis=(1, 2)).max(axis=1) <= _FLAT for edge in edges])
    # A plain background is flat on every side; bars are flat on one axis only.
    if ((flat[0] & flat[2]) != (flat[1] & flat[3])).mean() > 0.5:
        return "bars along the edges give"
    fixed = np.ptp(images, axis=0).max(axis=2) <= 4 * _FLAT
    if (fixed & ~np.rot90(fixed)).mean() > 0.01:
        return "a part that never changes, such as a timestamp or a fixed background, gives"
    return None
