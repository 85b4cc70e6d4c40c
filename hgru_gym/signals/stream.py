"""A log's events in one order, indexed by item, and the three ways to read a stretch of them.

Every family of signals is these readings, over its own order and stretch.
"""

from collections.abc import Sequence

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.signals import loops, scratch
from hgru_gym.signals.evidence import Evidence
from hgru_gym.signals.loops import REACH

_BOUNDARY = np.iinfo(np.int32).max


class Stream:
    """`order` lists the log's events; an event's place in it is its *key*. A reading takes the
    keys from `lows` to before `highs`, and sees no event whose key is later."""

    def __init__(self, log: Log, order: np.ndarray) -> None:
        self.n_items, self._items = log.n_items, log.items[order].astype(np.int32)
        places = (order + log.session_of_event[order] + REACH).astype(np.int32)
        # An (item, key) pair for each event. Between sessions is one that is never visible, and at
        # either end are as many as a reading reaches.
        size = len(log.items) + len(log.session_lengths) + 2 * REACH
        self._events = np.full((size, 2), _BOUNDARY, np.int32)
        # Sorting words that hold both is several times faster than a stable argsort.
        words = self._items.astype(np.int64) << 32 | np.arange(len(order))
        words.sort()
        self._keys = words.astype(np.int32)
        self._places = places[self._keys]
        self._spans = np.zeros((log.n_items, 2), np.int32)  # of each item, in those two
        loops.lay_out(self._items, places, words, self._events, self._spans)
        self.length = self._used = self._first_appended = len(order)
        self._first_place = len(self._events) + REACH
        self._limits: dict[int, int] = {}

    def tally(self, lows: np.ndarray, highs: np.ndarray, scale: float) -> Evidence:
        """Each item's `COUNT`; its `FADED` count, in which an event n keys ago weighs
        (1 + n / scale) ** -2; and how many keys ago its `LATEST` event was, which has no total."""
        return Evidence(
            *loops.tally(self._items, lows, highs, scale, scratch.zeros(self.n_items)[0])
        )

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
        return Evidence(
            *loops.neighbours(
                self._events,
                self._spans[: self.n_items],
                self._keys,
                self._places,
                context,
                lows,
                highs,
                most,
                scale,
                *scratch.zeros(self.n_items),
            )
        )

    def census(self, items: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """[3, rows, n] For `items` [rows, n]: their count, and how many keys ago their first and
        their latest event were. An item with no event yet has ages of zero."""
        return loops.census(self._spans, self._keys, items, lows, highs)

    def append(self, item: int, earlier: Sequence[int]) -> int:
        """Add an event after all others, and return its key. `earlier` are the keys of the events
        before it in its session, which must have been appended too."""
        key, self.n_items = self.length, max(self.n_items, item + 1)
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
        self._spans = grown(self._spans, self.n_items)
        start, stop = self._spans[item].tolist()
        if stop == self._limits.get(item, stop):  # move the item's list to where it has room
            moved, self._used = self._used, self._used + 2 * (stop - start + 1)
            self._keys, self._places = (
                grown(self._keys, self._used),
                grown(self._places, self._used),
            )
            for column in (self._keys, self._places):
                column[moved : moved + stop - start] = column[start:stop]
            start, stop, self._limits[item] = moved, moved + stop - start, self._used
        self._keys[stop], self._places[stop], self._spans[item] = key, place, (start, stop + 1)
        return key

    def _place(self, appended: int) -> int:
        return self._first_place + (appended - self._first_appended) * (2 * REACH + 1)


def grown(array: np.ndarray, rows: int, filler: int = 0) -> np.ndarray:
    """`array`, or a copy with room for `rows` and a quarter more."""
    if rows <= len(array):
        return array
    added = np.full((rows + rows // 4 - len(array), *array.shape[1:]), filler, array.dtype)
    return np.concatenate([array, added])
