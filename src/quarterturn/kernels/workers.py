"""One single-threaded worker per core.

On small images a PyTorch operation is too short to share between cores, so whole pieces of work
are shared instead. Convolutions and our kernels release the GIL, which lets threads do it.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_this_thread = threading.local()
_starting = threading.Lock()


def core_count() -> int:
    """As many cores as PyTorch may use: `OMP_NUM_THREADS` and `torch.set_num_threads` limit it."""
    return getattr(_this_thread, "cores", None) or torch.get_num_threads()


@cache
def _pool(cores: int, process: int) -> tuple[ThreadPoolExecutor, set[int]]:
    """One process's workers, since a parent's do not survive a fork, and the set of busy ones."""
    everyone = threading.Barrier(cores)

    def enlist(_: int) -> None:
        # The first query applies the process-wide default, which would otherwise undo the limit.
        torch.get_num_threads()
        torch.set_num_threads(1)
        _this_thread.cores = cores
        everyone.wait()

    pool = ThreadPoolExecutor(cores, "quarterturn")
    list(pool.map(enlist, range(cores)))
    # Each worker keeps its own limit, but setting it also changed the default for new threads.
    torch.set_num_threads(cores)
    return pool, set()


def spread(function: Callable[[T], R], items: Iterable[T], failed: threading.Event | None = None) -> list[R]:
    """`function` of each item, in order, computed on the workers.

    Calls may nest: a worker does its own items unless an idle one takes them first. After an error
    or Ctrl-C, `failed` is set so that long items can give up; none is running when this returns.
    """
    with _starting:
        pool, busy = _pool(core_count(), os.getpid())
    work = list(items)
    nested = hasattr(_this_thread, "cores")
    if nested and len(busy) >= core_count():
        # An item that is offered and taken back would stay in the queue until a worker is idle.
        return list(map(function, work))

    def occupy(item: T) -> R:
        busy.add(threading.get_ident())
        try:
            return function(item)
        finally:
            busy.discard(threading.get_ident())

    futures: dict[int, Future[R]] = {}
    try:
        for index in range(nested, len(work)):
            futures[index] = pool.submit(occupy, work[index])
        results = {
            index: function(item)
            for index, item in enumerate(work)
            if nested and (index == 0 or futures[index].cancel())
        }
        others = {future: index for index, future in futures.items() if index not in results}
        results |= {others[future]: future.result() for future in as_completed(others)}
        return [results[index] for index in range(len(work))]
    except BaseException:
        if failed is not None:
            failed.set()
        wait([future for future in futures.values() if not future.cancel()])
        raise
