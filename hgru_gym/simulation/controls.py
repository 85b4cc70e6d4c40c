"""Policies for the simulator that need no training."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.strategies.residual import GAIN, Residual
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.sessions import SessionBatch
from hgru_gym.simulation.comparison import play_episodes, showing

_WORST_OF = 48
# The values that `tune_rule` tries, one setting at a time and in this order.
_RULE_GRID = {
    "mixture": (0.0, 1.0),
    "shown": (0.0, 1.0, 2.0, 4.0),
    "recent": (-1.0, 0.0, 4.0),
    "value": (0.0, 0.5, 1.0),
    "caution": (0.0, 0.25, 1.0),
}


def top_slates(sessions: SessionBatch, size: int) -> Tensor:
    """Return the model's top items."""
    return sessions.source.model.catalogue.top_k(sessions.state, size)


def worst_slates(sessions: SessionBatch, size: int) -> Tensor:
    """Return the last items of the model's top 48."""
    return top_slates(sessions, min(_WORST_OF, sessions.source.model.n_items))[:, -size:]


def popular_slates(sessions: SessionBatch, size: int) -> Tensor:
    """Return the items with the most events in the model's training sessions."""
    source = sessions.source
    return source.model.derived(_by_popularity, source.log)[:size].expand(len(sessions), -1)


def _by_popularity(model: FrozenModel, log: Log) -> Tensor:
    return model.tensor(np.argsort(-log.support(log.sessions(model.split)), kind="stable"))


@dataclass(frozen=True)
class Rule:
    """A hand-written score for the candidates of the `residual` strategy, from the same inputs.

    It is log p + value * log(v + caution * (1 + misses)) - shown * exposure - recent * in_session,
    where v is the item's value over the median item's.

    Attributes:
        mixture: At 0, p is the base probability. At 1 it is the mixture's, of the signals.
    """

    shown: float = 1.0
    recent: float = 0.0
    mixture: float = 0.0
    value: float = 0.0
    caution: float = 0.25

    def slates(self, sessions: SessionBatch, size: int) -> Tensor:
        """Return the candidates with the highest scores."""
        assert sessions.misses is not None
        items = sessions["candidates"]
        term = dict(zip(Residual.actions, sessions["terms"].unbind(1), strict=True))
        ratios = (2 * term["value"]).exp()
        scores = (
            sessions["logp"]
            + self.mixture * GAIN * term["mixture"]
            + self.value * (ratios + self.caution * (1 + sessions.misses[:, None])).log()
            - self.shown * term["exposure"]
            - self.recent * term["repeat"]
        )
        return items.long().gather(1, scores.masked_fill(items < 0, -torch.inf).topk(size).indices)


def tune_rule(pool: EpisodePool, episodes: int, seed: int) -> Rule:
    """Return the rule that earns the most reward in `pool`, by one pass of coordinate search."""
    signals = pool.simulator.strategy.signals

    @cache
    def reward(rule: Rule) -> float:
        totals = play_episodes(pool, showing(rule.slates), episodes, seed)
        return totals.measures[pool.settings.reward].mean()

    best = Rule()
    for name, values in _RULE_GRID.items():
        has_effect = {"mixture": signals, "value": pool.trace.log.has_values, "caution": best.value}
        if has_effect.get(name, True):
            best = max([best, *(replace(best, **{name: value}) for value in values)], key=reward)
    return best
