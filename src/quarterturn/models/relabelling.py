"""Pointing a trained model at other classes."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from quarterturn.data.image_set import match_names
from quarterturn.errors import InputError
from quarterturn.models.model import Model, replace_last_layer, seeded


def relabel(model: Model, classes: Sequence[str], seed: int) -> None:
    """Give the class branch a new last layer. A class that the model knew keeps its weights."""
    descriptions = list(classes)
    with seeded(seed), torch.no_grad():
        old, new = replace_last_layer(model.classifier, len(model.classes), len(classes))
        for row, name in enumerate(classes):
            with suppress(InputError):
                known = int(match_names("", [name], model.classes, model.descriptions)[0])
                new.weight[row] = old.weight[known]
                new.bias[row] = 0 if old.bias is None else old.bias[known]
                descriptions[row] = model.descriptions[known] if model.descriptions else name
    model.classes = tuple(classes)
    model.descriptions = () if descriptions == list(classes) else tuple(descriptions)
