"""A method's gain over its base, by the target's position in its session."""

from typing import Any

import numpy as np

from hgru_gym.evaluation.slices import bins
from hgru_gym.evaluation.statistics import paired
from hgru_gym.evaluation.targets import Targets


def gains_by_position(
    ranks: np.ndarray, base_ranks: np.ndarray, targets: Targets
) -> list[dict[str, Any]]:
    """A row per bin of the `position` slice, with each metric's `paired` figures."""
    return [
        row | paired(ranks[..., chosen], base_ranks[..., chosen], targets.users[chosen])
        for row, chosen in bins(targets.positions)
    ]
