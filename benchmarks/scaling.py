"""Ray and torchrun on loopback, against one process: python benchmarks/scaling.py OUT"""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import quarterturn as qt
from quarterturn.data.catalog import open_data

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def sweep(out):
    """The second node is killed once the first adapting cell has finished."""
    from ray.cluster_utils import Cluster

    def records(name, **options):
        options |= {"shifts": "gaussian_noise,fog,pixelate", "limit": 200, "views": 4, "out": out / name}
        cells = qt.bench("cifar10-resnet26", "cifar10", "auto,ttt-online", **options)["cells"]
        each = [load_file(out / name / cell["records"]) for cell in cells]
        return [np.concatenate([own[key] for own in each]) for key in ("prediction", "confidence")]

    def kill():
        while len(saved := list(out.glob("cluster/records/*.safetensors"))) < 4:
            time.sleep(0.05)
        cluster.remove_node(nodes[1], allow_graceful=False)
        print(f"killed a node after {len(saved)} of 9 cells")

    cluster = Cluster()
    try:
        nodes = [cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2)]
        threading.Thread(target=kill, daemon=True).start()
        there, here = records("cluster", cluster=cluster.address), records("local")
    finally:
        cluster.shutdown()
    other, gap = (there[0] != here[0]).sum(), np.abs(there[1] - here[1]).max()
    print(f"{other} of {len(here[0]):,} predictions differ; confidences by at most {gap:.1e}")


def training(out):
    """Five steps of the paper's recipe."""
    data = open_data("cifar10", "train")
    np.save(out / "few.npy", data.images[:640]), np.save(out / "few_labels.npy", data.labels[:640])
    command = ["-m", "quarterturn", "train", out / "few.npy", "--recipe", "paper", "--precision", "float32"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    weights = {}
    for name, start, rate in (("start", [], 0), ("one", [], 0.1), ("two", torchrun, 0.1)):
        options = ["--set", "epochs=1", "--set", f"lr={rate}", "--out", out / name]
        subprocess.run([sys.executable, *start, *command, *options], check=True)
        weights[name] = np.concatenate([w.flatten() for w in qt.load(out / name).state_dict().values()])
    moved, gap = (np.abs(weights[name] - weights["one"]).max() for name in ("start", "two"))
    print(f"the weights moved by up to {moved:.1e}, and two processes differ from one by at most {gap:.1e}")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    sweep(folder)
    training(folder)
