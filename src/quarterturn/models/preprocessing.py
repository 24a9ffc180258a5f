"""How a picture becomes a network's input."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quarterturn.data.pixels import SMALL_SIDE
from quarterturn.errors import InputError, require_choice
from quarterturn.settings import require_integer

_MAX_ASPECT = 16
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Preprocessing:
    """Scale the short side to `resize`, cut out the central `size` square, and normalise.

    `mean` and `std` are per channel, for pixels in [0, 1]. `squash` scales both sides to `resize`.
    `augmentation` is how training and test-time views are drawn: "pad-crop", the default up to
    64 px, or "resized-crop". `mirror` says whether half of the views are flipped.
    """

    size: int = 32
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    resize: int | None = None
    interpolation: str = "bilinear"
    squash: bool = False
    augmentation: str | None = None
    mirror: bool = True

    def __post_init__(self) -> None:
        require_integer("size", self.size, 8, 4096)
        if self.resize is not None:
            require_integer("resize", self.resize, self.size, 8192)
        require_choice("interpolation", self.interpolation, _FILTERS)
        require_choice("mirror", self.mirror, (True, False))
        if self.augmentation is None:
            object.__setattr__(self, "augmentation", "pad-crop" if self.small else "resized-crop")
        require_choice("augmentation", self.augmentation, ("pad-crop", "resized-crop"))
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        numbers = (*self.mean, *self.std)
        if len(self.mean) != 3 or len(self.std) != 3 or not np.isfinite(numbers).all():
            raise InputError("mean and std must each be three finite numbers, one per channel")
        if min(self.std) <= 0:
            raise InputError(f"std must be positive, not {self.std}")

    @property
    def small(self) -> bool:
        return self.size <= SMALL_SIDE

    def fit(self, image: np.ndarray) -> np.ndarray:
        """uint8 (H, W, 3) to (size, size, 3). A picture of that size passes through unchanged."""
        height, width = image.shape[:2]
        if height == width == self.size:
            return image
        # Scaling the whole of a long strip could take any amount of memory.
        if not self.squash and (excess := (max(height, width) - _MAX_ASPECT * min(height, width)) // 2) > 0:
            image = image[excess:-excess] if height > width else image[:, excess:-excess]
            height, width = image.shape[:2]
        # torchvision's rounding, so that models see the very pixels they were evaluated on.
        short = self.resize or self.size
        scaled = [
            short if self.squash else int(short * side / min(height, width)) for side in (width, height)
        ]
        left, top = (round((side - self.size) / 2) for side in scaled)
        picture = Image.fromarray(image).resize((scaled[0], scaled[1]), _FILTERS[self.interpolation])
        return np.asarray(picture.crop((left, top, left + self.size, top + self.size)))

    def for_training(self, image: np.ndarray) -> np.ndarray:
        """What training views are cut from: resized crops may use the whole photograph."""
        if self.augmentation == "pad-crop":
            return self.fit(image)
        # The smallest crops keep their detail, and a batch of large photos still fits in memory.
        factor = min(image.shape[:2]) // (3 * self.size)
        return np.asarray(Image.fromarray(image).reduce(factor)) if factor > 1 else image

    def normalise(self, pixels: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
        """uint8 (N, H, W, 3) to float32 (N, 3, H, W), channels-last in memory."""
        count, height, width, _ = pixels.shape
        # Tiled along whole rows, because broadcasting over three channels does not vectorise.
        mean, std = (
            torch.tensor(values, dtype=torch.float32, device=device).repeat(width)
            for values in (self.mean, self.std)
        )
        rows = torch.from_numpy(np.array(pixels, order="C")).to(device).view(-1, width * 3)
        scaled = rows.float().div_(255).sub_(mean).div_(std)
        return scaled.view(count, height, width, 3).permute(0, 3, 1, 2)


IMAGENET = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), resize=256)
