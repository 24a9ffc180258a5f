"""From the options of `bench` and `diagnose` to methods and streams."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import find_method
from quarterturn.data.catalog import Benchmark
from quarterturn.errors import InputError, require_choice
from quarterturn.evaluate.streams import Condition, Stream, plan_streams
from quarterturn.models.model import Model
from quarterturn.settings import listed, require_integer, require_known, require_seed
from quarterturn.shifts.corruptions import CLEAN, REPORTED, expand_shifts, require_ready
from quarterturn.shifts.orders import ORDERS

Methods = str | Method | Sequence[str | Method]


def choose_methods(methods: Methods, settings: Mapping[str, Any], model: Model) -> list[Method]:
    """`none` and the given methods, each with the settings that are for it."""
    found = list(dict.fromkeys(find_method(method, {}) for method in ["none", *listed("methods", methods)]))
    if len({method.name for method in found}) < len(found):
        raise InputError("two methods have the same name; give each of your own a new one")
    # A setting for one method comes later, so that it wins.
    keys = {m: {start + name: name for start in ("", f"{m.name}.") for name in m.settings()} for m in found}
    asked = found[1:] or found
    unknown = [key for key in settings if not any(key in keys[method] for method in asked)]
    require_known(", ".join(m.name for m in asked), unknown, {name for m in asked for name in m.settings()})
    own = {m: {name: settings[key] for key, name in keys[m].items() if key in settings} for m in asked}
    return [method.with_settings(own.get(method, {})).for_model(model) for method in found]


def choose_streams(
    benchmark: Benchmark,
    model: Model,
    shifts: str | Sequence[str] | None,
    severities: int | Sequence[int],
    order: str,
    seeds: int | Sequence[int],
    limit: int | None,
    distinct: bool,
) -> list[Stream]:
    require_choice("stream", order, ORDERS)
    if limit is not None:
        require_integer("limit", limit, 1)
    elif distinct:
        raise InputError("distinct needs a limit: the number of images that each shift gets")
    levels, seeds = listed("severities", severities), listed("seeds", seeds)
    for level in levels:
        require_integer("severity", level, 1, 5)
    for seed in seeds:
        require_seed(seed)
    if shifts is not None:
        names = expand_shifts(listed("shifts", shifts), [CLEAN])
    else:
        # Of a partly downloaded benchmark, whatever it holds.
        held = {name for name, _ in benchmark.released}
        names = [name for name in REPORTED if benchmark.clean is not None or name in held] or list(REPORTED)
    # Cached, so that the conditions made from one set share it, and it is hashed once.
    for_model = cache(lambda data: data.for_classes(model.classes, model.descriptions))

    @cache
    def condition_of(shift: str, level: int) -> Condition:
        found = find_condition(benchmark, shift, level)
        return replace(found, data=for_model(found.data))

    wanted = [(name, level) for name in names for level in ([0] if name == CLEAN else levels)]
    plans = [plan_streams(wanted, condition_of, order, seed, limit, distinct) for seed in seeds]
    return [stream for by_seed in zip(*plans, strict=True) for stream in by_seed]


def find_condition(benchmark: Benchmark, shift: str, level: int) -> Condition:
    """The benchmark's own files for that shift, or else its clean pictures, to be shifted here."""
    if read := benchmark.released.get((shift, level)):
        return Condition(shift, level, benchmark.kind, read(), corrupts=False)
    if benchmark.clean is None:
        raise InputError(
            f"{benchmark.name} holds no {shift} images at severity {level}, and no clean ones to make "
            "them from; choose other shifts or severities"
        )
    if shift == CLEAN:
        return Condition(shift, level, CLEAN, benchmark.clean, corrupts=False)
    require_ready(shift, level)
    return Condition(shift, level, "generated", benchmark.clean, corrupts=True)
