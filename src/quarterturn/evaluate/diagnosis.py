"""What a stream's pictures say about whether adaptation can help, before any is tried."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.adapt.corrections.repair import Repairer
from quarterturn.adapt.corrections.watch import Watch
from quarterturn.adapt.methods.auto_single import has_statistics
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.objectives.rotation import Rotation
from quarterturn.objectives.views import turn_views
from quarterturn.train.rotation_check import rotation_error

# The paper's.
_BATCH = 128


def diagnose_pictures(
    model: Model, images: Sequence[np.ndarray], labels: np.ndarray | None, backend: Backend
) -> dict[str, Any]:
    """Whichever of `shift_size`, `rotation_error` and `gradients` the model and the labels allow."""
    found: dict[str, Any] = {"images": len(images)}
    if has_statistics(model):
        repairer = Repairer(model.statistics)
        positions = np.array([repairer.look(image).position for image in images])
        if (size := Watch.of_sample(positions, repairer.group_positions).shift) is not None:
            found["shift_size"] = size
    if model.rotation is not None:
        found["rotation_error"] = rotation_error(model, images, backend)
        if labels is not None:
            found["gradients"] = gradient_alignment(model, images, labels, backend)
    return found


def gradient_alignment(
    model: Model, images: Sequence[np.ndarray], labels: np.ndarray, backend: Backend
) -> dict[str, Any]:
    """Inner products and cosines, on the trunk, of the class gradient with that of all four turns.

    `inner` and `cosine` list each picture's, as in the theorem. `batch_inner` and `batch_cosine` are
    of the mean gradients of 128 pictures, averaged over such batches, as in the paper's figure.
    """
    network = backend.prepare(model).requires_grad_(False)
    trunk = list(network.trunk.requires_grad_().parameters())

    def pair(image: np.ndarray, label: int) -> Tensor:
        def class_loss() -> Tensor:
            logits = network(model.preprocessing.normalise(image[None], backend.device)).float()
            return F.cross_entropy(logits, torch.tensor([label], device=backend.device))

        turned = Rotation().losses(network, *turn_views(image[None], "expand"), backend.device)
        gradients = (backend.gradients(losses, trunk, False)[1] for losses in ([class_loss], turned))
        return torch.stack([torch.cat([g.flatten() for g in each]) for each in gradients])

    singly, batches = [], []
    for part in np.array_split(np.arange(len(images)), max(len(images) // _BATCH, 1)):
        mean = torch.zeros(())
        for at in part:
            singly.append(_agreement(gradients := pair(images[at], int(labels[at]))))
            mean = mean + gradients / len(part)
        batches.append(_agreement(mean))
    (inner, cosine), (batch_inner, batch_cosine) = zip(*singly, strict=True), np.mean(batches, 0)
    return {"inner": inner, "cosine": cosine, "batch_inner": batch_inner, "batch_cosine": batch_cosine}


def _agreement(gradients: Tensor) -> tuple[float, float]:
    first, second = gradients.cpu().double()
    inner = float(first @ second)
    return inner, inner / (float(first.norm() * second.norm()) or 1)
