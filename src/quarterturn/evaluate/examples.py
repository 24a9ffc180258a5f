"""A few of the pictures that adaptation fixed and broke, kept with the results for the report."""

import base64
import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from quarterturn.evaluate.cells import Cell, Outcome, unadapted_outcomes
from quarterturn.models.model import Model

_OF_EACH_KIND, _SIDE = 8, 96


def pick_examples(outcomes: Mapping[Cell, Outcome], method: str, model: Model) -> list[dict[str, Any]]:
    """A fair sample, over all of that method's streams."""
    unadapted = unadapted_outcomes(outcomes)
    runs = [(c.stream, each, unadapted[c.stream]) for c, each in outcomes.items() if c.method.name == method]
    judged_in, examples = runs[0][0].conditions[0].data.classes, []
    assert judged_in is not None
    names = model.descriptions if model.descriptions and judged_in == model.classes else judged_in
    for kind, wrong_now in (("fixed", False), ("broken", True)):
        changed = [
            np.flatnonzero((own.wrong == wrong_now) & (base.wrong != wrong_now)) for _, own, base in runs
        ]
        owners, places = np.repeat(range(len(runs)), list(map(len, changed))), np.concatenate(changed)
        for chosen in np.sort(np.random.default_rng(0).permutation(len(places))[:_OF_EACH_KIND]):
            (stream, own, base), at = runs[owners[chosen]], places[chosen]
            part, index = own.records["part"][[at]], own.records["index"][[at]]
            for _, image in replace(stream, parts=part, indices=index).play(model.preprocessing.fit):
                classes = {
                    "label": names[own.records["label"][at]],
                    "before": names[base.records["prediction"][at]],
                    "after": names[own.records["prediction"][at]],
                }
                shift = stream.conditions[part[0]].shift
                examples.append(
                    {"kind": kind, "method": method, "shift": shift, **classes, "png": _png(image)}
                )
    return examples


def _png(image: np.ndarray) -> str:
    picture, file = Image.fromarray(image), io.BytesIO()
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
