"""Time every feature through every interface, beside its peers and its floor. Run it on idle cores.

    pip install torch-ttt imagecorruptions-imaug
    python benchmarks/speed PHOTOS OUT [PART...]

PHOTOS holds source/ and test/, each with ImageNet's class folders. OUT keeps the models that are timed.
A line gives the median milliseconds an image; the floor, which is the operations of the convolutions and
linear layers at the measured peak; and how many times as fast as each peer it is, with the rounds' range.
"""

import argparse
import warnings
from functools import cache
from pathlib import Path

import torch
from adapting import gpu, latency, methods, paper
from commands import commands, growth, startup, training
from pictures import corruptions, decode
from race import peak
from subjects import NAMES, Subject

from quarterturn.adapt.methods import METHODS
from quarterturn.kernels.backend import Backend

PARTS = (paper, gpu, methods, latency, training, corruptions, decode, commands, startup, growth)


def main():
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--plain", nargs=2, metavar=("PLAIN_TTT.py", "CHECKPOINT"), help="a further peer")
    parser.add_argument("--models", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python-only", action="store_true")
    parser.add_argument("--device", default="cuda", help="for the part gpu")
    parser.add_argument("--gpu-images", type=int, default=256)
    run = parser.parse_args()
    run.out.mkdir(parents=True, exist_ok=True)
    run.subject = cache(lambda name: Subject(name, run.photos, run.out))
    run.subjects = list(map(run.subject, run.models))
    warnings.simplefilter("ignore")
    peaks = ", ".join(f"{peak(kind) / 1e9:.0f} in {kind}" for kind in (torch.float32, torch.bfloat16))
    print(f"torch {torch.__version__} on {torch.get_num_threads()} cores. Peak GFLOP/s: {peaks}")
    print(f"Our steps are in {Backend.choose().precision}, the default here; the peers are all float32")
    for name in run.parts:
        parts[name](run)


main()
