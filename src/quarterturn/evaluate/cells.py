"""One cell of a sweep: one method on one stream."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.method import Method
from quarterturn.errors import InputError
from quarterturn.evaluate.streams import Stream
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.progress import Advance


@dataclass(frozen=True, eq=False)
class Cell:
    method: Method
    stream: Stream

    @property
    def cost(self) -> int:
        """Roughly, to start the longest first."""
        method = self.method
        return (
            method.adapts * len(self.stream.indices) * (10 if method.span == 1 else 1) * (1 + method.episodic)
        )


@dataclass(frozen=True, eq=False)
class Outcome:
    """`records`: `index`, `part`, `label`, `prediction`, `confidence`, `loss` and `discarded`."""

    records: dict[str, np.ndarray]
    seconds: float
    skipped: list[str] = field(default_factory=list)
    guard_events: list[dict[str, Any]] = field(default_factory=list)

    @property
    def wrong(self) -> np.ndarray:
        return self.records["prediction"] != self.records["label"]

    def of(self, parts: range) -> "Outcome":
        """What concerns those parts of the stream, with their share of the time."""
        chosen = np.isin(self.records["part"], parts)
        records = {name: values[chosen] for name, values in self.records.items()}
        events = [event for event in self.guard_events if chosen[event["image"] - 1]]
        return replace(
            self, records=records, seconds=self.seconds * float(chosen.mean()), guard_events=events
        )


def unadapted_outcomes(outcomes: Mapping[Cell, Outcome]) -> dict[Stream, Outcome]:
    return {cell.stream: outcome for cell, outcome in outcomes.items() if cell.method.name == "none"}


def run_cell(
    cell: Cell, model: Model, backend: Backend, advance: Advance, cancelled: threading.Event
) -> Outcome:
    stream, method = cell.stream, cell.method
    adapter = Adapter(model, method, seed=stream.seed, precision=backend.precision, device=backend.device)
    # Short calls, so that progress shows and Ctrl-C is soon obeyed.
    in_bulk = not method.adapts or (method.functional and method.episodic)
    call_size = 64 if in_bulk else method.span * max(4 // method.span, 1)
    pictures, scores, seconds = stream.play(model.preprocessing.fit), [], 0.0
    played: list[int] = []
    events: list[dict[str, Any]] = []
    while call := dict(islice(pictures, call_size)):
        if cancelled.is_set():
            raise CancelledError
        earlier, began = adapter.status, time.perf_counter()
        probabilities = adapter(np.stack(list(call.values()))).numpy()
        seconds += time.perf_counter() - began
        discarded = np.zeros(len(call), np.int64)
        discarded[-1] = (status := adapter.status).discarded - earlier.discarded
        events += map(asdict, status.events_since(earlier))
        scores.append(_score(probabilities, stream, list(call)) | {"discarded": discarded})
        played += call
        advance(len(call))
    for condition, parts in stream.scored():
        if not np.isin(stream.parts[played], parts).any():
            raise InputError(f"none of the chosen images in {condition.data.name} can be read")
    records = {name: np.concatenate([each[name] for each in scores]) for name in scores[0]}
    missing = np.setdiff1d(np.arange(len(stream.indices)), played)
    sets = [stream.conditions[part].data for part in stream.parts[missing]]
    skipped = [
        data.skipped[str(data.images[i])] for data, i in zip(sets, stream.indices[missing], strict=True)
    ]
    return Outcome(records, seconds, skipped, events)


def _score(probabilities: np.ndarray, stream: Stream, places: list[int]) -> dict[str, np.ndarray]:
    indices, parts = stream.indices[places], stream.parts[places]
    rows = zip(parts, indices, probabilities, strict=True)
    judged = (stream.conditions[part].data.judge(index, answer) for part, index, answer in rows)
    probabilities, labels = map(np.array, zip(*judged, strict=True))
    of_label = probabilities[np.arange(len(labels)), labels]
    return {
        "index": indices,
        "part": parts,
        "label": labels,
        "prediction": probabilities.argmax(1),
        "confidence": probabilities.max(1),
        "loss": -np.log(of_label.clip(min=np.finfo(np.float32).tiny)),
    }
