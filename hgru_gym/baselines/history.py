"""What came before a target, as sparse rows."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.data.log import Log, ranges
from hgru_gym.data.rules import from_rows, sum_successors

LONGEST_CONTEXT = 256  # of a longer session only the end is read, so cost stays linear


@dataclass(frozen=True)
class Context:
    """The last `window` events of the session so far; each weighs `decay` times the next."""

    window: int = LONGEST_CONTEXT
    decay: float = 1.0

    def rows(self, log: Log, targets: np.ndarray) -> csr_array:
        """[targets, items], with one entry per event."""
        starts = log.session_offsets[session_of(log, targets)]
        return recent_events(log, starts, targets, self.decay ** np.arange(self.window))


def session_of(log: Log, events: np.ndarray) -> np.ndarray:
    return np.searchsorted(log.session_offsets, events, "right") - 1


def user_starts(log: Log, sessions: np.ndarray) -> np.ndarray:
    """The first event of each session's user."""
    return log.session_offsets[sessions - log.session_numbers[sessions]]


def recent_events(
    log: Log, starts: np.ndarray, stops: np.ndarray, weights: np.ndarray
) -> csr_array:
    """[rows, items]: the events from `start` to before `stop`; the last weighs `weights[0]`."""
    lengths = np.minimum(stops - starts, len(weights))
    ages = ranges(np.zeros_like(lengths), lengths)
    items = log.items[np.repeat(stops - 1, lengths) - ages]
    return from_rows(weights.astype(np.float32)[ages], items, lengths, log.n_items)


def what_followed(
    log: Log, events: np.ndarray, row_lengths: np.ndarray, weights: np.ndarray
) -> csr_array:
    """[rows, items]: the rules that start at each row's `events`, weighted by step."""
    following = log.session_offsets[session_of(log, events) + 1] - events - 1
    return sum_successors(log.items, events, following, row_lengths, weights, log.n_items)


def occurrence_keys(log: Log, events: np.ndarray) -> np.ndarray:
    """`item * len(log.items) + event`, sorted: one user's events of one item are then a slice."""
    return np.sort(log.items[events].astype(np.int64) * len(log.items) + events)
