"""Counting arithmetic, so that work can be budgeted without a clock and stay repeatable."""

from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from quarterturn.models.model import Model

_MEASURING_FLOPS = 2e12


@dataclass(frozen=True)
class Cost:
    """Operations for one picture in the trunk, and in a branch."""

    trunk: int
    branch: int

    @classmethod
    def of(cls, model: Model) -> "Cost":
        x, counts = torch.zeros(1, 3, model.preprocessing.size, model.preprocessing.size), []
        for part in (model.trunk, model.classifier):
            with torch.inference_mode(False), torch.enable_grad(), FlopCounterMode(display=False) as counter:
                x = part(x.detach().clone())
            counts.append(max(counter.get_total_flops(), 1))
        return cls(*counts)

    def affordable_images(self, passes: float, least: int, most: int) -> int:
        """How many pictures a measurement can take, at that many forward passes each."""
        return int(min(max(_MEASURING_FLOPS / (passes * (self.trunk + self.branch)), least), most))
