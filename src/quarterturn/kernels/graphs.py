"""CUDA graphs: a small step is hundreds of kernels, whose launches take longer than their work."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UPS = 3
_capturing = threading.Lock()


class Replayed:
    """A pure function of tensors whose shapes never change. On other devices it is simply called."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], device: torch.device) -> None:
        self._function, self._device = function, device
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The next call may overwrite the results."""
        if self._device.type != "cuda":
            return self._function(*(each.to(self._device) for each in inputs))
        with torch.cuda.device(self._device):
            self._graph = self._graph or self._capture(inputs)
            for place, each in zip(self._inputs, inputs, strict=True):
                place.copy_(each, non_blocking=True)
            self._graph.replay()
        return self._outputs

    def _capture(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [each.to(self._device, copy=True) for each in inputs]
        graph, aside = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        # Libraries choose algorithms and allocate on their first calls, which a graph cannot record.
        with torch.cuda.stream(aside):
            for _ in range(_WARM_UPS):
                self._function(*self._inputs)
        torch.cuda.current_stream().wait_stream(aside)
        with _capturing, torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
            self._outputs = self._function(*self._inputs)
        return graph
