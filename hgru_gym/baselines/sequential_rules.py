"""Sequential rules: recommend what came soon after the last item. One step is a Markov chain."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.baselines.history import (
    LAST_ITEM,
    events_before,
    occurrence_keys,
    past_events,
    session_of,
    what_followed,
)
from hgru_gym.data.log import Log, ranges
from hgru_gym.model.rules import count_rules, keep_strongest, sum_successors

OWN_OCCURRENCES = 64  # the user's latest events of the last item that are read


@dataclass(frozen=True)
class RuleSettings:
    """An item `d <= steps` steps later counts `d ** -falloff`. Each item keeps `successors`."""

    steps: int = 10
    falloff: float = 1.5
    successors: int = 20

    @property
    def weights(self) -> np.ndarray:
        return np.arange(1.0, self.steps + 1) ** -self.falloff


@dataclass(frozen=True)
class BoostSettings:
    """A rule that the user has followed before weighs `1 + boost` times as much."""

    boost: float = 4.0


class SequentialRules(SparseBaseline):
    """The plain counts. Their ties stand, so that the figures compare with session-rec's."""

    breaks_ties = ranks_openings = False

    def __init__(self, log: Log, sessions: np.ndarray, settings: RuleSettings) -> None:
        super().__init__(log)
        self.settings = settings
        rules = count_rules(log, sessions, settings.weights.tolist())
        self._rules = keep_strongest(rules, settings.successors)

    def scores(self, targets: np.ndarray) -> csr_array:
        return LAST_ITEM.rows(self.log, targets) @ self._rules


class BoostedRules(SparseBaseline):
    """Rules in which those of the user's earlier sessions stand out.

    The user's own counts are added before the boost, so a rule counts even if it was pruned or
    is newer than the fit. An opening has the rules from the starts of those sessions.
    """

    def __init__(self, log: Log, rules: SequentialRules, settings: BoostSettings) -> None:
        super().__init__(log)
        self._rules, self._boost = rules, settings.boost
        self._keys = occurrence_keys(log, np.arange(len(log.items)))

    def scores(self, targets: np.ndarray) -> csr_array:
        shared, own = self._rules.scores(targets), self._own_rules(targets)
        return shared + (own * (1 + self._boost) + shared * own.sign() * self._boost)

    def _own_rules(self, targets: np.ndarray) -> csr_array:
        log, weights = self.log, self._rules.settings.weights
        sessions, opens = session_of(log, targets), events_before(log, targets) == 0
        item_keys = log.items[targets - 1].astype(np.int64) * len(log.items)
        first, stop = np.searchsorted(self._keys, item_keys + past_events(log, sessions))
        found = np.minimum(stop - first, OWN_OCCURRENCES) * ~opens
        events = self._keys[ranges(stop - found, found)] % len(log.items)
        rules = what_followed(log, events, found, weights)
        if opens.any():
            first, stop = log.past(sessions)
            found = np.minimum(stop - first, OWN_OCCURRENCES) * opens
            past = ranges(stop - found, found)
            starts, lengths = log.session_offsets[past] - 1, log.session_lengths[past]
            rules += sum_successors(log.items, starts, lengths, found, weights, log.n_items)
        return rules
