"""The interface of a strategy."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from hgru_gym.sessions import SessionBatch


class ActionFamily(NamedTuple):
    """Components of an action that the report shows together."""

    meaning: str
    actions: tuple[str, ...]


class Strategy:
    """Turns an action into a ranking. The zero action must give the frozen model's ranking.

    Subclass `Perturbation` or `Reranker`. Several methods take `actions` [rows, n, action], which
    are n actions to try on each session.

    Attributes:
        options: Which of the settings `signals` and `value_signal` its constructor takes.
        defaults: Its default `EnvSettings` in replay.
        actions: The meaning of each component of an action, by name. If there are none, an action
            has a component for each candidate or, with no candidates, for each hidden unit.
        overlap: A sentence for the report, on what else carries the evidence of its `families`.
        features: The bounds of each feature, by name. Features do not depend on the basis of the
            hidden states, so an actor that reads them can act on any model. If there are none, the
            actor reads the states.
        one_sided: A negative action is neutral too.
        reads_past_states: It may read the model's states in the user's earlier sessions.
        acts_before_first_item: In replay, it also ranks a session's first item.
        scores_each_candidate: An action is a score for each candidate, so its actor is the ranker.
            In replay it then reads the signals by default.
        takes_base: It can add to the scores of another agent.
        group: How many actions an agent tries on each decision by default.
        deepest_cutoff: The largest cutoff of a reward, and the largest slate.
        num_candidates: How many items it can reorder, or 0 if it ranks them all.
        signals: It reads the signals, which need each event's time.
        value_signal: It always reads the items' values, so the setting of that name is implied.
    """

    options: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}
    actions: Mapping[str, str] = {}
    families: Mapping[str, ActionFamily] = {}
    overlap = ""
    features: Mapping[str, tuple[float, float]] = {}
    one_sided = False
    needs_recurrent = False
    reads_past_states = True
    acts_before_first_item = False
    scores_each_candidate = False
    takes_base = False
    group = 1
    deepest_cutoff: float = math.inf
    num_candidates = 0
    signals = False
    value_signal = False

    @cached_property
    def meanings(self) -> Mapping[str, str]:
        """The meaning of each part of an agent's score, by name. By default they are `actions`."""
        return self.actions

    @property
    def lone_actions(self) -> list[str]:
        """The names in `meanings` that belong to no family."""
        grouped = {name for family in self.families.values() for name in family.actions}
        return [name for name in self.meanings if name not in grouped]

    def action_size(self, hidden_size: int) -> int:
        """Return the number of components in an action."""
        return len(self.actions) or self.num_candidates or hidden_size

    def action_space(self, hidden_size: int) -> spaces.Space:
        """Return the Gymnasium space of one action."""
        return spaces.Box(-1, 1, (self.action_size(hidden_size),), np.float32)

    def row_floats(self, hidden_size: int) -> int:
        """Return about how many numbers a replay needs for each event."""
        return 2 * hidden_size

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        """Compute its inputs, with a row for each session. Any features are under `features`.

        They must not depend on earlier actions, because replay computes them once and caches them.
        """
        return {}

    def next_state(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        """Return the session states [rows, H] after `action` [rows, action]."""
        return sessions.state

    def slates(self, sessions: SessionBatch, actions: Tensor, k: int) -> Tensor:
        """Return the top items [rows, n, k], padded with -1 if there are too few."""
        raise NotImplementedError

    def scores(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        """Return every item's score [rows, items], or minus infinity if it has none."""
        raise NotImplementedError

    def ranks(self, sessions: SessionBatch, actions: Tensor, cutoff: int) -> Tensor:
        """In replay, return the next item's rank [rows, n], truncated at `cutoff + 1`."""
        raise NotImplementedError

    def cross_entropy(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        """In replay, return the next item's loss [rows]. It is 0 if no action can rank it."""
        raise NotImplementedError

    def explain(self, sessions: SessionBatch, action: Tensor, item: int) -> dict[str, float]:
        """For one session, return what the action adds to the score of `item`, part by part."""
        acted, neutral = (self.scores(sessions, one)[0, item] for one in (action, 0 * action))
        return {"agent": float(acted - neutral.nan_to_num(neginf=0))}
