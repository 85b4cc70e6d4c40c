"""What a signal gives: values for a few items in each row."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hgru_gym._support.compiled import compiled
from hgru_gym.signals import scratch
from hgru_gym.signals.loops import COUNT

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_CLEARED_AT_ONCE = 16  # neighbouring numbers, in the time that one scattered number takes


class Evidence(NamedTuple):
    """Row r lists each of its items once, in `items[offsets[r] : offsets[r + 1]]`."""

    offsets: np.ndarray  # [rows + 1]
    items: np.ndarray  # [entries and spare room] int32
    values: np.ndarray  # [entries, columns] float32
    totals: np.ndarray  # [rows, columns] float32, the sums of the values

    def at(self, items: np.ndarray, n_items: int) -> np.ndarray:
        """The values [columns, rows, n] of `items` [rows, n]. An item of -1 has none."""
        return _at(
            self.offsets, self.items, self.values, items, scratch.zeros(n_items)[1].view(np.int32)
        )

    @property
    def variety(self) -> np.ndarray:
        """Of a tally: each row's distinct items, as a share of its events."""
        return (self.offsets[1:] - self.offsets[:-1]) / np.maximum(self.totals[:, COUNT], 1)

    def matrix(self, column: int, n_items: int) -> "csr_array":
        """One column, as [rows, items]."""
        from scipy.sparse import csr_array  # slow to import, and serving does not need it

        listed = slice(self.offsets[-1])
        parts = self.values[listed, column].copy(), self.items[listed].copy(), self.offsets
        return csr_array(parts, shape=(len(self.totals), n_items))


@compiled(nogil=True)
def _at(
    offsets: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    wanted: np.ndarray,
    entries: np.ndarray,
) -> np.ndarray:
    found = np.zeros((values.shape[1], len(wanted), wanted.shape[1]), np.float32)
    for row in range(len(wanted)):
        # Entries only ever grow, so one that an earlier row left is known by its size.
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            entries[np.uint32(items[entry])] = entry + np.uint64(1)
        for place in range(wanted.shape[1]):
            own = entries[wanted[row, place]] - 1
            if own >= offsets[row]:
                for column in range(values.shape[1]):
                    found[column, row, place] = values[np.uint32(own), column]
    if offsets[-1] > len(entries) // _CLEARED_AT_ONCE:
        entries[:] = 0
    else:
        for item in items[: offsets[-1]]:
            entries[np.uint32(item)] = 0
    return found
