"""Numbers, speed and memory against the paper's procedure in plain PyTorch.

    python benchmarks/against_plain.py PLAIN_TTT.py CHECKPOINT.pth

The checkpoint is a jointly trained ResNet-26 in the authors' format. Run it on idle cores.

The plain procedure is timed in two ways. Run as its own script, it spends much of its time on page
faults, because glibc returns its freed activations to the system. Imported here, after CIFAR-10 has
been read, it does not.
"""

import importlib.util
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch

TORCH_MEGABYTES = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
ROUNDS = 3


def import_file(path):
    spec = importlib.util.spec_from_file_location("plain_ttt", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def one_step_difference(plain, weights, model, images):
    """How far the logits differ after one float32 step on the same views, and how far it moves them."""
    from quarterturn.adapt.learner import Learner
    from quarterturn.adapt.methods import METHODS
    from quarterturn.kernels.backend import Backend

    differences, effects = [], []
    for image in images:
        planes = torch.from_numpy(image).permute(2, 0, 1)
        views, turns = plain.draw_views(planes)
        expected = plain.classify(plain.step(weights, views, turns), planes[None])
        method = METHODS["ttt"].for_model(model)
        learner = Learner(model, method, Backend.choose("cpu", "float32"))
        gradients = method.gradients(learner, views.permute(0, 2, 3, 1).numpy(), turns.numpy())
        learner.descend(gradients, method.lr)
        logits = learner.network(model.preprocessing.normalise(image[None]))
        differences.append((logits - expected).abs().max().item())
        effects.append((plain.classify(weights, planes[None]) - expected).abs().max().item())
    return max(differences), statistics.median(effects)


def rate(function, images):
    time.sleep(0.2)  # lets the previous contender's threads go to sleep
    start = time.perf_counter()
    function(images)
    return len(images) / (time.perf_counter() - start)


def script_rate(script, checkpoint, online, images):
    """The rate that the script itself prints, which leaves out its start-up."""
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, images)
        command = [sys.executable, script, checkpoint, file.name, "--limit", str(len(images))]
        return float(subprocess.check_output(command + ["--online"] * online).split()[0])


def race(title, contenders, images, rounds=ROUNDS):
    rounds = [{name: measure(images) for name, measure in contenders.items()} for _ in range(rounds)]
    for name in contenders:
        line = f"{title:<11}{name:<26}{statistics.median(r[name] for r in rounds):6.2f} images/s"
        for peer in ("plain script", "plain imported"):
            ratios = sorted(r[name] / r[peer] for r in rounds)
            line += f"  {statistics.median(ratios):.2f}x {peer} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(line)


def main(script, checkpoint):
    import quarterturn as qt
    from quarterturn.data.catalog import open_data

    torch.manual_seed(0)
    plain = import_file(script)
    weights, model = plain.read_weights(checkpoint), qt.load(checkpoint)
    images = qt.corrupt(open_data("cifar10", "test").images[:40], "gaussian_noise")
    difference, effect = one_step_difference(plain, weights, model, images[:20])
    print(
        f"one float32 step, 20 images: logits differ by {difference:.1e} at most; it moves them {effect:.1e}"
    )
    for method, count in (("ttt", 4), ("ttt-online", 40)):
        tuned, exact = qt.Adapter(model, method), qt.Adapter(model, method, precision="float32")
        online = method == "ttt-online"
        functions = {
            "plain imported": partial(plain.run, weights, online=online),
            tuned.backend.precision: tuned,
            "the same, an image a call": lambda x, adapter=tuned: [adapter(image) for image in x],
            "exact path": exact,
        }
        for function in functions.values():
            function(images[:2])
        contenders = {"plain script": partial(script_rate, script, checkpoint, online)}
        contenders |= {name: partial(rate, function) for name, function in functions.items()}
        race(method, contenders, images[:count])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"peak memory of this whole run: {peak - TORCH_MEGABYTES:.0f} MB above importing torch")


if __name__ == "__main__":
    main(*sys.argv[1:])
