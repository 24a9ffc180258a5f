"""The file from which a killed training run resumes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from quarterturn.data.atomic import PathLike, require_writable
from quarterturn.errors import InputError
from quarterturn.models.model import Model
from quarterturn.models.tensor_file import TensorFile, plain
from quarterturn.train.team import Team

_CHECKPOINT_FILE = TensorFile("training checkpoint", version=1)


class Output:
    """Where a model will be saved, if anywhere. Checkpoints lie beside it until it is."""

    def __init__(self, path: PathLike | None) -> None:
        self.path = path
        self._checkpoints: list[Path] = []
        if path is not None:
            Team.current().by_leader(lambda: require_writable(path))

    def checkpoint(self, stage: str) -> Path | None:
        if self.path is None:
            return None
        self._checkpoints.append(Path(f"{self.path}.{stage}.resume"))
        return self._checkpoints[-1]

    def finish(self, model: Model) -> None:
        Team.current().by_leader(lambda: self._save(model))

    def _save(self, model: Model) -> None:
        if self.path is not None:
            model.save(self.path)
        for checkpoint in self._checkpoints:
            checkpoint.unlink(missing_ok=True)


class Checkpoint:
    """Saves and restores a network and its optimisers. `run` says which run they belong to."""

    def __init__(
        self, path: Path, run: Mapping[str, Any], network: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self.path, self.network, self.optimizers = path, network, optimizers
        self.run = json.loads(json.dumps(run, default=plain))

    def save(self, step: int) -> None:
        tensors = dict(self.network.state_dict())
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        _CHECKPOINT_FILE.write(self.path, {"run": self.run, "step": step}, tensors)

    def restore(self) -> int:
        """Load the saved run, if there is one, and return how many steps it had taken."""
        if (saved := Team.current().by_leader(self._read)) is None:
            return 0
        header, tensors = saved
        states: list[dict[int, dict[str, Any]]] = [{} for _ in self.optimizers]
        for key in [key for key in tensors if "/" in key]:
            number, index, name = key.split("/")
            states[int(number)].setdefault(int(index), {})[name] = tensors.pop(key)
        self.network.load_state_dict(tensors)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return header["step"]

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not self.path.exists():
            return None
        header, tensors = _CHECKPOINT_FILE.read(self.path)
        if changed := [key for key in self.run if header["run"].get(key) != self.run[key]]:
            raise InputError(
                f"{self.path} is an unfinished run with another {' and '.join(changed)}; "
                "repeat its command, delete it, or choose another output"
            )
        return header, tensors
