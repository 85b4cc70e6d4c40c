"""The errors that users can act on, and the checks that raise them."""

import math
from collections.abc import Collection
from numbers import Real


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the fix.

    Examples:
        ```python
        import hgru_gym

        try:
            hgru_gym.Run("runs/missing")
        except hgru_gym.InputError as error:
            print(error)
        ```
    """


def require(condition: bool, message: str, error: type[InputError] = InputError) -> None:
    """Raise `error` with `message` unless `condition` holds."""
    if not condition:
        raise error(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise an `InputError` that lists the `choices` unless `value` is one of them."""
    if value not in list(choices):
        raise InputError(f"Unknown {name} {value!r}: choose one of {', '.join(map(str, choices))}.")


def require_range(
    settings: object, names: str, low: float, high: float = math.inf, at: str = ""
) -> None:
    """Check that the space-separated fields `names` lie in [low, high]. `at` prefixes each."""
    for name in names.split():
        value = getattr(settings, name)
        if not (isinstance(value, Real) and low <= float(value) <= high):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{at}{name} must be a number, {bounds}; it is {value!r}.")


class NoEventsError(InputError):
    """A log has no usable row. An update takes that for a quiet day."""


class DivergenceError(InputError):
    """Training produced a NaN or an infinity."""
