"""`predict --method none` against a timm + DataLoader loop: answers, speed, and memory.

    python benchmarks/against_timm.py JPEG_FOLDER

Each contender is a whole process, start-up included. Run it on idle cores.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

NAME = "resnet18.a1_in1k"
ROUNDS = 2
TIMM_LOOP = f"""
import json, sys, timm, torch, torchvision
model = timm.create_model({NAME!r}, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
data = torchvision.datasets.ImageFolder(sys.argv[1], transform)
names, paths = timm.data.ImageNetInfo().label_names(), (path for path, _ in data.samples)
with torch.inference_mode():
    for images, _ in torch.utils.data.DataLoader(data, 32, num_workers=int(sys.argv[2])):
        for confidence, index in zip(*model(images).softmax(1).max(1)):
            print(json.dumps(dict(source=next(paths), label=names[index], confidence=confidence.item())))
"""


def ours(model, folder):
    return [
        "-m",
        "quarterturn",
        "predict",
        model,
        str(folder),
        "--method",
        "none",
        "--format",
        "jsonl",
    ]


def run(arguments):
    """Seconds, peak megabytes, and the rows by source."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    rows = {row["source"]: row for row in map(json.loads, process.stdout)}
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024, rows


def main(folder):
    contenders = {f"timm, {n} workers": ["-c", TIMM_LOOP, folder, str(n)] for n in (0, 2)}
    contenders["quarterturn"] = ours(f"timm:{NAME}", folder)
    rounds = [{name: run(arguments) for name, arguments in contenders.items()} for _ in range(ROUNDS)]
    theirs, mine = rounds[0]["timm, 0 workers"][2], rounds[0]["quarterturn"][2]
    same = sum(row["label"] == mine[source]["label"] for source, row in theirs.items())
    gap = max(abs(row["confidence"] - mine[source]["confidence"]) for source, row in theirs.items())
    print(f"{same} of {len(theirs)} labels agree; confidences differ by at most {gap:.0e}")
    for name in contenders:
        seconds = sorted(each[name][0] for each in rounds)
        print(f"{name:<18}{statistics.median(seconds):6.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f})")

    # With the small model, whose own memory hides the least.
    for count in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as copies:
            for number, source in enumerate(islice(cycle(theirs), count)):
                Path(copies, f"{number}.jpg").symlink_to(Path(source).resolve())
            seconds, megabytes, rows = run(ours("cifar10-resnet26", copies))
        print(f"{len(rows):,} files: {seconds:.0f} s, peak {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
