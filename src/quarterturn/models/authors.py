"""The checkpoints that the paper's authors' two programs write."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quarterturn.data.cifar import CIFAR10_CLASSES
from quarterturn.errors import InputError
from quarterturn.models import libraries
from quarterturn.models.building import PREACT_RESNET, build_model, fill, numbered
from quarterturn.models.foreign_files import read_checkpoint, tensors_in
from quarterturn.models.model import Model
from quarterturn.models.preprocessing import IMAGENET, Preprocessing

Weights = dict[str, Tensor]
_IMAGENET_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}


def read_authors_checkpoint(path: Path) -> Model:
    content = read_checkpoint(path)
    net, head = (
        tensors_in(part) if isinstance(part := content.get(k), Mapping) else {} for k in ("net", "head")
    )
    if not {"conv1.weight", "fc.weight"} <= net.keys():
        raise InputError(
            f"{path} does not say what network it is for; load timm:NAME or torchvision:NAME "
            "and give this file as its weights"
        )
    if not _was_trained(head, content):
        head = {}
    imagenet = "layer4.0.conv1.weight" in net
    # The head is a numbered copy of the last few stages, or only a linear layer.
    groups = len({key.partition(".")[0] for key in head if ".conv1." in key}) if head else 1
    stages = [f"layer{n}" for n in range(1, 5 if imagenet else 4)]
    stages = stages[len(stages) - groups :]
    if groups:
        stages += ["pool", "flatten"] if imagenet else ["bn", "relu", "pool", "flatten"]
        numbers = {str(at): name for at, name in enumerate([*stages, "fc"])}
        head = {re.sub(r"^\d+", lambda m: numbers.get(m[0], m[0]), k): v for k, v in head.items()}
    else:
        head = {f"fc.{key}": value for key, value in head.items()}

    model = _imagenet_model(net, groups) if imagenet else _cifar_model(net, groups)
    rename = "network.{}".format if imagenet else _our_cifar_name
    shared = model.trunk.state_dict().keys()
    renamed = {rename(key): value for key, value in net.items()}
    weights = {f"{'trunk' if k in shared else 'classifier'}.{k}": v for k, v in renamed.items()}
    if head:
        model.add_rotation_branch()
        weights |= {f"rotation.{rename(key)}": value for key, value in head.items()}
    fill(model, weights, path)
    return model


def _was_trained(head: Weights, content: Mapping[str, Any]) -> bool:
    """Their programs save a head even when training never used it, and then record its error as 0."""
    if isinstance(error := content.get("err_ssh"), float | int) and error != 0:
        return True
    # PyTorch draws a new linear layer within this bound; training carries it far outside.
    linear = [value for value in head.values() if value.ndim == 2]
    return any(value.abs().max() > 1.001 * value.shape[1] ** -0.5 for value in linear)


def _blocks(net: Weights, layer: str) -> int:
    return sum(bool(re.fullmatch(rf"{layer}\.\d+\.conv1\.weight", key)) for key in net)


def _norm(net: Weights) -> str:
    return "batch" if any(key.endswith("running_mean") for key in net) else "group"


def _cifar_model(net: Weights, groups: int) -> Model:
    architecture = {
        "family": PREACT_RESNET,
        "depth": 6 * _blocks(net, "layer1") + 2,
        "width": len(net["conv1.weight"]) // 16,
        "norm": _norm(net),
        "split": 3 - groups,
    }
    count = len(net["fc.weight"])
    return build_model(architecture, CIFAR10_CLASSES if count == 10 else numbered(count), Preprocessing())


def _our_cifar_name(key: str) -> str:
    key = re.sub(r"^layer(\d\.\d+)\.", r"group\1.residual.", key).replace(".bn", ".norm")
    first, _, rest = key.partition(".")
    return {"conv1": "stem", "bn": "norm", "fc": "linear"}.get(first, first) + f".{rest}"


def _imagenet_model(net: Weights, groups: int) -> Model:
    depth = _IMAGENET_DEPTHS.get((_blocks(net, "layer3"), "layer1.0.conv3.weight" in net), 18)
    architecture = {
        "family": "torchvision",
        "name": f"resnet{depth}",
        "norm": _norm(net),
        "split": f"layer{4 - groups}",
    }
    count = len(net["fc.weight"])
    classes, descriptions = libraries.imagenet_classes(count)
    model = build_model(architecture, classes or numbered(count), IMAGENET)
    model.descriptions = tuple(descriptions)
    return model
