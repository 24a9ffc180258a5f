"""AugMix views (Hendrycks et al., ICLR 2020) at severity 1, as MEMO draws them."""

import numpy as np
from PIL import Image, ImageOps

from quarterturn.models.preprocessing import Preprocessing
from quarterturn.objectives.views import draw_views

_CHAINS, _OPERATIONS = 3, 9


def augmix_views(
    images: np.ndarray, owners: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
) -> np.ndarray:
    """View i is a random crop of `images[owners[i]]`, blended with three chains of mild operations on it."""
    views = draw_views(list(images), owners, np.zeros_like(owners), preprocessing, rng)
    for view in views:
        crop, own_share = Image.fromarray(view), rng.random()
        mixed = np.float32(own_share) * view
        for share in rng.dirichlet(np.ones(_CHAINS)) * (1 - own_share):
            changed = crop
            for _ in range(rng.integers(1, 4)):
                changed = _operate(changed, rng)
            mixed += np.float32(share) * np.asarray(changed)
        view[:] = np.rint(mixed)
    return views


def _operate(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """`level` is the share of the operation's full range."""
    choice, level, sign = rng.integers(_OPERATIONS), rng.uniform(0.01, 0.1), 1 - 2 * int(rng.integers(2))
    shear, pixels = sign * 0.3 * level, sign * int(level * picture.width / 3)
    match choice:
        case 0:
            return ImageOps.autocontrast(picture)
        case 1:
            return ImageOps.equalize(picture)
        case 2:
            return ImageOps.posterize(picture, 4 - int(4 * level))
        case 3:
            return ImageOps.solarize(picture, 256 - int(256 * level))
        case 4:
            return picture.rotate(sign * int(30 * level), Image.Resampling.BILINEAR)
    matrix = [1.0, 0, 0, 0, 1, 0]
    place, amount = [(1, shear), (3, shear), (2, pixels), (5, pixels)][choice - 5]
    matrix[place] = amount
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
