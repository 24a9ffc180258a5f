"""The paper's procedures on one GPU, against plain PyTorch on the same one.

python benchmarks/gpu.py PLAIN_TTT.py CHECKPOINT.pth [DEVICE [IMAGES]]
"""

import statistics
import sys
from functools import partial

import numpy as np
import torch
from against_plain import ROUNDS, import_file, rate

import quarterturn as qt


def plain_run(plain, source, online, device, images):
    weights, logits = source, []
    for image in torch.from_numpy(images).to(device).permute(0, 3, 1, 2):
        weights = weights if online else source
        for _ in range(1 if online else 10):
            views, turns = plain.draw_views(image)
            weights = plain.step(weights, views, turns.to(device))
        logits.append(plain.classify(weights, image[None]))
    return torch.cat(logits).cpu()


def main(script, checkpoint, device="cuda", count=256):
    plain = import_file(script)
    weights = {name: value.to(device) for name, value in plain.read_weights(checkpoint).items()}
    # The time does not depend on the pixels.
    images = np.random.default_rng(0).integers(0, 256, (int(count), 32, 32, 3), np.uint8)
    for method in ("ttt", "ttt-online"):
        contenders = {
            "plain": (partial(plain_run, plain, weights, method == "ttt-online", device), images[:32]),
            "default": (qt.Adapter(checkpoint, method, device=device), images[:32]),
            "on_device": (qt.Adapter(checkpoint, method, device=device, on_device=True), images),
        }
        # The first round warms up.
        rounds = [{name: rate(*each) for name, each in contenders.items()} for _ in range(ROUNDS + 1)][1:]
        for name in contenders:
            speed = statistics.median(r[name] for r in rounds)
            ratio = statistics.median(r[name] / r["plain"] for r in rounds)
            print(f"{method:<11}{name:<10}{speed:8.1f} images/s {ratio:5.1f}x plain")


if __name__ == "__main__":
    main(*sys.argv[1:])
