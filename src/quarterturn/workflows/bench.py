"""`bench`: methods x shifts x severities, each paired with the unadapted model."""

import json
import platform
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn import __version__
from quarterturn.adapt.methods import DEFAULT_METHOD, find_method
from quarterturn.data.atomic import PathLike, write_bytes
from quarterturn.data.catalog import Benchmark, Data, open_benchmark
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError, require_choice, warn_skipped
from quarterturn.evaluate.cells import Cell, Stream
from quarterturn.evaluate.summary import summarise
from quarterturn.evaluate.sweep import Sweep
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.workers import core_count
from quarterturn.models.loading import ModelSource, as_model
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import plain
from quarterturn.settings import listed, require_integer, require_seed
from quarterturn.shifts.corruptions import CLEAN, REPORTED, corrupt, expand_shifts
from quarterturn.shifts.orders import ORDERS, stream_indices

RESULTS_VERSION = 1


def bench(
    model: ModelSource,
    data: Data,
    methods: str | Sequence[str] = DEFAULT_METHOD,
    *,
    shifts: str | Sequence[str] | None = None,
    severities: int | Sequence[int] = 5,
    stream: str = "shuffled",
    limit: int | None = None,
    distinct: bool = False,
    seeds: int | Sequence[int] = 0,
    out: PathLike | None = None,
    device: str = "cpu",
    precision: str = "auto",
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score each method, and `none`, on each shift; return what `out`/results.json holds.

    `shifts` default to the 15 reported corruptions. Each stream has `limit` pictures: the same ones
    for every shift, or with `distinct` different ones. `settings` go to every method.

    >>> results = bench("cifar10-resnet26", "cifar10", ["ttt-online"], shifts="fog", limit=500, views=4)
    """
    require_choice("stream", stream, ORDERS)
    if limit is not None:
        require_integer("limit", limit, 1)
    elif distinct:
        raise InputError("distinct needs a limit: the number of images that each shift gets")
    levels, seeds = listed("severities", severities), listed("seeds", seeds)
    for level, seed in product(levels, seeds):
        require_integer("severity", level, 1, 5)
        require_seed(seed)
    chosen = [find_method(name, settings) for name in dict.fromkeys(["none", *listed("methods", methods)])]
    names = None if shifts is None else expand_shifts(listed("shifts", shifts), [CLEAN])
    backend, network = Backend.choose(device, precision), as_model(model)
    for method in chosen:
        if method.steps:
            method.objective.check(network)
    benchmark = open_benchmark(data)
    if benchmark.clean is not None:
        benchmark = replace(
            benchmark, clean=benchmark.clean.for_classes(network.classes, network.descriptions)
        )

    streams = []
    for part, (shift, level) in enumerate(_conditions(benchmark, names, levels)):
        kind, pictures = _pictures(benchmark, shift, level, network)
        corrupts = shift != CLEAN and pictures is benchmark.clean
        for seed in seeds:
            indices = stream_indices(pictures, stream, seed, limit, part if distinct else 0)
            streams.append(Stream(shift, level, seed, kind, pictures, indices, corrupts))
    sweep = Sweep(network, backend, None if out is None else Path(out))
    cells = [Cell(method, each) for each in streams for method in chosen]
    outcomes = sweep.run(cells, progress)

    skipped = sorted({cause for outcome in outcomes.values() for cause in outcome.skipped})
    for cause in skipped:  # a resumed run has not met these files itself
        warn_skipped(cause)
    results = {
        "format_version": RESULTS_VERSION,
        "model": {
            "name": network.name,
            "sha256": sweep.model_digest,
            "architecture": network.architecture,
            "classes": network.classes,
        },
        "data": {"name": benchmark.name, "limit": limit, "distinct": distinct, "skipped": skipped},
        "methods": {m.name: m.settings() | {"lr": m.rate(network)} if m.steps else {} for m in chosen},
        "stream": stream,
        "seeds": seeds,
        "provenance": _provenance(backend),
        **summarise(cells, outcomes, sweep, benchmark.is_imagenet_c),
    }
    text = json.dumps(results, indent=1, default=plain)
    if out is not None:
        write_bytes(Path(out, "results.json"), text.encode())
    return json.loads(text)


def _conditions(benchmark: Benchmark, names: list[str] | None, levels: list[int]) -> list[tuple[str, int]]:
    if names is None:
        # Of a partly downloaded benchmark, whatever it holds.
        held = {name for name, _ in benchmark.released}
        names = [name for name in REPORTED if benchmark.clean is not None or name in held] or list(REPORTED)
    return [(name, level) for name in names for level in ([0] if name == CLEAN else levels)]


def _pictures(benchmark: Benchmark, shift: str, level: int, model: Model) -> tuple[str, ImageSet]:
    """The kind of a stream, and the set that it draws on."""
    if read := benchmark.released.get((shift, level)):
        return benchmark.kind, read().for_classes(model.classes, model.descriptions)
    if benchmark.clean is None:
        raise InputError(
            f"{benchmark.name} holds no {shift} images at severity {level}, and no clean ones to make "
            "them from; choose other shifts or severities"
        )
    if shift == CLEAN:
        return CLEAN, benchmark.clean
    # Now, so that a download that it needs fails before any cell has run.
    corrupt(np.zeros((32, 32, 3), np.uint8), shift, level)
    return "generated", benchmark.clean


def _provenance(backend: Backend) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "numpy", "numba", "pillow", "scipy")}
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"quarterturn": __version__, "python": platform.python_version(), **libraries},
        "platform": platform.platform(),
        "cores": core_count(),
        "device": str(backend.device),
        "precision": backend.precision,
    }
