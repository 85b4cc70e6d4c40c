"""The layout and bounds of observations and actions."""

import math

import numpy as np

from hgru_gym.envs.memory import FEATURES, READS
from hgru_gym.envs.settings import EnvSettings

MAX_LOG_STEP = math.log(1e6)


def observation_slices(settings: EnvSettings, hidden_size: int) -> dict[str, slice]:
    """Where each named part lies in an observation."""
    size = hidden_size
    slices = {
        "init": slice(0, size),
        "predicted": slice(size, 2 * size),
        "session": slice(2 * size, 3 * size),
        "log_step": slice(3 * size, 3 * size + 1),
    }
    if settings.strategy == "memory":
        slices["features"] = slice(3 * size + 1, 3 * size + 1 + len(FEATURES))
    return slices


def observation_bounds(settings: EnvSettings, hidden_size: int) -> np.ndarray:
    """The lowest and the highest value [2, observation] of each entry."""
    bounds = [(-1.0, 1.0)] * (3 * hidden_size) + [(0.0, MAX_LOG_STEP)]
    if settings.strategy == "memory":
        bounds += FEATURES.values()
    return np.array(bounds, np.float32).T.copy()


def action_size(settings: EnvSettings, hidden_size: int) -> int:
    return len(READS) + 1 if settings.strategy == "memory" else hidden_size
