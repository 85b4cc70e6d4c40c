"""Two changes to any method's scores: items of earlier sessions up, this session's down."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline, scale_rows
from hgru_gym.baselines.history import Context, session_of
from hgru_gym.data.log import Log, ranges
from hgru_gym.model.rules import from_rows

REMINDED_EVENTS = 1024


@dataclass(frozen=True)
class ReminderSettings:
    reminders: float = 0.0  # the best reminder's score, where the method's best is 1
    reminded_sessions: int = 8  # an event n sessions ago, up to this many, counts 1 / n
    repeats: float = 1.0  # a factor on the items that are already in this session


class Reminded(SparseBaseline):
    """The scores of `method` plus the reminders, and then the factor on repeats."""

    def __init__(self, log: Log, method: SparseBaseline, settings: ReminderSettings) -> None:
        super().__init__(log)
        self._method, self._settings = method, settings

    def scores(self, targets: np.ndarray) -> csr_array:
        scores, settings = self._method.scores(targets), self._settings
        if settings.reminders:
            sessions, rows = np.unique(session_of(self.log, targets), return_inverse=True)
            reminders = _best_is_one(self._earlier_items(sessions)) * settings.reminders
            scores = _best_is_one(scores) + reminders[rows]
        if settings.repeats != 1:
            seen = Context().rows(self.log, targets)
            seen.sum_duplicates()
            scores = scores - scores * seen.sign() * (1 - settings.repeats)
        return scores

    def _earlier_items(self, sessions: np.ndarray) -> csr_array:
        log = self.log
        firsts, stops = log.past(sessions)
        oldest = np.maximum(firsts, stops - self._settings.reminded_sessions)
        ends = log.session_offsets[stops]
        lengths = np.minimum(ends - log.session_offsets[oldest], REMINDED_EVENTS)
        events = ranges(ends - lengths, lengths)
        sessions_ago = np.repeat(stops, lengths) - session_of(log, events)
        weights = 1 / sessions_ago.astype(np.float32)
        items = from_rows(weights, log.items[events], lengths, log.n_items)
        items.sum_duplicates()
        return items


def _best_is_one(scores: csr_array) -> csr_array:
    # SciPy's own row maximum would first sort every row.
    best = np.ones(scores.shape[0])
    listed = np.diff(scores.indptr) > 0
    best[listed] = np.maximum.reduceat(scores.data, scores.indptr[:-1][listed])
    return scale_rows(scores, 1 / np.maximum(best, np.finfo(np.float32).tiny))
