"""Lets ids and `final_obs` through Gymnasium's array wrappers, such as `NumpyToTorch`."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np


@cache
def register_conversions() -> None:
    """Add the two cases that the wrappers lack: they garble text, and raise on object arrays.

    The cases are for the plain types, since `SyncVectorEnv` builds its own object arrays.
    """
    if find_spec("array_api_compat") is None:  # Gymnasium's extra, without which they do not load
        return
    from gymnasium.wrappers.array_conversion import array_conversion

    convert_numbers = array_conversion.dispatch(np.ndarray)

    def convert_array(array: np.ndarray, xp: Any, device: Any = None) -> Any:
        if array.dtype != object:
            return convert_numbers(array, xp, device)
        parts = (array_conversion(part, xp, device) for part in array)
        return np.fromiter(parts, object, len(array))

    array_conversion.register(np.ndarray, convert_array)
    array_conversion.register(str, lambda text, xp, device=None: text)
