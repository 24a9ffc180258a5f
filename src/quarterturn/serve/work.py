"""The queue between requests and the cores."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from quarterturn.serve.limits import Refusal

T = TypeVar("T")


class WorkQueue:
    """For the event loop's thread only."""

    def __init__(self, workers: int, most: int) -> None:
        self.length, self._most = 0, most
        self._pool = ThreadPoolExecutor(workers, "quarterturn-request")
        self._turns: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the queue's length also bounds memory."""
        if self.length >= self._most:
            raise Refusal(503, f"the queue has its limit of {self._most:,} requests; try again shortly")
        self.length += 1
        try:
            yield
        finally:
            self.length -= 1

    async def run(self, stream: str | None, work: Callable[[], T]) -> T:
        """One stream's work is done in order, and takes one worker at most."""
        async with self._turns.setdefault(stream, asyncio.Lock()):
            return await asyncio.wrap_future(self._pool.submit(work))
