"""The errors that mean "your input, not our bug"."""

import importlib
import importlib.metadata
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Something the caller gave cannot be used. The message names the cause and the remedy."""


def require_choice(what: str, value: object, choices: Iterable[object]) -> None:
    options = list(choices)
    # True equals 1, but whoever writes it does not mean that.
    if value not in options or (isinstance(value, bool) and bool not in map(type, options)):
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(map(str, options))}")


def some_of(names: Iterable[str], most: int = 8) -> str:
    """The first few names, for a message."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def look_up(what: str, name: str, table: Mapping[str, T]) -> T:
    require_choice(what, name, table)
    return table[name]


class UnreadableInput(InputError):
    """One file cannot be decoded. A run over many files can go on without it."""


class SkippedInput(UserWarning):
    """A run went on without a file that it could not read."""


def warn_skipped(cause: object) -> None:
    warnings.warn(f"skipped {cause}", SkippedInput, stacklevel=2)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}, from quarterturn's {extra!r} extra; "
            f"run: pip install {_requirements(extra)}"
        ) from error


def _requirements(extra: str) -> str:
    """The extra's own packages, since the user may have no clone and quarterturn is not on PyPI."""
    try:
        declared = importlib.metadata.requires("quarterturn") or []
    except importlib.metadata.PackageNotFoundError:  # run from a source tree
        declared = []
    pairs = (line.partition(";") for line in declared)
    wanted = [name.strip() for name, _, marker in pairs if f"extra == '{extra}'" in marker.replace('"', "'")]
    return " ".join(f'"{name}"' for name in wanted or [f".[{extra}]"])
