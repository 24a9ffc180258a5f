"""Reaching the product through the command line and through HTTP."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

QUARTERTURN = (sys.executable, "-m", "quarterturn")
# A child starts with its parent's peak memory, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def rows_of(*command):
    return {row["source"]: row for row in map(json.loads, output_of(*command).splitlines())}


def seconds_and_megabytes(*command):
    start = time.perf_counter()
    megabytes = float(output_of(sys.executable, "-c", _LAUNCHER, *command))
    return time.perf_counter() - start, megabytes


@contextmanager
def server(model, *options):
    """The process, and a client of it."""
    command = [*QUARTERTURN, "serve", model, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
        try:
            url = next(line for line in running.stderr if line.startswith("serving")).split()[-1]
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield running, client
        finally:
            running.terminate()


def post(client, stream, files):
    parts = [("images", ("frame.png", file)) for file in files]
    return client.post(f"/v1/streams/{stream}/predict", files=parts).raise_for_status().json()
