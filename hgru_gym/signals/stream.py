"""A log's events in one order, indexed by item, and the three ways to read a stretch of them.

Every family of signals is these readings, over its own order and stretch.
"""

import numpy as np

from hgru_gym._support.compiled import compiled
from hgru_gym.data.log import Log, offsets
from hgru_gym.signals.evidence import Evidence

# The columns of `Stream.neighbours`.
NEXT, NEXT_OF_PAIR, AFTER, BEFORE, NEAR_EARLIER, NEAR_ALIKE = range(6)
# The columns of `Stream.tally`.
COUNT, FADED, LATEST = range(3)
REACH = 6  # how far from an occurrence its session is read
LAGS = 4  # the latest items whose occurrences are read
EARLIER_SHARE = 4  # an item before the last has this many times fewer occurrences read
LAG_DECAY = 0.7
_BOUNDARY = np.iinfo(np.int32).max


class Stream:
    """`order` lists the log's events; an event's place in it is its *key*. A reading takes the
    keys from `lows` to before `highs`, and sees no event whose key is later."""

    def __init__(self, log: Log, order: np.ndarray) -> None:
        self.n_items, self._items = log.n_items, log.items[order].astype(np.int32)
        places = (order + log.session_of_event[order] + 1).astype(np.int32)
        # An (item, key) pair for each event, and between sessions one that is never visible.
        self._events = np.full(
            (len(log.items) + len(log.session_lengths) + 1, 2), _BOUNDARY, np.int32
        )
        self._events[places, 0], self._events[places, 1] = self._items, np.arange(len(order))
        # Sorting words that hold both is several times faster than a stable argsort.
        words = np.sort(self._items.astype(np.int64) << 32 | np.arange(len(order)))
        keys = words.astype(np.int32)
        self._index = (offsets(np.bincount(self._items, minlength=log.n_items)), keys, places[keys])

    def tally(self, lows: np.ndarray, highs: np.ndarray, scale: float) -> Evidence:
        """Each item's `COUNT`; its `FADED` count, in which an event n keys ago weighs
        (1 + n / scale) ** -2; and how many keys ago its `LATEST` event was, which has no total."""
        return Evidence(*_tally(self._items, lows, highs, scale, self.n_items))

    def neighbours(
        self, context: np.ndarray, lows: np.ndarray, highs: np.ndarray, most: int, scale: float
    ) -> Evidence:
        """What lay around the latest `most` occurrences of the last item, and around fewer of
        the items before it. An occurrence n keys ago weighs 1 / (1 + n / scale).

        At a distance d from an occurrence, an item gets that weight in:
            NEXT, if it directly followed the last item;
            NEXT_OF_PAIR, if it followed the last two;
            AFTER, over d - 1, if it followed the last item later;
            BEFORE, over d, if it came before the last item;
            NEAR_EARLIER, over d, on either side of an earlier item, which share a weight of one;
            NEAR_ALIKE, over d, on either side of any, times the square of how much of the rest
                of the context lay around that occurrence too.
        """
        return Evidence(*_neighbours(self._events, *self._index, context, lows, highs, most, scale))

    def census(self, items: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """[3, rows, n] For `items` [rows, n]: their count, and how many keys ago their first and
        their latest event were. An item with no event yet has ages of zero."""
        return _census(*self._index[:2], items, lows, highs)


@compiled(nogil=True, error_model="numpy")
def _tally(
    stream: np.ndarray, lows: np.ndarray, highs: np.ndarray, scale: float, n_items: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    room = np.minimum(highs - lows, n_items).sum()
    items, values = np.empty(room, np.int32), np.empty((room, 3), np.float32)
    bounds, totals = np.zeros(len(lows) + 1, np.int64), np.zeros((len(lows), 3), np.float32)
    fading = ((1 + np.arange((highs - lows).max()) / scale) ** -2).astype(np.float32)
    entries, filled = np.zeros(n_items, np.int32), 0
    for row in range(len(lows)):
        for age in range(highs[row] - lows[row]):
            item = stream[highs[row] - 1 - age]
            if entries[item] <= bounds[row]:
                items[filled], values[filled, LATEST] = item, age + 1
                values[filled, COUNT] = values[filled, FADED] = 0
                filled += 1
                entries[item] = filled
            values[entries[item] - 1, COUNT] += 1
            values[entries[item] - 1, FADED] += fading[age]
        bounds[row + 1] = filled
        totals[row, COUNT] = highs[row] - lows[row]
        totals[row, FADED] = fading[: highs[row] - lows[row]].sum()
    return bounds, items[:filled], values[:filled], totals


@compiled(nogil=True, error_model="numpy")
def _neighbours(
    events: np.ndarray,
    item_offsets: np.ndarray,
    keys: np.ndarray,
    places: np.ndarray,
    context: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    most: int,
    scale: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_items, rows = len(item_offsets) - 1, len(context)
    room = rows * min(n_items, 2 * REACH * (most + (LAGS - 1) * (most // EARLIER_SHARE)))
    items, values = np.empty(room, np.int32), np.empty((room, 6), np.float32)
    bounds, totals = np.zeros(rows + 1, np.int64), np.zeros((rows, 6), np.float32)
    entries, filled = np.zeros(n_items, np.int32), 0
    likeness = np.zeros(n_items + 1, np.float32)  # the last stands for a context's padding
    decays = (LAG_DECAY ** np.arange(context.shape[1])).astype(np.float32)
    closeness = (1 / np.maximum(np.abs(np.arange(-REACH, REACH + 1)), 1)).astype(np.float32)
    for row in range(rows):
        high = highs[row]
        for lag in range(context.shape[1] - 1, -1, -1):
            likeness[context[row, lag]] = decays[lag]
        for lag in range(LAGS):
            anchor = context[row, lag]
            if anchor < 0 or likeness[anchor] != decays[lag]:  # or it came again later
                continue
            own = keys[item_offsets[anchor] : item_offsets[anchor + 1]]
            stop = np.searchsorted(own, high)
            start = max(stop - (most // EARLIER_SHARE if lag else most), 0)
            start += np.searchsorted(own[start:stop], lows[row])
            for occurrence in range(start, stop):
                place = first = last = places[item_offsets[anchor] + occurrence]
                while place - first < REACH and events[first - 1, 1] < high:
                    first -= 1
                while last - place < REACH and events[last + 1, 1] < high:
                    last += 1
                shared = np.float32(0)
                for other in range(first, last + 1):
                    shared += likeness[events[other, 0]] * (events[other, 0] != anchor)
                weight = np.float32(1 / (1 + (high - 1 - own[occurrence]) / scale))
                alike = weight * decays[lag] * shared * shared
                earlier = weight * decays[lag] / np.float32(stop - start)
                for other in range(first, last + 1):
                    if other == place:
                        continue
                    item, close = events[other, 0], closeness[other - place + REACH]
                    if entries[item] <= bounds[row]:
                        items[filled] = item
                        for column in range(6):
                            values[filled, column] = 0
                        filled += 1
                        entries[item] = filled
                    entry = entries[item] - 1
                    values[entry, NEAR_ALIKE] += alike * close
                    if lag:
                        values[entry, NEAR_EARLIER] += earlier * close
                    elif other < place:
                        values[entry, BEFORE] += weight * close
                    elif other > place + 1:
                        values[entry, AFTER] += weight * closeness[other - place + REACH - 1]
                    else:
                        values[entry, NEXT] += weight
                        values[entry, NEXT_OF_PAIR] += weight * (
                            events[place - 1, 0] == context[row, 1]
                        )
        for lag in range(context.shape[1]):
            likeness[context[row, lag]] = 0
        bounds[row + 1] = filled
        for entry in range(bounds[row], filled):
            for column in range(6):
                totals[row, column] += values[entry, column]
    return bounds, items[:filled], values[:filled], totals


@compiled(nogil=True)
def _census(
    item_offsets: np.ndarray,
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
            own = keys[item_offsets[item] : item_offsets[item + 1]]
            stop = np.searchsorted(own, highs[row])
            if stop:
                found[0, row, place] = stop - np.searchsorted(own[:stop], lows[row])
                found[1, row, place] = highs[row] - own[0]
                found[2, row, place] = highs[row] - own[stop - 1]
    return found
