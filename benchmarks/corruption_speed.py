"""Milliseconds an image for each reported corruption, on one core.

OMP_NUM_THREADS=1 python benchmarks/corruption_speed.py
"""

import time

import numpy as np

import quarterturn as qt
from quarterturn.data.catalog import open_data
from quarterturn.models.preprocessing import IMAGENET
from quarterturn.shifts.corruptions import REPORTED


def milliseconds(images, name, severity):
    qt.corrupt(images[:1], name, severity)
    start = time.perf_counter()
    qt.corrupt(images, name, severity)
    return 1000 * (time.perf_counter() - start) / len(images)


def main():
    small = open_data("cifar10", "test").images[:1000]
    sets = {"32 px": small, "224 px": np.stack([IMAGENET.fit(image) for image in small[:10]])}
    for title, images in sets.items():
        times = np.array([[milliseconds(images, name, level) for level in range(1, 6)] for name in REPORTED])
        print(f"{title}, severities 1 to 5")
        for name, row in (*zip(REPORTED, times, strict=True), ("all 15", times.sum(0))):
            print(f"  {name:<19}", *(f"{value:6.2f}" for value in row))


if __name__ == "__main__":
    main()
