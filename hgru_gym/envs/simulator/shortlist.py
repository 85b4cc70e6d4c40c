"""What the recommender knows at a decision: its candidates, and a few things about each."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.facts import item_values
from hgru_gym.envs.simulator.follower import Follower, Visits, over_chances
from hgru_gym.model.trace import Trace
from hgru_gym.signals.candidates import CANDIDATES, FROM_MODEL, likeliest
from hgru_gym.signals.moments import Imagined
from hgru_gym.signals.table import HIGHEST_SIGNAL, Signals, readable

# Name: meaning. Each lies in [0, 2].
COLUMNS = {
    "chance": "2 + the model's log-probability / 6",
    "recent": "it is among the session's last 16 items",
    "ends": "how often it ended an `environment` session, over how often any item did",
    "value": "log(1 + its value over the median item's) / 2",
}
_RECENT = 16
_LOGP_UNIT = 6
_PRIOR_ENDS = 5  # each item counts as having ended so many sessions, at the usual rate


class Shortlist(NamedTuple):
    items: Tensor  # [rows, candidates] the model's best first; -1 if there are too few
    logp: Tensor  # [rows, candidates]
    columns: Tensor  # [rows, COLUMNS, candidates]
    # As in the signals' `Table`, or empty.
    signals: Tensor
    features: Tensor


class Lister(Follower):
    """The recommender's side: the `environment` model and, if asked for, the signals."""

    def __init__(self, trace: Trace, sessions: np.ndarray, signals: bool) -> None:
        super().__init__(trace, sessions)
        self._log = log = trace.log
        self._signals = self.model.derived(Signals, readable(log, sessions)) if signals else None
        self.candidates = CANDIDATES if signals else min(FROM_MODEL, self.model.n_items)
        facts = np.stack([_end_ratios(log), _scaled_values(log)], 1, dtype=np.float32)
        self.item_facts = self.model.tensor(facts.clip(0, HIGHEST_SIGNAL))  # [items, 2]

    def shortlist(self, visits: Visits, states: Tensor) -> Shortlist:
        if self._signals is None:
            items, chances = over_chances(
                self.model, lambda x: likeliest(x, self.candidates), states
            )
            logp, signals, features = chances.clamp(min=1e-12).log(), states[:, :0], states[:, :0]
        else:
            slot, seen, latest = (x.numpy(force=True) for x in visits)
            moments = Imagined(self._log, self._sessions[slot], seen, latest)
            items, logp, signals, features = self._signals.read(moments, states)
        items, recent = items.long(), items == visits.items[:, :1]
        for lag in range(1, _RECENT):
            recent |= items == visits.items[:, lag, None]
        chance = (HIGHEST_SIGNAL + logp / _LOGP_UNIT).clamp(min=0)
        columns = torch.stack([chance, recent, *self.item_facts[items].unbind(2)], 1)
        return Shortlist(items, logp, columns * (items >= 0)[:, None], signals, features)


def _end_ratios(log: Log) -> np.ndarray:
    sessions = log.with_targets(log.sessions("environment"))
    targets, lasts = log.targets(sessions), log.session_offsets[sessions + 1] - 1
    met, ended = (np.bincount(log.items[x], minlength=log.n_items) for x in (targets, lasts))
    return (ended + _PRIOR_ENDS) / (met * len(lasts) / max(len(targets), 1) + _PRIOR_ENDS)


def _scaled_values(log: Log) -> np.ndarray:
    values = item_values(log).clip(min=0) if log.has_values else np.zeros(log.n_items)
    return np.log1p(values / np.median(values[values > 0])) / 2 if values.any() else values
