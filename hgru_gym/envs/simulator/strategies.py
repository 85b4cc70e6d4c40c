"""How an action becomes a slate. Zero gives the model's own best items."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from hgru_gym.envs.simulator.shortlist import COLUMNS, Shortlist
from hgru_gym.envs.strategies.boost import Boost, boosted
from hgru_gym.signals.table import FEATURES, LEVELS, SIGNALS


class SlateStrategy:
    """It scores the candidates, and the best are shown. By default it sees each candidate."""

    needs_signals = False

    def action_space(self, candidates: int) -> spaces.Space:
        raise NotImplementedError

    def scores(self, shortlist: Shortlist, action: Tensor) -> Tensor:
        """[rows, candidates]"""
        raise NotImplementedError

    def feature_count(self, candidates: int, signals: bool) -> int:
        return candidates * len(COLUMNS) + signals * (candidates * len(SIGNALS) + len(FEATURES))

    def features(self, shortlist: Shortlist) -> Tensor:
        parts = [shortlist.columns.flatten(1)]
        if shortlist.features.shape[1]:
            parts += [shortlist.signals.flatten(1) / LEVELS, shortlist.features]
        return torch.cat(parts, 1)

    def slate(self, shortlist: Shortlist, action: Tensor, size: int) -> Tensor:
        """The items [rows, size], best first. Ties go to the earlier candidate."""
        scores = self.scores(shortlist, action).masked_fill(shortlist.items < 0, -math.inf)
        order = scores.argsort(dim=1, descending=True, stable=True)
        return shortlist.items.gather(1, order[:, :size])


def _places(shortlist: Shortlist) -> Tensor:
    """From 0 for the first candidate to nearly 1 for the last."""
    count = shortlist.items.shape[1]
    return torch.arange(count, device=shortlist.items.device) / count


class Slate(SlateStrategy):
    """A score for each candidate, less its place, so that any slate can be reached."""

    def action_space(self, candidates: int) -> spaces.Space:
        return spaces.Box(-1, 1, (candidates,), np.float32)

    def scores(self, shortlist: Shortlist, action: Tensor) -> Tensor:
        return action - _places(shortlist)


class Item(SlateStrategy):
    """One candidate goes first, and the model's best fill the slate."""

    def action_space(self, candidates: int) -> spaces.Space:
        return spaces.Discrete(candidates)

    def scores(self, shortlist: Shortlist, action: Tensor) -> Tensor:
        return (-_places(shortlist)).repeat(len(action), 1).scatter_(1, action[:, None], 1.0)


class BoostedSlate(SlateStrategy):
    """The actions and the features of the replay's `boost`, so its policies act here too."""

    needs_signals = True

    def action_space(self, candidates: int) -> spaces.Space:
        return spaces.Box(-1, 1, (len(Boost.actions),), np.float32)

    def scores(self, shortlist: Shortlist, action: Tensor) -> Tensor:
        scores = boosted(shortlist.items, shortlist.logp, shortlist.signals, action[:, None])[:, 0]
        # An item that the model lacks may have a higher stand-in than one of its own.
        return scores.where(action.any(1, True), -_places(shortlist))

    def feature_count(self, candidates: int, signals: bool) -> int:
        return len(FEATURES)

    def features(self, shortlist: Shortlist) -> Tensor:
        return shortlist.features


SLATE_STRATEGIES: dict[str, SlateStrategy] = {
    "slate": Slate(),
    "item": Item(),
    "boost": BoostedSlate(),
}
