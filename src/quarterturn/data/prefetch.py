"""Decoding ahead of the computation, in bounded memory."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
DECODERS = min(os.cpu_count() or 1, 8)


def prefetch(jobs: Iterable[Callable[[], T]], most: int) -> Iterator[list[T]]:
    """The jobs' results in order, in lists of up to `most`.

    A list is cut short when no further job has arrived, so a live source is answered at once.
    """
    waiting: queue.Queue[Future[T] | None] = queue.Queue(most)
    closed = threading.Event()
    pool = ThreadPoolExecutor(DECODERS, "quarterturn-decode")

    def produce() -> None:
        last: Future[T] | None = None
        try:
            for job in jobs:
                waiting.put(pool.submit(job))
                if closed.is_set():
                    return
        except Exception as error:
            last = Future()
            last.set_exception(error)
        if not closed.is_set():
            waiting.put(last)

    # A daemon, because it may be blocked on standard input or a camera when the run ends.
    threading.Thread(target=produce, daemon=True).start()
    try:
        while (future := waiting.get()) is not None:
            batch = [future.result()]
            while len(batch) < most and not waiting.empty():
                upcoming = waiting.queue[0]
                # What came before the end, or before an error, is delivered first.
                if upcoming is None or upcoming.exception():
                    break
                waiting.get()
                batch.append(upcoming.result())
            yield batch
    finally:
        closed.set()
        pool.shutdown(cancel_futures=True)
        with suppress(queue.Empty):
            waiting.get_nowait()  # unblocks the producer
