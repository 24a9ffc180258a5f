"""Answers as `predict` and `serve` give them: ranked, named, and beside the unadapted model's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from quarterturn.adapt.adapter import Adapter
from quarterturn.adapt.learner import Learner
from quarterturn.adapt.methods import METHODS
from quarterturn.data.stream import Picture
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.settings import require_integer


class Rows:
    """Any number of that model's adapters, on any threads, may share one."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self.model, self.backend = model, backend

    def require_top(self, top: int) -> None:
        require_integer("top", top, 1, len(self.model.classes))

    def answer(self, adapter: Adapter, pictures: Sequence[Picture], top: int) -> list[dict[str, Any]]:
        """`pictures` must already have the model's size."""
        adapted, own = adapter.answer([picture.pixels for picture in pictures])
        plain = adapted.clone()
        if others := [at for at, same in enumerate(own) if not same]:
            plain[others] = self._unadapted.predict([pictures[at].pixels for at in others])
        return [
            {
                "source": picture.source,
                "frame": picture.frame,
                **ranked[0],
                "unadapted": before,
                "top": ranked,
            }
            for picture, ranked, (before,) in zip(
                pictures, self._ranked(adapted, top), self._ranked(plain, 1), strict=True
            )
        ]

    @cached_property
    def _unadapted(self) -> Learner:
        return Learner(self.model, METHODS["none"], self.backend)

    def _ranked(self, probabilities: Tensor, top: int) -> list[list[dict[str, Any]]]:
        def answer(confidence: float, index: int) -> dict[str, Any]:
            described = {"description": self.model.descriptions[index]} if self.model.descriptions else {}
            return {"label": self.model.classes[index], **described, "confidence": round(confidence, 6)}

        confidences, indices = probabilities.topk(top)
        return [list(map(answer, *pair)) for pair in zip(confidences.tolist(), indices.tolist(), strict=True)]
