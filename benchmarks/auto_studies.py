"""Studies of auto that bench has no order for.

python benchmarks/auto_studies.py ablation|empty_frames ATTACHED_CIFAR_MODEL OUT
python benchmarks/auto_studies.py day_and_night ATTACHED_MODEL CLASS_FOLDERS
"""

import sys
from dataclasses import replace

import numpy as np
from camera_faults import apply_fault

import quarterturn as qt
from quarterturn.adapt.methods import METHODS
from quarterturn.data.catalog import open_data
from quarterturn.shifts.corruptions import CORRUPTIONS, REPORTED

PARTS = ("repair", "filter", "align", "rotate", "second_look")


def ablation(model, out):
    variants = [replace(METHODS["auto"], name=f"without-{part}", **{part: False}) for part in PARTS]
    methods = ["auto", *variants]
    cells = qt.bench(model, "cifar10", methods, limit=300, distinct=True, out=f"{out}/shifted")["cells"]
    for name in dict.fromkeys(cell["method"] for cell in cells):
        own = {cell["shift"]: cell for cell in cells if cell["method"] == name}
        groups = {shift: CORRUPTIONS[shift].group for shift in REPORTED}
        errors = [
            np.mean([own[shift]["error"] for shift in REPORTED if group in (groups[shift], "all")])
            for group in ("all", "noise", "blur", "weather", "digital")
        ]
        cost = np.mean([1000 * cell["seconds"] / cell["images"] for cell in own.values()])
        print(f"| {name} | " + " | ".join(f"{value:.1f}" for value in (*errors, cost)) + " |")
    always_on = replace(METHODS["auto"], name="without-gate", gate=False)
    options = {"shifts": "clean", "stream": "sorted", "limit": 2000, "out": f"{out}/clean"}
    for cell in qt.bench(model, "cifar10", ["auto", always_on], **options)["cells"]:
        print(f"clean, sorted, {cell['method']}: {cell['error']:.1f}%, {cell['seconds'] / 2:.1f} ms an image")


def empty_frames(model, out):
    """500 fogged pictures, 300 empty frames, then 1,000 pictures that are scored."""
    data, rng = open_data("cifar10", "test"), np.random.default_rng(0)
    images, labels = np.asarray(data.images[:1500]), data.labels[500:1500]
    foggy = qt.corrupt(images, "fog")
    for after, scored in (("clean", images[500:]), ("fog", foggy[500:])):
        plain = qt.Adapter(model, "none")(scored).argmax(1).numpy() != labels
        for kind, (low, high) in {"black": (0, 1), "white": (255, 256), "noise": (0, 256)}.items():
            adapter = qt.Adapter(model)
            adapter([foggy[:500], rng.integers(low, high, (300, 32, 32, 3), np.uint8)])
            wrong = adapter(scored).argmax(1).numpy() != labels
            print(f"{kind}, then {after}: error {wrong.mean():.1%}, unadapted {plain.mean():.1%}")


def day_and_night(model, folder):
    """The same 300 photographs by day, by night, and by day again."""
    model = qt.load(model)
    data = open_data(folder, "test").for_classes(model.classes)
    indices, day = data.read_all(
        np.random.default_rng(0).permutation(len(data))[:300], model.preprocessing.fit
    )
    labels, adapter, unadapted = data.labels[indices], qt.Adapter(model), qt.Adapter(model, "none")
    for title, images in (("day", day), ("night", apply_fault(day, "night", darkness=1.5)), ("day", day)):
        answers, activities = zip(
            *[(adapter(image).argmax(), adapter.status.activity) for image in images], strict=True
        )
        right, plain = np.array(answers) == labels, unadapted(images).argmax(1).numpy() == labels
        settled = max((at + 1 for at, each in enumerate(activities) if each != activities[-1]), default=0)
        print(f"{title}: {adapter.status}, from image {settled + 1}; accuracy, and unadapted:")
        for start, stop in ((0, 300), (0, 25), (25, 100), (100, 300)):
            part = slice(start, stop)
            print(f"  images {start + 1} to {stop}: {right[part].mean():.1%}, {plain[part].mean():.1%}")


if __name__ == "__main__":
    {study.__name__: study for study in (ablation, empty_frames, day_and_night)}[sys.argv[1]](*sys.argv[2:])
