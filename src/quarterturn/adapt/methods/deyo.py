"""`deyo`."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.method import Pictures
from quarterturn.adapt.methods.sar import LowerTent
from quarterturn.adapt.methods.tent import entropy_gradient
from quarterturn.objectives.entropy import entropy_of, reliable_entropy

_GRID, _LEAST_DROP = 4, 0.2


@dataclass(frozen=True, kw_only=True)
class DeYO(LowerTent):
    """Tent on the sure pictures whose answer rests on shape: shuffling their patches lowers its probability.

    The loss is mean((exp(E0 - H) + exp(drop)) * H). Lee et al., "Entropy Is Not Enough for Test-Time
    Adaptation: From the Perspective of Disentangled Factors", ICLR 2024.
    """

    def step(self, learner: Learner, images: Pictures, rng: np.random.Generator) -> Tensor:
        answers = self.predict(learner, images)
        doubt, classes = entropy_of(answers), answers.shape[1]
        sure, drop = doubt < 0.5 * math.log(classes), torch.zeros_like(answers[:, 0])
        if sure.any():
            confidence, best = answers[sure].max(1)
            shuffled = [shuffle_patches(image, rng) for image in np.asarray(images)[sure.numpy()]]
            drop[sure] = confidence - self.predict(learner, shuffled).gather(1, best[:, None])[:, 0]
        if (kept := drop > _LEAST_DROP).any():
            weights = (reliable_entropy(classes) - doubt).exp() + drop.exp()
            self.update(learner, entropy_gradient(learner, images, kept * weights / kept.sum()))
        return answers


def shuffle_patches(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The patches of a 4 x 4 grid in a random order. Up to three last rows and columns stay in place."""
    side = len(image) // _GRID
    whole, shuffled = _GRID * side, image.copy()
    patches = image[:whole, :whole].reshape(_GRID, side, _GRID, side, 3).swapaxes(1, 2)
    moved = rng.permutation(patches.reshape(-1, side, side, 3)).reshape(patches.shape)
    shuffled[:whole, :whole] = moved.swapaxes(1, 2).reshape(whole, whole, 3)
    return shuffled
