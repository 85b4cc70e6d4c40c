"""What came before a target, as sparse rows."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.data.log import Log, ranges
from hgru_gym.model.rules import from_rows, sum_successors

LONGEST_CONTEXT = 256  # of a longer session only the end is read, so cost stays linear


@dataclass(frozen=True)
class Context:
    """The last `window` events of the session so far; each weighs `decay` times the next."""

    window: int = LONGEST_CONTEXT
    decay: float = 1.0

    def rows(self, log: Log, targets: np.ndarray) -> csr_array:
        """[targets, items], with one entry per event."""
        lengths = np.minimum(events_before(log, targets), self.window)
        ages = ranges(np.zeros_like(lengths), lengths)
        weights = (self.decay ** np.arange(self.window)).astype(np.float32)
        items = log.items[np.repeat(targets - 1, lengths) - ages]
        return from_rows(weights[ages], items, lengths, log.n_items)


LAST_ITEM = Context(window=1)


def session_of(log: Log, events: np.ndarray) -> np.ndarray:
    return np.searchsorted(log.session_offsets, events, "right") - 1


def events_before(log: Log, targets: np.ndarray) -> np.ndarray:
    """How many events of its session come before each target."""
    return targets - log.session_offsets[session_of(log, targets)]


def past_events(log: Log, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first event of each session's past, and the one after its last."""
    firsts, stops = log.past(sessions)
    return log.session_offsets[firsts], log.session_offsets[stops]


def latest_events(
    log: Log, targets: np.ndarray, most: int, lead_in: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `most` events before each target, latest first, and how many each has. The user's
    past fills a session of fewer than `lead_in` events."""
    own, (firsts, stops) = events_before(log, targets), past_events(log, session_of(log, targets))
    lengths = np.minimum(np.clip(lead_in, own, own + stops - firsts), most)
    ages = ranges(np.zeros_like(lengths), lengths)
    in_session = ages < np.repeat(own, lengths)
    ends = np.where(in_session, np.repeat(targets, lengths), np.repeat(stops + own, lengths))
    return ends - 1 - ages, lengths


def what_followed(
    log: Log, events: np.ndarray, row_lengths: np.ndarray, weights: np.ndarray
) -> csr_array:
    """[rows, items]: the rules that start at each row's `events`, weighted by step."""
    following = log.session_offsets[session_of(log, events) + 1] - events - 1
    return sum_successors(log.items, events, following, row_lengths, weights, log.n_items)


def occurrence_keys(log: Log, events: np.ndarray) -> np.ndarray:
    """`item * len(log.items) + event`, sorted: one user's events of one item are then a slice."""
    return np.sort(log.items[events].astype(np.int64) * len(log.items) + events)
