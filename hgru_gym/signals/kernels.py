"""The numba kernels that count a row's evidence in the arrays of a `Stream`.

A row's sums have a column for each kind of evidence, and an *entry* for each item that is met, in
the order in which they are met. So they are dense, however large the catalogue is. The inner loops
have no unpredictable branch, and use unsigned indices, which numba need not check for a minus sign.
"""

import threading

import numpy as np

from hgru_gym._support.compiled import compiled

# The columns of a family's sums. `count_neighbours` fills the first six, and `tally` the others.
COLUMNS = ("next", "pair", "after", "before", "earlier", "alike", "count", "faded", "latest")
NEXT, PAIR, AFTER, BEFORE, EARLIER, ALIKE, COUNT, FADED, LATEST = range(len(COLUMNS))
REACH = 6  # how many events on each side of an occurrence are read
LAGS = 4  # how many of a session's latest items have their occurrences read
EARLIER_SHARE = 4  # an item before the last has this many times fewer occurrences read
LAG_DECAY = 0.7
# The slots around an occurrence run backward from it, and then forward. For each slot, these tables
# give the column that its item adds to, and the weight. Their first row is for occurrences of the
# last item, and their second for occurrences of an earlier item.
_SLOT_COLUMNS = np.array(
    [[BEFORE] * REACH + [NEXT] + [AFTER] * (REACH - 1), [EARLIER] * 2 * REACH], np.uint32
)
_DISTANCES = list(range(1, REACH + 1))
_CLOSENESS = 1 / np.array([[*_DISTANCES, 1, *_DISTANCES[:-1]], 2 * _DISTANCES], np.float32)
_buffers = threading.local()


def scratch(rows: int, columns: int) -> np.ndarray:
    """Return this thread's float32 buffer of zeros, in the given shape.

    Kernels must re-zero the entries that they touch. Zeroing the whole buffer for each call would
    take most of a `recommend` call at 50k items.
    """
    size = rows * columns
    if len(getattr(_buffers, "zeros", ())) < size:
        _buffers.zeros = np.zeros(size + size // 4, np.float32)  # a served catalogue grows
    return _buffers.zeros[:size].reshape(rows, columns)


@compiled(nogil=True, inline="always")
def enter(item: int, entries: np.ndarray, listed: np.ndarray, size: int) -> tuple[np.uint32, int]:
    """Return the entry of `item`, which is added if it is new, and the number of entries then.

    `entries` maps items to entries, and `listed` maps them back. Entry 0 stands for "none".
    """
    is_new = entries[np.uint32(item)] == 0
    listed[np.uint32(size)] = item
    entry = np.uint32(entries[np.uint32(item)] + is_new * size)
    entries[np.uint32(item)] = entry
    return entry, size + is_new


@compiled(nogil=True)
def tally(
    items: np.ndarray,
    fading: np.ndarray,
    sums: np.ndarray,
    entries: np.ndarray,
    listed: np.ndarray,
    size: int,
) -> int:
    """Count a window of events' `items` into `sums`, and return the new number of entries.

    In `FADED` an event weighs `fading[n]` if n events came after it. `LATEST` is how many events
    ago the item's latest one was.
    """
    for place in range(len(items)):
        entry, size = enter(items[place], entries, listed, size)
        age = np.uint32(len(items) - 1 - place)
        sums[COUNT, entry] += 1
        sums[FADED, entry] += fading[age]
        sums[LATEST, entry] = age + 1
    return size


@compiled(nogil=True, error_model="numpy")
def count_neighbours(
    index: tuple,
    context: np.ndarray,
    low: int,
    high: int,
    limit: int,
    scale: float,
    similarity: np.ndarray,
    sums: np.ndarray,
    entries: np.ndarray,
    listed: np.ndarray,
    size: int,
) -> int:
    """Count the items that co-occurred with `context`, and return the new number of entries.

    Among the keys from `low` up to `high`, it reads the latest `limit` occurrences of the last
    item, and fewer of the items before it. An occurrence n keys ago weighs 1 / (1 + n / scale).
    `similarity` holds the weight of each item of `context`, and zero for all others.

    At a distance d from an occurrence, an item gets that weight in:
        NEXT, if it directly followed the last item;
        PAIR, if it followed the last two;
        AFTER, over d - 1, if it followed the last item later;
        BEFORE, over d, if it came before the last item;
        EARLIER, over d, on either side of an earlier item, which share a weight of one;
        ALIKE, over d, on either side of any, times the square of how much of the rest of the
            context lay around that occurrence too.
    """
    _, events, spans, keys, places = index
    around = np.empty((2 * REACH * limit + 1, 3), np.uint32)  # an item, its occurrence, its slot
    weights = np.empty((limit, 2), np.float32)  # in the slot's column, and in `ALIKE`
    for lag in range(LAGS):
        anchor, decay = context[lag], np.float32(LAG_DECAY**lag)
        if anchor < 0 or similarity[anchor] != decay:  # a repeated item is read once
            continue
        first = spans[anchor, 0]
        stop = first + np.searchsorted(keys[first : spans[anchor, 1]], high)
        start = max(stop - (limit // EARLIER_SHARE if lag else limit), first)
        start += np.searchsorted(keys[start:stop], low)
        similarity[anchor], found = 0, np.uint64(0)
        # In a loop this short, the processor fetches many places at once. Touching them before
        # they are needed takes two thirds off this function's time on a large log.
        for number, centre in enumerate(places[start:stop]):
            weights[number, 0] = events[centre - REACH, 1] ^ events[centre + REACH, 1]
        for number in range(stop - start):
            centre, shared = places[np.uint32(start + number)], np.float32(0)
            for side in range(2):
                visible = True
                for step in range(REACH):
                    place = np.uint32(centre + (2 * side - 1) * (step + 1))
                    visible &= events[place, 1] < high
                    item = np.uint32(events[place, 0] * visible)
                    around[found, 0], around[found, 1] = item, number
                    around[found, 2] = side * REACH + step
                    found += np.uint64(visible)
                    shared += similarity[item] * np.float32(visible)
            weight = np.float32(scale / (scale + high - 1 - keys[np.uint32(start + number)]))
            weights[number, 0] = weight * decay / np.float32(stop - start) if lag else weight
            weights[number, 1] = weight * decay * shared * shared
            if not lag and events[centre - 1, 0] == context[1] and events[centre + 1, 1] < high:
                entry, size = enter(events[centre + 1, 0], entries, listed, size)
                sums[PAIR, entry] += weight
        similarity[anchor], kind = decay, np.uint32(lag > 0)
        for event in range(found):
            entry, size = enter(around[event, 0], entries, listed, size)
            occurrence, slot = around[event, 1], around[event, 2]
            sums[_SLOT_COLUMNS[kind, slot], entry] += (
                weights[occurrence, 0] * _CLOSENESS[kind, slot]
            )
            sums[ALIKE, entry] += weights[occurrence, 1] * _CLOSENESS[1, slot]
    return size


@compiled(nogil=True)
def item_statistics(
    spans: np.ndarray, keys: np.ndarray, items: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return the result of `Stream.item_statistics`."""
    found = np.zeros((len(bounds) + 1, *items.shape), np.int32)
    for row in range(len(items)):
        starts = spans[items[row], 0]
        sizes = (spans[items[row], 1] - starts) * (items[row] >= 0)
        for number, bound in enumerate(bounds[:, row]):
            # The binary searches of all items take their steps together, as none waits for another.
            before, step = found[number, row], 1 << int(np.log2(sizes.max() + 1))
            while step:
                for place in range(len(before)):
                    probe = min(before[place] + step, sizes[place])
                    is_before = keys[np.uint32(max(starts[place] + probe - 1, 0))] < bound
                    before[place] += is_before * (probe - before[place])
                step >>= 1
        for place, visible in enumerate(found[-2, row]):
            if visible:
                for window in range(len(bounds) - 1):
                    found[window, row, place] = visible - found[window, row, place]
                found[-2, row, place] = bounds[-1, row] - keys[starts[place]]
                found[-1, row, place] = bounds[-1, row] - keys[starts[place] + visible - 1]
    return found


@compiled(nogil=True)
def build_index(
    items: np.ndarray, places: np.ndarray, words: np.ndarray, events: np.ndarray, spans: np.ndarray
) -> None:
    """Fill a stream's `events` and `spans`. The sorted `words` each pack an item and a key."""
    for key in range(len(items)):
        events[places[key], 0], events[places[key], 1] = items[key], key
        item = words[key] >> 32
        if not spans[item, 1]:
            spans[item, 0] = key
        spans[item, 1] = key + 1
