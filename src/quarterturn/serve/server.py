"""`serve`: from a model to a running server, until it is stopped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from quarterturn.adapt.adapter import Adapter
from quarterturn.models.model import Model
from quarterturn.serve.limits import Limits
from quarterturn.serve.routes import make_app
from quarterturn.serve.streams import Streams
from quarterturn.workflows.predict import open_adapter
from quarterturn.workflows.rows import Rows


@contextmanager
def serving(
    model: Model,
    choices: Mapping[str, Any],
    device: str,
    folder: Path | None,
    limits: Limits,
    token: str | None,
) -> Iterator[uvicorn.Server]:
    """A server that is ready to run. Its streams are saved when the block ends."""
    first = open_adapter(model, None, device, choices)
    # All spelt out, so that a state from a server with other settings is refused.
    choices = {name: value for name, value in choices.items() if (name, value) != ("precision", "auto")}
    choices |= {"method": first.method.name, "seed": first.seed, **first.method.settings()}
    precision = first.backend.precision
    stateless = (
        first
        if first.method.episodic
        else Adapter(model, "auto-single", seed=first.seed, precision=precision, device=device)
    )
    with Streams(partial(open_adapter, model, device=device, choices=choices), folder, limits) as streams:
        app = make_app(Rows(model, first.backend), streams, stateless, limits, token)
        del first
        yield uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
