"""The views of `draw_views`, made on the device from the picture and six numbers each."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.models.model import TURNS
from quarterturn.models.preprocessing import Preprocessing
from quarterturn.objectives.views import Crops

_TURNED = np.array([np.linalg.matrix_power([[0, -1], [1, 0]], turn) for turn in range(TURNS)])


def view_maps(crops: Crops, turns: np.ndarray, side: int) -> np.ndarray:
    """(views, 2, 3): from a place in the view to its place in the picture, both from -1 to 1."""
    starts, ends = crops.boxes[:, :2] / side, crops.boxes[:, 2:] / side
    scales = ends - starts
    scales[:, 0] *= 1 - 2 * crops.flips
    return np.dstack([scales[..., None] * _TURNED[turns], starts + ends - 1]).astype(np.float32)


class DeviceViews:
    """For pictures of the model's size. Their crops are never shrunk, so they need no antialiasing."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._side, self._padded = preprocessing.size, preprocessing.augmentation == "pad-crop"
        along = (2 * torch.arange(self._side, device=device) + 1) / self._side - 1
        self._down, self._across = along[:, None, None], along[:, None]
        self._mean, self._std = (
            255 * torch.tensor(each, device=device).view(3, 1, 1)
            for each in (preprocessing.mean, preprocessing.std)
        )

    def whole(self, image: Tensor) -> Tensor:
        """uint8 (side, side, 3) to the network's input (1, 3, side, side)."""
        return (image.permute(2, 0, 1)[None] - self._mean) / self._std

    def cut(self, image: Tensor, maps: Tensor) -> Tensor:
        by_x, by_y, centres = maps[:, None, None].unbind(-1)
        places = (by_x * self._across + by_y * self._down + centres).flatten(0, 1)
        modes = ("nearest", "zeros") if self._padded else ("bilinear", "border")
        pixels = F.grid_sample(
            image.permute(2, 0, 1)[None].float(), places[None], *modes, align_corners=False
        )
        return (pixels[0].unflatten(1, (-1, self._side)).transpose(0, 1) - self._mean) / self._std
