"""The parts that time corrupting and decoding."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from shutil import rmtree

import numpy as np
from peers import TIMM_LOOP
from PIL import Image
from race import Entry, process, race, ratio
from shells import QUARTERTURN, rows_of, server
from subjects import write_files

import quarterturn as qt
from quarterturn.shifts.corruptions import CORRUPTIONS, REPORTED

_PEER = "imagecorruptions"


def corruptions(run):
    """Each corruption at all five severities. The peer has only the parameters for 224 px."""
    from imagecorruptions import corrupt as theirs

    def at_each_severity(function, batches, *against):
        def corrupt():
            return [function(batch, severity) for severity in range(1, 6) for batch in batches]

        return Entry(corrupt, 5 * sum(map(len, batches)), against)

    for subject in run.subjects[:2]:
        images, times = subject.clean[: 64 if subject.small else 6], {}
        for name in CORRUPTIONS:

            def ours(batch, severity, name=name):
                return qt.corrupt(batch, name, severity, parameters=224)

            entries = {
                _PEER: at_each_severity(
                    lambda x, severity, name=name: theirs(x[0], severity, name), images[:, None]
                ),
                "Python": at_each_severity(ours, [images], _PEER),
                "Python, singly": at_each_severity(ours, images[:, None], _PEER),
            }
            times[name] = race(f"{name} at {images.shape[1]} px", entries, run.rounds)
        totals = [
            {way: sum(times[name][at][way] for name in REPORTED) for way in entries}
            for at in range(run.rounds)
        ]
        print(f"\nAll 15 at {images.shape[1]} px")
        for way in entries:
            faster = ratio(each[_PEER] / each[way] for each in totals)
            print(
                f"  {way:<28}{np.median([each[way] for each in totals]):8.2f} ms an image  {faster} {_PEER}"
            )
        if not run.python_only:
            _corrupt_through_shells(run, subject)


def _corrupt_through_shells(run, subject):
    images = subject.clean[: 200 if subject.small else 20]
    with tempfile.TemporaryDirectory() as folder, server(subject.path) as (_, client):
        source, out = Path(folder, "source"), Path(folder, "out")
        files = [path.read_bytes() for path in write_files(images, source)][:20]

        def over_http():
            for name in REPORTED:
                for file in files:
                    client.post("/v1/corrupt", params={"shift": name}, content=file).raise_for_status()

        command = [*QUARTERTURN, "corrupt", source, "--shifts", "all", "--out", out]
        entries = {
            "HTTP, singly": Entry(over_http, len(files)),
            "command, with start-up": process(command, len(images), reset=partial(rmtree, out, True)),
        }
        race(f"All 15 at {images.shape[1]} px and severity 5, from PNG to PNG", entries, run.rounds)


def decode(run):
    """Files to pixels, and a folder of photographs to answers."""
    photos = sorted((run.photos / "test").glob("*/*"))
    with tempfile.TemporaryDirectory() as folder:
        Image.open(photos[0]).resize((4000, 3000)).save(large := Path(folder, "large.jpg"))
        kinds = {
            "32 px PNG": write_files(run.subject("resnet26").clean[:1000], folder),
            "the photographs": photos[:300],
            "12 megapixel JPEG": [large] * 4,
        }
        for title, paths in kinds.items():
            entries = {
                "Pillow": Entry(
                    partial(_each, lambda path: np.array(Image.open(path).convert("RGB")), paths), len(paths)
                ),
                "Python": Entry(partial(_each, qt.read_image, paths), len(paths), ("Pillow",)),
            }
            race(f"decode: {title}", entries, run.rounds)
    if not run.python_only:
        _against_timm(run, len(photos))


def _each(function, paths):
    for path in paths:
        function(path)


def _against_timm(run, count):
    name, folder = "resnet18.a1_in1k", run.photos / "test"
    loops = {f"timm, {n} workers": [sys.executable, "-c", TIMM_LOOP, name, folder, n] for n in (0, 2)}
    ours = [*QUARTERTURN, "predict", f"timm:{name}", folder, "--method", "none", "--format", "jsonl"]
    entries = {title: process(command, count) for title, command in loops.items()}
    race(
        f"predict --method none: {name}, with start-up",
        entries | {"command": process(ours, count, *loops)},
        run.rounds,
    )
    theirs, mine = rows_of(*loops["timm, 0 workers"]), rows_of(*ours)
    same = sum(row["label"] == mine[source]["label"] for source, row in theirs.items())
    gap = max(abs(row["confidence"] - mine[source]["confidence"]) for source, row in theirs.items())
    print(f"  {same} of {len(theirs)} labels agree; confidences differ by at most {gap:.0e}")
