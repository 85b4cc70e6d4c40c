"""Room for a few numbers for every item, which the compiled loops borrow.

They touch few of the items and leave zeros, so it is cleared only once. Clearing it for each
reading would be a tenth of a `recommend` call at 50k items.
"""

import threading

import numpy as np

from hgru_gym.signals.loops import SPARE_ROWS, SUMS

_held = threading.local()


def zeros(n_items: int) -> tuple[np.ndarray, np.ndarray]:
    """Sums [rows, SUMS] and marks [rows], with `SPARE_ROWS` or more beyond the items'."""
    if getattr(_held, "n_items", 0) < n_items:
        _held.n_items = n_items + n_items // 4  # a served catalogue grows
        rows = _held.n_items + SPARE_ROWS
        _held.zeros = np.zeros((rows, SUMS), np.float32), np.zeros(rows, np.float32)
    return _held.zeros
