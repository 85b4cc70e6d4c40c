"""The error that users can act on, and checks that raise it."""

import math
from collections.abc import Collection
from numbers import Real


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the way out."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"Unknown {name} {value!r}: choose one of {', '.join(map(str, choices))}.")


def require_range(
    settings: object, names: str, low: float, high: float = math.inf, at: str = ""
) -> None:
    """Check that the space-separated fields `names` lie in [low, high]. `at` begins their flags."""
    for name in names.split():
        value = getattr(settings, name)
        if not (isinstance(value, Real) and low <= float(value) <= high):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{at}{name} must be a number, {bounds}; it is {value!r}.")


class DivergenceError(InputError):
    """Training produced a NaN or an infinity."""
