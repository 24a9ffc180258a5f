"""An adapter's learnt state and its guard's, as the contents of a file."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quarterturn.adapt.guard import Event, Guard
from quarterturn.adapt.learner import Learner, State, place_of
from quarterturn.data.atomic import PathLike
from quarterturn.errors import InputError
from quarterturn.models.model import tensor_digest
from quarterturn.models.tensor_file import TensorFile, plain

STATE_FILE = TensorFile("adapter state", version=1)
_MEMORY, _HAVEN, _PICTURES = "memory/", "haven/", "guard/pictures"


def write_state(path: PathLike, header: dict[str, Any], learner: Learner, guard: Guard) -> None:
    tensors = _named(learner, learner.state())
    if guard.haven is not None:
        tensors |= {_HAVEN + name: value for name, value in _named(learner, guard.haven).items()}
    if guard.pictures:
        tensors[_PICTURES] = torch.from_numpy(np.stack(guard.pictures))
    counts = {"answers": guard.answers, "quiet": guard.quiet, "alarms": guard.alarms}
    record = {**counts, "haven": guard.haven is not None, "events": list(map(asdict, guard.events))}
    header = header | {"guard": record}
    STATE_FILE.write(path, header | {"checksum": _checksum(header, tensors)}, tensors)


def read_state(path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header, tensors = STATE_FILE.read(path)
    if header.get("checksum") != _checksum(header, tensors):
        raise InputError(f"{path} is damaged: its checksum does not match; start a new state")
    return header, tensors


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    own = {
        name: value for name, value in header.items() if name not in ("kind", "format_version", "checksum")
    }
    return tensor_digest(tensors, json.dumps(own, default=plain))


def unpack(learner: Learner, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Guard:
    """Put the saved state into `learner`, and give the saved guard."""
    learner.restore(_state(learner, tensors))
    record = header["guard"]
    return Guard(
        pictures=tuple(tensors[_PICTURES].numpy()) if record["answers"] else (),
        answers=tuple(record["answers"]),
        haven=_state(learner, _under(_HAVEN, tensors)) if record["haven"] else None,
        quiet=int(record["quiet"]),
        alarms=int(record["alarms"]),
        events=tuple(Event(**event) for event in record["events"]),
    )


def _places(learner: Learner, weights: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each moved tensor's name, and its part of a vector of weights."""
    for name, tensor in learner.named_tensors().items():
        yield name, place_of(tensor, weights)


def _named(learner: Learner, state: State) -> dict[str, Tensor]:
    # Weights that have not moved are left out: the model has them.
    weights = {} if state.weights is learner.origin.weights else dict(_places(learner, state.weights))
    return weights | {_MEMORY + name: value for name, value in state.memory.items()}


def _state(learner: Learner, tensors: Mapping[str, Tensor]) -> State:
    weights = learner.origin.weights
    if any(name in tensors for name, _ in _places(learner, weights)):
        weights = weights.clone()
        for name, place in _places(learner, weights):
            place.copy_(tensors[name].view(place.shape))
    return State(weights, _under(_MEMORY, tensors))


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
