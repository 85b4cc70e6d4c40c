"""The edge of a Gymnasium env: checking actions, and turning tensors into NumPy's results."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from hgru_gym.errors import InputError, require

Info = dict[str, Any]


def checked_actions(space: spaces.Space, actions: Any, *rows: int) -> Tensor:
    """Return actions of `space` as float32 [rows, action], with a box's clipped to its bounds.

    Checking an accelerator's values would wait for it, so there an invalid action becomes NaN.
    """
    shape = (*rows, *(space.shape or ()))
    try:
        is_tensor = isinstance(actions, Tensor)
        values = actions.detach() if is_tensor else torch.from_numpy(np.array(actions, np.float64))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Actions must be a NumPy array or a tensor, of shape {shape}: {error}"
        ) from error
    require(
        values.shape == shape,
        f"Actions have shape {tuple(values.shape)}: give shape {shape}, as "
        "`action_space.sample()` does.",
    )
    values = values.reshape(*rows or (1,), -1)
    if isinstance(space, spaces.Discrete):
        clipped = values.float().round().clamp(0, int(space.n) - 1)
        is_valid = clipped == values
        fault = f"An action must be a whole number from 0 to {space.n - 1}: a candidate's place."
    else:
        clipped = values.clamp(-1, 1).float()
        is_valid = values.abs().amax(1, keepdim=True) < torch.inf
        fault = "An action holds NaN or infinity: give finite values. Has the policy diverged?"
    if not values.is_cpu:
        return clipped.where(is_valid, torch.nan)
    require(bool(is_valid.all()), fault)
    return clipped


def with_masks(info: Info, mask: Tensor) -> Info:
    """Return infos in the form of a vector env, in which each key has a mask `_key`."""
    return info | {f"_{key}": mask.clone() for key in info}


def numpy_info(info: Info, user_ids: np.ndarray | None) -> Info:
    """Return infos as `SyncVectorEnv` gives them. With `user_ids`, a user is their id."""
    arrays: Info = {
        key: numpy_info(value, user_ids) if isinstance(value, dict) else value.numpy(force=True)
        for key, value in info.items()
    }
    if user_ids is not None:
        arrays["user"] = user_ids[arrays["user"]]
        arrays["user"][~arrays.get("_user", np.True_)] = None
    if "final_obs" in arrays:
        ended = arrays["_final_obs"]
        observations = arrays["final_obs"][ended]
        arrays["final_obs"] = np.full(len(ended), None)
        arrays["final_obs"][ended] = np.fromiter(observations, object, len(observations))
    return arrays


@cache
def register_conversions() -> None:
    """Let ids and `final_obs` through Gymnasium's array wrappers, such as `NumpyToTorch`.

    Those garble text, and raise on object arrays. The conversions are registered for the plain
    types, because `SyncVectorEnv` builds its own object arrays.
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
