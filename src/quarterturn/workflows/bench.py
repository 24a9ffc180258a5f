"""`bench`: methods x shifts x severities, each paired with the unadapted model."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import DEFAULT_METHOD
from quarterturn.data.atomic import PathLike
from quarterturn.data.catalog import Benchmark, Data, open_benchmark
from quarterturn.errors import warn_skipped
from quarterturn.evaluate.cells import Cell
from quarterturn.evaluate.cluster import connected
from quarterturn.evaluate.examples import pick_examples
from quarterturn.evaluate.streams import Stream
from quarterturn.evaluate.summary import summarise
from quarterturn.evaluate.sweep import Sweep
from quarterturn.kernels.backend import Backend
from quarterturn.models.loading import ModelSource, as_model
from quarterturn.workflows.planning import Methods, choose_methods, choose_streams
from quarterturn.workflows.results import describe_run, save_results


def bench(
    model: ModelSource,
    data: Data,
    methods: Methods = DEFAULT_METHOD,
    *,
    shifts: str | Sequence[str] | None = None,
    severities: int | Sequence[int] = 5,
    stream: str = "shuffled",
    limit: int | None = None,
    distinct: bool = False,
    seeds: int | Sequence[int] = 0,
    out: PathLike | None = None,
    cluster: str | None = None,
    device: str = "cpu",
    precision: str = "auto",
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score each method, and `none`, on each shift; return what `out`/results.json holds.

    `shifts` default to the 15 reported corruptions. Each stream has `limit` pictures: the same ones
    for every shift, or with `distinct` different ones. `methods` are names or your own objects. A
    setting goes to every method that has it, or with a name such as "tent.lr" to that one.
    `cluster` is the address of a Ray cluster to run on.

    >>> results = bench("cifar10-resnet26", "cifar10", ["ttt-online"], shifts="fog", limit=500, views=4)
    """
    network = as_model(model)
    chosen, benchmark = choose_methods(methods, settings, network), open_benchmark(data)
    streams = choose_streams(benchmark, network, shifts, severities, stream, seeds, limit, distinct)
    with nullcontext() if cluster is None else connected(cluster, device, precision) as workers:
        backend = workers.backend if workers else Backend.choose(device, precision)
        sweep = Sweep(network, backend, None if out is None else Path(out), workers)
        results = score(sweep, benchmark, streams, chosen, progress)
    results["data"] |= {"limit": limit, "distinct": distinct}
    return save_results(results, out)


def score(
    sweep: Sweep, benchmark: Benchmark, streams: Sequence[Stream], methods: Sequence[Method], progress: bool
) -> dict[str, Any]:
    cells = [Cell(method, stream) for stream in streams for method in methods]
    outcomes = sweep.run(cells, progress)
    skipped = sorted({cause for outcome in outcomes.values() for cause in outcome.skipped})
    for cause in skipped:  # a resumed run has not met these files itself
        warn_skipped(cause)
    return {
        **describe_run(sweep, methods),
        "data": {"name": benchmark.name, "standard": benchmark.standard, "skipped": skipped},
        "stream": streams[0].order,
        "seeds": list(dict.fromkeys(stream.seed for stream in streams)),
        **summarise(outcomes, sweep, with_mce=benchmark.standard == "imagenet" and benchmark.clean is None),
        "examples": pick_examples(outcomes, methods[-1].name, sweep.model),
    }
