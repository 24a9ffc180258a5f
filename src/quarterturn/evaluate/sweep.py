"""Running many cells, and keeping each finished one so that a killed run resumes."""

import hashlib
import json
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from quarterturn import __version__
from quarterturn.data.image_set import ImageSet
from quarterturn.evaluate.cells import Cell, Outcome, run_cell
from quarterturn.evaluate.cluster import Cluster
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.workers import core_count, spread
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import TensorFile, plain
from quarterturn.progress import progress_bar

RECORDS_FILE = TensorFile("records", version=1)


class Sweep:
    """A cell's file is named for everything that decides its result, so a stale one is never used."""

    def __init__(
        self, model: Model, backend: Backend, folder: Path | None, cluster: Cluster | None = None
    ) -> None:
        self.model, self.backend, self.folder, self.cluster = model, backend, folder, cluster
        self.model_digest = model.digest()
        self._attached_digest = model.attachment_digest()
        self.data_digest = cache(ImageSet.digest)

    def records_name(self, cell: Cell) -> str:
        method, stream = cell.method, cell.stream
        identity = [
            [__version__, self.model_digest, self.backend.device.type],
            [repr(method), self._attached_digest, self.backend.precision] if method.adapts else None,
            [[each.describe(), self.data_digest(each.data)] for each in stream.conditions],
            [stream.order, stream.seed, stream.parts.tolist(), stream.indices.tolist()],
        ]
        key = hashlib.sha256(json.dumps(identity, default=plain).encode()).hexdigest()[:16]
        last = stream.conditions[-1]
        title = stream.order if len(stream.scored()) > 1 else f"{last.shift}-{last.severity}"
        return f"records/{method.name}-{title}-{key}.safetensors"

    def run(self, cells: Sequence[Cell], progress: bool) -> dict[Cell, Outcome]:
        paths = {}
        if self.folder is not None:
            (self.folder / "records").mkdir(parents=True, exist_ok=True)
            paths = {cell: self.folder / self.records_name(cell) for cell in cells}
        outcomes = {cell: _read(path) for cell, path in paths.items() if path.exists()}
        # Unadapted cells first: they are quick, and meet bad data early. Then longest first.
        pending = sorted((c for c in cells if c not in outcomes), key=lambda c: (c.cost > 0, -c.cost))
        total, done = (sum(len(cell.stream.indices) for cell in group) for group in (cells, outcomes))
        failed = threading.Event()
        with progress_bar("images", total, progress, done) as advance:

            def keep(cell: Cell, outcome: Outcome) -> None:
                if cell in paths:
                    _write(paths[cell], outcome)
                outcomes[cell] = outcome

            def run_here(cell: Cell) -> None:
                keep(cell, run_cell(cell, self.model, self.backend, advance, failed))

            if self.cluster:
                for cell, outcome in self.cluster.run(pending, self.model):
                    keep(cell, outcome)
                    advance(len(cell.stream.indices))
            elif self._spreads(pending):
                spread(run_here, pending, failed)
            else:
                for cell in pending:
                    run_here(cell)
        return {cell: outcomes[cell] for cell in cells}

    def _spreads(self, cells: Sequence[Cell]) -> bool:
        """A few streams of large pictures do better with all the cores on each."""
        if self.backend.prefers_workers(self.model.preprocessing.size):
            return True
        return self.backend.device.type == "cpu" and sum(cell.cost > 0 for cell in cells) >= core_count()


def _write(path: Path, outcome: Outcome) -> None:
    header = {name: value for name, value in vars(outcome).items() if name != "records"}
    RECORDS_FILE.write(path, header, {name: torch.tensor(v) for name, v in outcome.records.items()})


def _read(path: Path) -> Outcome:
    header, tensors = RECORDS_FILE.read(path)
    records = {name: values.numpy() for name, values in tensors.items()}
    return Outcome(records, header["seconds"], header["skipped"], header["guard_events"])
