"""`predict`: classify a stream of files, adapting on the way."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import DEFAULT_METHOD
from quarterturn.data.atomic import require_writable
from quarterturn.data.stream import Picture, read_stream
from quarterturn.errors import InputError
from quarterturn.models.model import Model
from quarterturn.settings import require_integer
from quarterturn.workflows.rows import Rows

_SAVE_SECONDS = 60


def open_adapter(model: Model, state: Path | None, device: str, choices: Mapping[str, Any]) -> Adapter:
    """A new adapter, or the one saved in `state`, which must then agree with the `choices` given."""
    if state is not None:
        require_writable(state)
    if state is None or not state.exists():
        return Adapter(model, device=device, **{"method": DEFAULT_METHOD, **choices})
    adapter = Adapter.resume(state, model, device=device)
    saved = {"method": adapter.method.name, "seed": adapter.seed, "precision": adapter.backend.precision}
    saved |= adapter.method.settings()
    for name, value in choices.items():
        if saved.get(name) != value and (adapter.method.adapts or name == "method"):
            raise InputError(
                f"{state} was saved with {name}={saved.get(name)}, not {value}; "
                "drop that option, or use a new state file"
            )
    return adapter


def predict(
    model: Model,
    adapter: Adapter,
    inputs: Iterable[str],
    state: Path | None,
    tell: Callable[[str], None],
    top: int = 1,
    every: int = 1,
) -> Generator[dict[str, Any], None, None]:
    """A row for each picture, as soon as it is known. `state` is saved each minute, and at the end.

    `tell` gets a line when adaptation starts or stops, and when the guard acts.
    """
    rows = Rows(model, adapter.backend)
    rows.require_top(top)
    require_integer("every", every, 1)
    saved, seen, status = time.monotonic(), adapter.seen, adapter.status
    try:
        for batch in _batches(adapter.method, inputs, model, every):
            yield from rows.answer(adapter, batch, top)
            earlier, status = status, adapter.status
            for event in status.events_since(earlier):
                tell(f"the guard {event}")
            if status.activity != earlier.activity:
                tell(f"by image {status.seen:,}: {status}")
            if state is not None and time.monotonic() - saved > _SAVE_SECONDS:
                adapter.save(state)
                saved = time.monotonic()
    finally:
        if state is not None and adapter.seen > seen:
            adapter.save(state)
    if adapter.seen == seen:
        raise InputError("the input holds no readable images")


def _batches(method: Method, inputs: Iterable[str], model: Model, every: int) -> Iterator[list[Picture]]:
    """Whatever has been read so far; but full batches for a method whose answers depend on them."""
    read = read_stream(inputs, model.preprocessing.fit, max(method.span, 8) if method.adapts else 64, every)
    if not method.batched:
        return read
    pictures = chain.from_iterable(read)
    return iter(lambda: list(islice(pictures, method.span)), [])
