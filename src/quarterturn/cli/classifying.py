"""The commands that classify a stream."""

import sys
from contextlib import closing, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from quarterturn.cli.options import (
    AS_SAVED,
    ON_CPU,
    Compute,
    Loading,
    Seed,
    Settings,
    parse_settings,
)
from quarterturn.errors import import_extra
from quarterturn.report.rows import format_row
from quarterturn.serve.limits import Limits

_USUAL_LIMITS = Limits()


def predict(
    model: str,
    inputs: Annotated[list[str], Parameter(json_list=False)],
    /,
    *,
    method: str | None = None,
    state: Path | None = None,
    format: Literal["table", "jsonl", "csv"] = "table",
    top: Annotated[int, Parameter(alias="--top-k")] = 1,
    every: int = 1,
    settings: Settings = None,
    seed: int | None = None,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Classify images in the order given, adapting on the way.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    inputs
        Image files, folders, CSVs, .npy arrays, videos, live URLs, or - for paths on standard input.
    method
        auto (the default), auto-single, none, ttt, ttt-online, ttt-bn, or a published one: norm, tent,
        memo, eata, sar, deyo, roid.
    state
        A file that carries adaptation from run to run.
    format
        How to print the answers, one row an image.
    top
        How many classes to list for each image.
    every
        Use only each Nth frame of a video.
    settings
        NAME=VALUE, such as lr=1e-4 or guard=true; a wrong name lists the method's.
    seed
        Of the method's randomness: 0, or the one that the state was saved with.
    """
    from quarterturn import Adapter, load
    from quarterturn.workflows.predict import open_adapter, predict

    given = {
        "method": method,
        "seed": seed,
        "precision": None if compute.precision == "auto" else compute.precision,
    }
    choices = {name: value for name, value in given.items() if value is not None}
    choices |= parse_settings(settings, signature(Adapter).parameters)
    network = load(model, **loading.keywords())
    adapter = open_adapter(network, state, compute.device, choices)
    count, changed, tell = 0, 0, partial(print, file=sys.stderr)
    with closing(predict(network, adapter, inputs, state, tell, top, every)) as rows:
        for count, row in enumerate(rows, 1):
            print(format_row(row, format, first=count == 1), flush=True)
            changed += row["label"] != row["unadapted"]["label"]
    tell(f"{count:,} images; {adapter.method.name} changed {changed:,} answers; status: {adapter.status}")


def serve(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: Annotated[str | None, Parameter(env_var="QUARTERTURN_TOKEN")] = None,
    state_dir: Path | None = None,
    method: str = "auto",
    settings: Settings = None,
    seed: Seed = 0,
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = _USUAL_LIMITS,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Classify images over HTTP, adapting to each stream of them separately.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    host
        The address to listen on. Any but loopback needs a token.
    port
        0 takes any free one.
    token
        What clients must send as their bearer token.
    state_dir
        A folder that carries each stream's adaptation from run to run.
    method
        Any that predict takes.
    settings
        NAME=VALUE, as for predict.
    """
    for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client"):
        import_extra(module, "serve")
    from quarterturn.serve.access import listen, url_of

    with listen(host, port, token) as listener:
        from quarterturn import Adapter, load
        from quarterturn.serve.server import serving

        choices = {"method": method, "seed": seed, "precision": compute.precision}
        choices |= parse_settings(settings, signature(Adapter).parameters)
        network = load(model, **loading.keywords())
        with serving(network, choices, compute.device, state_dir, limits, token) as server:
            print(f"serving {model} at {url_of(listener)}", file=sys.stderr, flush=True)
            # uvicorn raises the signal again once it has stopped.
            with suppress(KeyboardInterrupt):
                server.run([listener])
