"""`load`: from a name, a file or a network to a Model."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from quarterturn.data.atomic import PathLike
from quarterturn.errors import InputError, some_of
from quarterturn.models import libraries
from quarterturn.models.authors import read_authors_checkpoint
from quarterturn.models.building import OWN_NETWORK, build_model, fill, split_model, wrap_network
from quarterturn.models.foreign_files import read_weights
from quarterturn.models.model import MODEL_FILE, STATISTICS_PREFIX, Model, seeded
from quarterturn.models.preprocessing import Preprocessing
from quarterturn.models.tensor_file import has_our_header

ModelSource = PathLike | nn.Module
BUNDLED = {"cifar10-resnet26": Path(__file__).parent / "bundled" / "cifar10-resnet26.safetensors"}


def load(
    source: ModelSource,
    *,
    weights: PathLike | None = None,
    classes: Sequence[str] | PathLike | None = None,
    preprocessing: Preprocessing | None = None,
    split: str | None = None,
    network: nn.Module | None = None,
) -> Model:
    """Open a bundled model, a file (ours, or the paper's authors'), a library's model or a network.

    `weights` is your own state dict for "timm:NAME" or "torchvision:NAME". `classes` are the names
    in output order, or a text file with one a line. `split` names the module that ends the trunk.
    `network` is a fresh instance of your own class, for a file that was saved from one.

    >>> model = load("timm:resnet18.a1_in1k", weights="mine.pth", classes=["cat", "dog"])
    """
    names = None if classes is None else _class_names(classes)
    library, _, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    if library in libraries.LIBRARIES:
        return _from_library(library, name, weights, names, preprocessing, split)
    if weights is not None:
        raise InputError("a weights file goes with timm:NAME or torchvision:NAME only")
    if isinstance(source, nn.Module) and not isinstance(source, Model):
        return wrap_network(source, names, preprocessing, split)
    model = source.clone() if isinstance(source, Model) else _from_file(source, network)
    if not isinstance(source, Model):
        model.name = os.fspath(source)
    if split is not None and split != str(model.architecture["split"]):
        raise InputError(f"this model is already split after {model.architecture['split']}; drop split")
    if names is not None:
        if len(names) != len(model.classes):
            raise InputError(f"the model has {len(model.classes)} classes, but {len(names)} names were given")
        model.classes, model.descriptions = tuple(names), ()
    if preprocessing is not None:
        old = model.preprocessing
        if replace(preprocessing, mirror=old.mirror, augmentation=old.augmentation) != old:
            model.statistics = {}  # they were measured through the old one
        model.preprocessing = preprocessing
    return model


def as_model(source: ModelSource) -> Model:
    return source if isinstance(source, Model) else load(source)


def _class_names(classes: Sequence[str] | PathLike) -> list[str]:
    if isinstance(classes, str | os.PathLike):
        try:
            lines = Path(classes).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{classes} must be a UTF-8 file with one class name a line: {error}") from error
        classes = [line.strip() for line in lines if line.strip()]
    names = [str(name) for name in classes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"class names must differ, but these repeat: {some_of(repeated)}")
    return names


def _from_library(
    library: str,
    name: str,
    weights: PathLike | None,
    classes: list[str] | None,
    preprocessing: Preprocessing | None,
    split: str | None,
) -> Model:
    with seeded(0):
        network = libraries.create(library, name)
        state = (
            libraries.pretrained_weights(library, name) if weights is None else read_weights(Path(weights))
        )
        # A fine-tuned network differs from the published one in its number of outputs.
        shapes = {key: value.shape for key, value in network.state_dict().items()}
        resized = [len(v) for k, v in state.items() if v.ndim and v.shape != shapes.get(k, v.shape)]
        if resized:
            network = libraries.create(library, name, resized[-1])
        fill(network, state, weights or name)
        preprocessing = preprocessing or libraries.published_preprocessing(library, name, network)
        model = split_model(
            network, {"family": library, "name": name, "split": split}, classes, preprocessing
        )
    model.name = f"{library}:{name}" + (f" with {weights}" if weights else "")
    if classes is None and not resized:
        ids, descriptions = libraries.imagenet_classes(len(model.classes))
        model.classes, model.descriptions = tuple(ids) or model.classes, tuple(descriptions)
    return model


def _from_file(source: PathLike, network: nn.Module | None) -> Model:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model must be a name, a path or an nn.Module, not {type(source).__name__}")
    path = BUNDLED.get(os.fspath(source)) or Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"no model at {source}; give a file, timm:NAME, torchvision:NAME or {', '.join(BUNDLED)}"
        )
    if not has_our_header(path):
        return read_authors_checkpoint(path)
    header, tensors = MODEL_FILE.read(path)
    try:
        architecture, classes = header["architecture"], header["classes"]
        preprocessing = Preprocessing(**header["preprocessing"])
        if architecture["family"] != OWN_NETWORK:
            model = build_model(architecture, classes, preprocessing)
        elif network is not None:
            model = wrap_network(network, classes, preprocessing, architecture["split"])
        else:
            raise InputError(
                f"{path} holds the weights of your own class, but no code; "
                f"open it with quarterturn.load(path, network={architecture['name']}(...))"
            )
        model.descriptions, model.lr = tuple(header["descriptions"]), header["lr"]
        model.rotation_check, model.provenance = header["rotation_check"], header["provenance"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: its header is incomplete ({error})") from error
    for key in [key for key in tensors if key.startswith(STATISTICS_PREFIX)]:
        model.statistics[key.removeprefix(STATISTICS_PREFIX)] = tensors.pop(key)
    if any(key.startswith("rotation.") for key in tensors):
        model.add_rotation_branch()
    fill(model, tensors, path)
    return model
