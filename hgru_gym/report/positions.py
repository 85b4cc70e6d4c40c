"""A method's gain over its base, by the target's position in its session."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from hgru_gym.evaluation.slices import bins
from hgru_gym.evaluation.statistics import HEADLINE, METRICS, target_values
from hgru_gym.evaluation.targets import Targets

_MIN_USERS = 5


def gains_by_position(
    ranks: np.ndarray, base_ranks: np.ndarray, targets: Targets
) -> list[dict[str, Any]]:
    """A row per bin of the `position` slice, with each headline metric's `clustered_gain`."""
    gains = dict(zip(METRICS, (target_values(ranks) - target_values(base_ranks)).T, strict=True))
    return [
        row
        | {name: clustered_gain(gains[name][chosen], targets.users[chosen]) for name in HEADLINE}
        for row, chosen in bins(targets.positions)
    ]


def clustered_gain(gains: np.ndarray, users: np.ndarray) -> dict[str, float | None]:
    """The mean `gain`, and a 95% t interval from a standard error clustered by user.

    A bootstrap of users for every bin would take seconds on a large log.
    """
    mean, count = float(gains.mean()), np.count_nonzero(np.bincount(users))
    if count < _MIN_USERS:
        return {"gain": mean, "low": None, "high": None}
    residuals = np.bincount(users, gains - mean)
    error = np.sqrt(residuals @ residuals * count / (count - 1)) / len(gains)
    margin = float(stdtrit(count - 1, 0.975) * error)
    return {"gain": mean, "low": mean - margin, "high": mean + margin}
