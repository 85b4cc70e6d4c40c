"""The compiled loop behind `slim_weights`."""

import numpy as np

from hgru_gym._support.compiled import compiled


@compiled()
def coordinate_descent(
    basket_offsets: np.ndarray,
    item_baskets: np.ndarray,
    n_baskets: int,
    candidate_offsets: np.ndarray,
    candidates: np.ndarray,
    l1: float,
    l2: float,
    sweeps: int,
) -> np.ndarray:
    """The weight of each candidate of each item."""
    weights = np.zeros(len(candidates), np.float32)
    residuals = np.zeros(n_baskets)
    for item in range(len(basket_offsets) - 1):
        own_baskets = item_baskets[basket_offsets[item] : basket_offsets[item + 1]]
        entries = range(candidate_offsets[item], candidate_offsets[item + 1])
        for basket in own_baskets:
            residuals[basket] = 1.0
        for _ in range(sweeps):
            for entry in entries:
                other = candidates[entry]
                held_by = item_baskets[basket_offsets[other] : basket_offsets[other + 1]]
                unexplained = len(held_by) * weights[entry]
                for basket in held_by:
                    unexplained += residuals[basket]
                change = max(unexplained - l1, 0.0) / (len(held_by) + l2) - weights[entry]
                if change:
                    weights[entry] += change
                    for basket in held_by:
                        residuals[basket] -= change
        # Clearing only what was touched keeps an item's cost apart from the log's size.
        for basket in own_baskets:
            residuals[basket] = 0.0
        for entry in entries:
            other = candidates[entry]
            for basket in item_baskets[basket_offsets[other] : basket_offsets[other + 1]]:
                residuals[basket] = 0.0
    return weights
