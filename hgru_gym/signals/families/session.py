"""This session so far."""

import numpy as np

from hgru_gym.signals.evidence import Evidence
from hgru_gym.signals.families.base import Columns, Family, scaled_count, scaled_share
from hgru_gym.signals.loops import COUNT, FADED, LATEST
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.stream import Stream

WINDOW = 256  # of a longer session, only the end is read
OCCURRENCES, OCCURRENCE_SCALE = 16, 100.0
TALLY_SCALE = 5.0


class Session(Family):
    name, weights = "session", (0.2, 0.05)
    signals = {
        "had": "it is in this session",
        "count": "how often it is",
        "faded": "how much of the latest events it is",
        "last": "it is the last item",
        "next": "it followed the last item, earlier in this session",
        "after": "it came soon after the last item there",
        "earlier": "it was near the items before the last",
        "part": "how much of the mixture's belief in it comes from these",
    }
    features = ("events", "opening", "variety", "last_is_repeat", "last_two_equal")

    def __init__(self, own: Stream, moments: Moments) -> None:
        self._moments, highs = moments, moments.stops
        lows = highs - np.minimum(moments.seen, WINDOW)
        self.neighbours = own.neighbours(
            moments.context, lows, highs, OCCURRENCES, OCCURRENCE_SCALE
        )
        self.tally: Evidence = own.tally(lows, highs, TALLY_SCALE)

    def measure(
        self, items: np.ndarray, mixed: np.ndarray, n_items: int
    ) -> tuple[Columns, Columns]:
        signals, features = super().measure(items, mixed, n_items)
        context, seen, totals = self._moments.context, self._moments.seen, self.tally.totals
        found = self.tally.at(np.concatenate([context[:, :1], items], 1), n_items)
        counts = found[COUNT, :, 1:]
        return signals | {
            "had": counts > 0,
            "count": scaled_count(counts),
            "faded": scaled_share(found[FADED, :, 1:], totals[:, FADED]),
            "last": found[LATEST, :, 1:] == 1,
        }, features | {
            "events": scaled_count(seen),
            "opening": seen == 0,
            "variety": self.tally.variety,
            "last_is_repeat": found[COUNT, :, 0] > 1,
            "last_two_equal": (seen > 1) & (context[:, 0] == context[:, 1]),
        }
