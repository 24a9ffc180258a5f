"""Every method on the same weights, pictures and orders, after six tuning trials for each published one.

    python benchmarks/all_methods.py ATTACHED_MODEL OUT [METHOD...]

It resumes. The trials use CIFAR-10's training pictures under the four extra corruptions.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import quarterturn as qt
from quarterturn.adapt.methods import METHODS
from quarterturn.data.catalog import open_data

SHIFTS = "gaussian_noise,glass_blur,fog,contrast,pixelate"
ORDERS = ("shuffled", "continual", "gradual", "mixed", "sorted", "bursts")
FEW_VIEWS = {"ttt-online": {"views": 4}, "ttt": {"views": 4}}
SHOWN = ("ttt-online", "norm", "tent", "eata", "sar", "deyo", "roid", "auto", "ttt", "memo", "auto-single")


def trials(name, model):
    """Six settings, the authors' own among them."""
    if name == "norm":
        return [{"batch_size": size, "prior": prior} for size in (200, 50) for prior in (16, 0, 64)]
    lr = METHODS[name].for_model(model).lr
    if name == "memo":
        return [{"lr": lr * factor} for factor in (1, 0.03, 0.1, 0.3, 3, 10)]
    sizes, factors = ((64, 32), (1, 4, 16)) if name in ("sar", "deyo") else ((200, 50), (1, 0.3, 3))
    return [{"batch_size": size, "lr": lr * factor} for size in sizes for factor in factors]


def tuned(name, model, out):
    method = METHODS[name].with_settings(FEW_VIEWS.get(name, {}))
    if name.startswith(("auto", "ttt")):
        return method
    options = trials(name, model)
    candidates = [replace(method, name=f"{name}-{number}", **each) for number, each in enumerate(options)]
    limit = 40 if method.episodic else 600
    pictures = open_data("cifar10", "train")
    results = qt.bench(
        model, pictures, candidates, shifts="extra", limit=limit, distinct=True, out=out / "tuning"
    )
    best = options[np.argmin([row["error"] for row in results["means"][1:]])]
    print(f"{name}: {best}", flush=True)
    return method.with_settings(best)


def main(model, out, *names):
    model, out = qt.load(model), Path(out)
    methods = [tuned(name, model, out) for name in names or SHOWN]
    errors, costs, repeats = {}, {}, {}
    online, episodic = ([m for m in methods if m.episodic == kind] for kind in (False, True))
    runs = [(order, online, {"stream": order, "limit": 1000}) for order in ORDERS]
    for title, chosen, options in [*runs, ("episodic", episodic, {"stream": "mixed", "limit": 200})]:
        if not chosen:
            continue
        results = qt.bench(model, "cifar10", chosen, shifts=SHIFTS, distinct=True, out=out / title, **options)
        for row in results["means"]:
            errors.setdefault(row["method"], {})[title] = row["error"]
            costs.setdefault(row["method"], 1000 * row["seconds"] / row["images"])
        for cell in results["cells"] if title == "sorted" else ():
            records = load_file(out / title / cell["records"])
            first = np.diff(records["label"], prepend=-1).nonzero()[0]
            # A method that leans on its last answer is wrong just after the class changes.
            after_change = (first[1:, None] + np.arange(10)).ravel()
            repeats.setdefault(cell["method"], []).append(
                (records["prediction"] != records["label"])[after_change]
            )
    for name, each in repeats.items():
        errors[name]["new class"] = 100 * np.mean(each)
    columns = [*ORDERS, "new class", "episodic"]
    print("| Method | " + " | ".join(columns) + " | ms an image |")
    for name, row in errors.items():
        cells = [f"{row[column]:.1f}" if column in row else "" for column in columns]
        print(f"| `{name}` | " + " | ".join(cells) + f" | {costs[name]:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
