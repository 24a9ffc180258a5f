"""`bench`: methods x shifts x severities, each paired with the unadapted model."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from quarterturn import __version__
from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import DEFAULT_METHOD, find_method
from quarterturn.data.atomic import PathLike, write_bytes
from quarterturn.data.catalog import Benchmark, Data, open_benchmark
from quarterturn.errors import InputError, require_choice, warn_skipped
from quarterturn.evaluate.cells import Cell
from quarterturn.evaluate.streams import Condition, plan_streams
from quarterturn.evaluate.summary import summarise
from quarterturn.evaluate.sweep import Sweep
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.workers import core_count
from quarterturn.models.loading import ModelSource, as_model
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import plain
from quarterturn.settings import listed, require_integer, require_known, require_seed
from quarterturn.shifts.corruptions import CLEAN, REPORTED, corrupt, expand_shifts
from quarterturn.shifts.orders import ORDERS

RESULTS_VERSION = 1


def bench(
    model: ModelSource,
    data: Data,
    methods: str | Method | Sequence[str | Method] = DEFAULT_METHOD,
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
    for every shift, or with `distinct` different ones. `methods` are names or your own objects. A
    setting goes to every method that has it, or with a name such as "tent.lr" to that one.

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
    chosen = _configured(listed("methods", methods), settings)
    names = None if shifts is None else expand_shifts(listed("shifts", shifts), [CLEAN])
    backend, network = Backend.choose(device, precision), as_model(model)
    chosen = [method.for_model(network) for method in chosen]
    benchmark = open_benchmark(data)
    if benchmark.clean is not None:
        benchmark = replace(
            benchmark, clean=benchmark.clean.for_classes(network.classes, network.descriptions)
        )

    wanted, condition_of = _wanted(benchmark, names, levels), cache(partial(_condition, benchmark, network))
    plans = [plan_streams(wanted, condition_of, stream, seed, limit, distinct) for seed in seeds]
    streams = [each for by_seed in zip(*plans, strict=True) for each in by_seed]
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
        "methods": {m.name: m.settings() if m.adapts else {} for m in chosen},
        "stream": stream,
        "seeds": seeds,
        "provenance": _provenance(backend),
        **summarise(cells, outcomes, sweep, benchmark.is_imagenet_c),
    }
    text = json.dumps(results, indent=1, default=plain)
    if out is not None:
        write_bytes(Path(out, "results.json"), text.encode())
    return json.loads(text)


def _configured(methods: Sequence[str | Method], settings: Mapping[str, Any]) -> list[Method]:
    """`none` and the given methods, each with the settings that are for it."""
    found = list(dict.fromkeys(find_method(method, {}) for method in ["none", *methods]))
    if len({method.name for method in found}) < len(found):
        raise InputError("two methods have the same name; give each of your own a new one")
    known = {
        f"{prefix}{name}"
        for m in found[1:] or found
        for prefix in ("", f"{m.name}.")
        for name in m.settings()
    }
    for name in settings.keys() - known:
        require_known(
            ", ".join(m.name for m in found[1:] or found), [name], {n for n in known if "." not in n}
        )

    def own(method: Method) -> dict[str, Any]:
        keys = {f"{prefix}{name}": name for prefix in ("", f"{method.name}.") for name in method.settings()}
        return {name: settings[key] for key, name in keys.items() if key in settings}

    return [method.with_settings(own(method)) if method.adapts else method for method in found]


def _wanted(benchmark: Benchmark, names: list[str] | None, levels: list[int]) -> list[tuple[str, int]]:
    if names is None:
        # Of a partly downloaded benchmark, whatever it holds.
        held = {name for name, _ in benchmark.released}
        names = [name for name in REPORTED if benchmark.clean is not None or name in held] or list(REPORTED)
    return [(name, level) for name in names for level in ([0] if name == CLEAN else levels)]


def _condition(benchmark: Benchmark, model: Model, shift: str, level: int) -> Condition:
    if read := benchmark.released.get((shift, level)):
        pictures = read().for_classes(model.classes, model.descriptions)
        return Condition(shift, level, benchmark.kind, pictures, corrupts=False)
    if benchmark.clean is None:
        raise InputError(
            f"{benchmark.name} holds no {shift} images at severity {level}, and no clean ones to make "
            "them from; choose other shifts or severities"
        )
    if shift == CLEAN:
        return Condition(shift, level, CLEAN, benchmark.clean, corrupts=False)
    # Now, so that a download that it needs fails before any cell has run.
    corrupt(np.zeros((32, 32, 3), np.uint8), shift, level)
    return Condition(shift, level, "generated", benchmark.clean, corrupts=True)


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
