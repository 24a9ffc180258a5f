"""The commands that shift images, score methods and report on them."""

import sys
from inspect import signature
from pathlib import Path
from typing import Any

from quarterturn.cli.options import (
    AS_SAVED,
    ON_CPU,
    Compute,
    Loading,
    Seed,
    Settings,
    parse_integers,
    parse_settings,
)
from quarterturn.settings import listed


def demo(*, out: Path = Path("runs/demo"), seed: Seed = 0) -> None:
    """Train on rendered letters, shift them, and watch adaptation recover. Offline, about a minute.

    Parameters
    ----------
    out
        The folder for the model and the results.
    """
    from quarterturn.workflows.demo import demo

    print("Training a small network on rendered letters, then shifting unseen ones.", file=sys.stderr)
    _show(demo(out, seed, progress=True), out)


def bench(
    model: str,
    data: str,
    /,
    *,
    out: Path,
    methods: str = "auto",
    shifts: str | None = None,
    severities: str = "5",
    stream: str = "shuffled",
    limit: int | None = None,
    distinct: bool = False,
    seeds: str = "0",
    cluster: str | None = None,
    settings: Settings = None,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Score methods under shift, each against no adaptation. Repeat the command to resume.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    data
        cifar10, cifar100, cifar10-c, cifar100-c, cifar10.1, or the path of labelled images.
    out
        The folder for results.json, report.html and the per-image records.
    methods
        Any that predict takes, joined by commas; none is always run.
    shifts
        all (the 15 reported, the default), extra (the 4 for tuning), clean, or corruptions' names.
    severities
        From 1 to 5, joined by commas.
    stream
        The order: shuffled, stored, sorted (by class), bursts, gradual, continual or mixed.
    limit
        Images for each shift; by default all.
    distinct
        Give each shift different images.
    seeds
        One run for each, joined by commas.
    cluster
        The address of a Ray cluster to run on: auto, HOST:PORT or ray://HOST:PORT.
    settings
        NAME=VALUE for every method that has that setting, or METHOD.NAME=VALUE for one.
    """
    from quarterturn import bench, load

    results = bench(
        load(model, **loading.keywords()),
        data,
        methods,
        shifts=shifts,
        severities=parse_integers("severities", severities),
        stream=stream,
        limit=limit,
        distinct=distinct,
        seeds=parse_integers("seeds", seeds),
        cluster=cluster,
        out=out,
        progress=True,
        **compute.keywords(),
        **parse_settings(settings, signature(bench).parameters),
    )
    _show(results, out)


def diagnose(
    model: str,
    data: str,
    /,
    *,
    out: Path,
    methods: str = "auto",
    shifts: str | None = None,
    severities: str = "5",
    limit: int | None = None,
    seed: Seed = 0,
    settings: Settings = None,
    compute: Compute = ON_CPU,
    loading: Loading = AS_SAVED,
) -> None:
    """Say whether adaptation helps on your images, and why. Without labels, say what can be known.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    data
        A name such as cifar10, or the path of images, with or without labels.
    out
        The folder for results.json and report.html.
    methods
        Any that predict takes, joined by commas.
    shifts
        Corruptions to apply, as for bench; by default the images are taken as they are.
    severities
        Of those corruptions: from 1 to 5, joined by commas.
    limit
        Images for each shift; by default up to 1,000.
    settings
        NAME=VALUE, as for bench.
    """
    from quarterturn import diagnose, load

    network, levels = load(model, **loading.keywords()), parse_integers("severities", severities)
    options = compute.keywords() | parse_settings(settings, signature(diagnose).parameters)
    options |= {"shifts": shifts, "severities": levels, "limit": limit, "seed": seed}
    _show(diagnose(network, data, methods, out=out, progress=True, **options), out)


def report(folder: Path, /) -> None:
    """Write report.html again, with its tables as CSV, Markdown and LaTeX and its figures as PDF.

    Parameters
    ----------
    folder
        The --out folder of bench, diagnose or demo.
    """
    from quarterturn.report.page import write_report

    print(f"wrote {write_report(folder, exports=True)}, and the exports beside it")


def corrupt(
    source: Path, /, *, shifts: str, out: Path, severities: str = "5", size: int | None = None, seed: Seed = 0
) -> None:
    """Write corrupted copies of a folder to OUT/SHIFT/SEVERITY/.

    Parameters
    ----------
    source
        A folder of images, or one image.
    shifts
        all, extra, or corruptions' names, joined by commas.
    out
        The folder for the copies, which are PNG files.
    severities
        From 1 to 5, joined by commas.
    size
        First scale each image's short side to this many pixels.
    """
    from quarterturn.workflows.corrupt_folder import corrupt_folder

    levels = parse_integers("severities", severities)
    count = corrupt_folder(source, out, listed("shifts", shifts), levels, seed, size, progress=True)
    print(f"wrote corrupted copies of {count:,} images to {out}")


def _show(results: dict[str, Any], out: Path) -> None:
    from quarterturn.report.table import results_table
    from quarterturn.report.verdict import verdicts

    print(results_table(results), "", *(sentence for _, sentence in verdicts(results)), sep="\n")
    print(f"wrote {out / 'report.html'}", file=sys.stderr)
