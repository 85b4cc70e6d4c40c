"""The simulated user: what they take next, and whether they then leave."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.envs.simulator.ends import Ends
from hgru_gym.envs.simulator.follower import Follower, Visits, over_chances
from hgru_gym.model.trace import Trace
from hgru_gym.signals.families.session import WINDOW

_FITTED_EVENTS = 10_000
_LOG_FACTORS = torch.linspace(-7, 7, 281)


class Habits(NamedTuple):
    """What is fitted on the log, beside the model."""

    ends: Ends
    repeats: float  # the factor on the odds of an item that is already in the session


class Reaction(NamedTuple):
    visits: Visits
    tastes: Tensor  # [rows, H] the state of the user's model
    leaves: Tensor  # [rows]


class User(Follower):
    """Draws from a model's softmax, with the odds of each item on the slate times `pull`."""

    def __init__(self, trace: Trace, sessions: np.ndarray, habits: Habits) -> None:
        super().__init__(trace, sessions)
        self._ends, self._repeats = habits

    def react(
        self, visits: Visits, tastes: Tensor, slates: Tensor, pull: float, draws: Tensor
    ) -> Reaction:
        """`draws` [rows, 2] are uniform: one chooses the item, and one the end."""

        def choose(chances: Tensor, had: Tensor, slates: Tensor, draws: Tensor) -> tuple[Tensor]:
            totals = _scale(_scale(chances, had, self._repeats), slates, pull).cumsum_(1)
            chosen = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
            return (chosen[:, 0].clamp_(max=self.model.n_items - 1),)

        had = visits.items[:, : int(visits.seen.max())]
        visits = visits.then(*over_chances(self.model, choose, tastes, had, slates, draws[:, :1]))
        tastes = self.after(visits, tastes)
        return Reaction(visits, tastes, draws[:, 1] < self._ends.chances(tastes, visits.seen))


def fit_repeats(trace: Trace) -> float:
    """The factor under which the model expects as many repeats as the training sessions have.

    A model with no memory of single items can be far off, and would then loop in simulation.
    """
    log, tensor = trace.log, trace.model.tensor
    sessions = log.thin(log.with_targets(log.sessions("train")), _FITTED_EVENTS)
    events = log.targets(sessions)
    earlier, starts = events[:, None] - 1 - np.arange(WINDOW), log.session_offsets[:-1]
    inside = earlier >= starts[log.session_of_event[events], None]
    had, known = (
        np.where(inside, log.items[earlier * inside], -1),
        log.items[events] < trace.model.n_items,
    )
    repeats = (had == log.items[events, None]).any(1)[known].sum()
    states = trace.target_states(sessions)
    (fresh,) = over_chances(
        trace.model, lambda x, had: (_scale(x, had, 0).sum(1),), states, tensor(had)
    )
    odds = (1 - fresh.cpu()[known]).logit(1e-6)
    # Half a repeat more, at even odds, keeps the factor finite.
    expected = (torch.cat([odds, odds.new_zeros(1)]) + _LOG_FACTORS[:, None]).sigmoid().sum(1)
    return float(_LOG_FACTORS[(expected - repeats - 0.5).abs().argmin()].exp())


def _scale(chances: Tensor, items: Tensor, factor: float) -> Tensor:
    """Multiply those of `items` [rows, n] once each, in place. Unknown items are passed over."""
    items = items.long().masked_fill(items >= chances.shape[1], -1)
    # Any real item of the row stands in for the others, as writing a value twice does no harm.
    real = items.amax(1, True)
    items = items.where(items >= 0, real.clamp(min=0))
    return chances.scatter_(1, items, chances.gather(1, items) * torch.where(real < 0, 1, factor))
