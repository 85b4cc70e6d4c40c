"""The compiled loops behind `Stream`'s readings.

They sum into a row for every item, and list the items that they touch. They write to that list
always and advance it sometimes, which avoids an unpredictable branch, and they index with unsigned
numbers, for which numba checks no sign.
"""

import numpy as np

from hgru_gym._support.compiled import compiled

# The columns of `Stream.neighbours`.
NEXT, NEXT_OF_PAIR, AFTER, BEFORE, NEAR_EARLIER, NEAR_ALIKE = range(6)
# The columns of `Stream.tally`.
COUNT, FADED, LATEST = range(3)
REACH = 6  # how far from an occurrence its session is read
LAGS = 4  # the latest items whose occurrences are read
EARLIER_SHARE = 4  # an item before the last has this many times fewer occurrences read
LAG_DECAY = 0.7
_CLOSENESS = 1 / np.arange(REACH + 1, dtype=np.float32).clip(min=1)  # by distance


@compiled(nogil=True, error_model="numpy")
def tally(
    stream: np.ndarray, lows: np.ndarray, highs: np.ndarray, scale: float, n_items: int
) -> tuple[np.ndarray, ...]:
    found = _allocate(len(lows), np.minimum(highs - lows, n_items).sum(), 3)
    fading = ((1 + np.arange((highs - lows).max()) / scale) ** -2).astype(np.float32)
    sums, (bounds, items, _, totals) = np.zeros((n_items, 3), np.float32), found
    for row in range(len(lows)):
        filled, window = bounds[row], stream[lows[row] : highs[row]]
        for age in range(len(window), 0, -1):
            item = np.uint32(window[np.uint32(len(window) - age)])
            items[np.uint64(filled)] = item
            filled += sums[item, COUNT] == 0
            sums[item, COUNT] += 1
            sums[item, FADED] += fading[np.uint32(age - 1)]
            sums[item, LATEST] = age
        _close_row(found, row, filled, sums, 3)
        totals[row, LATEST] = 0
    return found


@compiled(nogil=True, error_model="numpy")
def neighbours(
    events: np.ndarray,
    spans: np.ndarray,
    keys: np.ndarray,
    places: np.ndarray,
    context: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    most: int,
    scale: float,
) -> tuple[np.ndarray, ...]:
    n_items, rows = len(spans), len(context)
    reached = 2 * REACH * (most + (LAGS - 1) * (most // EARLIER_SHARE))
    found = _allocate(rows, rows * min(n_items, reached), 6)
    sums, (bounds, items, _, _) = np.zeros((n_items, 6), np.float32), found
    listed_for = np.zeros(n_items, np.int32)
    likeness = np.zeros(n_items + 1, np.float32)  # the last stands for a context's padding
    decays = (LAG_DECAY ** np.arange(context.shape[1])).astype(np.float32)
    for row in range(rows):
        high, filled = highs[row], bounds[row]
        for lag in range(context.shape[1] - 1, -1, -1):
            likeness[context[row, lag]] = decays[lag]
        for lag in range(LAGS):
            anchor = context[row, lag]
            if anchor < 0 or likeness[anchor] != decays[lag]:  # or it came again later
                continue
            own = keys[spans[anchor, 0] : spans[anchor, 1]]
            stop = np.searchsorted(own, high)
            start = max(stop - (most // EARLIER_SHARE if lag else most), 0)
            start += np.searchsorted(own[start:stop], lows[row])
            likeness[anchor] = 0
            for occurrence in range(start, stop):
                place = places[spans[anchor, 0] + occurrence]
                before = after = 0
                while before < REACH and events[np.uint32(place - before - 1), 1] < high:
                    before += 1
                while after < REACH and events[np.uint32(place + after + 1), 1] < high:
                    after += 1
                shared = np.float32(0)
                for other in range(place - before, place + after + 1):
                    item = np.uint32(events[np.uint32(other), 0])
                    shared += likeness[item]
                    is_new = (listed_for[item] != row + 1) & (other != place)
                    items[np.uint64(filled)] = item
                    filled += is_new
                    listed_for[item] = max(listed_for[item], is_new * (row + 1))
                weight = np.float32(1 / (1 + (high - 1 - own[occurrence]) / scale))
                alike = weight * decays[lag] * shared * shared
                near = weight * decays[lag] / np.float32(stop - start) if lag else weight
                for distance in range(1, before + 1):
                    item = np.uint32(events[np.uint32(place - distance), 0])
                    sums[item, NEAR_ALIKE] += alike * _CLOSENESS[distance]
                    sums[item, NEAR_EARLIER if lag else BEFORE] += near * _CLOSENESS[distance]
                for distance in range(1, after + 1):
                    item = np.uint32(events[np.uint32(place + distance), 0])
                    sums[item, NEAR_ALIKE] += alike * _CLOSENESS[distance]
                    if lag:
                        sums[item, NEAR_EARLIER] += near * _CLOSENESS[distance]
                    elif distance > 1:
                        sums[item, AFTER] += weight * _CLOSENESS[distance - 1]
                    else:
                        sums[item, NEXT] += weight
                        sums[item, NEXT_OF_PAIR] += weight * (
                            events[place - 1, 0] == context[row, 1]
                        )
            likeness[anchor] = decays[lag]
        for lag in range(context.shape[1]):
            likeness[context[row, lag]] = 0
        _close_row(found, row, filled, sums, 6)
    return found


@compiled(nogil=True)
def _allocate(rows: int, entries: int, columns: int) -> tuple[np.ndarray, ...]:
    items, values = np.empty(entries + 1, np.int32), np.empty((entries + 1, columns), np.float32)
    return np.zeros(rows + 1, np.int64), items, values, np.zeros((rows, columns), np.float32)


@compiled(nogil=True, inline="always")
def _close_row(found: tuple, row: int, filled: int, sums: np.ndarray, columns: int) -> None:
    """Move the listed items' sums into the evidence, and leave zeros."""
    bounds, items, values, totals = found
    bounds[row + 1] = filled
    for entry in range(np.uint64(bounds[row]), np.uint64(filled)):
        item = np.uint32(items[entry])
        for column in range(columns):
            values[entry, column] = sums[item, column]
            totals[row, column] += sums[item, column]
            sums[item, column] = 0


@compiled(nogil=True)
def census(
    spans: np.ndarray,
    keys: np.ndarray,
    items: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> np.ndarray:
    found = np.zeros((3, len(items), items.shape[1]), np.float32)
    for row in range(len(items)):
        for place, item in enumerate(items[row]):
            if item < 0:
                continue
            own = keys[spans[item, 0] : spans[item, 1]]
            stop = np.searchsorted(own, highs[row])
            if stop:
                found[0, row, place] = stop - np.searchsorted(own[:stop], lows[row])
                found[1, row, place] = highs[row] - own[0]
                found[2, row, place] = highs[row] - own[stop - 1]
    return found
