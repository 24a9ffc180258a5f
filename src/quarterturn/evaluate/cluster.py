"""Running cells on a Ray cluster. Each goes whole to one worker, and its outcome comes back to the caller."""

import logging
import socket
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import quarterturn
from quarterturn.data.image_set import ImageSet
from quarterturn.errors import InputError, import_extra
from quarterturn.evaluate.cells import Cell, Outcome, run_cell
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model

_CONNECT_SECONDS = 5
# How often a cell starts again after its worker has died.
_RETRIES = 5


class Cluster:
    """`backend` is the workers', so the caller's own machine needs no GPU."""

    def __init__(self, ray: Any, device: str, precision: str) -> None:
        gpus = ray.cluster_resources().get("GPU", 0)
        if device not in ("cpu", "cuda") or (device == "cuda" and not gpus):
            raise InputError(f"on this cluster the device must be cpu{' or cuda' * bool(gpus)}, not {device}")
        if gpus and device == "cpu":
            warnings.warn("the cluster has GPUs; --device cuda gives each cell one", stacklevel=1)
        self._ray = ray
        self._task = ray.remote(num_cpus=1, num_gpus=int(device == "cuda"), max_retries=_RETRIES)
        self.backend: Backend = self._result(self._task(_choose).remote(device, precision))

    def run(self, cells: Sequence[Cell], model: Model) -> Iterator[tuple[Cell, Outcome]]:
        """In the order in which they finish."""
        ray, run = self._ray, self._task(_run)
        # Sent once, though many cells use them.
        shared = cache(lambda data: self._put((data.anchored(), _file_sizes(data))))
        shared_model, running = self._put(model), {}
        try:
            for cell in cells:
                data = [shared(condition.data) for condition in cell.stream.conditions]
                bare = self._put(_with_data(cell, [None] * len(data)))
                running[run.remote(quarterturn.__version__, bare, shared_model, self.backend, *data)] = cell
            while running:
                (done,), _ = ray.wait(list(running))
                yield running.pop(done), self._result(done)
        finally:
            for task in running:
                ray.cancel(task)

    def _put(self, value: Any) -> Any:
        try:
            return self._ray.put(value)
        except TypeError as error:
            cause = error.__cause__ or error
            raise InputError(f"the model or a method cannot be pickled for the cluster ({cause})") from error

    def _result(self, task: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(task)
        except errors.RayTaskError as error:
            if isinstance(error.cause, InputError | OSError):
                raise InputError(f"on a worker: {error.cause}") from error
            raise
        except errors.RayError as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"the cluster failed ({cause}); check that each node has quarterturn, and repeat the command"
            ) from error


@contextmanager
def connected(address: str, device: str, precision: str) -> Iterator[Cluster]:
    """`address` is "auto", HOST:PORT or ray://HOST:PORT. The caller's own connection is used as it is."""
    ray = import_extra("ray", "cluster")
    ours = not ray.is_initialized()
    if ours:
        _connect(ray, address)
    try:
        yield Cluster(ray, device, precision)
    finally:
        if ours:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address != "auto":
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.port is None:
                raise ValueError("it has no port")
            # Ray itself would keep trying for minutes.
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error}); give the address that 'ray start --head' printed"
        ) from error
    except RuntimeError as error:  # such as another version of Ray or Python
        raise InputError(f"cannot join the cluster at {address}: {' '.join(str(error).split())}") from error


def _with_data(cell: Cell, data: Sequence[Any]) -> Cell:
    conditions = [replace(each, data=own) for each, own in zip(cell.stream.conditions, data, strict=True)]
    return replace(cell, stream=replace(cell.stream, conditions=conditions))


def _file_sizes(data: ImageSet) -> list[int]:
    files = (Path(item) for item in data.images if isinstance(item, str | Path))
    return [file.stat().st_size if file.exists() else -1 for file in files]


def _choose(device: str, precision: str) -> Backend:
    return Backend.choose(device, precision)


def _run(
    version: str, cell: Cell, model: Model, backend: Backend, *sent: tuple[ImageSet, list[int]]
) -> Outcome:
    if version != quarterturn.__version__:
        raise InputError(
            f"quarterturn is {quarterturn.__version__} here, not {version}; install the same one"
        )
    for data, sizes in sent:
        if _file_sizes(data) != sizes:
            raise InputError(
                f"the files of {data.name} are missing or differ; put them at the same path on every node"
            )
    return run_cell(
        _with_data(cell, [data for data, _ in sent]),
        model,
        backend,
        lambda amount, note="": None,
        threading.Event(),
    )
