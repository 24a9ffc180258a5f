"""The figure in docs/theory.md: python benchmarks/theory_figure.py docs/theory.png"""

import sys

import numpy as np
from matplotlib.figure import Figure

from quarterturn.evaluate.theory import TwoLogistic, loss_after_step

EPSILON = 0.25


def main(path):
    rng, points = np.random.default_rng(0), []
    for _ in range(1500):
        # Of one length, so that one rate and one bound hold for all.
        model = TwoLogistic(*(2 * each / np.linalg.norm(each) for each in rng.normal(size=(2, 3))))
        shared = rng.normal(size=3)
        drop = model.class_loss(shared) - loss_after_step(model, shared, model.safe_rate(EPSILON))
        points.append((np.vdot(*model.gradients(shared)), drop))
    inner, drop = np.array(points).T
    figure = Figure((6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(
        inner, drop, 5, np.where(inner > EPSILON, "tab:green", np.where(inner < 0, "tab:red", "0.6"))
    )
    axes.hlines(model.guaranteed_drop(EPSILON), EPSILON, inner.max(), "black", label="the guaranteed drop")
    axes.axvline(EPSILON, color="black", ls=":", label="ε")
    axes.set(xlabel="inner product of the two gradients", ylabel="drop in the class loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
