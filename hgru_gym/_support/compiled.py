"""Loops that torch and NumPy cannot express."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(**options: Any) -> Callable[[Callable], Callable]:
    """numba's `njit`, with the machine code kept between processes."""

    def decorate(function: Callable) -> Callable:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, as in a read-only container
            return njit(**options)(function)

    return decorate
