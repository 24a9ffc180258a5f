"""`Adapter`: the one test-time loop."""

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

from quarterturn.adapt.guard import Guard
from quarterturn.adapt.learner import Learner, State
from quarterturn.adapt.method import Method, Pictures
from quarterturn.adapt.methods import DEFAULT_METHOD, METHODS, find_method
from quarterturn.adapt.state_file import read_state, unpack, write_state
from quarterturn.adapt.status import Status
from quarterturn.data.atomic import PathLike
from quarterturn.data.pixels import Images, each_image
from quarterturn.errors import InputError
from quarterturn.kernels.backend import Backend
from quarterturn.kernels.workers import spread
from quarterturn.models.loading import ModelSource, as_model, load
from quarterturn.models.model import Model
from quarterturn.settings import require_seed

# About as many pictures are taken from the caller's iterable at a time, which bounds memory.
_CHUNK = 256


class Adapter:
    """Classifies a stream of pictures, adapting a private copy of `model` as `method` says.

    `method` is a name or your own `Method`, and `settings` are its, such as `lr` or `guard`.
    `precision` is that of the gradient steps; predictions are always float32. Calls from several
    threads take turns.

    >>> adapter = Adapter(load("cifar10-resnet26"), seed=0)
    >>> probabilities = adapter(images)
    """

    def __init__(
        self,
        model: ModelSource,
        method: str | Method = DEFAULT_METHOD,
        *,
        seed: int = 0,
        precision: str = "auto",
        device: str | torch.device = "cpu",
        **settings: Any,
    ) -> None:
        require_seed(seed)
        chosen, self.seed = find_method(method, settings), seed
        self.backend = Backend.choose(device, precision)
        self._source = load(model)
        self.method = chosen.for_model(self._source)
        self._advice = self.method.advice(self._source)
        if self._advice:
            warnings.warn(self._advice, stacklevel=2)
        self._learner = self._new_learner()
        self._idle_learners = [self._learner]
        self._turn = threading.RLock()
        self._guard = Guard()
        self.seen = 0
        self.discarded = 0

    @property
    def classes(self) -> tuple[str, ...]:
        return self._source.classes

    @property
    def status(self) -> Status:
        """How large the shift is, and what adaptation and its guard are doing."""
        with self._turn:
            activity, shift = self.method.report(self._learner)
            alarms = self._guard.alarms, self._guard.events
            return Status(self.method.name, self.seen, activity, shift, self.discarded, *alarms, self._advice)

    def __call__(self, images: Images) -> Tensor:
        """Float32 probabilities (N, classes) for the stream's next pictures."""
        return self.answer(images)[0]

    def answer(self, images: Images) -> tuple[Tensor, list[bool]]:
        """The same, and which of them are known to be the source model's own."""
        with self._turn, torch.inference_mode(False):
            before = self._state() if self.method.stateful else None
            seen, discarded, guard = self.seen, self.discarded, self._guard
            try:
                answers, own = [], []
                for chunk in self._chunks(images):
                    answers.append(self._answer(chunk))
                    left_alone = set(map(id, self._learner.left_alone))
                    own += [not self.method.adapts or id(image) in left_alone for image in chunk]
                    self._learner.left_alone.clear()
                if self.discarded > discarded:
                    warnings.warn("an update diverged and was undone; lower lr", stacklevel=2)
                return torch.cat([torch.empty(0, len(self.classes)), *answers]).float(), own
            except BaseException:
                self.seen, self.discarded, self._guard = seen, discarded, guard
                if before is not None:
                    self._learner.restore(before)
                raise

    def snapshot(self) -> Model:
        """A new model with the weights learnt so far."""
        with self._turn:
            model = self._source.clone()
            model.load_state_dict(self._learner.network.state_dict())
            return model

    def reset(self) -> None:
        """Forget the stream."""
        with self._turn, torch.inference_mode(False):
            self._learner.restore(self._learner.origin)
            self._guard = Guard()
            self.seen = self.discarded = 0

    def save(self, path: PathLike) -> None:
        with self._turn, torch.inference_mode(False):
            header = {
                **self._source_digests,
                "method": self.method.name,
                "settings": self.method.settings(),
                "seed": self.seed,
                "precision": self.backend.precision,
                "seen": self.seen,
                "discarded": self.discarded,
            }
            write_state(path, header, self._learner, self._guard)

    @classmethod
    def resume(
        cls,
        path: PathLike,
        model: ModelSource,
        method: Method | None = None,
        *,
        device: str | torch.device = "cpu",
    ) -> "Adapter":
        """The adapter that `save` wrote, which must have been made from this same model.

        A state holds no code, so a method of your own must be given again.
        """
        with torch.inference_mode(False):
            header, tensors = read_state(path)
            try:
                source, name = as_model(model), header["method"]
                if any(header[key] != digest for key, digest in _digests(source).items()):
                    raise InputError(
                        f"{path} was saved from another model; give that one, or start a new state"
                    )
                if name not in ([method.name] if method else METHODS):
                    raise InputError(f"{path} was saved from the method {name!r}; give that to resume")
                options = {"seed": header["seed"], "precision": header["precision"], **header["settings"]}
                adapter = cls(source, method or name, device=device, **options)
                adapter.seen, adapter.discarded = int(header["seen"]), int(header["discarded"])
                adapter._guard = unpack(adapter._learner, header, tensors)
            except (KeyError, TypeError, RuntimeError) as error:
                raise InputError(f"{path} is damaged ({error}); start a new state") from error
        return adapter

    @cached_property
    def _source_digests(self) -> dict[str, str]:
        return _digests(self._source)

    def _new_learner(self) -> Learner:
        with torch.inference_mode(False):
            return Learner(self._source, self.method, self.backend, self.seed)

    def _state(self) -> State:
        # A copy is made on a worker: PyTorch's own threads would go on spinning and slow the first step.
        learner = self._learner
        return self._run(Learner.state, [learner])[0] if learner.has_changed else learner.state()

    def _chunks(self, images: Images) -> Iterator[list[np.ndarray]]:
        # Copied, because the caller may fill the same array with the next frame.
        fitted = (self._source.preprocessing.fit(image).copy() for image in each_image(images))
        span = self.method.span
        while chunk := list(islice(fitted, max(_CHUNK // span, 1) * span)):
            yield chunk

    def _run(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return spread(function, items) if self._learner.on_workers else list(map(function, items))

    def _answer(self, images: Pictures) -> Tensor:
        if not self.method.adapts:
            self.seen += len(images)
            return self._learner.predict(images)
        if self.method.episodic:
            results = self._episodes(images) if self.method.functional else self._run(self._episode, images)
            self.seen += len(images)
            self.discarded += sum(not sound for _, sound in results)
            return torch.cat([answer for answer, _ in results])
        answers = []
        while images:
            # The guard looks at fixed places in the stream, however that was cut into calls.
            watched = self.method.guard and not self.method.batched
            count = min(self.method.span, self._guard.room) if watched else self.method.span
            # One hand-over per step, so that Ctrl-C never waits for more than one.
            answers += self._run(self._next, [images[:count]])
            images = images[count:]
        return torch.cat(answers)

    def _next(self, images: Pictures) -> Tensor:
        learner = self._learner
        answer, sound = self._step(learner, images, self.seen)
        self.seen += len(images)
        self.discarded += not sound
        if self.method.guard and sound:
            self._guard = self._guard.observe(self.method, learner, images, answer, self.seen)
        elif self.method.guard:
            self._guard = self._guard.alarm(learner, "divergence: a value was not finite", self.seen)
        return answer

    def _episodes(self, images: Pictures) -> list[tuple[Tensor, bool]]:
        learner, rngs = self._learner, [self._generator(_key_of(image)) for image in images]
        answers = self.method.episodes(learner, images, rngs)
        pairs = zip(images, answers.split(1), answers.isfinite().all(1).tolist(), strict=True)
        return [
            (own if sound else self.method.predict(learner, [image]), sound) for image, own, sound in pairs
        ]

    def _generator(self, key: int) -> np.random.Generator:
        return np.random.default_rng([key, self.seed])

    def _episode(self, image: np.ndarray) -> tuple[Tensor, bool]:
        try:
            learner = self._idle_learners.pop()
        except IndexError:
            learner = self._new_learner()
        try:
            return self._step(learner, [image], _key_of(image))
        finally:
            learner.restore(learner.origin)
            self._idle_learners.append(learner)

    def _step(self, learner: Learner, images: Pictures, key: int) -> tuple[Tensor, bool]:
        """The probabilities, and whether the step was sound. One that leaves a non-finite value is undone."""
        before = learner.state()
        answer = self.method.step(learner, images, self._generator(key))
        if answer.shape != (len(images), len(self.classes)):
            raise InputError(
                f"{self.method.name}'s step must give probabilities of shape (images, classes), "
                f"not {tuple(answer.shape)}"
            )
        if learner.finite_since(before) and answer.isfinite().all():
            return answer.detach().cpu(), True
        learner.left_alone.clear()
        # A method that answers before it learns may have been ruined by its previous step.
        for state in (before, learner.origin):
            learner.restore(state)
            if (answer := self.method.predict(learner, images)).isfinite().all():
                break
        return answer, False


def _key_of(image: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=16).digest())


def _digests(model: Model) -> dict[str, str]:
    return {"model": model.digest(), "attachment": model.attachment_digest()}
