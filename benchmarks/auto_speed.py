"""auto and auto-single against the paper's procedures in plain PyTorch, on one stream.

    python benchmarks/auto_speed.py PLAIN_TTT.py CHECKPOINT.pth ATTACHED_MODEL

Both models are ResNet-26. Run it on idle cores; against_plain.py explains the two plain timings.
"""

import sys
from functools import partial

import numpy as np
from against_plain import import_file, race, rate, script_rate

import quarterturn as qt
from quarterturn.data.catalog import open_data
from quarterturn.shifts.corruptions import REPORTED


def main(script, checkpoint, attached):
    plain, model = import_file(script), qt.load(attached)
    weights, clean = plain.read_weights(checkpoint), np.asarray(open_data("cifar10", "test").images[:1000])
    noisy = qt.corrupt(clean, "gaussian_noise")
    mixed = np.concatenate(
        [qt.corrupt(image, REPORTED[at % 15], seed=at) for at, image in enumerate(clean[:300])]
    )

    def ours(method, images, singly=False):
        def measure(_):
            adapter = qt.Adapter(model, method)
            return rate((lambda x: [adapter(image) for image in x]) if singly else adapter, images)

        qt.Adapter(model, method)(images[:40])
        return measure

    def peers(online):
        return {
            "plain script": partial(script_rate, script, checkpoint, online),
            "plain imported": partial(rate, partial(plain.run, weights, online=online)),
        }

    streams = {
        "auto": ours("auto", noisy),
        "auto, an image a call": ours("auto", noisy[:500], True),
        "auto, clean": ours("auto", clean),
        "none": ours("none", clean),
    }
    race("online", peers(True) | streams, noisy[:30], rounds=2)
    race("standard", peers(False) | {"auto-single": ours("auto-single", mixed)}, mixed[:4], rounds=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
