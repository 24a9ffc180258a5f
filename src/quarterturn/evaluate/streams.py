"""The streams of a sweep: planned from the shifts and an order, and played as pictures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from quarterturn.data.image_set import ImageSet, Prepare
from quarterturn.data.prefetch import prefetch
from quarterturn.shifts.corruptions import CLEAN, corrupt_as_released
from quarterturn.shifts.orders import JOINED_ORDERS, burst_frame, stream_indices

# Places in a stream that are read and corrupted together, while those before them are classified.
_BLOCK = 64


@dataclass(frozen=True, eq=False)
class Condition:
    """`kind` is "clean", "released" or "generated". With `corrupts`, `data` is clean and shifted here."""

    shift: str
    severity: int
    kind: str
    data: ImageSet
    corrupts: bool

    def describe(self) -> dict[str, Any]:
        return {"shift": self.shift, "severity": self.severity, "kind": self.kind}


@dataclass(frozen=True, eq=False)
class Stream:
    """Place i holds picture `indices[i]` under `conditions[parts[i]]`."""

    order: str
    seed: int
    conditions: Sequence[Condition]
    parts: np.ndarray
    indices: np.ndarray

    def scored(self) -> list[tuple[Condition, range]]:
        """Each row of results, and the parts that it covers. A gradual stream is named for its end."""
        if self.order == "gradual":
            return [(self.conditions[-1], range(len(self.conditions)))]
        return [(condition, range(part, part + 1)) for part, condition in enumerate(self.conditions)]

    def play(self, fit: Prepare) -> Iterator[tuple[int, np.ndarray]]:
        """Each place and its picture. Those that cannot be read are left out."""
        blocks = np.split(np.arange(len(self.indices)), range(_BLOCK, len(self.indices), _BLOCK))
        for (pictures,) in prefetch((partial(self._block, places, fit) for places in blocks), 1):
            yield from pictures

    def _block(self, places: np.ndarray, fit: Prepare) -> list[tuple[int, np.ndarray]]:
        pictures = {
            part: self._read(self.conditions[part], self.indices[places[self.parts[places] == part]], fit)
            for part in np.unique(self.parts[places])
        }
        return [
            (place, burst_frame(image, self.seed, place) if self.order == "bursts" else image)
            for place in places.tolist()
            if (image := pictures[self.parts[place]].get(self.indices[place])) is not None
        ]

    def _read(self, condition: Condition, indices: np.ndarray, fit: Prepare) -> dict[int, np.ndarray]:
        read, images = condition.data.read_all(np.unique(indices), fit)
        if condition.corrupts and images:
            images = list(corrupt_as_released(images, condition.shift, condition.severity, self.seed, read))
        return dict(zip(read.tolist(), images, strict=True))


def plan_streams(
    wanted: Sequence[tuple[str, int]],
    condition_of: Callable[[str, int], Condition],
    order: str,
    seed: int,
    limit: int | None,
    distinct: bool,
) -> list[Stream]:
    """`limit` pictures for each wanted shift and severity: a stream each, or one for all."""
    streams = []
    for number, (shift, severity) in enumerate(wanted):
        levels = range(1, severity + 1) if order == "gradual" and shift != CLEAN else [severity]
        conditions = [condition_of(shift, level) for level in levels]
        indices = stream_indices(conditions[-1].data, order, seed, limit, number if distinct else 0)
        parts = np.arange(1, len(indices) + 1) * len(levels) // (len(indices) + 1)
        streams.append(Stream(order, seed, conditions, parts, indices))
    if order not in JOINED_ORDERS:
        return streams
    parts = np.concatenate([stream.parts + number for number, stream in enumerate(streams)])
    indices = np.concatenate([stream.indices for stream in streams])
    places = np.random.default_rng([5, seed]).permutation(len(parts)) if order == "mixed" else slice(None)
    return [Stream(order, seed, [stream.conditions[0] for stream in streams], parts[places], indices[places])]
