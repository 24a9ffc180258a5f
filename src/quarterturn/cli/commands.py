"""The commands. Each imports its workflow when it runs, so that `--help` is quick."""

import sys
from contextlib import closing, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from quarterturn import __version__
from quarterturn.cli.options import Compute, Loading, Settings, parse_integers, parse_settings
from quarterturn.errors import import_extra
from quarterturn.report.rows import format_row
from quarterturn.serve.limits import Limits
from quarterturn.settings import listed

app = App(
    name="quarterturn",
    help="Keep an image classifier accurate when its inputs shift, by training on the test images.",
    version=__version__,
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(negative=()),
)
_ON_CPU, _AS_SAVED, _USUAL_LIMITS = Compute(), Loading(), Limits()


@app.command
def demo(*, out: Path = Path("runs/demo"), seed: int = 0) -> None:
    """Train on rendered letters, shift them, and watch adaptation recover. Offline, about a minute.

    Parameters
    ----------
    out
        The folder for the model and the results.
    """
    from quarterturn.workflows.demo import demo

    print("Training a small network on rendered letters, then shifting unseen ones.", file=sys.stderr)
    _show(demo(out, seed, progress=True), out)


@app.command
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
    seed: int = 0,
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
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


@app.command
def attach(
    model: str,
    data: str,
    /,
    *,
    out: Path,
    finetune: bool = False,
    steps: int | None = None,
    seed: int = 0,
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
) -> None:
    """Make a trained classifier ready to adapt, from unlabelled images of its training domain.

    Parameters
    ----------
    model
        timm:NAME, torchvision:NAME or a model file.
    data
        A folder, a CSV, a .npy file, or a name such as cifar10.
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


@app.command
def predict(
    model: str,
    inputs: Annotated[list[str], Parameter(json_list=False)],
    /,
    *,
    method: str | None = None,
    state: Path | None = None,
    format: Literal["table", "jsonl", "csv"] = "table",
    top: Annotated[int, Parameter(alias="--top-k")] = 1,
    every: int = 1,
    settings: Settings = None,
    seed: int | None = None,
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
) -> None:
    """Classify images in the order given, adapting on the way.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    inputs
        Image files, folders, CSVs, .npy arrays, videos, live URLs, or - for paths on standard input.
    method
        auto (the default), auto-single, none, ttt, ttt-online, ttt-bn, or a published one: norm, tent,
        memo, eata, sar, deyo, roid.
    state
        A file that carries adaptation from run to run.
    top
        How many classes to list for each image.
    every
        Use only each Nth frame of a video.
    settings
        NAME=VALUE, such as lr=1e-4 or guard=true; a wrong name lists the method's.
    """
    from quarterturn import Adapter, load
    from quarterturn.workflows.predict import open_adapter, predict

    given = {
        "method": method,
        "seed": seed,
        "precision": None if compute.precision == "auto" else compute.precision,
    }
    choices = {name: value for name, value in given.items() if value is not None}
    choices |= parse_settings(settings, signature(Adapter).parameters)
    network = load(model, **loading.keywords())
    adapter = open_adapter(network, state, compute.device, choices)
    count, changed, tell = 0, 0, partial(print, file=sys.stderr)
    with closing(predict(network, adapter, inputs, state, tell, top, every)) as rows:
        for count, row in enumerate(rows, 1):
            print(format_row(row, format, first=count == 1), flush=True)
            changed += row["label"] != row["unadapted"]["label"]
    tell(f"{count:,} images; {adapter.method.name} changed {changed:,} answers; status: {adapter.status}")


@app.command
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
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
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


@app.command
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
    seed: int = 0,
    settings: Settings = None,
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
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


@app.command
def report(folder: Path, /) -> None:
    """Write report.html again, with its tables as CSV, Markdown and LaTeX and its figures as PDF.

    Parameters
    ----------
    folder
        The --out folder of bench, diagnose or demo.
    """
    from quarterturn.report.page import write_report

    print(f"wrote {write_report(folder, exports=True)}, and the exports beside it")


def _show(results: dict[str, Any], out: Path) -> None:
    from quarterturn.report.table import results_table
    from quarterturn.report.verdict import verdicts

    print(results_table(results), "", *(sentence for _, sentence in verdicts(results)), sep="\n")
    print(f"wrote {out / 'report.html'}", file=sys.stderr)


@app.command
def corrupt(
    source: Path, /, *, shifts: str, out: Path, severities: str = "5", size: int | None = None, seed: int = 0
) -> None:
    """Write corrupted copies of a folder to OUT/SHIFT/SEVERITY/.

    Parameters
    ----------
    source
        A folder of images, or one image.
    shifts
        all, extra, or corruptions' names, joined by commas.
    severities
        From 1 to 5, joined by commas.
    size
        First scale each image's short side to this many pixels.
    """
    from quarterturn.workflows.corrupt_folder import corrupt_folder

    levels = parse_integers("severities", severities)
    count = corrupt_folder(source, out, listed("shifts", shifts), levels, seed, size, progress=True)
    print(f"wrote corrupted copies of {count:,} images to {out}")


@app.command
def serve(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: Annotated[str | None, Parameter(env_var="QUARTERTURN_TOKEN")] = None,
    state_dir: Path | None = None,
    method: str = "auto",
    settings: Settings = None,
    seed: int = 0,
    limits: Annotated[Limits, Parameter(name="*", group="Limits")] = _USUAL_LIMITS,
    compute: Compute = _ON_CPU,
    loading: Loading = _AS_SAVED,
) -> None:
    """Classify images over HTTP, adapting to each stream of them separately.

    Parameters
    ----------
    model
        cifar10-resnet26, timm:NAME, torchvision:NAME or a model file.
    host
        The address to listen on. Any but loopback needs a token.
    port
        0 takes any free one.
    token
        What clients must send as their bearer token.
    state_dir
        A folder that carries each stream's adaptation from run to run.
    method
        Any that predict takes.
    settings
        NAME=VALUE, as for predict.
    """
    for module in ("fastapi", "uvicorn", "python_multipart", "prometheus_client"):
        import_extra(module, "serve")
    from quarterturn.serve.access import listen, url_of

    with listen(host, port, token) as listener:
        from quarterturn import Adapter, load
        from quarterturn.serve.server import serving

        choices = {"method": method, "seed": seed, "precision": compute.precision}
        choices |= parse_settings(settings, signature(Adapter).parameters)
        network = load(model, **loading.keywords())
        with serving(network, choices, compute.device, state_dir, limits, token) as server:
            print(f"serving {model} at {url_of(listener)}", file=sys.stderr, flush=True)
            # uvicorn raises the signal again once it has stopped.
            with suppress(KeyboardInterrupt):
                server.run([listener])
