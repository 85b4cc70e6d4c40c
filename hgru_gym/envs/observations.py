"""The layout and bounds of observations."""

import math
from collections.abc import Iterable

import numpy as np

from hgru_gym.model.backbone import Backbone

MAX_LOG_STEP = math.log(1e6)


def observation_slices(features: int, size: int, shown: str = "all") -> dict[str, slice]:
    """Where each named part lies in an observation, for states of `size`."""
    widths = {"init": size, "predicted": size, "session": size, "log_step": 1}
    widths = (widths if shown == "all" else {}) | {"features": features}
    stops = np.cumsum(list(widths.values())).tolist()
    return {
        name: slice(stop - n, stop)
        for (name, n), stop in zip(widths.items(), stops, strict=True)
        if n
    }


def observation_bounds(
    features: Iterable[tuple[float, float]], network: Backbone, shown: str = "all"
) -> np.ndarray:
    """The lowest and the highest value [2, observation] of each entry."""
    states = [(-network.state_bound, network.state_bound)] * (3 * network.hidden_size)
    bounds = [*states, (0.0, MAX_LOG_STEP)] if shown == "all" else []
    return np.array([*bounds, *features], np.float32).T.copy()
