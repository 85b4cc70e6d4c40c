"""SLIM: item-item weights learned by a non-negative elastic net."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.neighbours.item_knn import CosineSettings, baskets, cosine_weights
from hgru_gym.data.log import Log


@dataclass(frozen=True)
class SlimSettings:
    """Per item j, minimise `|x_j - X w|^2 / 2 + l1 sum(w) + l2 |w|^2 / 2` over w >= 0."""

    candidates: int = 100  # only j's nearest items by cosine may get a weight
    l1: float = 0.1
    l2: float = 100.0
    sweeps: int = 5


def slim_weights(log: Log, sessions: np.ndarray, settings: SlimSettings) -> csr_array:
    """[items, items]: column j predicts from the other items whether j is in a basket."""
    from hgru_gym.baselines.neighbours.slim_kernel import (
        coordinate_descent,  # numba is slow to import
    )

    by_item = baskets(log, sessions).tocsc()
    weights = cosine_weights(log, sessions, CosineSettings(settings.candidates))
    weights.data = coordinate_descent(
        by_item.indptr,
        by_item.indices,
        by_item.shape[0],
        weights.indptr,
        weights.indices,
        float(settings.l1),
        float(settings.l2),
        settings.sweeps,
    )
    weights.eliminate_zeros()
    return weights.T.tocsr()
