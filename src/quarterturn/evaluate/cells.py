"""One cell of a sweep: one method on one stream."""

import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.methods import Method
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.progress import Advance
from quarterturn.shifts.corruptions import corrupt_as_released

_BATCH = 64


@dataclass(frozen=True, eq=False)
class Stream:
    """`kind` is "clean", "released" or "generated". With `corrupts`, `data` is clean and shifted here."""

    shift: str
    severity: int
    seed: int
    kind: str
    data: ImageSet
    indices: np.ndarray
    corrupts: bool

    def describe(self) -> dict[str, Any]:
        return {"shift": self.shift, "severity": self.severity, "seed": self.seed, "kind": self.kind}


@dataclass(frozen=True, eq=False)
class Cell:
    method: Method
    stream: Stream

    @property
    def cost(self) -> int:
        return len(self.stream.indices) * self.method.steps


@dataclass(frozen=True, eq=False)
class Outcome:
    """`records` has `index`, `label`, `prediction`, `confidence` and `loss`, in stream order."""

    records: dict[str, np.ndarray]
    seconds: float
    discarded: int
    skipped: list[str] = field(default_factory=list)

    @property
    def wrong(self) -> np.ndarray:
        return self.records["prediction"] != self.records["label"]


def run_cell(
    cell: Cell, model: Model, backend: Backend, advance: Advance, cancelled: threading.Event
) -> Outcome:
    stream, method = cell.stream, cell.method
    adapter = Adapter(
        model, method.name, seed=stream.seed, precision=backend.precision, device=backend.device,
        **method.settings(),
    )  # fmt: skip
    # Short calls, so that progress shows and Ctrl-C is soon obeyed.
    call_size = 4 if method.steps else _BATCH
    parts, seconds = [], 0.0
    for indices, fitted in stream.data.read(stream.indices, model.preprocessing.fit, _BATCH):
        images = np.stack(fitted)
        if stream.corrupts:
            images = corrupt_as_released(fitted, stream.shift, stream.severity, stream.seed, indices)
        for start in range(0, len(images), call_size):
            if cancelled.is_set():
                raise CancelledError
            began = time.perf_counter()
            probabilities = adapter(images[start : start + call_size]).numpy()
            seconds += time.perf_counter() - began
            parts.append(_score(probabilities, indices[start : start + call_size], stream.data))
            advance(len(probabilities))
    if not parts:
        raise InputError(f"none of the chosen images in {stream.data.name} can be read")
    records = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    missing = np.setdiff1d(stream.indices, records["index"])
    skipped = [stream.data.skipped[str(stream.data.images[index])] for index in missing]
    return Outcome(records, seconds, adapter.discarded, skipped)


def _score(probabilities: np.ndarray, indices: np.ndarray, data: ImageSet) -> dict[str, np.ndarray]:
    labels = data.require_labels()[indices]
    of_label = probabilities[np.arange(len(labels)), labels]
    return {
        "index": indices,
        "label": labels,
        "prediction": probabilities.argmax(1),
        "confidence": probabilities.max(1),
        "loss": -np.log(of_label.clip(min=np.finfo(np.float32).tiny)),
    }
