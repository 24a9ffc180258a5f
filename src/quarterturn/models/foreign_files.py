"""Reading other programs' weight files without letting them run code."""

import argparse
import re
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from quarterturn.errors import InputError

_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
# PyTorch keeps its list of allowed classes in one global.
_allow_list = threading.Lock()


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors, plain containers, NumPy numbers and saved command-line arguments; nothing else."""
    if not path.is_file():
        raise InputError(f"there is no weights file at {path}")
    scalar = np.float64(0).__reduce__()[0]
    harmless: list[Any] = [argparse.Namespace, np.dtype, *(type(np.dtype(code)) for code in "?ilefd")]
    harmless += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        if _is_safetensors(path):
            return safetensors.torch.load(path.read_bytes())
        with _allow_list, warnings.catch_warnings(action="ignore"):
            added = [item for item in harmless if item not in torch.serialization.get_safe_globals()]
            with torch.serialization.safe_globals(added):
                return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged pickle can raise nearly anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a pickled {refused[1]}, which could run code; "
                "save only the state_dict() and load that"
            ) from None
        raise InputError(f"{path} is damaged, or is not a model or weights file") from error


def tensors_in(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors, without the prefixes that DataParallel and torch.compile add."""
    return {_WRAPPER_PREFIX.sub("", str(k)): v for k, v in content.items() if isinstance(v, Tensor)}


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict, bare or inside a training checkpoint."""
    content = read_checkpoint(path)
    keys = ("state_dict", "model_state_dict", "model", "net")
    return tensors_in(next((content[k] for k in keys if isinstance(content.get(k), Mapping)), content))
