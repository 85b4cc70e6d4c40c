"""An inverted index over events, from which the signals are counted."""

from collections.abc import Sequence

import numpy as np

from hgru_gym.data.log import Histories, Log
from hgru_gym.signals import kernels
from hgru_gym.signals.kernels import REACH

_BOUNDARY = np.iinfo(np.int32).max
_PAST = np.iinfo(np.int64).min


class Stream:
    """Events in some `order`, by default their own, indexed by item.

    An event's position in that order is its *key*. A query reads a range of keys, and never sees an
    event with a later key.
    """

    def __init__(self, log: Histories, order: np.ndarray | None = None) -> None:
        order = np.arange(len(log.items)) if order is None else order
        self.n_items = log.n_items
        self._items = log.items[order].astype(np.int32)
        places = (order + log.session_of_event[order] + REACH).astype(np.int32)
        # An (item, key) pair for each event, session by session. Sessions are separated by a pair
        # that is never visible, and both ends are padded with `REACH` such pairs.
        size = len(log.items) + len(log.session_lengths) + 2 * REACH
        self._events = np.full((size, 2), _BOUNDARY, np.int32)
        # Sorting words that pack the item and the key is several times faster than an argsort.
        words = self._items.astype(np.int64) << 32 | np.arange(len(order))
        words.sort()
        self._keys = words.astype(np.int32)
        self._places = places[self._keys]
        self._spans = np.zeros((log.n_items, 2), np.int32)  # each item's range in those two arrays
        kernels.build_index(self._items, places, words, self._events, self._spans)
        self.length = self._used = self._first_appended = len(order)
        self._first_place = len(self._events) + REACH
        self._limits: dict[int, int] = {}

    @property
    def index(self) -> tuple[np.ndarray, ...]:
        """The arrays that the kernels read."""
        return self._items, self._events, self._spans, self._keys, self._places

    def item_statistics(self, items: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return [windows + 2, rows, n] counts of `items`, then their first and latest events' age.

        `bounds` [windows + 1, rows] are the keys at which the windows start, and then the key at
        which they all stop. Ages are in keys, and are zero for an item with no event yet.
        """
        return kernels.item_statistics(self._spans, self._keys, items, bounds)

    def grow(self, n_items: int) -> None:
        """Make room for queries about items that were added with no event."""
        self.n_items = max(self.n_items, n_items)
        self._spans = grown(self._spans, self.n_items)

    def append(self, item: int, earlier: Sequence[int]) -> int:
        """Add an event after all others, and return its key.

        `earlier` holds the keys of its session's earlier events, which must be appended ones too.
        """
        key = self.length
        self.grow(item + 1)
        self.length += 1
        self._items = grown(self._items, self.length)
        self._items[key] = item
        # Sessions interleave, so each new event gets its own copy of what lies around it.
        place = self._place(key)
        self._events = grown(self._events, place + REACH + 1, _BOUNDARY)
        self._events[place] = item, key
        for distance, other in enumerate(reversed(earlier[-REACH:]), 1):
            self._events[place - distance] = self._items[other], other
            self._events[self._place(other) + distance] = item, key
        start, stop = self._spans[item].tolist()
        if stop == self._limits.get(item, stop):  # move the item's list to where it has room
            moved, self._used = self._used, self._used + 2 * (stop - start + 1)
            self._keys = grown(self._keys, self._used)
            self._places = grown(self._places, self._used)
            for column in (self._keys, self._places):
                column[moved : moved + stop - start] = column[start:stop]
            start, stop = moved, moved + stop - start
            self._limits[item] = self._used
        self._keys[stop] = key
        self._places[stop] = place
        self._spans[item] = start, stop + 1
        return key

    def _place(self, appended: int) -> int:
        return self._first_place + (appended - self._first_appended) * (2 * REACH + 1)


class TimedStream(Stream):
    """A log's events in order of time, except that those which are `always_visible` come first."""

    def __init__(self, log: Log, always_visible: np.ndarray | None = None) -> None:
        order, times = np.argsort(log.times, kind="stable"), log.times
        if always_visible is not None:
            order = order[np.argsort(~always_visible[order], kind="stable")]
            times = np.where(always_visible, _PAST, times)
        super().__init__(log, order)
        self._times = times[order]

    def keys_before(self, times: np.ndarray) -> np.ndarray:
        """Return how many events are visible at each time. An event at that very time is not."""
        return self._times[: self.length].searchsorted(times)

    def time_since(self, times: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the microseconds from the events with these `keys` until `times`."""
        return times - self._times[keys]

    def append_at(self, time: int, item: int, earlier: Sequence[int]) -> int:
        """Append an event that is no earlier than any other, and return its key."""
        key = self.append(item, earlier)
        self._times = grown(self._times, key + 1)
        self._times[key] = time
        return key


def grown(array: np.ndarray, rows: int, filler: int = 0) -> np.ndarray:
    """Return `array` if it has enough `rows`, or else a copy with a quarter more than that."""
    if rows <= len(array):
        return array
    added = np.full((rows + rows // 4 - len(array), *array.shape[1:]), filler, array.dtype)
    return np.concatenate([array, added])
