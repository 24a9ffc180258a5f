"""`attach`: make a trained classifier ready for every method."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quarterturn.data.atomic import PathLike
from quarterturn.data.catalog import open_data
from quarterturn.data.image_set import ImageSet
from quarterturn.data.pixels import Images, each_image
from quarterturn.errors import InputError
from quarterturn.models.loading import ModelSource, load
from quarterturn.models.model import Model
from quarterturn.settings import require_integer, require_seed
from quarterturn.train.attaching import Attachment
from quarterturn.train.checkpoint import Output
from quarterturn.train.recipes import FINETUNE
from quarterturn.train.team import join_team


def attach(
    model: ModelSource,
    images: Images | ImageSet,
    *,
    seed: int = 0,
    finetune: bool = False,
    steps: int | None = None,
    out: PathLike | None = None,
    device: str = "cpu",
    precision: str = "auto",
    progress: bool = False,
    **loading: Any,
) -> Model:
    """A new model with a rotation branch, source statistics and a test-time learning rate.

    `images` are unlabelled pictures of the training domain, or a data set's name or path. The class
    outputs stay identical, unless `finetune` trains both tasks together on labelled pictures.
    `steps` overrides how long the branch is fitted. `loading` is for `load`, such as `preprocessing`.

    >>> ready = attach("timm:resnet18.a1_in1k", "photos/")
    """
    require_seed(seed)
    if steps is not None:
        require_integer("steps", steps, 1)
    backend, data, output = join_team(device, precision), _as_set(images, finetune), Output(out)
    network = load(model, **loading)
    if finetune:
        data = data.for_classes(network.classes, network.descriptions)
        if data.classes != network.classes:
            raise InputError(f"the labels of {data.name} are not the model's classes; use train --from")
    with torch.inference_mode(False):
        Attachment(network, data, backend, seed).run(steps, FINETUNE if finetune else None, output, progress)
    output.finish(network)
    return network


def _as_set(images: Images | ImageSet, labelled: bool) -> ImageSet:
    if isinstance(images, str | os.PathLike | ImageSet):
        return open_data(images, "train", labelled)
    if not isinstance(images, list | tuple):
        return ImageSet("the input", list(each_image(images)))
    pictures: list[Path | np.ndarray] = []
    for item in images:  # files stay on disk until they are needed
        pictures += [Path(item)] if isinstance(item, str | os.PathLike) else each_image(item)
    return ImageSet("the input", pictures)
