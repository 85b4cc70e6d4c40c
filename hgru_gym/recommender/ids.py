"""Ids as callers give them, matched to the log's as its reader would spell them."""

import math
import re
from collections.abc import Container
from typing import Any

import numpy as np

from hgru_gym.errors import require

Id = str | int | float


def spelled(value: Any, known: Container[str]) -> str:
    """`12347` for `12347.0`, `"12347 "` and, unless the log has such an id, `"12347.0"`."""
    if not isinstance(value, str | int | float) and hasattr(value, "__array__"):
        value = np.asarray(value)[()]  # NumPy's and torch's scalars
    if isinstance(value, float | np.floating) and float(value).is_integer():
        require(
            np.spacing(np.abs(value)) <= 1,
            f"The id {value} is a float too large to be exact: give it as text or as an integer.",
        )
        value = int(value)
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    whole = re.sub(r"^(-?\d+)[.,]0$", r"\1", text)
    return whole if text not in known and whole in known else text


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))
