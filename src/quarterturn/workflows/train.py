"""`train`: from labelled pictures to a model, from scratch or by fine-tuning."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch

from quarterturn.data.atomic import PathLike
from quarterturn.data.catalog import Data, open_benchmark, open_data
from quarterturn.data.image_set import ImageSet
from quarterturn.data.pixels import SMALL_SIDE
from quarterturn.errors import InputError, look_up, require_choice
from quarterturn.evaluate.streams import plan_streams
from quarterturn.models.building import PREACT_RESNET, build_model, numbered
from quarterturn.models.loading import ModelSource, load
from quarterturn.models.model import Model
from quarterturn.models.preprocessing import IMAGENET, Preprocessing
from quarterturn.models.resnet import PreActResNet
from quarterturn.settings import require_integer, require_known, require_seed
from quarterturn.shifts.corruptions import CORRUPTIONS
from quarterturn.train.attaching import Attachment
from quarterturn.train.checkpoint import Output
from quarterturn.train.joint import JointTraining
from quarterturn.train.recipes import PAPER, PAPER_BATCH_NORM, PAPER_IMAGENET, RECIPES, Recipe
from quarterturn.train.relabelling import relabel
from quarterturn.train.source_statistics import record_statistics
from quarterturn.train.team import join_team
from quarterturn.workflows.planning import find_condition

_RECIPE_SETTINGS = [field.name for field in fields(Recipe)]
_RESNET_SETTINGS = [field.name for field in fields(PreActResNet)]


def train(
    data: Data,
    out: PathLike | None = None,
    *,
    recipe: str | None = None,
    start: ModelSource | None = None,
    unlabelled: Data | None = None,
    unlabelled_shift: str | None = None,
    seed: int = 0,
    device: str = "cpu",
    precision: str = "auto",
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train the class and rotation tasks together. With `out`, a killed run resumes.

    `start` is a trained model to fine-tune to the data's classes. `settings` change the recipe
    (`epochs`, `lr`, `rotation`, ...) and, from scratch, the network (`size`, `depth`, `norm`, ...).
    The rotation task also sees `unlabelled`, pictures of the shifted domain: the paper's UDA-SS.
    `unlabelled_shift` first corrupts them at severity 5, as `bench` does.

    >>> model = train("cifar10", "mine.safetensors", recipe="fast", epochs=10)
    """
    require_seed(seed)
    recipe = recipe or ("fast" if start is None else "finetune")
    if (start is not None) != (recipe == "finetune"):
        raise InputError("the finetune recipe and a model to start from go together; give both or neither")
    plan = look_up("recipe", recipe, RECIPES)
    if plan is PAPER and settings.get("norm") == "batch":
        plan = PAPER_BATCH_NORM
    shape_settings = [] if start is not None else [*_RESNET_SETTINGS, "size", "mirror"]
    require_known(f"the {recipe} recipe", settings, [*_RECIPE_SETTINGS, *shape_settings])
    if plan is PAPER_IMAGENET:
        settings.setdefault("size", IMAGENET.size)
    plan = replace(plan, **{name: settings.pop(name) for name in _RECIPE_SETTINGS if name in settings})
    if unlabelled is not None and (start is not None or plan.rotation == "none"):
        raise InputError("unlabelled images are for the rotation task, when training from scratch")
    if unlabelled_shift is not None and unlabelled is None:
        raise InputError("a shift for the unlabelled images needs those images; give them too")
    backend, pictures, output = join_team(device, precision), open_data(data, "train"), Output(out)
    labels = pictures.require_labels()
    classes = pictures.classes or numbered(int(labels.max()) + 1)
    if len(classes) < 2:
        raise InputError(f"{pictures.name} has only one class; training needs at least two")

    others = None
    with torch.inference_mode(False):
        if start is not None:
            if plan.rotation == "none" or plan.optimizer == "muon":
                raise InputError("fine-tuning needs the rotation task, and optimizer adam or sgd")
            model = load(start)
            # Labels without names count the model's own classes, if there are as many.
            if pictures.classes is not None or len(classes) != len(model.classes):
                relabel(model, classes, pictures, backend)
            Attachment(model, pictures, backend, seed).run(None, plan, output, progress)
        else:
            model = _new_model(pictures, classes, settings, seed)
            if plan.rotation != "none":
                model.add_rotation_branch(seed)
            others = None if unlabelled is None else _unlabelled(unlabelled, unlabelled_shift, model, seed)
            training = JointTraining(model, pictures, plan, backend, seed, unlabelled=others)
            training.run(output.checkpoint("train"), progress)
            record_statistics(model, pictures, backend)
    model.provenance["train"] = {"recipe": asdict(plan), "images": len(pictures), "seed": seed}
    if others is not None:
        model.provenance["train"]["unlabelled"] = len(others)
        model.provenance["train"]["unlabelled_shift"] = unlabelled_shift
    output.finish(model)
    return model


def _unlabelled(data: Data, shift: str | None, model: Model, seed: int) -> ImageSet:
    if shift is None:
        return open_data(data, "test", labelled=False)
    require_choice("shift", shift, CORRUPTIONS)
    condition = find_condition(open_benchmark(data), shift, 5)
    if not condition.corrupts:
        return condition.data
    (stream,) = plan_streams([(shift, 5)], lambda *_: condition, "stored", seed, None, False)
    return ImageSet(condition.data.name, [image for _, image in stream.play(model.preprocessing.fit)])


def _new_model(pictures: ImageSet, classes: Sequence[str], settings: dict[str, Any], seed: int) -> Model:
    size, mirror = settings.pop("size", None), settings.pop("mirror", True)
    size = _natural_size(pictures) if size is None else size
    require_integer("size", size, 8, 4096)
    if size <= SMALL_SIDE:
        architecture = {"family": PREACT_RESNET, **asdict(PreActResNet(**settings))}
        return build_model(architecture, classes, Preprocessing(size, mirror=mirror), seed)
    require_known(f"the network for {size} px", settings, ["depth", "norm", "split"])
    chosen = {"depth": 18, "norm": "group", "split": 3} | settings
    require_choice("norm", chosen["norm"], ("group", "batch"))
    architecture = {
        "family": "torchvision",
        "name": f"resnet{chosen['depth']}",
        "norm": chosen["norm"],
        "split": f"layer{chosen['split']}",
    }
    preprocessing = replace(IMAGENET, size=size, resize=size * 8 // 7, mirror=mirror)
    return build_model(architecture, classes, preprocessing, seed)


def _natural_size(pictures: ImageSet) -> int:
    """The pictures' typical short side, up to ImageNet's 224."""
    spaced = range(0, len(pictures), max(len(pictures) // 16, 1))
    shapes = pictures.sample(spaced, lambda image: np.array(image.shape[:2]))
    sides = sorted(int(shape.min()) for shape in shapes)
    return min(max(sides[len(sides) // 2], 8), IMAGENET.size)
