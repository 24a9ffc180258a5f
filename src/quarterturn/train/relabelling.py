"""Pointing a trained model at other classes."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quarterturn.data.image_set import ImageSet, match_names
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model, replace_last_layer, seeded

_IMAGES_A_CLASS = 100
_PENALTY = 1e-3


def relabel(model: Model, classes: Sequence[str], data: ImageSet, backend: Backend) -> None:
    """Give the class branch a new last layer that is already good, so that fine-tuning can be gentle.

    If the model knew every class, their weights are kept. Otherwise the layer is fitted to `data`.
    """
    old_classes, old_descriptions = model.classes, model.descriptions
    with seeded(0):
        old, new = replace_last_layer(model.classifier, len(old_classes), len(classes))
    model.classes, model.descriptions = tuple(classes), ()
    with suppress(InputError):
        known = match_names(data.name, classes, old_classes, old_descriptions)
        bias = torch.zeros(len(known)) if old.bias is None else old.bias[known]
        new.load_state_dict({"weight": old.weight[known], "bias": bias})
        model.descriptions = tuple(old_descriptions[at] for at in known) if old_descriptions else ()
        return

    features, labels = [], []
    with new.register_forward_pre_hook(lambda _, inputs: features.append(_pooled(inputs[0]))):
        network = backend.prepare(model)
    every_label, order = data.require_labels(), np.random.default_rng(0).permutation(len(data))
    chosen = [at for c in range(len(classes)) for at in order[every_label[order] == c][:_IMAGES_A_CLASS]]
    with backend.predicting():
        for indices, images in data.read(chosen, model.preprocessing.fit, 32):
            network(model.preprocessing.normalise(np.stack(images), backend.device))
            labels.append(torch.from_numpy(every_label[indices]))
    if not labels:
        raise InputError(f"the images in {data.name} cannot be read")
    weight, bias = _logistic_regression(torch.cat(features), torch.cat(labels), len(classes))
    new.load_state_dict({"weight": weight.view(new.weight.shape), "bias": bias})


def _pooled(features: Tensor) -> Tensor:
    return (features.mean((2, 3)) if features.ndim == 4 else features).cpu()


def _logistic_regression(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    # Standardised, so that one penalty suits every network.
    centre, scale = features.mean(0), features.var(0, correction=0).mean().sqrt().clamp(min=1e-6)
    standard = (features - centre) / scale
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(F.linear(standard, weight, bias), labels) + _PENALTY * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return (weight / scale).detach(), (bias - weight @ centre / scale).detach()
