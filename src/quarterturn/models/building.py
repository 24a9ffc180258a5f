"""From an architecture's description, or a ready network, to a Model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from quarterturn.errors import InputError, require_choice, some_of
from quarterturn.kernels.backend import Backend
from quarterturn.models import libraries
from quarterturn.models.model import Model, seeded
from quarterturn.models.preprocessing import Preprocessing
from quarterturn.models.resnet import PreActResNet
from quarterturn.models.splitting import split_network

PREACT_RESNET = "preact-resnet"
OWN_NETWORK = "own"


def build_model(
    architecture: Mapping[str, Any], classes: Sequence[str], preprocessing: Preprocessing, seed: int = 0
) -> Model:
    """A freshly initialised model with no rotation branch."""
    options = dict(architecture)
    family = options.pop("family")
    require_choice("architecture family", family, (PREACT_RESNET, *libraries.LIBRARIES))
    with seeded(seed):
        if family == PREACT_RESNET:
            halves = PreActResNet(**options).build(len(classes))
            return Model(halves, architecture, classes, preprocessing)
        network = libraries.create(family, options["name"], len(classes), options.get("norm"))
        return split_model(network, architecture, classes, preprocessing)


def split_model(
    network: nn.Module,
    architecture: Mapping[str, Any],
    classes: Sequence[str] | None,
    preprocessing: Preprocessing,
) -> Model:
    """A model made of the network's own layers. Classes without names are numbered."""
    trunk, branch, split, count = split_network(network, preprocessing.size, architecture.get("split"))
    if classes is not None and len(classes) != count:
        raise InputError(f"the network has {count} outputs, but {len(classes)} class names were given")
    names = numbered(count) if classes is None else classes
    model = Model((trunk, branch), {**architecture, "split": split}, names, preprocessing)
    model.channels_last = architecture["family"] != OWN_NETWORK or _runs_channels_last(network, preprocessing)
    return model


def _runs_channels_last(network: nn.Module, preprocessing: Preprocessing) -> bool:
    """The usual `x.view(len(x), -1)` after a convolution does not."""
    backend, blank = Backend.choose(), np.zeros((2, preprocessing.size, preprocessing.size, 3), np.uint8)
    try:
        with backend.predicting():
            backend.prepare(network, kernels=False)(preprocessing.normalise(blank))
    except RuntimeError:
        return False
    return True


def wrap_network(
    network: nn.Module,
    classes: Sequence[str] | None,
    preprocessing: Preprocessing | None,
    split: str | None,
) -> Model:
    """A model made of a copy of the caller's own network."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    if preprocessing is None and hasattr(network, "pretrained_cfg"):
        preprocessing = libraries.timm_preprocessing(network)
    if preprocessing is None:
        raise InputError(
            "state how this network's inputs were prepared, such as "
            "preprocessing=quarterturn.Preprocessing(size=224, mean=(...), std=(...), resize=256)"
        )
    architecture = {"family": OWN_NETWORK, "name": type(network).__name__, "split": split}
    with seeded(0):
        return split_model(copy.deepcopy(network).cpu().float(), architecture, classes, preprocessing)


def numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def fill(network: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """`load_state_dict`, with a one-line error."""
    wanted = network.state_dict()
    faults = {
        "lacks": [name for name in wanted if name not in weights and "num_batches" not in name],
        "has unexpected": [name for name in weights if name not in wanted],
        "has another shape for": [n for n in wanted if n in weights and weights[n].shape != wanted[n].shape],
        "has values that are not finite in": [n for n, v in weights.items() if not v.isfinite().all()],
    }
    for fault, names in faults.items():
        if names:
            raise InputError(f"{origin} does not fit the network: it {fault} {some_of(names, 3)}")
    network.load_state_dict(weights, strict=False)
