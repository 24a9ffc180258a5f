"""Networks from timm and torchvision, with the preprocessing and class names that they publish."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from quarterturn.errors import InputError, import_extra
from quarterturn.models.preprocessing import Preprocessing

LIBRARIES = ("timm", "torchvision")


def create(library: str, name: str, outputs: int | None = None, norm: str | None = None) -> nn.Module:
    """An untrained network. `norm="group"` builds it with GroupNorm of 32 groups."""
    options: dict[str, Any] = {} if outputs is None else {"num_classes": outputs}
    if norm == "group":
        options["norm_layer"] = partial(nn.GroupNorm, 32)
    if library == "timm":
        timm = import_extra("timm", "models")
        # Only registered names: a saved model must not be able to point timm at a hub or a folder.
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}; see timm.list_models(pretrained=True)")
        try:
            return timm.create_model(name, **options)
        except RuntimeError as error:
            raise InputError(f"timm cannot build {name!r}: {error}") from error
    architecture = name.partition(".")[0]
    _torchvision_weights(name)
    if architecture in ("googlenet", "inception_v3"):
        # torchvision sets these itself only when it is the one to load the weights.
        options |= {"transform_input": True, "init_weights": False}
    return import_extra("torchvision.models", "models").get_model(architecture, **options)


def pretrained_weights(library: str, name: str) -> dict[str, Tensor]:
    try:
        if library == "timm":
            return import_extra("timm", "models").create_model(name, pretrained=True).state_dict()
        return _torchvision_weights(name).get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # each hub client has its own exceptions
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"could not get the weights of {library}:{name} ({cause}); give a weights file instead"
        ) from error


def published_preprocessing(library: str, name: str, network: nn.Module) -> Preprocessing:
    if library == "timm":
        return timm_preprocessing(network)
    steps = _torchvision_weights(name).transforms()
    return Preprocessing(
        steps.crop_size[0], steps.mean, steps.std, steps.resize_size[0], steps.interpolation.value
    )


def timm_preprocessing(network: nn.Module) -> Preprocessing:
    config = import_extra("timm.data", "models").resolve_model_data_config(network)
    _, height, width = config["input_size"]
    if height != width or config["crop_mode"] == "border":
        raise InputError("this timm model takes padded or non-square inputs, which give a turn away")
    return Preprocessing(
        height,
        config["mean"],
        config["std"],
        resize=max(int(height / config["crop_pct"]), height),
        interpolation=config["interpolation"],
        squash=config["crop_mode"] == "squash",
    )


def imagenet_classes(count: int) -> tuple[list[str], list[str]]:
    """WordNet ids and English names, or two empty lists if no ImageNet has that many classes."""
    data = import_extra("timm.data", "models")
    if (subset := data.infer_imagenet_subset({"num_classes": count})) is None:
        return [], []
    info = data.ImageNetInfo(subset)
    ids = info.label_names()
    return ids, [info.label_name_to_description(wnid).partition(",")[0] for wnid in ids]


def _torchvision_weights(name: str) -> Any:
    """`name` is an architecture, perhaps with a dot and one of its weights: resnet50.IMAGENET1K_V1."""
    models = import_extra("torchvision.models", "models")
    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise InputError(f"torchvision has no classifier {architecture!r}; see its list_models()")
    published = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in published:
        raise InputError(f"{architecture} has no weights {tag!r}; choose from {', '.join(published)}")
    return published[tag]
