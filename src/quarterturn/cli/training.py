"""The commands that make a model."""

from inspect import signature
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from quarterturn.cli.options import AS_SAVED, ON_CPU, Compute, Loading, Seed, Settings, parse_settings


def train(
    data: str,
    /,
    *,
    out: Path,
    recipe: str | None = None,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    unlabelled: str | None = None,
    unlabelled_shift: str | None = None,
    settings: Settings = None,
    seed: Seed = 0,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Train a classifier and its rotation branch together. Repeat the command to resume.

    Parameters
    ----------
    data
        cifar10, cifar100, a folder with one subfolder per class, a CSV of path and label, or a .npy file.
    out
        The model file to write.
    recipe
        fast (the default), paper, paper-imagenet, classifier, alp, or finetune (the default with --from).
    start
        A trained model to fine-tune to the data's classes.
    unlabelled
        Images of the shifted domain, which the rotation task also trains on.
    unlabelled_shift
        A corruption to apply to those first, at severity 5, as bench would.
    settings
        NAME=VALUE: epochs, batch_size, optimizer, lr, weight_decay, drops, filter_norm, rotation,
        pairing; from scratch also size, mirror, depth, width, norm, split.
    """
    from quarterturn import InputError, load, train

    if start is None and loading.keywords():
        raise InputError("--weights, --classes and --split go with --from; from scratch, use --set split=N")
    chosen = parse_settings(settings, signature(train).parameters)
    origin = None if start is None else load(start, **loading.keywords())
    model = train(
        data,
        out,
        recipe=recipe,
        start=origin,
        unlabelled=unlabelled,
        unlabelled_shift=unlabelled_shift,
        seed=seed,
        progress=True,
        **compute.keywords(),
        **chosen,
    )
    if model.rotation_check:
        _say_once(model.rotation_check["explanation"])
    _say_once(f"wrote {out}: {len(model.classes):,} classes, {model.preprocessing.size} px")


def attach(
    model: str,
    data: str,
    /,
    *,
    out: Path,
    finetune: bool = False,
    steps: int | None = None,
    seed: Seed = 0,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Make a trained classifier ready to adapt, from unlabelled images of its training domain.

    Parameters
    ----------
    model
        timm:NAME, torchvision:NAME or a model file.
    data
        At least 16 images, best 1,000 or more: a folder, a CSV, a .npy file, or a name such as cifar10.
    out
        The model file to write.
    finetune
        Also train both tasks together. This needs labels, and changes the class outputs.
    steps
        How many steps to fit the rotation branch for; by default, a few minutes' worth on 2 cores.
    """
    from quarterturn import attach

    options = compute.keywords() | loading.keywords()
    ready = attach(model, data, out=out, finetune=finetune, steps=steps, seed=seed, progress=True, **options)
    assert ready.rotation_check is not None
    _say_once(ready.rotation_check["explanation"])
    if not ready.statistics["mirror"]:
        _say_once("mirroring changes the class of these images, so auto will not average over mirror images")
    rate = "the paper's" if ready.lr is None else f"{ready.lr:g}"
    _say_once(f"wrote {out}: split after {ready.architecture['split']}, test-time learning rate {rate}")


def _say_once(line: str) -> None:
    """Under torchrun every process has the same to say."""
    from quarterturn.train.team import Team

    if Team.current().leads:
        print(line)
