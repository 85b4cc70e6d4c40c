"""The user's past: their sessions that have ended."""

import numpy as np

from hgru_gym.signals.evidence import Evidence
from hgru_gym.signals.families.base import (
    Columns,
    Family,
    scaled_chance,
    scaled_count,
    scaled_share,
)
from hgru_gym.signals.loops import COUNT, FADED
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.stream import Stream

WINDOW = 2048  # the events that are counted
OCCURRENCES, OCCURRENCE_SCALE = 32, 1000.0
TALLY_SCALE = 100.0


class Past(Family):
    name, weights = "past", (0.3, 0.15)
    signals = {
        "had": "the user had it before",
        "count": "how often they had it",
        "faded": "how much of their latest past it is",
        "since": "1 / the sessions since they had it",
        "likely": "they had it, and the mixture likes it",
        "next": "it followed the last item in their past",
        "pair": "it followed the last two items there",
        "after": "it came soon after the last item there",
        "before": "it came just before the last item there",
        "earlier": "it was near this session's earlier items there",
        "part": "how much of the mixture's belief in it comes from these",
    }
    features = ("sessions", "events", "variety", "holds_last", "holds_context")

    def __init__(self, own: Stream, moments: Moments) -> None:
        self._moments, bounds = moments, moments.log.session_offsets
        self._firsts, self._stops = moments.log.past(moments.sessions)
        lows, highs = bounds[self._firsts], bounds[self._stops]
        self.neighbours = own.neighbours(
            moments.context, lows, highs, OCCURRENCES, OCCURRENCE_SCALE
        )
        self.tally: Evidence = own.tally(np.maximum(lows, highs - WINDOW), highs, TALLY_SCALE)

    def measure(
        self, items: np.ndarray, mixed: np.ndarray, n_items: int
    ) -> tuple[Columns, Columns]:
        signals, features = super().measure(items, mixed, n_items)
        context, log, totals = self._moments.context, self._moments.log, self.tally.totals
        found = self.tally.at(np.concatenate([items, context], 1), n_items)
        counts, faded, latest = found[..., : items.shape[1]]
        had, held = counts > 0, found[COUNT, :, items.shape[1] :] > 0
        latest = log.session_offsets[self._stops, None] - np.maximum(latest, 1).astype(np.int32)
        since = self._stops[:, None] - log.session_of_event[latest]
        return signals | {
            "had": had,
            "count": scaled_count(counts),
            "faded": scaled_share(faded, totals[:, FADED]),
            "since": had / np.maximum(since, 1, dtype=np.float32),
            "likely": had * scaled_chance(mixed),
        }, features | {
            "sessions": scaled_count(self._stops - self._firsts),
            "events": scaled_count(totals[:, COUNT]),
            "variety": self.tally.variety,
            "holds_last": held[:, 0],
            "holds_context": held.sum(1) / np.maximum((context >= 0).sum(1), 1),
        }
