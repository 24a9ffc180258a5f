"""Generated corruptions against a model's recorded results on the released CIFAR-10-C.

    python benchmarks/corruption_fidelity.py CHECKPOINT.pth RECORDED.npz OUT

The recording has `{corruption}_{severity}/loss` and `/correct` for each test image.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import quarterturn as qt
from quarterturn.data.catalog import open_data

COUNT = 2000


def main(checkpoint, recording, out):
    # Passed as a set, so that released files are not picked up in place of generated ones.
    clean, recorded = open_data("cifar10", "test"), np.load(recording)
    results = qt.bench(
        checkpoint, clean, "none", severities=range(1, 6), stream="stored", limit=COUNT, out=out
    )
    rows = {}
    for cell in results["cells"]:
        key = f"{cell['shift']}_{cell['severity']}"
        losses = load_file(Path(out, cell["records"]))["loss"]
        loss_gap = np.median(abs(losses - recorded[f"{key}/loss"][:COUNT]))
        error_gap = cell["error"] - 100 * (1 - recorded[f"{key}/correct"][:COUNT].mean())
        rows.setdefault(cell["shift"], []).append((loss_gap, error_gap))
    print(f"{'':<19}worst median loss difference; error minus recorded error at severities 1 to 5")
    for name, gaps in rows.items():
        print(f"{name:<19}{max(gap for gap, _ in gaps):8.1e} ", *(f"{gap:+5.1f}" for _, gap in gaps))


if __name__ == "__main__":
    main(*sys.argv[1:])
