"""`diagnose`: will adaptation help on this data, and why."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import DEFAULT_METHOD
from quarterturn.data.atomic import PathLike
from quarterturn.data.catalog import Data, open_benchmark
from quarterturn.data.image_set import ImageSet
from quarterturn.evaluate.diagnosis import diagnose_pictures
from quarterturn.evaluate.streams import Stream
from quarterturn.evaluate.sweep import Sweep
from quarterturn.kernels.backend import Backend
from quarterturn.models.loading import ModelSource, as_model
from quarterturn.models.model import Model
from quarterturn.progress import progress_bar
from quarterturn.settings import require_integer, require_seed
from quarterturn.shifts.corruptions import CLEAN
from quarterturn.shifts.orders import stream_indices
from quarterturn.workflows.bench import score
from quarterturn.workflows.planning import Methods, choose_methods, choose_streams
from quarterturn.workflows.results import describe_run, save_results

_USUAL_LIMIT = 1000
# Of each stream, for the gradients, the rotation error and the size of the shift.
_EXAMINED = 256


def diagnose(
    model: ModelSource,
    data: Data,
    methods: Methods = DEFAULT_METHOD,
    *,
    shifts: str | Sequence[str] | None = None,
    severities: int | Sequence[int] = 5,
    limit: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    device: str = "cpu",
    precision: str = "auto",
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """`bench`'s results, with a list `diagnostics`. Without labels there is only that list.

    The pictures are taken as they are, unless `shifts` names corruptions. `limit` defaults to 1,000
    pictures, or all if there are fewer.

    >>> results = diagnose("cifar10-resnet26", "camera_samples/", out="runs/camera")
    """
    require_seed(seed)
    backend, network = Backend.choose(device, precision), as_model(model)
    chosen, benchmark = choose_methods(methods, settings, network), open_benchmark(data)
    if limit is not None:
        require_integer("limit", limit, 1)
    elif benchmark.count_pictures() > _USUAL_LIMIT:
        limit = _USUAL_LIMIT
    sweep = Sweep(network, backend, None if out is None else Path(out))
    if benchmark.clean is not None and benchmark.clean.labels is None and shifts is None:
        results = _without_labels(sweep, benchmark.clean, chosen, limit, seed, progress)
    else:
        shifts = CLEAN if shifts is None and benchmark.clean is not None else shifts
        streams = choose_streams(benchmark, network, shifts, severities, "shuffled", seed, limit, False)
        results = score(sweep, benchmark, streams, chosen, progress)
        results["diagnostics"] = _with_labels(network, streams, backend, progress)
    results["data"] |= {"limit": limit, "distinct": False}
    return save_results(results, out)


def _with_labels(model: Model, streams: Sequence[Stream], backend: Backend, progress: bool) -> list[Any]:
    with progress_bar("examining shifts", len(streams), progress) as advance:

        def examine(stream: Stream) -> dict[str, Any]:
            (condition,) = stream.conditions
            pictures = dict(islice(stream.play(model.preprocessing.fit), _EXAMINED))
            labels = condition.data.require_labels()[stream.indices[list(pictures)]]
            trainable = condition.data.classes == model.classes
            found = diagnose_pictures(model, list(pictures.values()), labels if trainable else None, backend)
            advance(1)
            return condition.describe() | found

        return backend.map(examine, streams, model.preprocessing.size)


def _without_labels(
    sweep: Sweep, data: ImageSet, methods: Sequence[Method], limit: int | None, seed: int, progress: bool
) -> dict[str, Any]:
    model, backend = sweep.model, sweep.backend
    indices = stream_indices(data, "stored", seed, limit)
    adapters = [
        Adapter(model, m, seed=seed, precision=backend.precision, device=backend.device) for m in methods
    ]
    images = data.sample(indices, model.preprocessing.fit)
    with progress_bar("methods", len(methods), progress) as advance:
        answers = {}
        for adapter in adapters:
            answers[adapter.method.name] = adapter(images).argmax(1).numpy()
            advance(1)
    plain = answers.pop("none")
    sample = [images[at] for at in np.random.default_rng(seed).permutation(len(images))[:_EXAMINED]]
    found = diagnose_pictures(model, sample, None, backend) | {"shift": CLEAN, "severity": 0}
    found["changed"] = {name: 100 * np.mean(own != plain) for name, own in answers.items()}
    return {
        **describe_run(sweep, methods),
        "data": {"name": data.name, "skipped": sorted(data.skipped.values())},
        "stream": "stored",
        "seeds": [seed],
        "cells": [],
        "means": [],
        "mce": {},
        "diagnostics": [found],
    }
