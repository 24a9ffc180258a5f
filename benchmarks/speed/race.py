"""Timing contenders in turn, and the least time that their arithmetic allows."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from shells import output_of
from torch import nn


@dataclass
class Entry:
    """`run` handles `count` images. `reset` comes before it, off the clock.

    `peers` name the entries that it is held against. One that is `self_timed` returns its own seconds.
    """

    run: Callable[[], object]
    count: int
    peers: tuple[str, ...] = ()
    reset: Callable[[], object] = lambda: None
    self_timed: bool = False

    def milliseconds(self):
        self.reset()
        time.sleep(0.05)  # lets the previous contender's threads go to sleep
        start = time.perf_counter()
        result = self.run()
        return 1000 * (result if self.self_timed else time.perf_counter() - start) / self.count


def process(command, count, *peers, **options):
    """A whole process, start-up included."""

    def run():
        start = time.perf_counter()
        output_of(*command)
        return time.perf_counter() - start

    return Entry(run, count, peers, self_timed=True, **options)


def race(title, entries, rounds, floors=True):
    """Print each entry's median milliseconds an image, and return every round's.

    A first run, off the record, warms up each entry that runs in this process.
    """
    least = {}
    for name, entry in entries.items():
        with counting_operations() as operations:
            if not entry.self_timed:
                entry.milliseconds()
        least[name] = floors and 1000 * sum(n / peak(kind) for kind, n in operations.items()) / entry.count
    times = [{name: entry.milliseconds() for name, entry in entries.items()} for _ in range(rounds)]
    print(f"\n{title}")
    for name, entry in entries.items():
        line = f"  {name:<34}{entry.count:>6} images{statistics.median(t[name] for t in times):10.2f} ms"
        line += f"  floor {least[name]:8.2f}" if least[name] else " " * 16
        for peer in filter(entries.__contains__, entry.peers):
            line += f"  {ratio(t[peer] / t[name] for t in times)} {peer}"
        print(line.rstrip(), flush=True)
    return times


def ratio(rounds):
    ordered = sorted(rounds)
    return f"{statistics.median(ordered):.2f}x ({ordered[0]:.2f} to {ordered[-1]:.2f})"


@contextmanager
def counting_operations():
    """Those of every convolution and linear layer on any thread, forward and backward, by type."""
    operations = Counter()

    def count(layer, inputs, output):
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            return
        forward = 2 * output.numel() * layer.weight[0].numel()
        operations[output.dtype] += forward
        if output.requires_grad:
            kind = torch.bfloat16 if "Reduced" in output.grad_fn.name() else output.dtype
            backward = forward * (inputs[0].requires_grad + layer.weight.requires_grad)
            output.register_hook(lambda _: operations.update({kind: backward}))

    with nn.modules.module.register_module_forward_hook(count):
        yield operations


@cache
def peak(dtype):
    """Operations a second on all the cores, at the best of a convolution that suits them."""
    x, weight = (
        torch.ones(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((32 * torch.get_num_threads(), 128, 16, 16), (128, 128, 3, 3))
    )
    seconds = []
    for _ in range(40):
        start = time.perf_counter()
        output = F.conv2d(x, weight)
        seconds.append(time.perf_counter() - start)
    return 2 * output.numel() * weight[0].numel() / min(seconds)
