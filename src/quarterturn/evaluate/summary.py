"""From a sweep's per-image records to its rows of results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quarterturn.errors import InputError
from quarterturn.evaluate.cells import Cell, Outcome, unadapted_outcomes
from quarterturn.evaluate.paired import compare, mean_corruption_error
from quarterturn.evaluate.streams import Condition
from quarterturn.evaluate.sweep import Sweep
from quarterturn.shifts.corruptions import CLEAN


class _Score(NamedTuple):
    """One method under one condition, beside the unadapted model."""

    cell: Cell
    condition: Condition
    own: Outcome
    unadapted: Outcome


def summarise(outcomes: Mapping[Cell, Outcome], sweep: Sweep, with_mce: bool) -> dict[str, Any]:
    """A row per method and condition; a mean per method and severity, over corruptions and seeds; and mCE."""
    scores = [
        _Score(cell, condition, outcomes[cell].of(parts), base.of(parts))
        for stream, base in unadapted_outcomes(outcomes).items()
        for condition, parts in stream.scored()
        for cell in outcomes
        if cell.stream is stream
    ]
    rows = [
        {
            "method": score.cell.method.name,
            **score.condition.describe(),
            "seed": score.cell.stream.seed,
            **_paired([score]),
            "discarded": int(score.own.records["discarded"].sum()),
            "guard_events": score.own.guard_events,
            "data_sha256": sweep.data_digest(score.condition.data),
            "records": sweep.records_name(score.cell) if sweep.folder else None,
        }
        for score in scores
    ]
    groups: dict[tuple[int, str], list[_Score]] = {}
    for score in scores:
        if score.condition.shift != CLEAN:
            groups.setdefault((score.condition.severity, score.cell.method.name), []).append(score)
    means = [
        {
            "method": method,
            "shifts": list(dict.fromkeys(score.condition.shift for score in group)),
            "severity": severity,
            "kind": "+".join(sorted({score.condition.kind for score in group})),
            **_paired(group),
        }
        for (severity, method), group in groups.items()
        if len(group) > 1
    ]
    methods = dict.fromkeys(cell.method.name for cell in outcomes) if with_mce else {}
    mce = {name: mean_corruption_error([row for row in rows if row["method"] == name]) for name in methods}
    return {"cells": rows, "means": means, "mce": {name: v for name, v in mce.items() if v is not None}}


def _paired(group: Sequence[_Score]) -> dict[str, Any]:
    own, base = [score.own for score in group], [score.unadapted for score in group]
    pictures, base_pictures = (np.concatenate([o.records["index"] for o in side]) for side in (own, base))
    if not np.array_equal(pictures, base_pictures):
        raise InputError("the images changed during the run, so the methods cannot be paired; run it again")
    wrong, base_wrong = (np.concatenate([o.wrong for o in side]) for side in (own, base))
    return compare(wrong, base_wrong, pictures) | {"seconds": sum(o.seconds for o in own)}
