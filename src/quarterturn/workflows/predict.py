"""`predict`: classify a stream of files, adapting on the way."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import Tensor

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.method import Method
from quarterturn.adapt.methods import DEFAULT_METHOD
from quarterturn.data.atomic import require_writable
from quarterturn.data.stream import Picture, read_stream
from quarterturn.errors import InputError
from quarterturn.models.model import Model
from quarterturn.settings import require_integer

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
    require_integer("top", top, 1, len(model.classes))
    require_integer("every", every, 1)
    adapts = adapter.method.adapts
    unadapted = Adapter(model, "none", device=adapter.backend.device) if adapts else None
    saved, seen, status = time.monotonic(), adapter.seen, adapter.status
    try:
        for batch in _batches(adapter.method, inputs, model, every):
            images = [picture.pixels for picture in batch]
            answers = _ranked(adapter(images), model, top)
            plain = _ranked(unadapted(images), model, 1) if unadapted else answers
            for picture, ranked, before in zip(batch, answers, plain, strict=True):
                place = {"source": picture.source, "frame": picture.frame}
                yield {**place, **ranked[0], "unadapted": before[0], "top": ranked}
            earlier, status = status, adapter.status
            for event in status.events:
                if event.image > earlier.seen:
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


def _ranked(probabilities: Tensor, model: Model, top: int) -> list[list[dict[str, Any]]]:
    def answer(confidence: float, index: int) -> dict[str, Any]:
        described = {"description": model.descriptions[index]} if model.descriptions else {}
        return {"label": model.classes[index], **described, "confidence": round(confidence, 6)}

    confidences, indices = probabilities.topk(top)
    return [list(map(answer, *pair)) for pair in zip(confidences.tolist(), indices.tolist(), strict=True)]
