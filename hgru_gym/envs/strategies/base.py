"""What a strategy declares."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hgru_gym.data.log import offsets, ranges
from hgru_gym.model.trace import Trace

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay


class ActionFamily(NamedTuple):
    meaning: str
    actions: tuple[str, ...]


class Strategy:
    """How an action in [-1, 1] changes the next ranking. Zero must change nothing."""

    defaults: Mapping[str, Any] = {}  # of `EnvSettings`
    # Name: meaning, for each value of an action. With none, it has a value per hidden unit.
    actions: Mapping[str, str] = {}
    families: Mapping[str, ActionFamily] = {}  # of `actions` that the report shows together
    overlap = ""  # a sentence on what still carries a family's evidence when its actions are zero
    # Name: bounds. Features do not depend on the states' basis, so an actor that reads them
    # transfers between models. With none, the actor reads the states.
    features: Mapping[str, tuple[float, float]] = {}
    one_sided = False  # a negative action is neutral too
    needs_recurrent = needs_times = False
    reads_past_states = True  # it may ask for the model's states in the user's earlier sessions
    opens = False  # it also decides before a session's first item
    group = 1  # how many actions an agent should try on each decision
    deepest_cutoff: float = math.inf  # of a reward, and of a slate

    @property
    def lone_actions(self) -> list[str]:
        """Those of no family."""
        grouped = {name for family in self.families.values() for name in family.actions}
        return [name for name in self.actions if name not in grouped]

    def action_size(self, hidden_size: int) -> int:
        return len(self.actions) or hidden_size

    def row_floats(self, hidden_size: int) -> int:
        """About how many numbers a row of the tables holds, with room to work."""
        return 2 * hidden_size

    def precompute(
        self, trace: Trace, sessions: np.ndarray, skipped: np.ndarray
    ) -> dict[str, Tensor]:
        """Tables of what no action can change: `states`, any `features`, and what `apply` needs.
        They have a row for each event of `sessions`, but for the first `skipped` of each. If that
        is -1, a row for the session's start comes first."""
        lengths, states = trace.log.session_lengths[sessions], trace.states(sessions)
        rows = ranges(offsets(lengths)[:-1] + skipped, lengths - skipped)
        if len(opened := np.flatnonzero(skipped < 0)):
            rows[offsets(lengths - skipped)[opened]] = len(states) + opened
            states = torch.cat([states, trace.starts(sessions)[0]])
        return {"states": states[trace.model.tensor(rows)]}

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        """The perturbed states [rows, H]."""
        raise NotImplementedError

    def ranks(self, replay: "Replay", cursor: "Cursor", actions: Tensor) -> Tensor:
        """The next item's rank [rows, n] under each of `actions` [rows, n, action]."""
        cursor, states = self._tried(replay, cursor, actions)
        return replay.rank(states, replay.event(cursor)).view(actions.shape[:2])

    def slates(self, replay: "Replay", cursor: "Cursor", actions: Tensor, k: int) -> Tensor:
        """The top items [rows, n, k] under each of `actions` [rows, n, action]."""
        states = self._tried(replay, cursor, actions)[1]
        return replay.model.catalogue.best(states, k).view(*actions.shape[:2], k)

    def _tried(
        self, replay: "Replay", cursor: "Cursor", actions: Tensor
    ) -> tuple["Cursor", Tensor]:
        """A row for each of `actions` [rows, n, action], and its perturbed state."""
        rows, tries = actions.shape[:2]
        cursor = cursor.take(torch.arange(rows * tries, device=actions.device) // tries)
        return cursor, self.apply(replay, cursor, actions.flatten(0, 1))

    def candidates(self, replay: "Replay", cursor: "Cursor") -> tuple[Tensor, int] | None:
        """The only items [rows, n] that an action can raise, and how many of the first are the
        model's own. None if it can raise any item that the model knows."""
        return None

    def scores(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        """[rows, the log's items], with minus infinity for those that it cannot recommend."""
        return replay.model.all_scores(self.apply(replay, cursor, action), replay.log.n_items)

    def leaders(
        self, replay: "Replay", cursor: "Cursor", action: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """A few items [rows, n] that are ahead of all others, and their `scores`, if they are
        known without scoring the catalogue. Padding scores minus infinity."""
        return None

    def parts(
        self, replay: "Replay", cursor: "Cursor", action: Tensor, item: int
    ) -> dict[str, float]:
        """For one row, what each named action but the first adds to the score of `item` or, with
        none named, what the `agent` does. The rest of the score is the model's."""
        names = list(self.actions)[1:] or ["agent"]
        off = (
            torch.eye(action.shape[1], device=action.device)[1:]
            if self.actions
            else torch.ones_like(action)
        )
        actions = torch.cat([action, action * (1 - off)])
        scores = self.scores(replay, cursor.take(cursor.slot.new_zeros(len(actions))), actions)[
            :, item
        ]
        return dict(zip(names, (scores[0] - scores[1:]).tolist(), strict=True))

    def cross_entropy(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        """[rows] Of the next item, for the controls. It is 0 if no action could recommend it."""
        scores = replay.model.catalogue.scores(self.apply(replay, cursor, action))
        targets = replay.next_items(cursor).clamp(max=scores.shape[1])
        return cross_entropy(scores, targets, ignore_index=scores.shape[1], reduction="none")
