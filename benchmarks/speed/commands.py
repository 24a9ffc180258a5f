"""The parts that time training and whole commands."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import rmtree

import numpy as np
import peers
from race import Entry, process, race
from shells import QUARTERTURN, output_of, seconds_and_megabytes
from subjects import write_files

import quarterturn as qt
from quarterturn.data.catalog import open_data
from quarterturn.kernels.backend import Backend
from quarterturn.train.joint import JointTraining
from quarterturn.train.recipes import RECIPES

_FIRST_PREDICTION = """
import sys, time, torch
start = time.perf_counter()
import quarterturn as qt
qt.Adapter(qt.load("cifar10-resnet26"))(sys.argv[1])
print(time.perf_counter() - start)
"""


def training(run):
    """The joint loop under each recipe that suits the model."""
    for subject in run.subjects:
        for name in ("paper", "fast") if subject.small else ("paper-imagenet",):
            recipe = RECIPES[name] if subject.small else replace(RECIPES[name], batch_size=32, lr=1e-3)
            count, plain = recipe.batch_size * (6 if subject.small else 1), peers.Training(subject.model)
            images, labels = subject.clean[:count], np.arange(count) % 10
            loop = partial(
                JointTraining, data=qt.ImageSet("timed", images, labels), backend=Backend.choose(), seed=0
            )
            once = replace(recipe, epochs=1)
            entries = {
                "plain": Entry(partial(plain, images, labels, recipe), count, reset=plain.reset),
                "Python": Entry(
                    lambda loop=loop, once=once, model=subject.model: loop(model.clone(), recipe=once).run(
                        None, False
                    ),
                    count,
                    ("plain",),
                ),
            }
            race(
                f"joint training, {name} recipe in batches of {recipe.batch_size}: {subject}",
                entries,
                run.rounds,
            )


def commands(run):
    """train, attach, bench, diagnose and report, whole."""
    for subject in run.subjects[:2]:
        with tempfile.TemporaryDirectory() as scratch:
            _commands(run, subject, Path(scratch, "data"), Path(scratch, "out"))


def _commands(run, subject, data, out):
    count, limit, size = (1000, 200, 32) if subject.small else (64, 16, 224)
    test, file = "cifar10" if subject.small else run.photos / "test", out / "model.safetensors"
    write_files(subject.clean[:count], data, np.arange(count) % 2)
    scoring, options = {"limit": limit, "out": out}, ["--limit", limit, "--out", out]
    jobs = {
        "train, one epoch": (
            count,
            partial(qt.train, data, file, epochs=1, size=size),
            ["train", data, "--out", file, "--set", "epochs=1", "--set", f"size={size}"],
        ),
        "attach, 10 steps": (
            count,
            partial(qt.attach, subject.path, data, steps=10, out=file),
            ["attach", subject.path, data, "--steps", 10, "--out", file],
        ),
        "diagnose, under fog": (
            limit,
            partial(qt.diagnose, subject.path, test, shifts="fog", **scoring),
            ["diagnose", subject.path, test, "--shifts", "fog", *options],
        ),
        "bench, auto and none on 15 corruptions": (
            15 * limit,
            partial(qt.bench, subject.path, test, "auto", **scoring),
            ["bench", subject.path, test, "--methods", "auto", *options],
        ),
    }

    def clear():
        rmtree(out, ignore_errors=True)
        out.mkdir()

    for title, (images, function, arguments) in jobs.items():
        entries = {"Python": Entry(function, images, reset=clear)}
        if not run.python_only:
            entries["command, with start-up"] = process([*QUARTERTURN, *arguments], images, reset=clear)
        race(f"{title}: {subject}", entries, 1)
    race(
        "report of that bench",
        {"command, with start-up": process([*QUARTERTURN, "report", out], 1)},
        run.rounds,
    )


def startup(run):
    """With the kernels already compiled."""
    with tempfile.TemporaryDirectory() as folder:
        (path,) = write_files(run.subject("resnet26").clean[:1], folder)
        first = partial(output_of, sys.executable, "-c", _FIRST_PREDICTION, path)
        first()
        entries = {
            "--help": process([*QUARTERTURN, "--help"], 1),
            "import torch": process([sys.executable, "-c", "import torch"], 1),
            "first prediction after that": Entry(lambda: float(first()), 1, self_timed=True),
            "predict, one image": process([*QUARTERTURN, "predict", "cifar10-resnet26", path], 1),
        }
        race("start-up", entries, 2 * run.rounds)


def growth(run):
    """Ten times the images. What the command takes for 10 images counts as its start-up, and is left out."""
    noisy = qt.corrupt(open_data("cifar10", "test").images, "gaussian_noise")
    with tempfile.TemporaryDirectory() as scratch:
        out, counts = Path(scratch, "out"), (10, 1000, 10_000)
        for count in counts:
            write_files(noisy[:count], Path(scratch, str(count)))
        jobs = {
            "predict": lambda n: ["predict", "cifar10-resnet26", Path(scratch, str(n))],
            "bench": lambda n: [
                "bench",
                "cifar10-resnet26",
                "cifar10",
                "--shifts",
                "fog",
                "--limit",
                n,
                "--out",
                out,
            ],
            "corrupt": lambda n: ["corrupt", Path(scratch, str(n)), "--shifts", "fog,snow", "--out", out],
        }
        for title, arguments in jobs.items():
            measured = {count: [] for count in counts}
            for count in [*counts[:2] * run.rounds, counts[2]]:
                rmtree(out, ignore_errors=True)
                measured[count].append(seconds_and_megabytes(*QUARTERTURN, *arguments(count)))
            (start, _), (few, few_memory), (many, memory) = (np.median(measured[n], 0) for n in counts)
            print(
                f"\n{title}: 1,000 images {few:.1f} s and {few_memory:.0f} MB, "
                f"10,000 {many:.1f} s and {memory:.0f} MB; "
                f"{(many - start) / (few - start):.1f}x as long after the {start:.1f} s of start-up",
                flush=True,
            )
