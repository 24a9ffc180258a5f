"""Noticing, without labels, that adaptation has gone wrong, and undoing it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from quarterturn.adapt.learner import Learner, State
from quarterturn.adapt.method import Method, Pictures

PERIOD = 32
# Collapse: the answers cover under this share of the classes that the source weights find in the same
# pictures. The source is asked only when they cover few, so a varied stream pays nothing.
_COLLAPSE, _PLENTY_OF_CLASSES = 0.55, 8
# Runaway drift: the weights have moved by this share of their length.
_DRIFT = 0.3
# Quiet checks between two states that are kept to roll back to.
_QUIET_CHECKS = 8
_MOST_EVENTS = 100


@dataclass(frozen=True)
class Event:
    """After `image` pictures the guard took `action`, "rolled back" or "reset", for `reason`."""

    image: int
    action: str
    reason: str

    def __str__(self) -> str:
        return f"{self.action} after image {self.image:,}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Guard:
    """The guard's state. Each observation gives a new one, so that a failed call can keep the old.

    `haven` is a recent state that passed its check. It is used once: a second alarm resets.
    """

    pictures: tuple[np.ndarray, ...] = ()
    answers: tuple[int, ...] = ()
    haven: State | None = None
    quiet: int = 0
    alarms: int = 0
    events: tuple[Event, ...] = ()

    @property
    def room(self) -> int:
        """Pictures until the next check."""
        return PERIOD - len(self.answers)

    def observe(
        self, method: Method, learner: Learner, images: Pictures, probabilities: Tensor, seen: int
    ) -> "Guard":
        pictures = (*self.pictures, *images)[-PERIOD:]
        answers = (*self.answers, *probabilities.argmax(1).tolist())[-PERIOD:]
        if len(answers) < PERIOD:
            return replace(self, pictures=pictures, answers=answers)
        moved = not learner.has_weights_of(learner.origin)
        if reason := moved and (_drift(learner) or _collapse(method, learner, pictures, answers)):
            return self.alarm(learner, reason, seen)
        quiet = self.quiet + 1
        haven = learner.state() if quiet % _QUIET_CHECKS == 0 else self.haven
        return replace(self, pictures=(), answers=(), haven=haven, quiet=quiet)

    def alarm(self, learner: Learner, reason: str, seen: int) -> "Guard":
        learner.restore(self.haven or learner.origin)
        event = Event(seen, "rolled back" if self.haven else "reset", reason)
        return Guard(alarms=self.alarms + 1, events=(*self.events, event)[-_MOST_EVENTS:])


def _drift(learner: Learner) -> str | None:
    # Not the buffers: they are statistics, which may rightly move far.
    now, origin = (each[: learner.moving_count] for each in (learner.weights, learner.origin.weights))
    length, distance = float(origin.norm()), float(now.dist(origin))
    if distance <= _DRIFT * length or length == 0:
        return None
    return f"runaway drift: the weights moved by {distance / length:.0%} of their length"


def _collapse(method: Method, learner: Learner, pictures: Pictures, answers: Sequence[int]) -> str | None:
    covered = _classes_covered(answers)
    if covered >= _COLLAPSE * min(len(learner.network.classes), _PLENTY_OF_CLASSES):
        return None
    now = learner.state()
    # The memory stays, so that a method's corrections to the pictures help the source weights too.
    learner.restore(State(learner.origin.weights, now.memory))
    expected = _classes_covered(method.predict(learner, pictures).argmax(1).tolist())
    learner.restore(now)
    if covered >= _COLLAPSE * expected:
        return None
    return f"collapse: the answers cover {covered:.1f} classes where the source model's cover {expected:.1f}"


def _classes_covered(answers: Sequence[int]) -> float:
    """How many equally common classes would be as varied as these answers."""
    return len(answers) ** 2 / sum(count**2 for count in Counter(answers).values())
