"""`Adapter`: the one test-time loop, and its state."""

import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.learner import Learner
from quarterturn.adapt.methods import DEFAULT_METHOD, find_method
from quarterturn.data.atomic import PathLike
from quarterturn.data.pixels import Images, each_image
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.workers import core_count, spread
from quarterturn.models.loading import ModelSource, as_model, load
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import TensorFile
from quarterturn.settings import require_seed

STATE_FILE = TensorFile("adapter state", version=1)
# Pictures taken from the caller's iterable at a time, which bounds memory.
_CHUNK = 256
# Pixels in one forward pass of an unadapted model: few enough for activations to stay in cache.
_PASS_PIXELS = {"small": 16 * 32 * 32, "large": 4 * 224 * 224}


class Adapter:
    """Classifies a stream of pictures, adapting a private copy of `model` as `method` says.

    `settings` are the method's: `lr`, `steps`, `views` and `rotation`. `precision` is that of the
    gradient steps; predictions are always float32. Calls from several threads take turns.

    >>> adapter = Adapter(load("cifar10-resnet26"), "ttt-online", seed=0)
    >>> probabilities = adapter(images)
    """

    def __init__(
        self,
        model: ModelSource,
        method: str = DEFAULT_METHOD,
        *,
        seed: int = 0,
        precision: str = "auto",
        device: str | torch.device = "cpu",
        **settings: Any,
    ) -> None:
        require_seed(seed)
        self.method, self.seed = find_method(method, settings), seed
        self.backend = Backend.choose(device, precision)
        self._source = load(model)
        if self.method.steps:
            self.method.objective.check(self._source)
        self._learner = self._new_learner()
        self._idle_learners = [self._learner]
        self._turn = threading.RLock()
        self.seen = 0
        self.discarded = 0

    @property
    def classes(self) -> tuple[str, ...]:
        return self._source.classes

    def __call__(self, images: Images) -> Tensor:
        """Float32 probabilities (N, classes) for the stream's next pictures."""
        with self._turn, torch.inference_mode(False):
            # Copied on a worker: PyTorch's own threads would go on spinning and slow the first step.
            weights = self._run(torch.clone, [self._learner.weights])[0] if self.method.stateful else None
            counts = self.seen, self.discarded
            try:
                answers = [self._answer(chunk) for chunk in self._chunks(images)]
                if self.discarded > counts[1]:
                    warnings.warn("an update diverged and was undone; lower lr", stacklevel=2)
                return torch.cat([torch.empty(0, len(self.classes)), *answers]).float()
            except BaseException:
                self.seen, self.discarded = counts
                if weights is not None:
                    self._learner.weights.copy_(weights)
                raise

    def snapshot(self) -> Model:
        """A new model with what has been learnt so far."""
        with self._turn:
            model = self._source.clone()
            model.load_state_dict(self._learner.network.state_dict())
            return model

    def reset(self) -> None:
        """Forget the stream."""
        with self._turn:
            self._learner.network.load_state_dict(self._source.state_dict())
            self.seen = self.discarded = 0

    def save(self, path: PathLike) -> None:
        with self._turn:
            header = {
                "model": self._source_digest,
                "method": self.method.name,
                "settings": self.method.settings() | {"lr": self.method.rate(self._source)},
                "seed": self.seed,
                "precision": self.backend.precision,
                "seen": self.seen,
                "discarded": self.discarded,
            }
            STATE_FILE.write(path, header, self._learnt())

    @classmethod
    def resume(cls, path: PathLike, model: ModelSource, *, device: str | torch.device = "cpu") -> "Adapter":
        """The adapter that `save` wrote, which must have been made from this same model."""
        header, tensors = STATE_FILE.read(path)
        try:
            source = as_model(model)
            if source.digest() != header["model"]:
                raise InputError(f"{path} was saved from another model; give that one, or start a new state")
            options = {"seed": header["seed"], "precision": header["precision"], **header["settings"]}
            adapter = cls(source, header["method"], device=device, **options)
            adapter.seen, adapter.discarded = int(header["seen"]), int(header["discarded"])
            for name, weight in adapter._learnt().items():
                weight.copy_(tensors[name].view(weight.shape))
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged ({error}); start a new state") from error
        return adapter

    @cached_property
    def _source_digest(self) -> str:
        return self._source.digest()

    def _learnt(self) -> dict[str, Tensor]:
        named = self._learner.network.named_parameters() if self.method.stateful else ()
        return {name: weight.detach() for name, weight in named if weight.requires_grad}

    def _new_learner(self) -> Learner:
        with torch.inference_mode(False):
            return Learner(self._source, self.method, self.backend)

    def _chunks(self, images: Images) -> Iterator[list[np.ndarray]]:
        fitted = map(self._source.preprocessing.fit, each_image(images))
        while chunk := list(islice(fitted, _CHUNK)):
            yield chunk

    def _answer(self, images: list[np.ndarray]) -> Tensor:
        if not self.method.steps:
            self.seen += len(images)
            return self._unadapted(images)
        if self.method.episodic:
            results = self._run(self._episode, images)
        else:
            # One hand-over per picture, so that Ctrl-C never waits for more than one.
            results = [self._run(self._next, [pair])[0] for pair in enumerate(images, self.seen)]
        self.seen += len(images)
        self.discarded += sum(not sound for _, sound in results)
        return torch.cat([answer for answer, _ in results])

    def _run(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self.backend.map(function, items, self._source.preprocessing.size)

    def _next(self, numbered: tuple[int, np.ndarray]) -> tuple[Tensor, bool]:
        position, image = numbered
        return self._learner.adapt(image, np.random.default_rng([position, self.seed]))

    def _episode(self, image: np.ndarray) -> tuple[Tensor, bool]:
        pixels = int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=16).digest())
        try:
            learner = self._idle_learners.pop()
        except IndexError:
            learner = self._new_learner()
        try:
            return learner.adapt(image, np.random.default_rng([pixels, self.seed]))
        finally:
            self._idle_learners.append(learner)

    def _unadapted(self, images: list[np.ndarray]) -> Tensor:
        learner = self._learner
        if self.backend.device.type != "cpu" or (len(images) < core_count() and not learner.on_workers):
            return learner.predict(images)
        pixels = _PASS_PIXELS["small" if learner.on_workers else "large"]
        size = max(min(pixels // images[0][..., 0].size, -(-len(images) // core_count())), 1)
        return torch.cat(
            spread(learner.predict, [images[at : at + size] for at in range(0, len(images), size)])
        )
