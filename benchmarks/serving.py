"""The server on loopback, against the library. Run it on idle cores.

python benchmarks/serving.py load [SECONDS]   8 streams at once, in requests of 16 images
python benchmarks/serving.py kills [TIMES]    kill -9 at random moments
"""

import io
import itertools
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import torch
from PIL import Image
from speed.shells import post, server

import quarterturn as qt
from quarterturn.data.catalog import open_data

MODEL, REQUEST = "cifar10-resnet26", 16
SHIFTS = ("clean", "gaussian_noise", "shot_noise", "defocus_blur", "snow", "fog", "contrast", "pixelate")


def batches(shift):
    """Each request's pixels, and its files. A stream plays them round and round."""
    images = np.asarray(open_data("cifar10", "test").images[: 125 * REQUEST])
    parts = np.split(images if shift == "clean" else qt.corrupt(images, shift), 125)
    return [(part, list(map(png, part))) for part in parts]


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def load(seconds=300):
    streams, latencies, memory = {shift: batches(shift) for shift in SHIFTS}, [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        server(MODEL, "--state-dir", folder) as (_, client),
        ThreadPoolExecutor(8) as pool,
    ):
        began = time.perf_counter()

        def play(name):
            rows = []
            for _, files in itertools.cycle(streams[name]):
                if (sent := time.perf_counter()) > began + seconds:
                    return rows
                rows += post(client, name, files)["predictions"]
                latencies.append(time.perf_counter() - sent)

        playing = pool.map(play, streams)
        for _ in range(5):
            time.sleep(seconds / 5)
            found = re.search(r"^process_resident_memory_bytes (.+)", client.get("/metrics").text, re.M)
            memory.append(round(float(found[1]) / 1e6))
        served = dict(zip(streams, playing, strict=True))
        count = sum(map(len, served.values()))
        rate = count / (time.perf_counter() - began)
    print(f"served {count:,} images with no error, {rate:.0f} a second; MB after each fifth: {memory}")
    print("latency: p50 {:.0f} ms, p99 {:.0f} ms".format(*1000 * np.percentile(latencies, [50, 99])))

    def replay(name):
        adapter = qt.Adapter(MODEL)
        calls = itertools.islice(itertools.cycle(streams[name]), len(served[name]) // REQUEST)
        return torch.cat([adapter(pixels) for pixels, _ in calls])

    began = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        answers = torch.cat(list(pool.map(replay, streams)))
    library = count / (time.perf_counter() - began)
    rows, classes = [row for each in served.values() for row in each], qt.load(MODEL).classes
    other = sum(row["label"] != classes[at] for row, at in zip(rows, answers.argmax(1), strict=True))
    gap = (torch.tensor([row["confidence"] for row in rows]) - answers.amax(1)).abs().max()
    print(f"the library, a thread a stream: {library:.0f} a second; the server has {rate / library:.0%}")
    print(f"{other} labels differ; confidences by at most {gap:.1e}")


def kills(times=20):
    stream, rng, losses = batches("fog"), np.random.default_rng(0), []
    # For each count of images, how long before the last kill it had been answered.
    ages = {}

    def play(client, seen, answered):
        with suppress(httpx.TransportError):
            while True:
                seen = post(client, "a", stream[seen // REQUEST % len(stream)][1])["status"]["seen"]
                answered[seen] = time.monotonic()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        for round_ in range(times + 1):
            with server(MODEL, "--state-dir", folder, "--save-seconds", "1") as (process, client):
                seen = client.get("/v1/streams/a").raise_for_status().json()["seen"] if round_ else 0
                losses.append(max((age for count, age in ages.items() if count > seen), default=0))
                playing = pool.submit(play, client, seen, answered := {})
                time.sleep(rng.uniform(0.2, 2.5) if round_ else 4)
                process.kill()
                killed = time.monotonic()
                playing.result()
                ages = {count: killed - at for count, at in answered.items()}
    print(
        f"{times} kills: the state always loaded, and at most {max(losses):.2f} s was lost of a 1 s interval"
    )


if __name__ == "__main__":
    {"load": load, "kills": kills}[sys.argv[1]](*map(int, sys.argv[2:]))
