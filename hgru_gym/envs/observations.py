"""The layout and bounds of observations."""

import math

import numpy as np

from hgru_gym.envs.strategies import Strategy
from hgru_gym.model.backbone import Backbone

MAX_LOG_STEP = math.log(1e6)


def observation_slices(strategy: Strategy, size: int) -> dict[str, slice]:
    """Where each named part lies in an observation, for states of `size`."""
    widths = {"init": size, "predicted": size, "session": size, "log_step": 1}
    widths["features"] = len(strategy.features)
    stops = np.cumsum(list(widths.values())).tolist()
    return {
        name: slice(stop - n, stop)
        for (name, n), stop in zip(widths.items(), stops, strict=True)
        if n
    }


def observation_bounds(strategy: Strategy, network: Backbone) -> np.ndarray:
    """The lowest and the highest value [2, observation] of each entry."""
    states = [(-network.state_bound, network.state_bound)] * (3 * network.hidden_size)
    bounds = [*states, (0.0, MAX_LOG_STEP), *strategy.features.values()]
    return np.array(bounds, np.float32).T.copy()
