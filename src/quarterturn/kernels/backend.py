"""Where and how precisely a network runs, and the speed that is applied to it from outside."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quarterturn.data.pixels import SMALL_SIDE
from quarterturn.errors import InputError, require_choice
from quarterturn.kernels.layers import use_fast_layers
from quarterturn.kernels.workers import core_count, spread

Network = TypeVar("Network", bound=nn.Module)
T = TypeVar("T")
R = TypeVar("R")
Loss = Callable[[], Tensor]

PRECISIONS = ("auto", "bfloat16", "float32")
# Differentiated before any is added up. Each has a gradient as large as the weights.
_LOSSES_A_CORE = 4
# Just under the largest block that glibc adjusts to.
_LARGE_BLOCK = 31 << 20


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str | torch.device = "cpu", precision: str = "auto") -> "Backend":
        require_choice("precision", precision, PRECISIONS)
        place = _usable_device(device)
        if precision == "auto":
            precision = "bfloat16" if _has_fast_bfloat16(place) else "float32"
        return cls(place, precision)

    def prefers_workers(self, side: int) -> bool:
        """On small pictures, whole pieces of work per core beat PyTorch's threads inside each operation."""
        return self.device.type == "cpu" and side <= SMALL_SIDE

    def fills_cores(self, pieces: int) -> bool:
        """Whether that many pieces of work keep every core busy, as workers need to pay on large pictures."""
        return self.device.type == "cpu" and 1 < core_count() <= pieces

    def pass_size(self, side: int) -> int:
        """Pictures in one forward pass. On a CPU, few enough for the activations to stay in cache."""
        on_cpu = 32 * 32**2 if side <= SMALL_SIDE else 4 * 224**2
        return max((on_cpu if self.device.type == "cpu" else 1 << 22) // side**2, 1)

    def map(self, function: Callable[[T], R], items: Iterable[T], side: int) -> list[R]:
        """Run work on pictures of that side wherever it is fastest."""
        return spread(function, items) if self.prefers_workers(side) else list(map(function, items))

    def prepare(self, network: Network, kernels: bool = True) -> Network:
        """A private, faster float32 copy on the device, with the same parameter names.

        `torch.func` cannot transform our `kernels`.
        """
        with torch.inference_mode(False):
            twin = copy.deepcopy(network).to(self.device, torch.float32)
            for parameter in twin.parameters():
                parameter.grad = None
                if parameter.ndim == 4 and getattr(network, "channels_last", True):
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        if kernels and self.device.type == "cpu":
            # Having once freed a large block, glibc keeps freed activations, which saves page faults.
            torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")
            _fuse_norms(twin)
            use_fast_layers(twin, self.precision == "bfloat16")
        return twin

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Float32 and no gradients, whatever mode the caller is in."""
        with self._arithmetic(reduced=False), torch.no_grad():
            yield

    @contextmanager
    def estimating(self) -> Iterator[None]:
        """No gradients, at the precision of the steps."""
        with self._arithmetic(reduced=self.precision == "bfloat16"), torch.no_grad():
            yield

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Gradients, whatever mode the caller is in."""
        with self._arithmetic(reduced=False), torch.enable_grad():
            yield

    def evaluate(self, loss: Loss) -> Tensor:
        """At the precision of the steps."""
        with self._arithmetic(reduced=self.precision == "bfloat16"):
            return loss()

    def gradients(
        self, losses: Sequence[Loss], parameters: Sequence[Tensor], side_by_side: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The sum of the losses, and its gradient. `side_by_side` gives each loss its own core.

        They are added in their given order, so the result does not depend on which core ran which.
        """

        def differentiate(loss: Loss) -> tuple[Tensor, Sequence[Tensor | None]]:
            with self.learning():
                value = self.evaluate(loss)
                return value.detach(), torch.autograd.grad(value, parameters, allow_unused=True)

        size = _LOSSES_A_CORE * core_count()
        rounds = (losses[at : at + size] for at in range(0, len(losses), size))
        run = spread if side_by_side else map
        parts = chain.from_iterable(run(differentiate, each) for each in rounds)
        total, sums = next(parts)
        for value, part in parts:
            total = total + value
            sums = [a if b is None else b if a is None else a + b for a, b in zip(sums, part, strict=True)]
        pairs = zip(parameters, sums, strict=True)
        return total, [torch.zeros_like(parameter) if g is None else g for parameter, g in pairs]

    @contextmanager
    def _arithmetic(self, reduced: bool) -> Iterator[None]:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(
                torch.autocast(self.device.type, torch.bfloat16, reduced, cache_enabled=False)
            )
            if self.device.type == "cuda":
                # By default cuDNN rounds float32 to TF32 and may give another result each run.
                modes.enter_context(
                    torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
                )
            yield


def _usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps") from None
    require_choice("device", device.type, ("cpu", "cuda", "mps"))
    if device.type != "cpu" and (device.index or 0) >= getattr(torch, device.type).device_count():
        raise InputError(f"PyTorch finds no device {device} on this machine; use cpu")
    return device


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also offers bfloat16 on CPUs that only emulate it, more slowly than float32.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _fuse_norms(network: nn.Module) -> None:
    """Give each GroupNorm our kernel, which also takes over a ReLU that is known to follow it."""
    uses = Counter(module for _, module in network.named_modules(remove_duplicate=False))
    for parent in uses:
        for (_, norm), (next_name, after) in pairwise([*parent._modules.items(), ("", None)]):
            if type(norm) is nn.GroupNorm and norm.affine and norm.bias is not None:
                # Imported here because numba is slow to start, and many models never need it.
                from quarterturn.kernels.group_norm import speed_up

                follows = type(parent) is nn.Sequential and type(after) is nn.ReLU and uses[norm] == 1
                if relu := follows and not (_has_hooks(norm) or _has_hooks(after)):
                    setattr(parent, next_name, nn.Identity())
                speed_up(norm, relu)


def _has_hooks(layer: Any) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)
