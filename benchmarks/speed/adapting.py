"""The parts that time methods."""

import importlib.util
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from race import Entry, process, race, ratio
from shells import QUARTERTURN, output_of, post, server
from subjects import write_files

import quarterturn as qt
from quarterturn.adapt.methods import METHODS
from quarterturn.data.catalog import open_data
from quarterturn.models.building import build_model, numbered
from quarterturn.models.preprocessing import IMAGENET

# Images in one timing, of small and of large pictures.
_COUNTS = {"ttt": (4, 1), "ttt-bn": (4, 1), "ttt-online": (24, 4), "memo": (16, 2), "auto-single": (150, 15)}
_USUAL_COUNTS, _SINGLE_COUNTS = (600, 64), (100, 8)
# The paper part has the full 64.
_LARGE_VIEWS = 8


def in_bulk(function, images, *against):
    return Entry(partial(function, images), len(images), against, function.reset)


def singly(function, images, *against):
    return Entry(lambda: [function(image[None]) for image in images], len(images), against, function.reset)


def methods(run):
    """Each method through each interface, in bulk and one image a call."""
    for subject in run.subjects:
        for name in run.methods:
            if name != "ttt-bn" or "BatchNorm" in repr(subject.model):
                with ExitStack() as stack:
                    race(f"{name}: {subject}", _entries(run, subject, name, stack), run.rounds)


def _entries(run, subject, name, stack):
    def settings_of(method):
        return {"views": _LARGE_VIEWS} if not subject.small and method.startswith(("ttt", "memo")) else {}

    def images_for(method):
        pictures = subject.mixed if METHODS[method].adapts and METHODS[method].episodic else subject.shifted
        return pictures[: _COUNTS.get(method, _USUAL_COUNTS)[not subject.small]]

    (like, kind), images = peers.PEERS[name], images_for(name)
    adapter, few = qt.Adapter(subject.model, name, **settings_of(name)), _SINGLE_COUNTS[not subject.small]
    plain = kind(subject.model, qt.Adapter(subject.model, like, **settings_of(like)).method)
    label = f"plain {like}" + " (other work)" * (like != name)
    bulk_peer = single_peer = label
    entries = {bulk_peer: in_bulk(plain, images_for(like))}
    if like not in _COUNTS:  # the others take one image at a time anyway
        single_peer = f"{label}, singly"
        entries[single_peer] = singly(plain, images[:few])
        single = images[:few]
    else:
        single = images
    entries["Python"] = in_bulk(adapter, images, bulk_peer)
    entries["Python, singly"] = singly(adapter, single, single_peer)
    if run.python_only:
        return entries
    options = ["--method", name, *(f"--set={key}={value}" for key, value in settings_of(name).items())]
    paths = write_files(images, folder := stack.enter_context(tempfile.TemporaryDirectory()))
    files, (_, client) = (
        [path.read_bytes() for path in paths],
        stack.enter_context(server(subject.path, *options)),
    )

    def over_http(count, size, peer):
        requests = [files[:count][at : at + size] for at in range(0, count, size)]
        forget = partial(client.post, "/v1/streams/timed/reset")
        return Entry(lambda: [post(client, "timed", each) for each in requests], count, (peer,), forget)

    predict = [*QUARTERTURN, "predict", subject.path, *options]
    return entries | {
        "HTTP": over_http(len(images), 64, bulk_peer),
        "HTTP, singly": over_http(len(single), 1, single_peer),
        "command, with start-up": process([*predict, folder], len(images)),
    }


def latency(run):
    """auto against none, one image a call."""
    for subject in run.subjects:
        for title, images in (("shifted", subject.shifted), ("clean", subject.clean)):
            images, means, waits = images[:1000], [], {"none": [], "auto": []}
            for _ in range(run.rounds):
                for name in waits:
                    adapter = qt.Adapter(subject.model, name)
                    adapter(images[:40])
                    adapter.reset()
                    waits[name] += [_milliseconds(adapter, image) for image in images]
                means.append({name: np.mean(each[-len(images) :]) for name, each in waits.items()})
            print(f"\n{subject}, {len(images):,} {title} images, one a call")
            for name, each in waits.items():
                bulk = in_bulk(qt.Adapter(subject.model, name), images).milliseconds()
                line = f"mean {np.mean(each):.2f} ms, p99 {np.percentile(each, 99):.1f} ms"
                print(f"  {name}: {line}; in bulk {1000 / bulk:,.0f} images/s")
            print(f"  auto takes {ratio(each['auto'] / each['none'] for each in means)} as long")


def _milliseconds(adapter, image):
    start = time.perf_counter()
    adapter(image)
    return 1000 * (time.perf_counter() - start)


def paper(run):
    """The paper's settings, for CIFAR and for ImageNet."""
    model = qt.load(run.plain[1] if run.plain else "cifar10-resnet26")
    noisy = qt.corrupt(open_data("cifar10", "test").images[:40], "gaussian_noise")
    for name, count in (("ttt", 4), ("ttt-online", 40)):
        entries = _at_the_papers_settings(model, name, noisy[:count])
        if run.plain:
            entries = _reference_entries(*run.plain, name == "ttt-online", noisy[:count]) | entries
        race(f"{name}: the paper's ResNet-26 and settings", entries, run.rounds)
    if run.plain:
        _compare_one_step(*run.plain, model, noisy[:20])
    # The time depends on neither the weights nor the pixels.
    architecture = {"family": "torchvision", "name": "resnet18", "norm": "group", "split": "layer3"}
    model = build_model(architecture, numbered(1000), IMAGENET)
    model.add_rotation_branch()
    entries = _at_the_papers_settings(
        model, "ttt-online", np.stack([IMAGENET.fit(each) for each in noisy[:2]])
    )
    race("ttt-online: the paper's ImageNet ResNet-18 and settings", entries, run.rounds)


def _at_the_papers_settings(model, name, images):
    adapter, against = qt.Adapter(model, name), ("plain_ttt.py", "the same, imported", "plain", "torch-ttt")
    return {
        "plain": in_bulk(peers.TTT(model, adapter.method), images),
        "torch-ttt": in_bulk(peers.TorchTTT(model, adapter.method), images),
        adapter.backend.precision: in_bulk(adapter, images, *against),
        "the same, singly": singly(adapter, images, *against),
        "exact path": in_bulk(qt.Adapter(model, name, precision="float32"), images, *against),
    }


def _reference_entries(script, checkpoint, online, images):
    """Alone, the script loses time to page faults, as glibc gives its freed activations back."""

    def as_script():
        with tempfile.TemporaryDirectory() as folder:
            np.save(file := Path(folder, "images.npy"), images)
            printed = output_of(
                sys.executable, script, checkpoint, file, "--limit", len(images), *["--online"] * online
            )
        return len(images) / float(printed.split()[0])

    plain = _import_file(script)
    return {
        "plain_ttt.py": Entry(as_script, len(images), self_timed=True),
        "the same, imported": Entry(
            partial(plain.run, plain.read_weights(checkpoint), images, online), len(images)
        ),
    }


def _import_file(path):
    spec = importlib.util.spec_from_file_location("plain_ttt", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compare_one_step(script, checkpoint, model, images):
    plain, differences, effects = _import_file(script), [], []
    weights, adapter = plain.read_weights(checkpoint), qt.Adapter(model, "ttt", precision="float32")
    for planes in torch.from_numpy(images).permute(0, 3, 1, 2):
        views, turns = plain.draw_views(planes)
        expected = plain.classify(plain.step(weights, views, turns), planes[None])
        method, learner = adapter.method, qt.Learner(model, adapter.method, adapter.backend)
        learner.descend(
            method.gradients(learner, views.permute(0, 2, 3, 1).numpy(), turns.numpy()), method.lr
        )
        differences.append((learner.logits(planes[None].permute(0, 2, 3, 1).numpy()) - expected).abs().max())
        effects.append((plain.classify(weights, planes[None]) - expected).abs().max())
    print(
        f"\nOne float32 step on the same views, {len(images)} images: the logits differ from plain_ttt.py's "
        f"by at most {max(differences):.1e}; the step moves them by {statistics.median(effects):.1e}"
    )


def gpu(run):
    """The paper's settings on a GPU, against plain PyTorch on the same one."""
    if run.device == "cuda" and not torch.cuda.is_available():
        return print("\ngpu: not run, as PyTorch finds none")
    model, images = (
        qt.load("cifar10-resnet26"),
        np.asarray(open_data("cifar10", "test").images[: run.gpu_images]),
    )
    for name in ("ttt", "ttt-online"):
        adapter = qt.Adapter(model, name, device=run.device)
        entries = {
            "plain": in_bulk(peers.TTT(model, adapter.method, run.device), images[:32]),
            "default": in_bulk(adapter, images[:32], "plain"),
            "on_device": in_bulk(qt.Adapter(model, name, device=run.device, on_device=True), images, "plain"),
        }
        race(f"{name} on {run.device}", entries, run.rounds, floors=False)
