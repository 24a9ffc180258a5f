"""From a sweep's per-image records to its rows of results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quarterturn.errors import InputError
from quarterturn.evaluate.cells import Cell, Outcome
from quarterturn.evaluate.paired import compare, mean_corruption_error
from quarterturn.evaluate.sweep import Sweep
from quarterturn.shifts.corruptions import CLEAN


def summarise(
    cells: Sequence[Cell], outcomes: Mapping[Cell, Outcome], sweep: Sweep, with_mce: bool
) -> dict[str, Any]:
    """A row per cell; a mean per method and severity, over corruptions and seeds; and mCE."""
    unadapted = {cell.stream: outcomes[cell] for cell in cells if cell.method.name == "none"}

    def paired(group: Sequence[Cell]) -> dict[str, Any]:
        own, base = [outcomes[cell] for cell in group], [unadapted[cell.stream] for cell in group]
        pictures, base_pictures = (np.concatenate([o.records["index"] for o in side]) for side in (own, base))
        if not np.array_equal(pictures, base_pictures):
            raise InputError(
                "the images changed during the run, so the methods cannot be paired; run it again"
            )
        return compare(
            np.concatenate([o.wrong for o in own]), np.concatenate([o.wrong for o in base]), pictures
        )

    rows = [
        {
            "method": cell.method.name,
            **cell.stream.describe(),
            **paired([cell]),
            "seconds": outcomes[cell].seconds,
            "discarded": outcomes[cell].discarded,
            "data_sha256": sweep.data_digest(cell.stream.data),
            "records": sweep.records_name(cell) if sweep.folder else None,
        }
        for cell in cells
    ]
    groups: dict[tuple[int, str], list[Cell]] = {}
    for cell in cells:
        if cell.stream.shift != CLEAN:
            groups.setdefault((cell.stream.severity, cell.method.name), []).append(cell)
    means = [
        {
            "method": method,
            "shifts": list(dict.fromkeys(cell.stream.shift for cell in group)),
            "severity": severity,
            "kind": "+".join(sorted({cell.stream.kind for cell in group})),
            **paired(group),
        }
        for (severity, method), group in groups.items()
        if len(group) > 1
    ]
    methods = dict.fromkeys(cell.method.name for cell in cells) if with_mce else {}
    mce = {name: mean_corruption_error([row for row in rows if row["method"] == name]) for name in methods}
    return {"cells": rows, "means": means, "mce": {name: v for name, v in mce.items() if v is not None}}
