"""Make a phone-style video of labelled pictures, run `predict` on it, and score the answers.

python benchmarks/video.py MODEL CLASS_FOLDERS VIDEO.mp4
"""

import json
import subprocess
import sys

import av
import numpy as np

import quarterturn as qt
from quarterturn.data.catalog import open_data


def main(model, folder, video):
    data = open_data(folder, "test")
    order = np.random.default_rng(0).permutation(len(data))
    with av.open(video, "w") as container:
        stream = container.add_stream("libx264", 10, width=256, height=256)
        # Stored on its side, as a phone held upright does it.
        stream.set_display_rotation(-90)
        for _, images in data.read(order, qt.Preprocessing(256, interpolation="bicubic").fit):
            for image in images:
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(np.rot90(image).copy(), format="rgb24"))
                )
        container.mux(stream.encode())
    command = ["predict", model, video, "--method", "ttt-online", "--set", "views=4", "--format", "jsonl"]
    output = subprocess.check_output([sys.executable, "-m", "quarterturn", *command], text=True)
    rows, truth = list(map(json.loads, output.splitlines())), np.array(data.classes)[data.labels[order]]
    for name, answers in (("none", [row["unadapted"] for row in rows]), ("ttt-online", rows)):
        print(f"{name}: {np.mean([a['label'] for a in answers] == truth):.1%} right on {len(rows)} frames")


if __name__ == "__main__":
    main(*sys.argv[1:])
