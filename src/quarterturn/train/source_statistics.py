"""What the training domain looks like, to the eye and to the network."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from scipy import fft
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model

# Orthonormal rows: grey, red - blue, red - 2 green + blue.
_COLOUR_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])


class _Moments:
    """The running mean and variance of named quantities."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}

    def add(self, name: str, values: Tensor) -> None:
        mean = values.mean(0)
        variance = (values - mean).square_().mean(0).cpu().double()
        mean = mean.cpu().double()
        self.sums[name] = self.sums.get(name, 0) + len(values) * torch.stack([mean, variance + mean**2])
        self.counts[name] = self.counts.get(name, 0) + len(values)

    def result(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, sums in self.sums.items():
            mean, square = sums / self.counts[name]
            found |= {
                f"{name}/mean": mean.float(),
                f"{name}/variance": (square - mean**2).clamp(min=0).float(),
            }
        return found


def source_statistics(model: Model, batches: Iterable[np.ndarray], backend: Backend) -> dict[str, Tensor]:
    """The mean and variance, over the pictures, of three things.

    `spectrum`: each 2-D DCT coefficient on each colour axis. `probabilities`: the class outputs.
    `norm/NAME`: each channel that enters a normalisation layer.
    """
    moments = _Moments()
    # Not `backend.prepare`: fusing would hide the normalisation layers.
    network = model.clone().to(backend.device)

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        # A LayerNorm has its channels last, unless it is one of the libraries' 2-D subclasses.
        channels_last = isinstance(layer, nn.LayerNorm) and not type(layer).__name__.endswith("2d")
        rows = x if channels_last else x.movedim(1, -1)
        moments.add(f"norm/{name}", rows.reshape(-1, rows.shape[-1]))

    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm | nn.GroupNorm | nn.LayerNorm):
            layer.register_forward_pre_hook(partial(watch, name))
    count = 0
    with backend.predicting():
        for pixels in batches:
            spectrum = fft.dctn(pixels @ (_COLOUR_AXES.T / 255), axes=(1, 2), norm="ortho")
            moments.add("spectrum", torch.from_numpy(spectrum))
            logits = network(model.preprocessing.normalise(pixels, backend.device))
            moments.add("probabilities", logits.softmax(1))
            count += len(pixels)
    return moments.result() | {"images": torch.tensor(count)}
