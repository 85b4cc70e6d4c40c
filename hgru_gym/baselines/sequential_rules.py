"""Sequential rules: recommend what came soon after the last item. One step is a Markov chain."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.baselines.history import occurrence_keys, session_of, user_starts, what_followed
from hgru_gym.data.log import Log, ranges
from hgru_gym.data.rules import count_rules, keep_strongest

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

    breaks_ties = False

    def __init__(self, log: Log, sessions: np.ndarray, settings: RuleSettings) -> None:
        super().__init__(log)
        self.settings = settings
        rules = count_rules(log, sessions, settings.weights.tolist())
        self._rules = keep_strongest(rules, settings.successors)

    def scores(self, targets: np.ndarray) -> csr_array:
        return self._rules[self.log.items[targets - 1]]


class BoostedRules(SparseBaseline):
    """Rules in which those of the user's earlier sessions stand out.

    The user's own counts are added before the boost, so a rule counts even if it was pruned or
    is newer than the fit.
    """

    def __init__(self, log: Log, rules: SequentialRules, settings: BoostSettings) -> None:
        super().__init__(log)
        self._rules, self._boost = rules, settings.boost
        self._keys = occurrence_keys(log, np.arange(len(log.items)))

    def scores(self, targets: np.ndarray) -> csr_array:
        shared, own = self._rules.scores(targets), self._own_rules(targets)
        return shared + (own * (1 + self._boost) + shared * own.sign() * self._boost)

    def _own_rules(self, targets: np.ndarray) -> csr_array:
        log = self.log
        sessions = session_of(log, targets)
        item_keys = log.items[targets - 1].astype(np.int64) * len(log.items)
        first = np.searchsorted(self._keys, item_keys + user_starts(log, sessions))
        stop = np.searchsorted(self._keys, item_keys + log.session_offsets[sessions])
        found = np.minimum(stop - first, OWN_OCCURRENCES)
        events = self._keys[ranges(stop - found, found)] % len(log.items)
        return what_followed(log, events, found, self._rules.settings.weights)
