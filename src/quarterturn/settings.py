"""Checking and overriding the fields of frozen descriptions: methods, recipes, architectures."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from quarterturn.errors import InputError

_FLOAT32_LIMIT = 3e38


def require_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}")


def require_seed(seed: Any) -> None:
    require_integer("seed", seed, 0, 2**64 - 1)


def require_rate(name: str, value: Any) -> None:
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not number or not 0 <= value < _FLOAT32_LIMIT:
        raise InputError(f"{name} must be a finite float32 number of at least 0, not {value!r}")


def require_optional_rates(owner: object, *names: str) -> None:
    for name in names:
        if getattr(owner, name) is not None:
            require_rate(name, getattr(owner, name))


def require_known(owner: str, settings: Iterable[str], known: Iterable[str]) -> None:
    names = sorted(known)
    for name in settings:
        if name not in names:
            offer = f"choose from {', '.join(names)}" if names else "it takes none"
            raise InputError(f"{owner} has no setting {name!r}; {offer}")


def listed(name: str, value: Any) -> list[Any]:
    """One value, several, or names joined by commas, as a list without repeats."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    values = list(dict.fromkeys(value if isinstance(value, Iterable) else [value]))
    if not values:
        raise InputError(f"{name} is empty; give at least one")
    return values


def require_views(views: int) -> None:
    require_integer("views", views, 1, 4096)
