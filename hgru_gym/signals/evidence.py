"""What a signal gives: values for a few items in each row."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hgru_gym._support.compiled import compiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Evidence(NamedTuple):
    """Row r lists each of its items once, in `items[offsets[r] : offsets[r + 1]]`."""

    offsets: np.ndarray  # [rows + 1]
    items: np.ndarray  # [entries and spare room] int32
    values: np.ndarray  # [entries, columns] float32
    totals: np.ndarray  # [rows, columns] float32, the sums of the values

    def at(self, items: np.ndarray, n_items: int) -> np.ndarray:
        """The values [columns, rows, n] of `items` [rows, n]. An item of -1 has none."""
        return _at(self.offsets, self.items, self.values, items, n_items)

    def matrix(self, column: int, n_items: int) -> "csr_array":
        """One column, as [rows, items]."""
        from scipy.sparse import csr_array  # slow to import, and serving does not need it

        listed = slice(self.offsets[-1])
        parts = self.values[listed, column].copy(), self.items[listed].copy(), self.offsets
        return csr_array(parts, shape=(len(self.totals), n_items))


@compiled(nogil=True)
def _at(
    offsets: np.ndarray, items: np.ndarray, values: np.ndarray, wanted: np.ndarray, n_items: int
) -> np.ndarray:
    found = np.zeros((values.shape[1], len(wanted), wanted.shape[1]), np.float32)
    # Entries only ever grow, so one that an earlier row left is known by its size.
    entries = np.zeros(n_items + 1, np.int32)
    for row in range(len(wanted)):
        for listed in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            entries[np.uint32(items[listed])] = listed + np.uint64(1)
        for place in range(wanted.shape[1]):
            entry = entries[wanted[row, place]] - 1
            if entry >= offsets[row]:
                for column in range(values.shape[1]):
                    found[column, row, place] = values[np.uint32(entry), column]
    return found
