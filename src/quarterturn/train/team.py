"""The processes that `torchrun` started, which share out each batch."""

import atexit
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend, Loss

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """This process is number `rank` of `size`. The first one reads and writes the files."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Team":
        return cls(dist.get_rank(), dist.get_world_size()) if _launched() and dist.is_initialized() else cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def by_leader(self, work: Callable[[], T]) -> T:
        """The first process does the work, and all get its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[T | Exception | None] = [None]
        try:
            outcome[0] = work() if self.leads else None
        except (InputError, OSError) as error:
            outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[return-value]


def join_team(device: str, precision: str) -> Backend:
    """Under `torchrun`, connect to the other processes, and take this one's own GPU."""
    backend = Backend.choose(device, precision)
    if not _launched():
        return backend
    if backend.device.type == "mps" or backend.device.index is not None:
        raise InputError(f"under torchrun the device must be cpu or cuda, not {device}")
    if backend.device.type == "cuda":
        backend = Backend.choose(f"cuda:{os.environ['LOCAL_RANK']}", precision)
        torch.cuda.set_device(backend.device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if backend.device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    # Unlike machines might each choose their own.
    return replace(backend, precision=Team.current().by_leader(lambda: backend.precision))


def _launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


class _Evaluator(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: Loss) -> Tensor:
        return loss()


class TeamGradients:
    """`Backend.gradients`, summed over the team by DistributedDataParallel."""

    def __init__(self, parameters: Sequence[nn.Parameter], backend: Backend) -> None:
        self.parameters, self.backend = parameters, backend
        # A loss reaches only one of the two branches.
        self.evaluator = DistributedDataParallel(_Evaluator(parameters), find_unused_parameters=True)

    def __call__(self, losses: Sequence[Loss]) -> tuple[Tensor, list[Tensor]]:
        self.evaluator.zero_grad()
        # A process with no pictures must still take part.
        terms, total = (
            losses or [lambda: 0 * self.parameters[0].sum()],
            torch.zeros((), device=self.backend.device),
        )
        for number, loss in enumerate(terms, 1):
            with nullcontext() if number == len(terms) else self.evaluator.no_sync(), self.backend.learning():
                value = self.evaluator(lambda loss=loss: self.backend.evaluate(loss))
                # DistributedDataParallel averages.
                (value * dist.get_world_size()).backward()
            total += value.detach()
        dist.all_reduce(total)
        return total, [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
