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
# By slot, outward before an occurrence and then after it: the column that an item adds to, and how
# much. The first rows are for the last item's occurrences, and the second for an earlier one's.
_COLUMNS = np.array(
    [[BEFORE] * REACH + [NEXT] + [AFTER] * (REACH - 1), [NEAR_EARLIER] * 2 * REACH], np.uint32
)
_DISTANCES = list(range(1, REACH + 1))
_CLOSENESS = 1 / np.array([[*_DISTANCES, 1, *_DISTANCES[:-1]], 2 * _DISTANCES], np.float32)
SPARE_ROWS = 2 * REACH + 1  # of the sums: one for each slot, and the last for the item -1
SUMS, _LISTED = 8, 6  # the sums' columns, and the one that marks an item as listed


@compiled(nogil=True, error_model="numpy")
def tally(
    stream: np.ndarray, lows: np.ndarray, highs: np.ndarray, scale: float, sums: np.ndarray
) -> tuple[np.ndarray, ...]:
    found = _allocate(len(lows), np.minimum(highs - lows, len(sums)).sum(), 3)
    fading = np.empty((highs - lows).max(), np.float32)
    for age in range(len(fading)):
        fading[age] = 1 / (1 + age / scale) ** 2
    bounds, items, _, totals = found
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
    sums: np.ndarray,
    likeness: np.ndarray,
) -> tuple[np.ndarray, ...]:
    rows, reached = len(context), 2 * REACH * (most + (LAGS - 1) * (most // EARLIER_SHARE))
    found = _allocate(rows, rows * min(len(spans), reached), 6)
    bounds, items, _, _ = found
    decays = (LAG_DECAY ** np.arange(context.shape[1])).astype(np.float32)
    around, shares = np.empty((most, 2 * REACH), np.uint32), np.empty(most, np.float32)
    spare = len(sums) - SPARE_ROWS
    sums[spare:, _LISTED] = 1
    for row in range(rows):
        high, filled = highs[row], np.uint64(bounds[row])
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
            own, at = own[start:stop], places[spans[anchor, 0] :][start:stop]
            likeness[anchor] = 0
            _survey(events, at, high, spare, likeness, around, shares)
            likeness[anchor] = decays[lag]
            columns, closeness = _COLUMNS[min(lag, 1)], _CLOSENESS[min(lag, 1)]
            for number in range(len(at)):
                weight = np.float32(1 / (1 + (high - 1 - own[number]) / scale))
                alike = weight * decays[lag] * shares[number] * shares[number]
                near = weight * decays[lag] / np.float32(len(at)) if lag else weight
                for slot in range(2 * REACH):
                    item = around[number, slot]
                    items[filled] = item
                    filled += np.uint64(sums[item, _LISTED] == 0)
                    sums[item, _LISTED] = 1
                    sums[item, NEAR_ALIKE] += alike * _CLOSENESS[1, slot]
                    sums[item, columns[slot]] += near * closeness[slot]
                if not lag:
                    is_pair = events[np.uint64(at[number] - 1), 0] == context[row, 1]
                    sums[around[number, REACH], NEXT_OF_PAIR] += weight * is_pair
        for lag in range(context.shape[1]):
            likeness[context[row, lag]] = 0
        _close_row(found, row, np.int64(filled), sums, 6)
    sums[spare:] = 0
    return found


@compiled(nogil=True, inline="always")
def _survey(
    events: np.ndarray,
    places: np.ndarray,
    high: int,
    spare: int,
    likeness: np.ndarray,
    around: np.ndarray,
    shares: np.ndarray,
) -> None:
    """The items `around` each of `places`, and their summed likeness. A slot that is not visible
    gets a `spare` row of its own. With no branch, the processor fetches many places at once."""
    for number in range(len(places)):
        shared = np.float32(0)
        for first, direction in ((0, -1), (REACH, 1)):
            visible = True
            for step in range(REACH):
                place = np.uint64(places[number] + direction * (step + 1))
                visible &= events[place, 1] < high
                item = np.uint32(spare + first + step)
                item += np.uint32(visible) * (np.uint32(events[place, 0]) - item)
                around[number, first + step] = item
                shared += likeness[np.uint32(item)]
        shares[number] = shared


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
        sums[item, _LISTED] = 0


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


@compiled(nogil=True)
def lay_out(
    items: np.ndarray, places: np.ndarray, words: np.ndarray, events: np.ndarray, spans: np.ndarray
) -> None:
    """Fill a stream's `events` and `spans`. `words` hold an item above a key, and are sorted."""
    for key in range(len(items)):
        events[places[key], 0], events[places[key], 1] = items[key], key
        item = words[key] >> 32
        if not spans[item, 1]:
            spans[item, 0] = key
        spans[item, 1] = key + 1
