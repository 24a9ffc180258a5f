"""Compiling loops with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Serial and without the GIL. The machine code is cached, if there is any folder to write it to."""
    try:
        return njit(function, nogil=True, cache=True, **options)
    except RuntimeError:
        return njit(function, nogil=True, **options)
