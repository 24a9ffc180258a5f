"""Our container for models, adapter states and training checkpoints: safetensors, with a header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from quarterturn.data.atomic import PathLike, write_bytes
from quarterturn.errors import InputError

_HEADER_KEY = "quarterturn"


@dataclass(frozen=True)
class TensorFile:
    """One kind of file, and the newest format version that this code knows."""

    kind: str
    version: int

    def write(self, path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        text = json.dumps({"kind": self.kind, "format_version": self.version, **header}, default=plain)
        dense = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
        write_bytes(path, safetensors.torch.save(dense, {_HEADER_KEY: text}))

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not Path(path).is_file():
            raise InputError(f"there is no {self.kind} file at {path}")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[_HEADER_KEY])
                kind, version = header["kind"], int(header["format_version"])
                # Cloned, so that nothing stays mapped to a file that may be overwritten.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged or not a quarterturn {self.kind} file") from error
        if kind != self.kind:
            raise InputError(f"{path} is a quarterturn {kind} file, not the {self.kind} needed here")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}, newer than {self.version}; upgrade quarterturn"
            )
        if not all(value.isfinite().all() for value in tensors.values()):
            raise InputError(f"{path} is damaged: it holds values that are not finite")
        return header, tensors


def has_our_header(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def plain(value: Any) -> Any:
    """For `json.dumps`: a NumPy number as a Python one."""
    return value.item()
